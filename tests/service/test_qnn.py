"""Qualcomm's NPUs: cross-compiled, and run in the vendor's emulator."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from ep_context.compile.backends.qnn.socs import SOCS
from ep_context.compile.graph.tiny_model import tiny_model
from support import models, stock
from support.models import node, value, weight
from support.qnn_blobs import demands_of
from support.servers import AVX2, epcache, epcache_json, ok, refused, sha256

pytest.importorskip("onnxruntime_qnn", reason="needs the qnn extra")

V73 = "qnn-htp-v73"
TESTS = Path(__file__).parents[1]


def assert_runs_on_qnn(source, feed, answer, *results):
    stock.assert_runs_like(
        source, feed, *results, provider=stock.QNN, options=answer["provider_options"], tolerance=0.05
    )


def test_several_partitions_load_in_both_forms(server, tmp_path):
    source = models.with_cpu_only_operator(batch=2)
    answer, embedded = server.compile(source, target=V73), server.compile(source, target=V73, embed=True)
    report = answer["report"]
    assert (report["partitions"], report["nodes_on_cpu"]) == (2, 1)
    assert (report["proof"]["verified"], report["proof"]["by"]) == ("outputs", "emulator")
    assert "/" not in json.dumps(answer["provider_options"])
    results = server.save(answer, tmp_path / "separate"), server.save(embedded, tmp_path / "embedded")
    assert_runs_on_qnn(source, models.feed(), answer, *results)


def test_a_budget_cuts_a_quantised_model_where_its_values_are_integers(server, tmp_path):
    """This SoC has no float16, so a MatMul that lost its quantisers to a cut would stay on the CPU."""
    width, rounding, nodes = 2048, ["step", "zero"], []
    weights = [models.constant("zero", 128, "u1"), models.constant("step", 0.04, "f4")]
    weights.append(models.constant("weight_step", 3e-4, "f4"))
    for n, (before, after) in enumerate([("q", "q1"), ("q1", "q2"), ("q2", "q3")]):
        weights.append(
            models.constant(f"levels{n}", (models.array(width, width) * width**0.5 * 50 + 128.5).clip(0, 255), "u1")
        )
        nodes += [
            node("DequantizeLinear", [before, *rounding], [f"in{n}"]),
            node("DequantizeLinear", [f"levels{n}", "weight_step", "zero"], [f"w{n}"]),
            node("MatMul", [f"in{n}", f"w{n}"], [f"out{n}"]),
            node("QuantizeLinear", [f"out{n}", *rounding], [after]),
        ]
    source = models.model(nodes, weights, *([value(name, (1, width), TensorProto.UINT8)] for name in ("q", "q3")))
    answer = server.compile(source, target="qnn-soc-70", memory_budget="376MiB", verify="load")
    assert (answer["report"]["partitions"], answer["report"]["nodes_on_cpu"]) == (2, 0)
    feed = {"q": (models.array(1, width) * 25 + 128).clip(0, 255).astype("u1")}
    assert_runs_on_qnn(source, feed, answer, server.save(answer, tmp_path / "result"))


def test_a_norm_whose_squares_pass_float16_stays_compiled(server, tmp_path):
    source, feed = models.plain_rms_norm(), {"x": models.feed()["x"] * 5000}
    answer = server.compile(source, target=V73, dim="batch=2", verify="load")
    assert_runs_on_qnn(source, feed, answer, server.save(answer, tmp_path / "result"))


def test_a_model_that_onnx_runtime_has_fused_is_one_partition(server, tmp_path):
    fused, shape = {"domain": "com.microsoft"}, (2, 8, 32)
    nodes = [
        node("Attention", ["x", "qkv", "qkv_bias", "lengths"], ["mixed"], num_heads=2, **fused),
        node("SkipLayerNormalization", ["mixed", "x", "scale", "shift"], ["normal"], **fused),
        node("BiasGelu", ["normal", "shift"], ["y"], **fused),
    ]
    weights = [weight("qkv", 32, 96), weight("qkv_bias", 96), weight("scale", 32), weight("shift", 32)]
    inputs = [value("x", shape), value("lengths", (2,), TensorProto.INT32)]
    source = models.model(nodes, weights, inputs, [value("y", shape)], ["com.microsoft"])
    answer = server.compile(source, target=V73, require="outputs")
    assert (answer["report"]["partitions"], answer["report"]["nodes_on_cpu"]) == (1, 0)
    feed = {"x": models.array(*shape), "lengths": np.array([8, 3], np.int32)}
    assert_runs_on_qnn(source, feed, answer, server.save(answer, tmp_path / "result"))
    # The rewrite needs no proof to find it, and leaves alone a node that the request keeps on the CPU.
    report = server.compile(source, target=V73, verify="load", cpu="BiasGelu")["report"]
    assert [each["operator"] for each in report["cpu_operators"]] == ["com.microsoft.BiasGelu"]


@pytest.mark.parametrize(
    ("target", "expected"),
    [("qnn-htp-v85", (103, 85, 4)), ("qnn-soc-SC8380XP", (60, 73, 8)), ("qnn-soc-45", (45, 73, 2))],
)
def test_a_blob_and_its_compatibility_string_ask_for_what_the_soc_has(server, tmp_path, target, expected):
    graph, data = models.split(onnx.load_from_string(tiny_model(quantised=True)))
    answer = server.compile(models.tar({"m.onnx": graph, "weights.bin": data}), target=target, verify="load")
    assert demands_of(server.http.get(answer["files"][1]["url"]).content) == expected
    soc_model, arch, vtcm_mb = expected
    assert answer["compatibility"].endswith(f":{arch}:{soc_model}:{vtcm_mb}:0")
    assert answer["compatibility"].encode() in server.http.get(answer["files"][0]["url"]).content


def test_the_table_of_socs_agrees_with_qualcomms_compiler():
    done = subprocess.run([sys.executable, "-m", "support.qnn_blobs"], cwd=TESTS, capture_output=True, check=True)
    found = json.loads(done.stdout.splitlines()[-1])
    assert found == [[soc.number, soc.arch, soc.vtcm_mb, soc.has_float16 or soc.number == 30] for soc in SOCS.values()]


def test_each_node_that_qnn_hands_back_has_its_own_reason(server):
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("Det", ["a"], ["y"]), node("Relu", ["deep"], ["z"])]
    inputs, outputs = [value("x", (2, 3, 3)), value("deep", (1,) * 7)], [value("y", (2,)), value("z", (1,) * 7)]
    report = server.compile(models.model(nodes, [weight("w", 3, 3)], inputs, outputs), target=V73, verify="load")[
        "report"
    ]
    reasons = {each["operator"]: each["reason"] for each in report["cpu_operators"]}
    assert ("`Det` are not supported" in reasons["Det"], "rank 7" in reasons["Relu"]) == (True, True), reasons
    assert report["compute_share"] == pytest.approx(54 / (54 + 18 + 1))


def test_what_qnn_cannot_do_is_refused(server):
    refused(server.post(models.dense(batch=None), target=V73), "dynamic_shape", "'x'", "shape")
    refused(server.post(models.dense(), target=V73), "dynamic_shape", "'x'", "batch")
    refused(server.post(models.dense(batch=1), target="qnn-soc-999"), "nothing_compiled", "INVALID_CONFIG")
    refused(server.post(models.dense(batch=1), target="qnn-soc-70"), "unsupported_precision", "7+ Gen 3", "Quantise")
    refused(server.post(models.dense(batch=1), target="qnn-soc-21", verify="load"), "nothing_compiled", "Quantise")
    determinant = models.model([node("Det", ["x"], ["y"])], [], [value("x", (2, 3, 3))], [value("y", (2,))])
    refused(server.post(determinant, target=V73, verify="load"), "nothing_compiled", "`Det` are not supported")
    refused(server.post(b"", target=V73, memory_budget="280MiB"), "budget_too_small", "at least 290MiB")
    refused(server.post(b"", target=V73, option="backend_path=own.so"), "option_not_allowed", "vtcm_mb")
    refused(server.post(b"", target=V73, option="vtcm_mb=../x"), "option_not_allowed")
    order = {"builds": [{"model": sha256(b""), "target": AVX2}], "share_weights": True}
    refused(server.http.post("/v1/matrix", json=order), "cannot_share")


def test_a_group_shares_one_blob(server, tmp_path):
    source = models.dense(2, width=512)
    data = source.SerializeToString()
    ok(server.http.put(f"/v1/uploads/{sha256(data)}", content=data), 201)

    def group(**more):
        builds = [{"model": sha256(data), "target": V73, "dims": {"batch": n}, **more} for n in (2, 64)]
        return ok(server.http.post("/v1/matrix", json={"builds": builds, "share_weights": True}))["results"]

    answers, embedded = group(), group(embed=True)
    alone = server.compile(source, target=V73, dim="batch=2", verify="load")

    assert answers[0]["files"][1]["sha256"] == answers[1]["files"][1]["sha256"]
    assert answers[0]["files"][1]["size"] < 1.3 * alone["files"][1]["size"]
    assert len({answer["key"] for answer in [*answers, alone]}) == 3
    assert [answer["cache"] for answer in answers + embedded] == ["miss", "miss", "hit", "hit"]
    blob = server.http.get(answers[0]["files"][1]["url"]).content
    for answer, one_file in zip(answers, embedded, strict=True):
        proof = answer["report"]["proof"]
        assert (proof["verified"], proof["by"], bool(answer["self_test"])) == ("outputs", "emulator", True)
        assert "compiled alone" in proof["notes"][-1]
        assert blob in server.http.get(one_file["files"][0]["url"]).content
    assert server.manifest(answers[0])["group"] == [answers[1]["key"]]
    # The reason for proving them apart. Once this fails, the emulator can load groups, and epcache should use it.
    case = stock.Case(server.save(answers[0], tmp_path / "result"), models.feed(2, 512))
    assert isinstance(stock.attempt([case], stock.QNN, answers[0]["provider_options"]), str)


DECLARED = """
[targets.board]
provider = "QNNExecutionProvider"
package = "onnxruntime_qnn"
options = { backend_path = "libQnnHtp.so", soc_model = 43, htp_arch = 73 }
allowed_options = ["vtcm_mb"]
precision = "f16"
static_shapes = true
runs_on = "emulator"

[targets.far-away]
provider = "QNNExecutionProvider"
package = "onnxruntime_qnn"
options = { backend_path = "libQnnHtp.so", soc_model = 43, htp_arch = 73 }
runs_on = "nothing"

[targets.absent]
provider = "NvTensorRTRTXExecutionProvider"
library = "no-such-library.so"
"""


def test_a_provider_declared_in_the_configuration(start_server, tmp_path):
    server = start_server(config=str(models.saved(DECLARED.encode(), tmp_path / "epcache.toml")))
    source = models.dense(batch=2, activation="Relu")  # a Tanh would cost a round of repairs
    answer = server.compile(source, target="board", option="vtcm_mb=4")
    assert (answer["report"]["proof"]["verified"], answer["report"]["proof"]["by"]) == ("outputs", "emulator")
    assert answer["provider_options"]["vtcm_mb"] == "4"
    assert_runs_on_qnn(source, models.feed(), answer, server.save(answer, tmp_path / "result"))
    for path in ("/lib/own", "own.so", "..\\own"):
        refused(server.post(source, target="board", option=f"vtcm_mb={path}"), "option_not_allowed")

    unproven = server.compile(source, target="far-away")["report"]["proof"]
    assert (unproven["verified"], unproven["by"]) == ("none", None)
    assert "no device" in unproven["reason"]
    assert "no-such-library.so" in epcache_json("targets", "--server", server.url)["unavailable"]["absent"]
    several = models.saved(models.with_cpu_only_operator(batch=2), tmp_path / "several.onnx")
    failure = epcache("compile", several, "--target", "board", "--embed", "--server", server.url, status=1)
    assert "cannot_embed" in failure.stderr


def test_a_missing_system_library_is_named(tmp_path):
    models.saved(b"", tmp_path / "lib" / "libatomic.so.1")
    found = epcache_json("targets", "--data-dir", tmp_path / "data", LD_LIBRARY_PATH=str(tmp_path / "lib"))
    assert "libatomic1" in found["unavailable"][V73]
    assert AVX2 in [each["name"] for each in found["targets"]]


def test_a_mask_that_is_gathered_takes_no_second_partition(server, tmp_path):
    places = np.stack(np.meshgrid(range(2), range(models.WIDTH), indexing="ij"), -1)[:, None, None]
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Cast", ["mask"], ["seen"], to=TensorProto.BOOL)]
    nodes += [node("GatherND", ["seen", "places"], ["kept"]), node("Where", ["kept", "h", "zero"], ["m"])]
    nodes += [node("MatMul", ["m", "v"], ["y"])]
    constants = [weight("w"), weight("v"), models.constant("places", places), models.constant("zero", 0, np.float32)]
    inputs = [value("x", (2, models.WIDTH)), value("mask", (2, models.WIDTH), TensorProto.INT64)]
    source = models.model(nodes, constants, inputs, [value("y", (2, 1, 2, models.WIDTH))])
    answer = server.compile(source, target=V73)
    assert (answer["report"]["partitions"], answer["report"]["nodes_on_cpu"]) == (1, 0)
    feed = models.feed() | {"mask": (models.array(2, models.WIDTH) > 0).astype(np.int64)}
    assert_runs_on_qnn(source, feed, answer, server.save(answer, tmp_path / "result"))
