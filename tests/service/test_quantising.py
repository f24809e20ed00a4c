"""A float model to a quantised artifact, as the manual has it, and the comparison with a reference."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto

from epcache_client import BatchRequest, Build, Client, Problem
from support import models, stock
from support.calibration import QUANTISED, encoder, inputs, sentence, written
from support.models import WIDTH, constant, node, value, weight
from support.servers import AVX2, EPCACHE, refused, sha256

PAGE = (Path(__file__).parents[2] / "docs/guides/quantising.md").read_text()


def outputs_of(path, feed):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(path, options).run(None, feed)[0]


def error(actual, expected):
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def calibrated(folder, feeds):
    for number, feed in enumerate(feeds):
        models.saved(models.npz(**feed), folder / "calibration" / f"{number}.npz")
    return folder / "calibration"


def test_the_manuals_command_and_other_targets_and_sizes_after_it(server, tmp_path):
    pytest.importorskip("onnxruntime_qnn", reason="needs the qnn extra")
    random = np.random.default_rng(0)
    data = calibrated(tmp_path, [sentence(random, padded=False) for _ in range(16)])
    source = models.saved(encoder(), tmp_path / "model.onnx")
    command = re.findall(r"```sh\n(.*?)```", PAGE, re.S)[0].replace("batch_size=", "batch=")
    environment = {"PATH": f"{Path(EPCACHE).parent}:{os.environ['PATH']}", "EPCACHE_SERVER": server.url}
    command = command.replace("sequence_length=128", "length=10")
    printed = subprocess.check_output(["sh", "-ec", command], cwd=tmp_path, env=environment, text=True)

    with Client(server.url) as client:
        asked = {"quantize": "w8a16", "calibration": data}
        fixed = {"dims": {"batch": 1, "length": 10}, **asked}
        result = client.compile(source, target="qnn-htp-v73", max_error=0.05, **fixed)
        integers_only = client.compile(source, target="qnn-soc-70", **fixed)
        free = client.compile(source, target=AVX2, **asked)
        with pytest.raises(Problem, match="--quantize w8a16"):
            client.compile(source, target="qnn-soc-70", dims=fixed["dims"])
    report, done = result.report, result.report.quantisation
    assert (result.cache, report.partitions, report.repairs, report.proof.held_out) == ("hit", 1, [], True)
    assert (done.compiled_inputs, done.error) == (4, done.compiled["y"].error)
    assert f"error {done.error:.2g} of at most 0.05, cosine {done.cosine:.4f}" in printed

    feed = {"ids": random.integers(1, 100, (1, 10)), "mask": np.array([[1] * 4 + [0] * 6])}
    case = stock.Case(tmp_path / "out" / result.model, feed)
    (compiled,) = stock.run([case], stock.QNN, options=result.provider_options)[0]["values"]
    assert 0.001 < error(compiled, outputs_of(source, feed)) < 0.05

    for other in (integers_only, free):
        assert [each.sha256 for each in other.quantised] == [each.sha256 for each in result.quantised]
        assert "quantize" not in [phase.name for phase in other.report.phases]
        assert (other.report.partitions, other.report.quantisation.compiled_inputs) == (1, 4)
    floats = [each.operator for each in integers_only.report.cpu_operators if "no float16" in (each.reason or "")]
    assert sorted(floats) == ["Cast", "Unsqueeze", "Where"]


def test_the_verdict_is_on_the_compiled_result(server, tmp_path):
    """The CPU provider's error is within this budget, and that of the NPU's float16 is not."""
    pytest.importorskip("onnxruntime_qnn", reason="needs the qnn extra")
    nodes = [node("Add", ["x", "b"], ["sum"]), node("Mul", ["sum", "c"], ["product"]), node("Sin", ["product"], ["y"])]
    source = models.model(nodes, [weight("b", WIDTH), weight("c", WIDTH)], [value("x", (1, WIDTH))], [value("y", None)])
    data = calibrated(tmp_path, [{"x": np.random.default_rng(n).uniform(-9, 9, (1, WIDTH))} for n in range(16)])
    with Client(server.url) as client, pytest.raises(Problem, match="once compiled, and") as raised:
        asked = {"target": "qnn-htp-v73", "quantize": "w8a16", "calibration": data, "max_error": 0.00015}
        client.compile(models.saved(source, tmp_path / "m.onnx"), **asked)
    assert (raised.value.code, raised.value.extra["error"] > 0.00015) == ("max_error_exceeded", True)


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


def test_a_fixed_input_may_have_a_free_size(server, tmp_path):
    nodes = [node("MatMul", ["x", "w"], ["m"]), node("Mul", ["m", "speed"], ["y"])]
    source = models.model(nodes, [weight("w")], [value("x"), value("speed", ("batch", 1))])
    path, data = models.saved(source, tmp_path / "m.onnx"), written(inputs(), tmp_path / "data")
    with Client(server.url) as client:
        result = client.compile(path, dims={"batch": 1}, fix={"speed": 2}, calibration=data, **QUANTISED)
        saved = client.save(result, tmp_path)
    feed = models.feed(batch=1)
    (seen,) = stock.run([stock.Case(saved, feed)])
    stock.assert_close(seen["values"], stock.reference(source, feed | {"speed": np.full((1, 1), 2, "f4")}), 0.05)
