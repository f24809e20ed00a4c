"""Each build is counted once, by its outcome."""

import contextlib
import sqlite3

from epcache_client import ResolveRequest
from epcache_client.sidecar.sidecar import through_server
from support import models
from support.servers import AVX2, ok, sha256


def counts(server):
    overview = ok(server.http.get("/v1/overview"))
    return {name: overview[name] for name in ("hits", "misses", "joined")}


def counted_since(server, before):
    return {name: total - before[name] for name, total in counts(server).items() if total != before[name]}


def compiled(server):
    data = models.dense().SerializeToString()
    return server.compile(data, verify="load"), {"model": sha256(data), "target": AVX2, "verify": "load"}


def test_a_sidecar_that_keeps_looking_is_one_hit(server, tmp_path):
    _, build = compiled(server)
    connect, before = through_server(server.url, patience=0, output=tmp_path), counts(server)
    for _ in range(3):
        with connect(False) as backend:
            assert backend.resolve(ResolveRequest(**build), {}).cache == "hit"
    assert counted_since(server, before) == {"hits": 1}


def test_a_matrix_that_joins_a_job_has_its_hits_too(start_server, slow_steps_marker):
    server = start_server(jobs=1)
    _, build = compiled(server)
    matrix = {"builds": [build, build | {"embed": True}, build | {"dims": {"batch": 3}}]}
    slow_steps_marker.touch()
    try:
        first = ok(server.http.post("/v1/matrix?wait=false", json=matrix), 202)
        step = server.frozen("prepare")
    finally:
        slow_steps_marker.unlink()
    before = counts(server)
    assert ok(server.http.post("/v1/matrix?wait=false", json=matrix), 202)["id"] == first["id"]
    assert counted_since(server, before) == {"hits": 2, "joined": 1}
    step.resume()


def test_a_hit_relates_a_re_export_that_an_earlier_release_did_not(server):
    answer = server.compile(source := models.dense(), verify="load")
    source.doc_string = "exported again"
    assert server.compile(source, verify="load")["key"] == answer["key"]
    ok(server.http.put("/v1/models/unrelated:1", json={"model": sha256(source.SerializeToString()), "verify": "load"}))
    with contextlib.closing(sqlite3.connect(server.data / "index.sqlite")) as index, index:
        index.execute("DELETE FROM artifact_sources WHERE key = ?", [answer["key"]])

    def related():
        return [each["key"] for each in ok(server.http.get("/v1/artifacts?model=unrelated:1"))["artifacts"]]

    assert related() == []
    assert ok(server.http.post("/v1/resolve", json={"model": "unrelated:1", "target": AVX2}))["cache"] == "hit"
    assert related() == [answer["key"]]
