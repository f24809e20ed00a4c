"""What a server refuses by default once other machines can reach it."""

import errno
import subprocess

import pytest

from epcache.config import sandbox
from epcache.config.settings import Settings
from epcache_base.problems import Problem
from epcache_base.sandbox import landlock
from support import models
from support.agents import new_token
from support.servers import AVX2, EPCACHE, environment, epcache, ok, refused
from support.without_landlock import LAUNCHER

FORWARDED = {"X-Forwarded-For": "192.0.2.1"}
FLEET = {"database_url": "postgresql://127.0.0.1:1/none", "store_url": "s3://none"}


@pytest.mark.parametrize(
    ("settings", "refusal"),
    [
        ({}, None),
        ({"host": "::1", "open": True}, None),
        ({"host": "0.0.0.0"}, "A server on 0.0.0.0"),
        ({"host": "0.0.0.0", "open": True, "jobs": 0}, "A server on 0.0.0.0"),
        (FLEET, "A fleet's"),
        ({"host": "0.0.0.0", "sandbox": "off", **FLEET}, None),
    ],
)
def test_who_needs_the_sandbox(monkeypatch, settings, refusal):
    def absent():
        raise OSError(errno.ENOSYS, "Function not implemented")

    sandbox.require_sandbox(Settings(**settings))
    monkeypatch.setattr(landlock, "abi", absent)
    if refusal:
        with pytest.raises(Problem, match=f"{refusal}.*Landlock is not.*EPCACHE_SANDBOX=off"):
            sandbox.describe_sandbox(Settings(**settings))
    else:
        assert "The sandbox is off" in sandbox.describe_sandbox(Settings(**settings))


def test_without_landlock_a_worker_does_not_start(tmp_path):
    command = [*LAUNCHER, EPCACHE, "worker", "--data-dir", tmp_path]
    done = subprocess.run(command, env=environment(**FLEET), capture_output=True, text=True, check=False)
    assert (done.returncode, "needs the sandbox" in done.stderr) == (1, True), done.stderr


def test_the_command_says_once_that_the_sandbox_is_off(tmp_path):
    assert epcache("targets", "--data-dir", tmp_path, sandbox="off").stderr.count("The sandbox is off") == 1


def test_without_landlock_a_server_on_loopback_answers_no_proxy(start_server):
    server = start_server(launcher=LAUNCHER)
    assert server.log.read_text().count("The sandbox is off") == 1
    server.http.headers["Authorization"] = f"Bearer {new_token(server.data, 'admin')}"
    ok(server.http.get("/v1/jobs"))
    refused(server.http.get("/v1/jobs", headers=FORWARDED), "forbidden_origin", "needs the sandbox")


@pytest.mark.parametrize("header", ["Forwarded", "Via", "X-Forwarded-Host", "X-Forwarded-Proto", "X-Real-IP"])
def test_a_server_with_no_tokens_refuses_what_a_proxy_has_forwarded(server, header):
    refused(server.http.get("/v1/jobs", headers={header: "x"}), "forbidden_origin", "epcache token create", "--open")
    ok(server.http.get("/readyz", headers={header: "x"}))


def test_nor_is_a_hit_repeated_from_memory_for_a_proxy(server):
    build = server.finished(server.submit(models.dense(batch=1), verify="load"))["order"]["builds"][0]
    wanted = {"model": build["model"], "target": AVX2, "verify": "load"}
    for _ in range(2):
        assert ok(server.http.post("/v1/builds", json=wanted))["cache"] == "hit"
    refused(server.http.post("/v1/builds", json=wanted, headers={"Via": "1.1 proxy"}), "forbidden_origin")
