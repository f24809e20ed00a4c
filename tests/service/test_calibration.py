"""Calibration data reaches the quantiser by every way in, and never comes out again."""

import json
import shutil
import subprocess
import types
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from epcache_client import Client, Problem
from support import models
from support.agents import new_token
from support.application import Application
from support.calibration import inputs, written
from support.folders import untarred
from support.servers import AVX2, EPCACHE, epcache, epcache_json, ok, refused, sha256

QUANTISED = {"target": AVX2, "quantize": "w8a16"}
FLAGS = ["--target", AVX2, "--quantize", "w8a16"]


@pytest.fixture(scope="module")
def built(server, tmp_path_factory):
    """One model, quantised once. Every other way to ask for the same must be a hit."""
    folder, data = tmp_path_factory.mktemp("quantised") / "model", inputs()
    model = models.saved(models.dense(), folder / "m.onnx")
    archive = models.saved(models.zipped(data), folder.parent / "data.zip")
    written(data | {"labels.csv": b"patient-0,ill"}, folder / "data")
    with Client(server.url) as client:
        result = client.compile(model, calibration=archive, **QUANTISED)
    return types.SimpleNamespace(model=model, data=data, archive=archive, place=folder / "data", result=result)


def assert_private(data, *replies):
    secrets = [b"patient", *data.values(), *(sha256(content).encode() for content in data.values())]
    assert [secret[:64] for secret in secrets for reply in replies if secret in reply] == []


def assert_is_the_quantised(path, source):
    feed = models.feed()
    (found,), (expected,) = (onnxruntime.InferenceSession(each).run(None, feed) for each in (path, source))
    assert 0 < np.linalg.norm(found - expected) / np.linalg.norm(expected) < 0.1


def test_every_route_leads_to_one_key(server, built):
    model, digests = built.model.read_bytes(), {name: sha256(content) for name, content in built.data.items()}
    build = {"model": sha256(model), "calibration": digests, **QUANTISED}
    form = [("model", ("m.onnx", model)), *(("calibration", each) for each in built.data.items())]
    archive = models.tar({"m.onnx": model} | {f"data/{name}": content for name, content in built.data.items()})
    found = [
        server.compile(None, files=form, **QUANTISED),
        server.compile(archive, calibration="data", **QUANTISED),
        ok(server.http.post("/v1/builds", json=build)),
        ok(server.http.post("/v1/matrix", json={"builds": [build]}))["results"][0],
        ok(server.http.post("/v1/resolve", json=build)),
    ]
    assert {(each["key"], each["cache"]) for each in found} == {(built.result.key, "hit")}
    refused(server.post(model, **QUANTISED), "invalid_request", "calibration")
    refused(server.post(None, files=form), "invalid_request", "quantize")
    refused(server.http.put("/v1/models/bare:1", json={"model": sha256(model), "quantize": "w8a8"}), "invalid_request")


def test_the_quantised_model_is_a_download_like_any_other(server, built, tmp_path):
    with Client(server.url) as client:
        (path,) = client.save_quantized(built.result, tmp_path)
        with pytest.raises(Problem, match="has not quantised"):
            client.save_quantized(built.result.model_copy(update={"quantised": []}), tmp_path)
    assert path == tmp_path / "m_quantized.onnx"
    assert_is_the_quantised(path, built.model)
    file, base = built.result.quantised[0], f"{built.result.manifest}/quantised"
    part = server.http.get(f"{base}/other.onnx", headers={"Range": "bytes=2-9"})
    assert (part.status_code, part.content) == (206, path.read_bytes()[2:10])
    ranges = server.http.post(f"/v1/chunks/{file.sha256}/ranges", params={"url": file.url}, json={"ranges": [[2, 10]]})
    assert ranges.content == part.content
    refused(server.http.get(f"{base}/other.bin"), "not_found", file.name)


def test_both_commands(server, built, tmp_path):
    given = [*FLAGS, "--server", server.url, "-o", "out", "--calibration"]
    printed = epcache("compile", built.model, *given, built.place, "--save-quantized", "own", cwd=tmp_path).stdout
    assert ("(hit)" in printed, "own/m_quantized.onnx" in printed) == (True, True)
    slim = [Path(EPCACHE).with_name("epcache-client"), "pull", built.model, *given, built.archive, "--json"]
    pulled = json.loads(subprocess.check_output([*slim, "--save-quantized", "slim"], cwd=tmp_path))
    assert pulled["key"] == built.result.key
    for folder in ("own", "slim"):
        assert_is_the_quantised(tmp_path / folder / "m_quantized.onnx", built.model)


def test_a_lock_file_covers_the_data(server, built, tmp_path):
    matrix, data = tmp_path / "matrix.toml", shutil.copytree(built.place, tmp_path / "data")
    matrix.write_text(f'model = "{built.model}"\ntargets = "{AVX2}"\nquantize = "w8a16"\ncalibration = "data"')
    command = ["matrix", matrix, "-o", tmp_path / "out", "--server", server.url]
    assert epcache_json(*command)["results"][0]["key"] == built.result.key
    written(inputs(1), data)
    assert epcache_json(*command, "--locked", status=1)["code"] == "invalid_lock"


def test_nothing_that_is_served_has_the_data(server, built):
    with Client(server.url) as client:
        version = client.push(built.model.parent, "private:1", calibration=built.place)
        bundle = ok(server.http.post("/v1/resolve", json={"model": "private:1", **QUANTISED}))
    assert (version.calibration_files, [file.name for file in version.files]) == (len(built.data), ["m.onnx"])
    assert bundle["models"]["m.onnx"]["key"] == built.result.key
    result = built.result
    job = next(
        each
        for each in ok(server.http.get("/v1/jobs"))["jobs"]
        if each["result"] and each["result"]["key"] == result.key
    )
    addresses = [
        bundle["url"],
        "/v1/models/private:1",
        result.manifest,
        job["url"],
        f"{job['url']}/events",
        f"{job['url']}/log",
    ]
    addresses += [file.url for file in (*result.files, *result.quantised, result.self_test)]
    replies = [server.http.get(each).raise_for_status().content for each in addresses]
    assert_private(built.data, *replies, *untarred(server.http.get(bundle["tar"]).content).values())


def test_a_read_token_can_do_nothing_with_a_digest(start_server, tmp_path):
    server, data = start_server(), inputs(1)
    model = models.saved(models.dense(), tmp_path / "m.onnx")
    with Client(server.url) as client:
        version = client.push(model, "m:1", calibration=written(data, tmp_path / "data"))
    digest, own = sha256(*data.values()), version.source.model
    assert server.blob(digest).exists()
    server.http.headers["Authorization"] = f"Bearer {new_token(server.data, 'read')}"
    source = f"/v1/sources/{digest}?model=m:1"
    refused(server.http.get(source), "not_found")
    for url in (source, version.files[0].url):
        ranges = server.http.post(f"/v1/chunks/{digest}/ranges", params={"url": url}, json={"ranges": [[0, 9]]})
        refused(ranges, "not_found")
    folder = {"folder": {"m.onnx": own, "loot.bin": digest}, "target": AVX2}
    tested = {"model": own, "samples": {"a.npz": digest}, "self_test_samples": True, "target": AVX2}
    for response in (
        server.http.get(f"/v1/uploads/{digest}"),
        server.http.post("/v1/bundles", json=folder),
        server.http.post("/v1/resolve", json=folder),
        server.http.post("/v1/builds", json=tested),
        server.http.put("/v1/models/loot:1", json={"model": digest}),
    ):
        refused(response, "forbidden")
    assert_private(data, server.http.get("/v1/models").raise_for_status().content)


def test_a_session(server, built, tmp_path):
    feed, data = models.feed(), shutil.copy(built.archive, tmp_path)
    asked = {"quantize": "w8a16", "calibration": data, "cache_dir": tmp_path / "cache"}
    with Application() as app:
        alone = app.session(built.model, feed, **asked)
        assert (alone["key"], "this is the float source" in alone["detail"]) == (None, True)
        starts = [app.session(built.model, feed, server=server.url, **asked) for _ in range(2)]
        assert [(each["origin"], each["key"]) for each in starts] == [
            (each, built.result.key) for each in ("server", "cache")
        ]
        assert "data.zip" not in str(starts[1]["opened"])
        folder = app.session(
            built.model.parent, feed, server=server.url, is_bundle=True, **asked | {"calibration": built.place}
        )
        assert (folder["origin"], Path(folder["path"], "data").exists()) == ("server", False)
        assert app.session(built.model, feed, **asked | {"calibration": None})["raised"] == "invalid_request"
        Path(data).unlink()
        assert app.session(built.model, feed, server=server.url, **asked)["raised"] == "not_found"
