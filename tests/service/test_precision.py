"""Models that a fixed tolerance on noise misjudges, with default options. The stock runtime judges the results."""

import numpy as np
import pytest
from onnx import TensorProto

from support import models, stock
from support.models import constant, model, node, npz, value, weight
from support.servers import refused

INT64, FLOAT = TensorProto.INT64, TensorProto.FLOAT
QNN = {"target": "qnn-htp-v73"}
pytest.importorskip("onnxruntime_qnn", reason="needs the qnn extra")


def number(name, values):
    return constant(name, values, np.float32)


def beside_a_layer(nodes, constants, inputs, outputs, **how):
    """The layer always compiles, so a refusal is never right."""
    nodes = [*nodes, node("MatMul", ["side", "side_weights"], ["side_result"])]
    inputs, outputs = [*inputs, value("side", (1, 8))], [*outputs, value("side_result", (1, 8))]
    return model(nodes, [*constants, weight("side_weights", 8, 8)], inputs, outputs, **how)


def repaired(answer):
    return {each["output"]: each["action"] for each in answer["report"]["repairs"]}


@pytest.fixture
def compiled_right(server, tmp_path_factory):
    def check(source, *feeds, tolerance=0.02, **query):
        answer, feeds = server.compile(source, **query), [{**each, "side": models.array(1, 8)} for each in feeds]
        result = server.save(answer, tmp_path_factory.mktemp("saved") / "result")
        seen = stock.run(
            [stock.Case(result, each) for each in feeds], answer["provider"], options=answer["provider_options"]
        )
        for facts, feed in zip(seen, feeds, strict=True):
            stock.assert_close(facts["values"], stock.reference(source, feed), tolerance)
        return answer

    return check


def time_embedding():
    nodes = [
        node("Cast", ["step"], ["time"], to=FLOAT),
        node("Mul", ["time", "rates"], ["angle"]),
        node("Cos", ["angle"], ["wave"]),
    ]
    nodes.append(node("MatMul", ["wave", "w"], ["y"]))
    constants = [number("rates", np.geomspace(1, 1e-3, 12)), weight("w", 12, 6)]
    return beside_a_layer(nodes, constants, [value("step", (3, 1), INT64)], [value("y", (3, 6))])


def test_late_steps_keep_their_angles_unless_a_range_rules_them_out(compiled_right):
    source = time_embedding()
    answer = compiled_right(source, {"step": np.array([[5], [2051], [9999]])}, **QNN)
    assert (repaired(answer).keys(), answer["report"]["partitions"]) == ({"time", "angle", "wave"}, 1)
    early = compiled_right(source, {"step": np.array([[0], [3], [7]])}, range="step=0:7", **QNN)
    assert early["report"]["nodes_on_cpu"] == 0


def test_an_index_that_is_returned_as_a_float_stays_exact(compiled_right):
    nodes = [node("ArgMax", ["scores"], ["best"], axis=1), node("Cast", ["best"], ["label"], to=FLOAT)]
    nodes += [node("ReduceMax", ["scores", "columns"], ["top"]), node("Concat", ["label", "top"], ["y"], axis=1)]
    source = beside_a_layer(nodes, [constant("columns", [1])], [value("scores", (1, 5000))], [value("y", (1, 2))])
    answer = compiled_right(source, {"scores": np.eye(1, 5000, 4999, np.float32)}, **QNN)
    assert repaired(answer).keys() >= {"label", "y"} and "top" not in repaired(answer)


def test_only_the_nodes_around_a_constant_that_underflows_stay_on_the_cpu(compiled_right):
    nodes = [
        node("MatMul", ["x", "w"], ["h"]),
        node("Tanh", ["h"], ["t"]),
        node("ReduceL2", ["t", "columns"], ["length"]),
    ]
    nodes += [node("Add", ["length", "tiny"], ["safe"]), node("Log", ["safe"], ["y"])]
    constants = [weight("w", 8, 8), constant("columns", [1]), number("tiny", 1e-12)]
    source = beside_a_layer(nodes, constants, [value("x", (40, 8))], [value("y", (40, 1))])
    answer = compiled_right(source, {"x": models.array(40, 8) * (np.arange(40) < 30)[:, None]}, **QNN)
    assert {"safe", "y"} <= repaired(answer).keys() <= {"length", "safe", "y"}
    assert "float16 cannot hold" in answer["report"]["repairs"][-1]["error"]
    assert "search" not in [phase["name"] for phase in answer["report"]["phases"]]


def test_exponentials_far_below_zero_are_rewritten_and_a_guard_stays_compiled(compiled_right):
    nodes = [
        node("MatMul", ["x", "w"], ["h"]),
        node("ReduceMax", ["h", "last"], ["top"]),
        node("Sub", ["h", "top"], ["gap"]),
    ]
    nodes += [node("Exp", ["gap"], ["e"]), node("Softmax", ["h"], ["p"]), node("IsNaN", ["p"], ["lost"])]
    nodes.append(node("Where", ["lost", "e", "p"], ["y"]))
    shape = (4, 16)
    source = beside_a_layer(
        nodes,
        [weight("w", 16, 16), constant("last", [-1])],
        [value("x", shape)],
        [value("e", shape), value("y", shape)],
    )
    answer = compiled_right(source, {"x": np.eye(*shape, dtype=np.float32) * 400}, tolerance=0.05, **QNN)
    assert (repaired(answer), answer["report"]["nodes_on_cpu"]) == ({"e": "rewritten"}, 0)


def test_a_small_miscompile_of_fused_nodes_is_found_in_every_layer(compiled_right):
    nodes, constants = [], [number("cold", -3)]
    for n in range(2):
        nodes += [node("Mul", [f"h{n}", "cold"], [f"m{n}"]), node("Softmax", [f"m{n}"], [f"p{n}"])]
        nodes += [node("MatMul", [f"p{n}", f"w{n}"], [f"d{n}"]), node("Add", [f"h{n}", f"d{n}"], [f"h{n + 1}"])]
        constants.append(number(f"w{n}", models.array(16, 16) / 4))
    source = beside_a_layer(nodes, constants, [value("h0", (8, 16))], [value("h2", (8, 16))])
    answer = compiled_right(source, {"h0": models.array(8, 16) * 3}, tolerance=0.01, **QNN)
    assert repaired(answer).keys() == {"p0", "p1"}
    assert [phase["name"] for phase in answer["report"]["phases"]].count("search") <= 1


def test_the_tolerance_follows_the_expected_error(server):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Add", ["h", "far"], ["up"]), node("Sub", ["up", "far"], ["y"])]
    for far, least, most in ((0, 0.02, 0.02), (40, 0.03, 0.04)):
        source = model(nodes, [weight("w"), number("far", far + models.array(models.WIDTH))])
        samples = {"model": ("m.onnx", source.SerializeToString()), "in": ("in.npz", npz(x=models.array(4, 48) * 2))}
        proof = server.compile(None, files=samples, dim="batch=4", **QNN)["report"]["proof"]
        assert proof["errors"]["y"] < 3 * proof["expected_errors"]["y"]
        assert least <= proof["tolerance"] == proof["tolerances"]["y"] <= most


def test_an_activation_that_is_coarse_when_fused_is_kept_apart_and_compiled(compiled_right):
    layers = models.dense(4, batch=4).graph
    source = beside_a_layer(layers.node, layers.initializer, layers.input, layers.output)
    answer = compiled_right(source, {"x": models.array(4, models.WIDTH) / 5}, tolerance=0.05, **QNN)
    assert (set(repaired(answer).values()), answer["report"]["nodes_on_cpu"]) == ({"rewritten"}, 0)


def test_near_ties_are_no_fault(server):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Add", ["h", "level"], ["scores"])]
    nodes += [node("ArgMax", ["scores"], ["best"], axis=1, keepdims=0), node("Gather", ["table", "best"], ["y"])]
    constants = [number("w", models.array(8, 32) / 100), number("level", 3), weight("table", 32, 4)]
    answer = server.compile(model(nodes, constants, [value("x", (64, 8))], [value("y", (64, 4))]), **QNN)
    proof = answer["report"]["proof"]
    assert repaired(answer).keys() <= {"best"} and proof["verified"] == "outputs"
    assert any("near ties" in note for note in proof["notes"])


def test_a_threshold_that_is_missed_by_far_is_no_near_tie(compiled_right):
    nodes = [node("Where", ["mask", "x", "hidden"], ["masked"]), node("ReduceMax", ["masked", "last"], ["top"])]
    nodes += [node("Equal", ["top", "hidden"], ["is_blind"]), node("Where", ["is_blind", "one", "x"], ["y"])]
    shape, constants = (2, 4, 6), [number("hidden", -np.inf), number("one", 1), constant("last", [-1])]
    inputs = [value("x", shape), value("mask", shape, TensorProto.BOOL)]
    source = beside_a_layer(nodes, constants, inputs, [value("y", shape)])
    compiled_right(source, {"x": models.array(*shape), "mask": np.arange(48).reshape(shape) > 11}, **QNN)


@pytest.mark.parametrize("query", [{}, QNN], ids=["openvino", "qnn"])
def test_scores_near_zero_are_judged_by_the_values_before_them(server, query):
    nodes = [
        node("MatMul", ["x", "w"], ["h"]),
        node("Add", ["h", "prior"], ["logits"]),
        node("Sigmoid", ["logits"], ["y"]),
    ]
    answer = server.compile(model(nodes, [weight("w"), number("prior", -18)]), dim="batch=4", **query)
    (note,) = answer["report"]["proof"]["notes"]
    assert (repaired(answer), answer["report"]["proof"]["verified"]) == ({}, "outputs")
    assert "near zero" in note and "'logits'" in note


def test_sizes_at_which_a_quotient_is_whole_or_a_coordinate_ties(compiled_right):
    nodes = [node("Shape", ["sound"], ["length"], start=1), node("Cast", ["length"], ["samples"], to=FLOAT)]
    nodes += [node("Div", ["samples", "hop"], ["hops"]), node("Floor", ["hops"], ["frames"])]
    nodes += [
        node("Resize", ["image", "", "", "fixed"], ["resized"]),
        node("Resize", ["image", "", "twice"], ["doubled"]),
    ]
    constants = [number("hop", 41), constant("fixed", [1, 1, 2, 19]), number("twice", [1, 1, 2, 2])]
    inputs = [value("sound", (1, "n")), value("image", (1, 1, 2, "width"))]
    outputs = [value("frames", [1]), value("resized", (1, 1, 2, 19)), value("doubled", [None] * 4)]
    feeds = [{"sound": models.array(1, 41 * n), "image": models.array(1, 1, 2, 14 * n)} for n in (1, 2)]
    answer = compiled_right(beside_a_layer(nodes, constants, inputs, outputs), *feeds, tolerance=1e-4)
    assert repaired(answer).keys() == {"samples", "hops", "frames", "resized"}


def test_a_normalisation_of_an_odd_width_stays_compiled(compiled_right):
    nodes, shape = [node("LayerNormalization", ["x", "scale"], ["y"])], (1, "n", 30)
    source = beside_a_layer(nodes, [weight("scale", 30)], [value("x", shape)], [value("y", shape)])
    assert compiled_right(source, {"x": models.array(1, 5, 30)}, tolerance=1e-4)["report"]["nodes_on_cpu"] == 0


def test_only_the_transform_before_an_angle_stays_on_the_cpu(server):
    nodes = [node("STFT", ["x", "hop", "window"], ["bins"])]
    nodes += [node("Gather", ["bins", part], [f"{part}_part"], axis=3) for part in ("real", "imaginary")]
    nodes += [node("Div", ["imaginary_part", "real_part"], ["tangent"]), node("Atan", ["tangent"], ["y"])]
    constants = [constant("hop", 5), number("window", np.hanning(20)), constant("real", 0), constant("imaginary", 1)]
    source = model(nodes, constants, [value("x", ("batch", "length"))], [value("y", ("batch", "frames", 11))])
    (left,) = server.compile(source, verify="load")["report"]["cpu_operators"]
    assert (left["operator"], left["count"], "sign of zero" in left["reason"]) == ("STFT", 1, True)


def test_samples_replace_generated_inputs_after_a_refusal(server):
    nodes = [node("MatMul", ["x", "loud"], ["h"]), node("MatMul", ["h", "soft"], ["y"])]
    constants = [number("loud", 1e4 + models.array(16, 16) * 1e4), number("soft", models.array(16, 16) / 100)]
    source = model(nodes, constants, [value("x", (2, 16))], [value("y", (2, 16))])
    refused(server.post(source, **QNN), "nothing_compiled", "float16 cannot hold", "(samples)")

    files = {"model": ("m.onnx", source.SerializeToString()), "in": ("in.npz", npz(x=models.array(2, 16) / 100))}
    answer = server.compile(None, files=files, **QNN)

    assert repaired(answer) == {}
    assert [case["description"] for case in answer["report"]["proof"]["cases"]] == ["the sample inputs 'in.npz'"]


def test_a_mean_of_products_keeps_its_sign(compiled_right):
    nodes = [node("Mul", ["a", "b"], ["products"]), node("ReduceMean", ["products", "last"], ["mean"])]
    nodes.append(node("Neg", ["mean"], ["y"]))
    source = beside_a_layer(nodes, [constant("last", [-1])], [value(n, (9, "n")) for n in "ab"], [value("y", (9, 1))])
    compiled_right(source, {"a": models.array(9, 5), "b": models.array(9, 5)}, tolerance=1e-4, verify="load")


def test_a_lone_score_near_zero_is_no_fault_of_its_node(compiled_right):
    nodes = [
        node("MatMul", ["x", "w"], ["logit"]),
        node("Neg", ["logit"], ["minus"]),
        node("Sigmoid", ["minus"], ["y"]),
    ]
    source = beside_a_layer(nodes, [number("w", models.array(16, 1) * 6)], [value("x", (1, 16))], [value("y", (1, 1))])
    assert repaired(compiled_right(source, {"x": models.array(1, 16) / 10}, **QNN)) == {}


def test_a_coarse_sigmoid_is_spelled_out_where_scores_suffer(server):
    nodes = [node("Sub", ["x", "eight"], ["low"]), node("Sigmoid", ["low"], ["gate"])]
    nodes += [node("Mul", ["low", "gate"], ["silu"]), node("MatMul", ["silu", "w"], ["summed"])]
    nodes += [node("Sub", ["summed", "bias"], ["logits"]), node("Sigmoid", ["logits"], ["y"])]
    constants = [number("eight", 8), number("bias", 16), number("w", models.array(64, 32) * 64)]
    source = beside_a_layer(nodes, constants, [value("x", (16, 64))], [value("y", (16, 32))])
    answer = server.compile(source, **QNN)
    assert (repaired(answer)["gate"], answer["report"]["nodes_on_cpu"]) == ("rewritten", 0)
    assert "coarse" in answer["report"]["repairs"][0]["error"]


@pytest.mark.parametrize(("operator", "opset"), [("Erf", 18), ("Gelu", 20)])
def test_a_coarse_gelu_is_spelled_out_where_few_units_are_on(compiled_right, operator, opset):
    """As in a trained transformer, most inputs of the activation are well below zero."""
    gelu = [node("Gelu", ["low"], ["active"])]
    if operator == "Erf":
        gelu = [node("Div", ["low", "root"], ["scaled"]), node("Erf", ["scaled"], ["erf"])]
        gelu += [node("Add", ["erf", "one"], ["gate"]), node("Mul", ["low", "gate"], ["twice"])]
        gelu += [node("Mul", ["twice", "half"], ["active"])]
    nodes = [node("MatMul", ["x", "up"], ["wide"]), node("Add", ["wide", "bias"], ["low"]), *gelu]
    nodes += [node("MatMul", ["active", "down"], ["y"])]
    constants = [number("up", models.array(16, 256) / 4), number("bias", [-2.6] * 256), weight("down", 256, 16)]
    constants += [number("root", 2**0.5), number("one", 1), number("half", 0.5)] if operator == "Erf" else []
    source = beside_a_layer(nodes, constants, [value("x", (8, 16))], [value("y", (8, 16))], opset=opset)
    report = compiled_right(source, {"x": models.array(8, 16)}, **QNN)["report"]
    assert [(each["operator"], each["action"]) for each in report["repairs"]] == [(operator, "rewritten")]
    assert (report["partitions"], report["nodes_on_cpu"]) == (1, 0)
