"""Deliveries outlive the process that took them."""

import contextlib
import threading

import pytest

from support import models
from support.registries import SECRET, Mock, announce, deliveries, ended
from support.servers import AVX2, epcache_json, eventually, ok, refused


@pytest.fixture
def mock():
    with contextlib.closing(Mock()) as running:
        running.routes["/ended"] = b""
        yield running


def hooks(mock, secret=SECRET, **rule):
    rules = [{"match": "*", "targets": [AVX2], "verify": "load", **rule}]
    inhouse = {"kind": "generic", "url": mock.url, "secret": secret, "rules": rules}
    return {"inhouse": inhouse, "ci": {"kind": "callback", "url": f"{mock.url}/ended", "secret": secret, **rule}}


def kill_while_it_downloads(server, mock):
    files, killed = {"model.onnx": models.dense().SerializeToString()}, threading.Event()
    mock.routes["/m/1/model.onnx"] = lambda _: killed.wait() and (200, {}, files["model.onnx"])
    sent = announce(server, "m", "1", files, delivery="once", aliases=["prod"])
    eventually(lambda: mock.asked("/m/1"), "the download starts")
    server.process.kill()
    server.process.wait()
    killed.set()
    return sent, files


def test_a_killed_server_finishes_the_delivery_in_the_rules_namespace(start_server, mock):
    settings = {"hooks": hooks(mock, namespace="vision")}
    server = start_server(**settings)
    own, other = (
        epcache_json("token", "create", "test", "--scope", scope, "--namespace", namespace, "--data-dir", server.data)
        for scope, namespace in (("read", "vision"), ("compile", "default"))
    )
    sent, _ = kill_while_it_downloads(server, mock)
    server = start_server(**settings)
    refused(server.http.get("/v1/deliveries"), "unauthorized")
    retry = f"/v1/deliveries/{sent['id']}/retry"

    server.http.headers["Authorization"] = f"Bearer {own['token']}"
    ended(server, direction="out", job=ended(server, id=sent["id"])["job"])
    assert ok(server.http.get("/v1/models/m:prod"))["version"] == "1"
    refused(server.http.post(retry), "forbidden")

    server.http.headers["Authorization"] = f"Bearer {other['token']}"
    assert deliveries(server) == []
    refused(server.http.post(retry), "not_found")


def test_a_backlog_behind_a_download_that_hangs_holds_up_no_other_model(start_server, mock):
    server, files, released = start_server(hooks=hooks(mock)), {"model.onnx": b"x"}, threading.Event()
    mock.routes["/slow/*"] = lambda _: released.wait() and (404, {}, b"")
    try:
        for version in range(110):  # more than are listed at a time
            announce(server, "slow", str(version), files)
        announce(server, "other", "1", files)
        eventually(lambda: mock.asked("/other"), "the other model is fetched", seconds=30)
    finally:
        released.set()


def test_in_a_fleet_another_server_takes_over(fleet, mock):
    settings = {"hooks": hooks(mock, {"env": "HOOK_SECRET"})}
    first = fleet.server("first", HOOK_SECRET=SECRET, **settings)
    fleet.worker(**settings).ready()  # which has no secret
    sent, files = kill_while_it_downloads(first, mock)
    second, third = (fleet.server(name, HOOK_SECRET=SECRET, **settings) for name in ("second", "third"))
    assert announce(third, "m", "1", files, delivery="once", aliases=["prod"])["id"] == sent["id"]
    ended(second, direction="out", job=ended(second, id=sent["id"])["job"])
    assert ok(third.http.get("/v1/models/m:prod"))["version"] == "1"
    assert (len(mock.asked("/m/1")), len(mock.asked("/ended"))) == (2, 1)
