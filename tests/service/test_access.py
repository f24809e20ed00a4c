"""Tokens, and the limits on callers."""

import re
import time

import pytest

from support import models
from support.servers import epcache, epcache_json, ok, refused

WITHOUT_A_TOKEN = {"/healthz": 200, "/readyz": 200, "/v1/hooks/{hook}": 404}


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


def test_the_first_token_locks_the_server_and_revoking_it_does_not_unlock_it(start_server):
    server = start_server()
    place = ("--data-dir", server.data)
    ok(server.http.get("/v1/jobs"))
    brief = epcache_json("token", "create", "--expires", "1s", *place)
    made = epcache_json("token", "create", "build farm", "--scope", "admin", *place)
    secret = made["token"]

    for path, methods in ok(server.http.get("/openapi.json"))["paths"].items():
        for method in methods.keys() - {"head"}:
            response = server.http.request(method, re.sub(r"{\w+}", "a", path))
            assert response.status_code == WITHOUT_A_TOKEN.get(path, 401), (method, path)
    ok(server.http.get("/v1/jobs", headers=bearer(secret) | {"Host": "epcache.example"}))
    assert epcache_json("targets", "--server", server.url, token=f"{secret}\n")["targets"]
    assert "EPCACHE_TOKEN" in epcache("targets", "--server", server.url, status=1).stderr
    for wrong in (secret[:-1] + "01"[secret[-1] == "0"], "guess"):
        response = server.http.get("/v1/jobs", headers=bearer(wrong))
        refused(response, "unauthorized", "not known")
        assert response.headers["www-authenticate"] == "Bearer"
    time.sleep(1)
    refused(server.http.get("/v1/jobs", headers=bearer(brief["token"])), "unauthorized", "expired")

    epcache("token", "revoke", made["id"], *place)
    epcache("token", "revoke", brief["token"], *place)
    refused(server.http.get("/v1/jobs", headers=bearer(secret)), "unauthorized", "revoked")
    refused(server.http.get("/v1/jobs"), "unauthorized")
    listed = epcache("token", "list", *place).stdout
    assert (listed.count("revoked"), "build farm" in listed) == (2, True)
    stored = b"".join(file.read_bytes() for file in [*server.data.glob("index.sqlite*"), server.log])
    assert made["id"].encode() in stored
    assert secret[-64:].encode() not in stored + listed.encode()


@pytest.mark.usefixtures("slow_steps")
def test_a_full_queue_and_too_many_requests(start_server):
    server = start_server(jobs=1, max_queued_jobs=1, max_requests_per_minute=30)
    server.submit(models.dense())
    child, waiting = server.frozen("prepare"), models.dense()
    server.submit(waiting)
    refused(server.post(models.dense()), "queue_full", "max_queued_jobs", status=429)
    assert server.submit(waiting)["cache"] == "joined"
    child.resume()

    # Twice the limit, since the minute may turn in between.
    limited = [each for each in (server.http.get("/v1/jobs") for _ in range(61)) if each.status_code != 200]
    refused(limited[0], "rate_limited", "max_requests_per_minute", status=429)
    assert 0 < int(limited[0].headers["retry-after"]) <= 60
    ok(server.http.get("/readyz"))
