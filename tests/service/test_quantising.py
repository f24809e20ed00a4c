"""The manual's recipe for an NPU, and the comparison with a float model."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto

from epcache_client import BatchRequest, Build, Client, Problem
from support import models, stock
from support.models import WIDTH, constant, node, value, weight
from support.servers import AVX2, EPCACHE, refused, sha256

PAGE = (Path(__file__).parents[2] / "docs" / "quantising.md").read_text()


def outputs_of(path, feed):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(path, options).run(None, feed)[0]


def error(actual, expected):
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def masked_layer():
    """It has what the recipe must deal with: a mask of the lowest float, a LayerNormalization and free sizes.

    Its two positive scalars are quantised to the same integer.
    """
    nodes = [
        node("MatMul", ["x", "w"], ["product"]),
        node("Add", ["product", "bias"], ["projected"]),
        node("Sub", ["one", "mask"], ["hidden"]),
        node("Mul", ["hidden", "lowest"], ["penalty"]),
        node("Add", ["projected", "penalty"], ["scores"]),
        node("Softmax", ["scores"], ["shares"]),
        node("Mul", ["shares", "gain"], ["scaled"]),
        node("Add", ["scaled", "x"], ["sum"]),
        node("LayerNormalization", ["sum", "gamma", "beta"], ["y"]),
    ]
    scalars = {"one": 1, "gain": 30, "lowest": np.finfo(np.float32).min}
    weights = [weight("w"), *(weight(name, WIDTH) for name in ("bias", "gamma", "beta"))]
    weights += [constant(name, number, np.float32) for name, number in scalars.items()]
    return models.model(nodes, weights, [value("x"), value("mask")])


def test_the_recipe(server, tmp_path):
    pytest.importorskip("onnxruntime_qnn", reason="needs the qnn extra")
    random = np.random.default_rng(0)
    feeds = [
        {"x": random.standard_normal((4, WIDTH), np.float32), "mask": (random.random((4, WIDTH)) < 0.8).astype("f")}
        for _ in range(33)
    ]
    for number, feed in enumerate(feeds):
        models.saved(models.npz(**feed), tmp_path / ("calibration" if number else "samples") / f"{number}.npz")
    models.saved(masked_layer(), tmp_path / "float.onnx")
    (recipe,), (command,) = (re.findall(rf"```{language}\n(.*?)```", PAGE, re.S) for language in ("python", "sh"))
    subprocess.run([sys.executable, "-c", recipe], cwd=tmp_path, check=True)
    environment = {"PATH": f"{Path(EPCACHE).parent}:{os.environ['PATH']}", "EPCACHE_SERVER": server.url}
    printed = subprocess.check_output(["sh", "-ec", command], cwd=tmp_path, env=environment, text=True)

    with Client(server.url) as client:
        given = {"samples": tmp_path / "samples" / "0.npz", "reference": tmp_path / "float.onnx"}
        result = client.compile(tmp_path / "quantised.onnx", target="qnn-htp-v73", **given)
    report = result.report
    assert (result.cache, report.partitions, report.repairs) == ("hit", 1, [])
    assert {each.operator for each in report.cpu_operators} <= {"QuantizeLinear", "DequantizeLinear"}
    assert (report.latency, "emulator" in report.no_latency) == (None, True)

    case = stock.Case(tmp_path / "out" / result.model, feeds[0])
    (compiled,) = stock.run([case], stock.QNN, options=result.provider_options)[0]["values"]
    floats, quantised = (outputs_of(tmp_path / name, feeds[0]) for name in ("float.onnx", "quantised.onnx"))
    pairs = {"quantising": (quantised, floats), "compiling": (compiled, quantised), "total": (compiled, floats)}
    expected = {name: error(*pair) for name, pair in pairs.items()}
    assert report.reference.outputs["y"].model_dump() == pytest.approx(expected, rel=0.01)
    assert 0 < expected["total"] < 0.05
    assert f"on sample inputs: quantising {report.reference.outputs['y'].quantising:.2g}, compiling" in printed


def scaled(source, factor):
    """The same model, whose output is `factor` times as large."""
    copy = onnx.ModelProto.FromString(source.SerializeToString())
    copy.graph.node[-1].output[0] = "unscaled"
    copy.graph.node.append(node("Mul", ["unscaled", "factor"], ["y"]))
    copy.graph.initializer.append(constant("factor", factor, np.float32))
    return copy


def form(source, *reference):
    parts = [("model", ("m.onnx", source.SerializeToString())), *(("reference", part) for part in reference)]
    return {"body": None, "files": parts}


def test_a_reference_is_compared_with_a_cached_artifact_for_the_request_that_names_it(server):
    source = models.dense()
    first = server.compile(**form(source))
    graph, data = models.split(scaled(source, 2))
    with_reference = form(source, ("m.onnx", graph), ("weights.bin", data))
    compared = server.compile(**with_reference)

    assert (compared["key"], compared["cache"], compared["files"]) == (first["key"], "hit", first["files"])
    errors = compared["report"]["reference"]["outputs"]["y"]
    assert errors == pytest.approx({"quantising": 0.5, "compiling": 0, "total": 0.5}, abs=1e-4)
    assert server.post(**with_reference, wait=False).status_code == 200
    assert server.compile(source)["report"]["reference"] is None
    assert len(server.manifest(first)["proofs"]) == 1


def test_a_reference_that_is_of_no_use_is_refused(server, tmp_path):
    source = models.dense()
    other = models.model(
        [node("Cast", ["x"], ["z"], to=TensorProto.FLOAT)], [], [value("x", (1, 3))], [value("z", (1, 3))]
    )
    refused(
        server.post(**form(source, ("f.onnx", other.SerializeToString()))),
        "invalid_request",
        "its input 'x' is float[1,3] and not float[batch,48]",
        "only the model has the output 'y'",
        "only the reference has the output 'z'",
    )
    graph, _ = models.split(source)
    refused(server.post(**form(source, ("f.onnx", graph))), "missing_weights", "The reference", "weights.bin")
    refused(server.post(**form(source, ("f.onnx", graph), ("g.onnx", graph))), "ambiguous_model", "The reference")
    refused(server.post(**form(source, ("f.onnx", graph)), verify="load"), "invalid_request", "verify=load")
    with Client(server.url) as client, pytest.raises(Problem, match=r"absent\.onnx does not exist"):
        client.compile(models.saved(source, tmp_path / "m.onnx"), reference=tmp_path / "absent.onnx", target=AVX2)


def test_quantising_is_measured_for_a_model_that_shares_its_blob(server, tmp_path):
    pytest.importorskip("onnxruntime_qnn", reason="needs the qnn extra")
    source = models.dense()
    paths = [
        models.saved(each, tmp_path / f"{n}.onnx")
        for n, each in enumerate([source, scaled(source, 2), scaled(source, 4)])
    ]
    files = {sha256(path.read_bytes()): path for path in paths}
    model, *references = files
    with Client(server.url) as client:
        for reference, cache, expected in zip(references, ["miss", "hit"], [0.5, 0.75], strict=True):
            both = {"model": model, "target": "qnn-htp-v73"}
            builds = [
                Build(**both, dims={"batch": 1}, reference={"model": reference}),
                Build(**both, dims={"batch": 2}),
            ]
            named, other = client.build(BatchRequest(builds=builds, share_weights=True), files)
            assert (named.cache, named.report.proof.verified, other.report.reference) == (cache, "outputs", None)
            found = named.report.reference.outputs["y"]
            assert (found.quantising, found.total) == pytest.approx((expected, expected), abs=0.01)
