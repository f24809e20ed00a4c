"""A hit by digest."""

import contextlib
import socket
import sqlite3

from epcache.store.index import revision
from support import models
from support.disproofs import cache_in
from support.servers import AVX2, epcache, epcache_json, eventually, ok, refused, sha256


def compiled(server):
    source = models.dense()
    answer = server.compile(source, verify="load")
    return answer, {"model": sha256(source.SerializeToString()), "target": AVX2, "verify": "load"}


def test_it_follows_the_artifact(server):
    answer, build = compiled(server)
    for variant in ({}, {"embed": True}, {"name": "né"}):
        assert ok(server.http.post("/v1/builds", json=build | variant))["cache"] == "hit"
    assert server.http.post("/v1/builds", json=build, headers={"Accept": "application/x-tar"}).headers["epcache-key"]
    refused(server.http.post("/v1/builds", json=build, headers={"Origin": "http://elsewhere"}), "forbidden_origin")
    refused(server.http.post("/v1/builds", json=build | {"typo": 1}), "invalid_request", "typo")

    assert ok(server.http.post("/v1/builds", json=build | {"verify": "outputs"}))["report"]["proof"]["errors"]
    server.blob(answer["files"][1]["sha256"]).write_bytes(b"damaged")
    refused(server.http.get(answer["files"][1]["url"]), "not_found", "damaged")
    assert "damaged" in ok(server.http.post("/v1/builds", json=build))["miss_reason"]
    assert ok(server.http.post("/v1/builds", json=build))["cache"] == "hit"
    server.http.delete(answer["manifest"])
    refused(server.http.post("/v1/builds", json=build), "missing_uploads")


def test_damage_makes_servers_forget_their_hits_once(server):
    """Otherwise a client that keeps asking for one damaged file would slow down every other hit."""
    answer, _ = compiled(server)
    digest = answer["files"][1]["sha256"]
    server.blob(digest).write_bytes(b"damaged")
    with cache_in(server.data) as cache:
        revisions = [cache.store.database.row(revision.QUERY)]
        for _ in range(3):
            assert "bytes instead of" in cache.files.find_damage(digest)
            revisions.append(cache.store.database.row(revision.QUERY))
    assert revisions[0] < revisions[1] == revisions[3]
    server.http.delete(answer["manifest"])


def test_it_counts_as_a_use_and_obeys_tokens_and_limits(start_server):
    server = start_server(max_requests_per_minute=40)
    _, build = compiled(server)
    own, foreign, other = (
        epcache_json("token", "create", "--scope", "read", "--namespace", namespace, "--data-dir", server.data)
        for namespace in ("default", "vision", "default")
    )

    def ask(token):
        return server.http.post("/v1/builds", json=build, headers={"Authorization": f"Bearer {token['token']}"})

    with contextlib.closing(sqlite3.connect(server.data / "index.sqlite", isolation_level=None)) as index:
        index.execute("UPDATE artifacts SET used_at = 0")
        assert ok(ask(own))["cache"] == "hit"
        eventually(lambda: index.execute("SELECT used_at FROM artifacts").fetchone()[0], "the use is recorded", 30)
    refused(server.http.post("/v1/builds", json=build), "unauthorized")
    refused(ask(foreign), "forbidden")
    epcache("token", "revoke", own["id"], "--data-dir", server.data)
    refused(ask(own), "unauthorized", "revoked")
    # Twice the limit, since the minute may turn in between.
    assert {ask(other).status_code for _ in range(81)} == {200, 429}


def test_a_body_that_is_longer_than_it_says_is_refused_before_its_end(server):
    head = b"POST /v1/builds HTTP/1.1\r\nHost: localhost\r\nContent-Length: 10\r\nTransfer-Encoding: chunked\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=60) as connection:
        connection.sendall(head + b"%x\r\n" % (64 << 20) + bytes((4 << 20) + 1))
        assert connection.recv(12) == b"HTTP/1.1 413"
