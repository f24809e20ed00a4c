"""Calibration data reaches the quantiser by every way in, and never comes out again."""

import io
import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from epcache_client import Client, Problem
from support import models
from support.agents import new_token
from support.calibration import QUANTISED, WIDE, inputs, written
from support.folders import untarred
from support.servers import AVX2, EPCACHE, epcache, epcache_json, ok, refused, sha256

FLAGS = ["--target", AVX2, "--quantize", "w8a16"]


def assert_private(data, *replies):
    secrets = [b"patient", *data.values(), *(sha256(content).encode() for content in data.values())]
    secrets += [np.load(io.BytesIO(content))["x"].tobytes()[:32] for content in data.values()]
    assert [secret[:64] for secret in secrets for reply in replies if secret in reply] == []


def assert_is_the_quantised(path, source):
    feed = models.feed(width=WIDE)
    (found,), (expected,) = (onnxruntime.InferenceSession(each).run(None, feed) for each in (path, source))
    assert 0 < np.linalg.norm(found - expected) / np.linalg.norm(expected) < 0.1


def test_every_route_leads_to_one_key(server, quantised):
    model, digests = quantised.model.read_bytes(), {name: sha256(content) for name, content in quantised.data.items()}
    build = {"model": sha256(model), "calibration": digests, **QUANTISED}
    form = [("model", ("m.onnx", model)), *(("calibration", each) for each in quantised.data.items())]
    archive = models.tar({"m.onnx": model} | {f"data/{name}": content for name, content in quantised.data.items()})
    found = [
        server.compile(None, files=form, **QUANTISED),
        server.compile(archive, calibration="data", **QUANTISED),
        ok(server.http.post("/v1/builds", json=build)),
        ok(server.http.post("/v1/matrix", json={"builds": [build]}))["results"][0],
        ok(server.http.post("/v1/resolve", json=build)),
    ]
    assert {(each["key"], each["cache"]) for each in found} == {(quantised.result.key, "hit")}
    refused(server.post(model, **QUANTISED), "invalid_request", "calibration")
    refused(server.post(None, files=form), "invalid_request", "quantize")
    refused(server.http.put("/v1/models/bare:1", json={"model": sha256(model), "quantize": "w8a8"}), "invalid_request")


def test_the_quantised_model_is_a_download_like_any_other(server, quantised, tmp_path):
    with Client(server.url) as client:
        (path,) = client.save_quantized(quantised.result, tmp_path)
        with pytest.raises(Problem, match="has not quantised"):
            client.save_quantized(quantised.result.model_copy(update={"quantised": []}), tmp_path)
    assert path == tmp_path / "m_quantized.onnx"
    assert_is_the_quantised(path, quantised.model)
    file, base = quantised.result.quantised[0], f"{quantised.result.manifest}/quantised"
    part = server.http.get(f"{base}/other.onnx", headers={"Range": "bytes=2-9"})
    assert (part.status_code, part.content) == (206, path.read_bytes()[2:10])
    ranges = server.http.post(f"/v1/chunks/{file.sha256}/ranges", params={"url": file.url}, json={"ranges": [[2, 10]]})
    assert ranges.content == part.content
    refused(server.http.get(f"{base}/other.bin"), "not_found", file.name)


def test_the_models_of_a_folder_are_saved_side_by_side(server, quantised, tmp_path):
    folder = quantised.model.parent.with_name("two")
    sources = [
        models.saved(quantised.model.read_bytes(), folder / "a.onnx"),
        models.saved(models.dense(width=WIDE), folder / "b.onnx"),
    ]
    with Client(server.url) as client:
        with pytest.raises(Problem, match=r"'b\.onnx' has no calibration data"):
            client.compile_bundle(folder, calibration=f"a.onnx:{quantised.place}", **QUANTISED)
        paths = client.save_quantized(client.compile_bundle(folder, calibration=quantised.place, **QUANTISED), tmp_path)
    assert len(list(tmp_path.glob("*.data"))) == 2
    for path, source in zip(paths, sources, strict=True):
        assert_is_the_quantised(path, source)


def test_both_commands(server, quantised, tmp_path):
    given = [*FLAGS, "--server", server.url, "-o", "out", "--calibration"]
    printed = epcache(
        "compile", quantised.model, *given, quantised.place, "--save-quantized", "own", cwd=tmp_path
    ).stdout
    assert ("(hit)" in printed, "own/m_quantized.onnx" in printed) == (True, True)
    slim = [Path(EPCACHE).with_name("epcache-client"), "pull", quantised.model, *given, quantised.archive, "--json"]
    pulled = json.loads(subprocess.check_output([*slim, "--save-quantized", "slim"], cwd=tmp_path))
    assert pulled["key"] == quantised.result.key
    for folder in ("own", "slim"):
        assert_is_the_quantised(tmp_path / folder / "m_quantized.onnx", quantised.model)


def test_a_lock_file_covers_the_data(server, quantised, tmp_path):
    matrix, data = tmp_path / "matrix.toml", shutil.copytree(quantised.place, tmp_path / "data")
    matrix.write_text(f'model = "{quantised.model}"\ntargets = "{AVX2}"\nquantize = "w8a16"\ncalibration = "data"')
    command = ["matrix", matrix, "-o", tmp_path / "out", "--server", server.url]
    assert epcache_json(*command)["results"][0]["key"] == quantised.result.key
    written(inputs(1), data)
    assert epcache_json(*command, "--locked", status=1)["code"] == "invalid_lock"


def test_nothing_that_is_served_has_the_data(server, quantised):
    with Client(server.url) as client:
        version = client.push(quantised.model.parent, "private:1", calibration=quantised.place)
        bundle = ok(server.http.post("/v1/resolve", json={"model": "private:1", **QUANTISED}))
    assert (version.calibration_files, [file.name for file in version.files]) == (len(quantised.data), ["m.onnx"])
    assert bundle["models"]["m.onnx"]["key"] == quantised.result.key
    result = quantised.result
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
    with zipfile.ZipFile(io.BytesIO(replies[-1])) as self_test:
        replies += map(self_test.read, self_test.namelist())
    assert_private(quantised.data, *replies, *untarred(server.http.get(bundle["tar"]).content).values())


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
