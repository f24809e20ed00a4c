"""Clients that stall, and tenants that share a server. One server has the limits for all of them."""

import contextlib
import json
import os
import re
import resource
import select
import socket
import threading
import time

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from epcache.api.metrics import Metrics
from epcache.app.service import Service
from epcache.config.settings import Settings
from epcache.store.index.tokens import Tokens
from epcache.store.store import open_database
from epcache_client.sidecar import status_server
from support import models
from support.servers import Server, eventually, ok, refused, sha256

TIMEOUT = 1
FILE = os.urandom(1 << 20) * 8
DOWNLOAD = f"/v1/sources/{sha256(FILE)}?model=large:1"


@pytest.fixture(scope="module")
def strict(tmp_path_factory, slow_steps_marker):
    """Its only slot is taken by a step that hangs, so `job`, like every other, waits until a test ends it."""
    settings = {"connection_timeout": TIMEOUT, "namespace_quotas": {"vision": "1GiB"}, "open": True, "jobs": 1}
    with Server(tmp_path_factory.mktemp("strict"), **settings) as running:
        ok(running.http.put(f"/v1/uploads/{sha256(FILE)}", content=FILE), 201)
        running.http.put("/v1/models/large:1", json={"model": sha256(FILE)}).raise_for_status()
        slow_steps_marker.touch()
        running.job = running.submit(models.dense())
        step = running.frozen("prepare")
        slow_steps_marker.unlink()
        yield running
        step.kill()


@pytest.fixture(scope="module")
def tokens(strict):
    with contextlib.closing(open_database(Settings(data_dir=strict.data))) as database:
        yield Tokens(database)


def bearer(tokens, namespace, scope):
    return {"Authorization": f"Bearer {tokens.create('', namespace, scope, None)[1]}"}


def connect(port, sent=b""):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 << 10)  # or the kernel would do the reading
    connection.settimeout(60)
    connection.connect(("127.0.0.1", port))
    connection.sendall(sent)
    return connection


def port_of(server):
    return httpx.URL(server.url).port


def head(line, *headers):
    return "\r\n".join([f"{line} HTTP/1.1", "Host: localhost", *headers, "", ""]).encode()


def is_closed(connection):
    """Tells without reading."""
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    return bool(poll.poll(0))


def trickle_until_closed(connections):
    def send_a_byte():
        for each in connections:
            with contextlib.suppress(ConnectionError):
                each.send(b"a")
        return all(map(is_closed, connections))

    eventually(send_a_byte, "those that trickle are closed", 30)


def test_clients_that_stall_are_cut_off(strict):
    half, probe = b"GET /healthz HTTP/1.1\r\nX-Long: ", head("GET /healthz")
    refused_upload = head("PUT /v1/nothing", "Content-Length: 1000000")
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(connect(port_of(strict), each)) for each in (b"", half, head(f"GET {DOWNLOAD}"))]
        trickle_until_closed(
            [stack.enter_context(connect(port_of(strict), each)) for each in (half, probe + half, refused_upload)]
        )
        eventually(lambda: all(map(is_closed, silent)), "the silent ones are closed", 30)
    process = psutil.Process(strict.process.pid)
    eventually(lambda: sha256(FILE) not in str(process.open_files()), "the download's file is closed", 30)


def test_those_that_wait_for_the_server_or_move_slowly_are_not(strict):
    source, port = models.dense().SerializeToString(), port_of(strict)
    post = head("POST /v1/compile?target=openvino-cpu-avx2", f"Content-Length: {len(source)}") + source
    with (
        connect(port, post) as compiling,
        connect(port, head(f"GET {strict.job['url']}/events")) as following,
        connect(port, head(f"GET {DOWNLOAD}", "Connection: close")) as downloading,
    ):
        received = b""
        for _ in range(25):  # less in each timeout than would make the kernel take more from the server
            received += downloading.recv(8 << 10)
            time.sleep(TIMEOUT / 10)
        assert not any(map(is_closed, (compiling, following)))
        with downloading.makefile("rb") as rest:
            assert (received + rest.read()).endswith(FILE)


def test_large_bodies_in_both_directions_leave_the_connection_in_step(strict):
    upload = head(f"PUT /v1/uploads/{sha256(FILE)}", f"Content-Length: {len(FILE)}") + FILE
    refused_upload = head("PUT /v1/nothing", f"Content-Length: {len(FILE)}") + FILE
    requests = upload + refused_upload + head(f"GET {DOWNLOAD}") + head("GET /healthz", "Connection: close")
    with connect(port_of(strict), requests) as connection, connection.makefile("rb") as answers:
        before, _, after = answers.read().partition(FILE)
    assert re.findall(rb"HTTP/1.1 (\d+)", before) == [b"201", b"404", b"200"]
    assert after.startswith(b"HTTP/1.1 200")


def test_a_file_that_shrinks_while_it_is_sent_cuts_the_download_off(server):
    content = os.urandom(8) + FILE
    ok(server.http.put(f"/v1/uploads/{sha256(content)}", content=content), 201)
    (file,) = ok(server.http.put("/v1/models/shrinking:1", json={"model": sha256(content)}))["files"]
    with connect(port_of(server), head(f"GET {file['url']}")) as connection, connection.makefile("rb") as answer:
        assert answer.readline().startswith(b"HTTP/1.1 200")
        os.truncate(server.blob(file["sha256"]), 4 << 20)
        assert len(answer.read()) < len(content)
    refused(server.http.get(file["url"]), "not_found", "lost")
    server.http.delete("/v1/models/shrinking:1").raise_for_status()


def test_with_no_descriptor_to_spare_the_answer_is_503(strict):
    process = psutil.Process(strict.process.pid)
    limits = process.rlimit(resource.RLIMIT_NOFILE)

    def upload_when_full():
        for _ in range(200):  # streams, since the timeout would free the descriptors of silent connections
            following = stack.enter_context(connect(port_of(strict), head(f"GET {strict.job['url']}/events")))
            if not following.recv(12).endswith(b"200"):
                break
        response = httpx.post(f"{strict.url}/v1/uploads", content=b"a" * 100_000, trust_env=False)
        return response.is_error and response  # or another test's connection has just ended

    with contextlib.ExitStack() as stack:
        stack.callback(process.rlimit, resource.RLIMIT_NOFILE, limits)
        process.rlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
        response = eventually(upload_when_full, "an upload is refused", 30)
        refused(response, "unavailable", "too many", status=503)
        assert int(response.headers["retry-after"]) > 0
    ok(httpx.get(f"{strict.url}/readyz", trust_env=False))


@pytest.mark.parametrize("limit", [{"_CONNECTION_SECONDS": 0.5}, {"_MAX_CONNECTIONS": 1, "_CONNECTION_SECONDS": 600}])
def test_the_sidecar_ends_an_old_connection_and_answers_the_next(monkeypatch, limit):
    for name, value in limit.items():
        monkeypatch.setattr(status_server, name, value)
    with status_server.status_server(lambda: {"ready": True, "models": {}}, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            with connect(server.server_port, b"GET /") as trickling:
                with connect(server.server_port):
                    trickle_until_closed([trickling])
                ok(httpx.get(f"http://127.0.0.1:{server.server_port}/readyz", trust_env=False))
        finally:
            server.shutdown()


def test_an_event_stream_says_no_more_once_its_token_is_revoked(strict, tokens):
    job, (token, secret) = strict.submit(models.dense()), tokens.create("", "default", "read", None)
    with strict.http.stream("GET", f"{job['url']}/events", headers={"Authorization": f"Bearer {secret}"}) as stream:
        events = (line for line in stream.iter_lines() if line.startswith("data:"))
        assert '"queued"' in next(events)
        tokens.revoke(token.id)
        ok(strict.http.post(f"{job['url']}/cancel"))
        assert list(events) == []


def test_a_read_token_gets_the_histograms_until_there_is_a_second_namespace(tmp_path):
    with contextlib.closing(Service(Settings(data_dir=tmp_path, jobs=0))) as service:
        service.tokens.create("", "default", "read", None)
        assert b"compile_seconds" in Metrics(service).render("default")
        service.tokens.create("", "vision", "read", None)
        assert b"compile_seconds" not in Metrics(service).render("default")


def test_a_token_sees_its_own_figures_and_the_scope_metrics_sees_the_totals_alone(strict, tokens):
    def metrics(headers):
        families = text_string_to_metric_families(strict.http.get("/metrics", headers=headers).raise_for_status().text)
        samples = (each for family in families for each in family.samples if not each.name.endswith("_created"))
        return {(each.name.removeprefix("epcache_"), *each.labels.values()): each.value for each in samples}

    vision, operator = bearer(tokens, "vision", "admin"), bearer(tokens, "default", "metrics")
    source = models.dense().SerializeToString()
    strict.http.get(DOWNLOAD, headers={"Range": "bytes=0-9"})
    before = metrics(operator)
    for _ in range(2):  # the first counts only once its job has ended
        ok(strict.post(source, headers=vision, wait=False), 202)

    own = {("lookups_total", "joined"): 1, ("queued_jobs",): 1, ("stored_bytes",): len(source)}
    shared = {("namespace_info", "vision"): 1, ("workers",): 1}
    assert {name: value for name, value in metrics(vision).items() if value} == own | shared
    assert metrics(operator) == metrics({}) == {name: value + own.get(name, 0) for name, value in before.items()}
    assert metrics(bearer(tokens, "default", "read"))["served_bytes_total",] == before["served_bytes_total",] > 0
    assert "compile_seconds" not in strict.http.get("/metrics", headers=vision).text
    refused(strict.http.get("/v1/overview", headers=operator), "forbidden")
    refused(strict.http.get("/metrics", headers=bearer(tokens, "vision", "agent")), "forbidden")


def test_the_overview_has_the_namespaces_quota_and_the_logs_its_name(strict, tokens):
    headers = bearer(tokens, "vision", "read") | {"X-Request-Id": "looking"}
    assert ok(strict.http.get("/v1/overview", headers=headers))["namespace_quota"] == 1 << 30
    assert ok(strict.http.get("/v1/overview"))["namespace_quota"] is None

    def namespace_in(text):
        return json.loads(strict.wait_for_log(f".*{text}.*\n")[0]).get("namespace")

    assert [namespace_in(text) for text in ("looking", "Job accepted", "Job started")] == ["vision", *["default"] * 2]
    strict.http.get("/v1/overview", headers={"Authorization": "Bearer guess", "X-Request-Id": "guessing"})
    assert namespace_in("guessing") is None
