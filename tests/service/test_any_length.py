"""One model with buckets, through each way in, and then in QNN's emulator at any length."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

from epcache_client import Client
from support import models, stock
from support.folders import untarred
from support.padded_models import encoder, text
from support.servers import AVX2, epcache, epcache_json, refused, sha256

pytest.importorskip("onnxruntime_qnn", reason="needs the qnn extra")

V73 = "qnn-htp-v73"
SIZES = {"dims": {"batch": 1}, "buckets": {"length": [4, 8]}}
FLAGS = ("--dim", "batch=1", "--buckets", "length=4,8", "--target", V73)
QUERY = {"dim": "batch=1", "buckets": "length=4,8", "target": V73}
FEEDS = [text(1, length) for length in (1, 4, 6, 11)]
MATRIX = f"""
model = "m.onnx"
targets = ["{V73}"]
dims = {{ batch = 1 }}
buckets = {{ length = [4, 8] }}
builds.shared = {{}}
builds.apart = {{ share_weights = false }}
"""


def application(*cases, feeds=FEEDS):
    script = Path(__file__).parents[1] / "support" / "bucket_application.py"
    given = json.dumps([cases, feeds], default=lambda each: each.tolist() if hasattr(each, "tolist") else str(each))
    done = subprocess.run([sys.executable, "-P", script], input=given, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_each_way_in_gives_the_same_bundle_which_runs_any_length(server, tmp_path):
    source, place = encoder(), ("--server", server.url)
    path = models.saved(source, tmp_path / "m.onnx")
    shared = epcache_json("compile", path, *FLAGS, "-o", tmp_path / "shared", *place)
    graphs = list(shared["models"].values())
    assert list(shared["models"]) == ["model.4.onnx", "model.8.onnx"]
    assert graphs[0]["files"][1]["sha256"] == graphs[1]["files"][1]["sha256"]
    assert [(each["report"]["proof"]["verified"], bool(each["self_test"])) for each in graphs] == [
        ("outputs", True)
    ] * 2
    assert (tmp_path / "shared" / "model.onnx").read_bytes() == path.read_bytes()
    tar = server.post(source, headers={"Accept": "application/x-tar"}, **QUERY)
    assert untarred(tar.content)["epcache.json"] == (tmp_path / "shared" / "epcache.json").read_bytes()

    apart = server.compile(source, share_weights=False, **QUERY)
    matrix = models.saved(MATRIX.encode(), tmp_path / "matrix.toml")
    built = epcache_json("matrix", matrix, "-o", tmp_path, *place)["bundles"]
    assert [(each["key"], each["cache"]) for each in built] == [(shared["key"], "hit"), (apart["key"], "hit")]
    with Client(server.url) as client:
        assert client.compile_bundle(path, target=V73, **SIZES).key == shared["key"]
        client.push(path, "bucketed:1", **SIZES)
    sidecar = ("sidecar", "--once", "bucketed:1", "--target", V73, "-o", tmp_path / "side")
    assert epcache_json(*sidecar, *place)["models"]["bucketed"]["placed"]["key"] == apart["key"]

    own = {"target": V73, "cache_dir": tmp_path / "cache", "server": server.url}
    *seen, on_cpu, in_emulator, manual = application(
        ("session", path, own | SIZES),
        ("session", "bucketed:1", own),
        ("session", path, own | SIZES | {"server": None}),
        ("open_model", tmp_path / "side" / "bucketed" / "model.onnx", {}),
        ("session", path, own | SIZES | {"server": None, "cache_dir": tmp_path / "empty"}),
        ("open_model", tmp_path / "shared" / "model.onnx", {}),
        ("json", tmp_path / V73 / "apart", {}),
    )
    origins = [[origin, "outputs", None] for origin in ("server", "server", "cache")]
    assert [each.get("origin") for each in seen] == [*origins, None]
    assert [(each["provider"], each["shape"]) for each in seen] == [(stock.QNN, ["batch", "length"])] * 4
    assert on_cpu["origin"][0] in ("source", "cpu")
    assert (in_emulator["raised"], "--no-share-weights" in in_emulator["detail"]) == ("load_failed", True)
    plain = ort.InferenceSession(source.SerializeToString())
    for facts in (*seen, on_cpu, manual):
        for feed, values in zip(FEEDS, facts["values"], strict=False):
            for found, wanted in zip(values, plain.run(None, feed), strict=True):
                np.testing.assert_allclose(np.array(found, "f4"), wanted, atol=2e-3, strict=True)
                # Float16 shows that a graph has run, and its absence that the source has.
                is_source = feed is FEEDS[-1] or facts is on_cpu
                assert np.allclose(found, wanted, atol=1e-7, rtol=0) == is_source


def test_quantised_graphs_keep_to_the_budget_on_padded_inputs(server, tmp_path):
    """No calibration input has any padding, and this mask's is not zero."""
    source = encoder("inverted")
    feeds = [each | {"mask": each["mask"] == 0} for each in (text(1, 1 + n % 5 * 2, n) for n in range(63))]
    (tmp_path / "data").mkdir()
    for number, feed in enumerate(feeds[:-2]):
        np.savez(tmp_path / "data" / f"{number}.npz", **feed)
    how = ("--quantize", "w8a16", "--calibration", tmp_path / "data", "--no-share-weights", "--server", server.url)
    how += ("--save-quantized", tmp_path / "quantised")
    found = epcache_json("compile", models.saved(source, tmp_path / "m.onnx"), *FLAGS, *how, "-o", tmp_path / "out")
    short, long = found["models"].values()
    assert short["quantised"][0]["sha256"] == long["quantised"][0]["sha256"]
    assert len([*tmp_path.glob("quantised/*.onnx")]) == 1
    assert min(each["report"]["quantisation"]["compiled_inputs"] for each in (short, long)) >= 2
    [facts] = application(("open_model", tmp_path / "out" / "model.onnx", {}), feeds=feeds[-2:])
    for feed, values in zip(feeds[-2:], facts["values"], strict=True):
        stock.assert_close([np.array(each, "f4") for each in values], stock.reference(source, feed), 0.05)


def test_a_target_with_free_shapes_gets_one_graph(server):
    found = server.compile(encoder(pooled="mean"), buckets="length=4,8", verify="load")
    assert (found["kind"], list(found["models"]), found["buckets"]) == ("bundle", ["model.onnx"], {})


def test_refusals(server, tmp_path):
    source = encoder(pooled="mean")
    refused(server.post(source, **QUERY), "cannot_pad", "mean over the length", "'pooled'")
    refused(server.post(source, share_weights=True), "invalid_request", "share_weights")
    refused(server.post(source, name="a", **QUERY), "invalid_request", "Drop the name")
    build = {"model": sha256(source.SerializeToString()), "target": AVX2, **SIZES}
    refused(server.http.post("/v1/builds", json=build), "invalid_request", "the result is a bundle")
    path = models.saved(source, tmp_path / "m.onnx")
    assert "Drop the name" in epcache("compile", path, *FLAGS, "--name", "a", "--server", server.url, status=1).stderr
