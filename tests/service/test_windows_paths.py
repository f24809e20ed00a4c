"""Each way into the server refuses a path that is unsafe on Windows, and what a release stored with one still opens."""

import pytest

from epcache.store.index.records import JobRecord, StoredBuild
from epcache_client import Client, Problem, Publication, ResolveRequest
from support import models
from support.disproofs import cache_in
from support.folders import tree
from support.models import tar, zipped
from support.servers import AVX2, Server, epcache_json, ok, refused, sha256

SOURCE = models.dense()
GOOD = SOURCE.SerializeToString()
QUICK = {"target": AVX2, "verify": "load"}


@pytest.mark.parametrize("paths", [["D:w.bin"], ["sub/NUL.txt"], ["w.bin", "W.bin"]], ids=str)
def test_every_route_refuses(server, paths):
    files, digests = {"m.onnx": GOOD} | dict.fromkeys(paths, b"x"), dict.fromkeys(paths, sha256(b"x"))
    model, folder = {"model": sha256(GOOD), "files": digests}, {"folder": {"m.onnx": sha256(GOOD)} | digests}
    http = server.http
    for response in (
        server.post(tar(files)),
        server.post(zipped(files)),
        server.post(None, files=[("files", each) for each in files.items()]),
        http.post("/v1/builds", json=model),
        http.post("/v1/matrix", json={"builds": [model]}),
        http.post("/v1/bundles", content=tar(files)),
        http.post("/v1/bundles", json=folder),
        *(http.put("/v1/models/unsafe:1", json=body) for body in (model, folder)),
        *(http.post("/v1/resolve", json=body | QUICK) for body in (model, folder)),
    ):
        refused(response, "unsafe_path", "Windows", "Rename")


def test_so_is_a_location_and_the_name_of_a_result(server, tmp_path):
    graph, data = models.split(SOURCE, "D:sub/w.bin")
    refused(server.post(None, files={"model": ("m.onnx", graph), "files": ("w.bin", data)}), "unsafe_path", "'D:sub'")
    refused(server.post(GOOD, name="D:m"), "unsafe_path", "'D:m.onnx'")
    refused(server.http.get(f"/v1/artifacts/{'0' * 64}/tar", params={"name": "nul"}), "unsafe_path", "device")

    models.saved(data, tmp_path / "D:sub" / "w.bin")
    path = models.saved(graph, tmp_path / "m.onnx")
    assert epcache_json("compile", path, "--data-dir", tmp_path / "data", status=1)["code"] == "unsafe_path"
    with Client(server.url) as client, pytest.raises(Problem, match="drive"):
        client.compile(path)


def test_junk_and_what_is_omitted_are_still_skipped(server):
    files = {
        "m.onnx": GOOD,
        "m.onnx:Zone.Identifier": b"x",
        "__MACOSX/aux": b"x",
        ".git/refs/A": b"",
        ".git/refs/a": b"",
    }
    key = server.compile(tar(files), **QUICK)["key"]
    assert ok(server.post(None, files=[("files", each) for each in list(files.items())[:2]], **QUICK))["key"] == key
    bundle = ok(server.http.post("/v1/bundles", content=zipped(files | {"aux/x": b""}), params=QUICK | {"omit": "aux"}))
    assert [file["name"] for file in bundle["files"] if not file["name"].endswith((".bin", ".self-test.zip"))] == [
        "epcache.json",
        "m.onnx",
    ]


def test_what_a_release_stored_with_such_a_path_still_opens(tmp_path):
    graph, data = models.split(SOURCE, "D:w.bin")
    source = {"model": sha256(graph), "files": {"D:w.bin": sha256(data)}}
    with Server(tmp_path / "server") as server, Client(server.url) as client, cache_in(server.data) as cache:
        for content in (graph, data):
            ok(server.http.put(f"/v1/uploads/{sha256(content)}", content=content), 201)
        # Past the routes' checks, which earlier releases lacked.
        cache.models.publish("old", "1", Publication(**source))
        record = JobRecord(builds=[StoredBuild(**source, options=QUICK | {"name": "a:b.onnx"})])
        with cache.store.database.write() as connection:
            job_id = cache.jobs.add(connection, record, "identity", {}, None)
            cache.jobs.finish(connection, job_id, Problem("cancelled", "The job was cancelled."))
        assert [(each.files, each.name) for each in client.job(job_id).order.builds] == [(source["files"], "a:b.onnx")]
        (version,) = client.models()
        assert client.save(client.resolve(ResolveRequest(model="old:1", **QUICK)), tmp_path / "out").exists()
        with pytest.raises(Problem, match="drive"):
            client.save(version, tmp_path / "source")
        assert tree(tmp_path / "source") == {}
        client.delete_model("old:1")
        assert list(client.models()) == []
