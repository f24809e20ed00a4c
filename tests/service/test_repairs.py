"""Nodes that the real compilers get wrong are found and repaired, and the stock runtime judges the result."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from support import models, stock
from support.disproofs import check_copy
from support.models import FAR_BELOW_ZERO, WIDTH, constant, model, node, npz, small_variances, value, weight
from support.servers import epcache, ok, refused

INT32, INT64, UINT8, BOOL = TensorProto.INT32, TensorProto.INT64, TensorProto.UINT8, TensorProto.BOOL
QNN = {"target": "qnn-htp-v73"}


def repairs(answer):
    return {each["node"]: each["action"] for each in answer["report"]["repairs"]}


def phases(answer):
    return [phase["name"] for phase in answer["report"]["phases"]]


def with_samples(source, **arrays):
    return {"body": None, "files": {"model": ("m.onnx", source.SerializeToString()), "in": ("in.npz", npz(**arrays))}}


def run_in_stock(server, answer, folder, *feeds):
    result = server.save(answer, folder)
    seen = stock.run(
        [stock.Case(result, feed) for feed in feeds], answer["provider"], options=answer["provider_options"]
    )
    return [facts["values"] for facts in seen]


def test_nodes_that_a_whole_model_hides_are_found_alone(server, tmp_path):
    window = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
    nodes = [
        node("LessOrEqual", ["created", "expires"], ["valid"], name="expiry"),
        node("ReduceMin", ["counts"], ["fewest"], name="least"),
        node("Add", ["frame", "frame"], ["doubled"], name="wraps"),
        node("MaxPool", ["image"], ["pooled"], name="pool", **window),
        node("ReduceMean", ["pooled"], ["level"]),
        node("Gather", ["table", "ids"], ["rows"]),
        node("Shape", ["rows"], ["shape"]),
        node("Mul", ["shape", "shape"], ["squares"]),
    ]
    feed = {
        "created": np.array([1_800_000_001, 1_800_000_003]),
        "expires": np.array([1_800_000_002, 1_800_000_002]),
        "counts": np.array([40_000_003, 40_000_001], np.int32),
        "frame": np.array([200, 7], np.uint8),
        "image": models.array(1, 2, 9, 9),
        "ids": np.array([WIDTH - 1, 2]),
    }
    inputs = [value(name, each.shape, helper.np_dtype_to_tensor_dtype(each.dtype)) for name, each in feed.items()]
    inputs[4:] = [value("image", (1, 2, "h", "w")), value("ids", ["n"], INT64)]
    kinds = {"valid": BOOL, "fewest": INT32, "doubled": UINT8, "squares": INT64, "level": 1, "rows": 1}
    source = model(nodes, [weight("table")], inputs, [value(name, None, kind) for name, kind in kinds.items()])

    answer = server.compile(source)

    assert repairs(answer) == dict.fromkeys(("expiry", "least", "wraps", "pool"), "kept_on_cpu")
    assert all("is wrong" in each["error"] for each in answer["report"]["repairs"])
    assert (answer["report"]["nodes_on_cpu"], phases(answer)) == (4, ["prepare", "screen", "compile", "prove"])
    (found,), expected = run_in_stock(server, answer, tmp_path / "result", feed), stock.reference(source, feed)
    for actual, wanted in zip(found[:4], expected, strict=False):
        np.testing.assert_array_equal(actual, wanted, strict=True)
    stock.assert_close(found[4:], expected[4:])


def test_no_name_size_or_threshold_hides_a_node(server):
    body = helper.make_graph(
        [node("Identity", ["go"], ["again"]), node("ReduceMax", ["sizes"], ["largest"])],
        "body",
        [value("turn", [], INT64), value("go", [], BOOL)],
        [value("again", [], BOOL), value("largest", [1], INT32)],
    )
    nodes = [
        node("Less", ["file_length", "limit"], ["fits"], name="by name"),
        node("Cast", ["since"], ["is_set"], to=BOOL),
        node("GreaterOrEqual", ["since", "limit"], ["late"], name="by another use"),
        node("Loop", ["twice", ""], ["maxima"], name="in a loop", body=body),
        node(
            "MaxPool", ["image"], ["pooled"], "by size", kernel_shape=[3, 3], strides=[3, 3], pads=[1] * 4, ceil_mode=1
        ),
        node("Greater", ["scores", "high"], ["found"]),
        node("Compress", ["boxes", "found"], ["kept"], axis=0),
        node("PRelu", ["kept", "slopes"], ["y"], name="by a threshold"),
    ]
    inputs = [value(name, [3], INT64) for name in ("file_length", "since", "limit")] + [value("sizes", [3], INT32)]
    inputs += [value("image", (1, 1, "h", "w")), value("scores", [6]), value("boxes", (6, 4, 4))]
    kinds = {"fits": BOOL, "is_set": BOOL, "late": BOOL, "maxima": INT32, "pooled": 1, "y": 1}
    constants = [constant("twice", 2), constant("high", 50, np.float32), weight("slopes", 4)]
    answer = server.compile(model(nodes, constants, inputs, [value(name, None, kind) for name, kind in kinds.items()]))
    assert repairs(answer).keys() >= {"by name", "by another use", "in a loop", "by size", "by a threshold"}
    proof = answer["report"]["proof"]
    assert "y" not in proof["errors"] and "'y'" in proof["reason"]


def test_one_wrong_integer_in_the_samples_is_a_fault(server):
    nodes = [node("Greater", ["position_ids", "edge"], ["y"], name="compare")]
    shape = (1, 5000)
    source = model(
        nodes, [constant("edge", 20_000_000)], [value("position_ids", shape, INT64)], [value("y", shape, BOOL)]
    )
    source.MergeFrom(model([node("Relu", ["x"], ["z"])], outputs=[value("z")]))
    del source.opset_import[1:]
    ids = np.append(np.arange(4999), 20_000_001)[None]
    assert repairs(server.compile(source)) == {}
    assert repairs(server.compile(**with_samples(source, position_ids=ids, **models.feed()))) == {
        "compare": "kept_on_cpu"
    }


def test_the_weights_of_one_model_do_not_condemn_another(server):
    pytest.importorskip("onnxruntime_qnn", reason="needs the qnn extra")
    extreme, sound = models.dense(width=20, batch=3), models.dense(width=20, batch=3)
    extreme.graph.initializer[0].CopyFrom(constant("w0", np.diag([3e5] * 20), np.float32))
    assert (repairs(server.compile(extreme, **QNN)), repairs(server.compile(sound, **QNN))) == (
        {"m0": "kept_on_cpu"},
        {},
    )


def test_attention_is_rewritten_and_sound_kinds_are_remembered(server, tmp_path):
    source = models.attention()
    answer = server.compile(source, require="outputs")
    assert (repairs(answer), answer["report"]["nodes_on_cpu"]) == ({"y": "rewritten"}, 0)
    prompt, *steps = answer["report"]["proof"]["cases"][:3]
    assert "empty cache" in prompt["description"] and all("decoding step" in each["description"] for each in steps)
    assert prompt["inputs"]["past_key"] == "float[1,2,0,32]"
    feeds = [models.attention_feed(0, 9, [9]), models.attention_feed(20, 1, [21, 4])]
    for found, feed in zip(run_in_stock(server, answer, tmp_path / "result", *feeds), feeds, strict=True):
        stock.assert_close(found, stock.reference(source, feed))

    other_weights = server.finished(job := server.submit(models.attention()))
    assert repairs(other_weights["result"]) == {"y": "rewritten"}
    # The attention failed before, and the layer before it has other weights.
    assert "Ran 2 new trials" in server.http.get(f"{job['url']}/log").text


def test_samples_disprove_an_artifact_and_its_repair_takes_its_place(server, tmp_path):
    source = small_variances(layers=3)
    first = server.compile(source)
    assert (first["report"]["proof"]["verified"], repairs(first)) == ("outputs", {})

    repaired = server.compile(**with_samples(source, **FAR_BELOW_ZERO))

    assert (repaired["key"], repaired["cache"], repaired["miss_reason"]) == (
        first["key"],
        "miss",
        "The cached result was disproved.",
    )
    assert repairs(repaired) == {f"soft{n}": "kept_on_cpu" for n in range(3)}
    (disproof,) = server.manifest(repaired)["disproofs"][:1]
    assert "in.npz" in disproof["detail"] and "NaN" in disproof["detail"]
    refused(check_copy(server, first), "disproved", status=410)
    for query in ({}, {"verify": "load"}):
        assert ok(server.post(source, wait=False, name=repaired["model"], **query))["files"] == repaired["files"]
    (found,) = run_in_stock(server, repaired, tmp_path / "result", FAR_BELOW_ZERO)
    stock.assert_close(found, stock.reference(source, FAR_BELOW_ZERO))

    assert server.http.delete(f"/v1/artifacts/{first['key']}").is_success
    assert repairs(server.compile(source, verify="load")) == repairs(repaired)


def test_an_artifact_that_was_only_loaded_is_disproved_by_a_node_alone(server):
    nodes = [node("MatMul", ["x", "w"], ["y"]), node("Equal", ["a", "b"], ["same"], name="equal")]
    inputs = [value("x"), value("a", [3], INT32), value("b", [3], INT32)]
    source = model(nodes, [weight("w")], inputs, [value("y"), value("same", [3], BOOL)])
    loaded, compared = server.compile(source, verify="load"), server.compile(source)
    assert (repairs(loaded), repairs(compared)) == ({}, {"equal": "kept_on_cpu"})
    refused(check_copy(server, loaded), "disproved", "'equal'", status=410)


def test_a_large_tolerance_is_its_callers_own_risk(server):
    nodes = [node("Mul", ["x", "scale"], ["scaled"]), node("Cast", ["scaled"], ["y"], name="cast", to=INT64)]
    source = model(nodes, [weight("scale", WIDTH)], outputs=[value("y", kind=INT64)])
    huge = {"x": np.full((1, WIDTH), 1e13, np.float32)}
    lax = server.compile(**with_samples(source, **huge), tolerance=2)
    assert (repairs(lax), lax["report"]["proof"]["errors"]) == ({}, {"y": 1})
    assert repairs(server.compile(source)) == {"cast": "kept_on_cpu"}


def test_a_model_with_nothing_right_is_refused_with_the_node(server):
    source = model(
        [node("Sub", ["a", "b"], ["y"], name="minus")],
        [],
        [value(n, [4], UINT8) for n in "ab"],
        [value("y", [4], UINT8)],
    )
    refused(server.post(source), "nothing_compiled", "'minus'", "is wrong")


# The preparation would wait a minute for the loop.
SHORT_PATIENCE = """
import os, sys
def shorten():
    if capture := sys.modules.get("ep_context.compile.inputs.capture"):
        capture._LOOP_SECONDS = 1
os.register_at_fork(after_in_child=shorten)
"""


def test_a_source_that_never_ends_costs_only_the_proof(start_server, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SHORT_PATIENCE)
    body = helper.make_graph(
        [node("Identity", ["go"], ["again"]), node("Neg", ["s"], ["next"])],
        "body",
        [value("turn", [], INT64), value("go", [], BOOL), value("s")],
        [value("again", [], BOOL), value("next")],
    )
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Loop", ["", "true", "h"], ["y"], body=body)]
    source = model(nodes, [weight("w"), constant("true", True, bool)])
    server = start_server(proof_timeout=5, PYTHONPATH=str(tmp_path))
    proof = server.compile(source)["report"]["proof"]
    assert (proof["verified"], "the source did not finish" in proof["reason"]) == ("load", True)
    assert any("generated inputs" in each for each in proof["left_out"])
    refused(server.post(source, require="outputs"), "unproven", "did not finish")


def test_qnn_keeps_a_wrong_node_and_an_overflow_on_the_cpu(server, tmp_path):
    pytest.importorskip("onnxruntime_qnn", reason="needs the qnn extra")
    nodes = [
        node("Pad", ["x", "amounts"], ["padded"], name="pad", mode="edge"),
        node("Neg", ["padded"], ["y"]),
        node("Mul", ["loud", "loud"], ["energy"], name="square"),
        node("Log", ["energy"], ["level"], name="log"),
    ]
    inputs, outputs = [value("x", (1, 2, 400)), value("loud", (1, 8))], [value("y", None), value("level", None)]
    source = model(nodes, [constant("amounts", [0, 0, 1, 0, 0, 1])], inputs, outputs)
    feed = {"x": models.array(1, 2, 400), "loud": np.linspace(5000, 30000, 8, dtype=np.float32)[None]}
    answer = server.compile(**with_samples(source, **feed), **QNN)
    assert repairs(answer) == dict.fromkeys(("pad", "square", "log"), "kept_on_cpu")
    assert phases(answer).count("compile") == 2
    (found,) = run_in_stock(server, answer, tmp_path / "result", feed)
    stock.assert_close(found, stock.reference(source, feed), 1e-3)


# No real compiler is known to crash on a node every time, so this ends the step as it hands that node over.
CRASH_ON_A_NODE = """
import os, pathlib, signal
write = pathlib.Path.write_bytes
def write_or_crash(path, data):
    if path.name == "partition.onnx" and b"the fatal one" in data:
        os.kill(os.getpid(), signal.SIGSEGV)
    return write(path, data)
pathlib.Path.write_bytes = write_or_crash
"""


def test_a_node_that_crashes_the_compiler_costs_only_itself(start_server, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(CRASH_ON_A_NODE)
    server = start_server(PYTHONPATH=str(tmp_path))
    for verify, searches in (("load", 1), ("outputs", 0)):
        source = models.dense(4)
        source.graph.node.insert(5, node("Abs", ["m2"], ["size"], name="the fatal one"))
        source.graph.node[6].input[0] = "size"
        answer = server.compile(source, verify=verify)
        (repair,) = answer["report"]["repairs"]
        assert (repair["node"], repair["error"]) == ("the fatal one", "the process crashes (Segmentation fault)")
        assert (phases(answer).count("search"), answer["report"]["partitions"]) == (searches, 2)
    stock.assert_runs_like(source, models.feed(), server.save(answer, tmp_path / "result"))


@pytest.mark.parametrize("query", [{}, QNN], ids=["openvino", "qnn"])
def test_nodes_that_the_request_names_stay_on_the_cpu(server, tmp_path, query):
    source = models.dense(3, batch=2)
    source.graph.node[2].name = "second layer"
    answer = server.compile(source, cpu=["second layer", "Tanh", "Conv"], verify="load", **query)
    left = {each["operator"]: each["count"] for each in answer["report"]["cpu_operators"]}
    assert (left, answer["report"]["partitions"]) == ({"Tanh": 3, "MatMul": 1}, 2)
    (found,) = run_in_stock(server, answer, tmp_path / "result", models.feed())
    stock.assert_close(found, stock.reference(source, models.feed()), 0.01)


def test_the_command_shows_repairs_and_what_was_tried(server, tmp_path):
    path = models.saved(models.attention(), tmp_path / "m.onnx")
    how = ["--server", server.url, "--target", "openvino-cpu-avx2", "-o", tmp_path / "out"]
    printed = " ".join(epcache("compile", path, *how).stdout.split())
    assert "GroupQueryAttention 'y', rewritten" in printed and "attention_mask int64[1,7] of 1" in printed
    assert "Did you mean 'Softmax'?" in epcache("compile", path, *how, "--cpu", "SoftMax", status=1).stderr
