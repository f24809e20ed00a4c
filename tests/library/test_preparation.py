"""Preparation, and the analysis that follows it, in this process: no compiler runs."""

import types

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from ep_context.compile.backends.openvino.known_faults import known_faults
from ep_context.compile.rewrites.repairs import apply_plan
from ep_context.signature import shape_of, value_types
from epcache_base.problems import ModelError
from support import models, stock
from support.models import WIDTH, constant, model, node, value, weight

INT64, ML = TensorProto.INT64, "ai.onnx.ml"


def regressor(source, result):
    return node("LinearRegressor", [source], [result], domain=ML, coefficients=[0.5] * WIDTH)


@pytest.mark.parametrize(("operator", "more"), [("Bernoulli", []), ("Dropout", ["ratio", "training"])])
def test_independent_draws_stay_independent(prepare, operator, more):
    draws = [node(operator, ["p", *more], [name]) for name in "ab"]
    nodes = [node("Sigmoid", ["x"], ["p"]), *draws, node("Sub", ["a", "b"], ["y"])]
    prepared = prepare(model(nodes, [constant("ratio", 0.5, np.float32), constant("training", True, bool)]))
    assert sum(each.op_type in ("RandomUniformLike", operator) for each in prepared.graph.node) == 2


def test_a_dropout_that_is_switched_off_is_removed(prepare):
    nodes = [node("Abs", ["x"], ["h"]), node("Dropout", ["h", "ratio", "training"], ["a"]), node("Relu", ["a"], ["y"])]
    prepared = prepare(model(nodes, [constant("ratio", 0.5, np.float32), constant("training", False, bool)]))
    assert [each.op_type for each in prepared.graph.node] == ["Abs", "Relu"]


def test_a_function_is_not_moved_to_an_operator_set_that_means_something_else(prepare):
    function = helper.make_function(
        "own", "F", ["a"], ["b"], [node("Softmax", ["a"], ["b"])], [helper.make_opsetid("", 11)]
    )
    with pytest.raises(ModelError, match="version 11"):
        prepare(model([node("F", ["x"], ["y"], domain="own")], domains=["own"], functions=[function]))


@pytest.mark.parametrize("declared", [(1, WIDTH), (4, WIDTH, 1), (4, WIDTH)])
def test_an_output_gets_the_shape_that_it_really_has(prepare, declared):
    prepared = prepare(model([node("Relu", ["x"], ["y"])], outputs=[value("y", declared)]), dims={"batch": 4})
    assert shape_of(prepared.graph.output[0].type) == [4, WIDTH]


SEQUENCE = helper.make_tensor_sequence_value_info("items", TensorProto.FLOAT, [1, WIDTH])
MAP = helper.make_value_info(
    "map", helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
)


@pytest.mark.parametrize(
    ("first", "inputs"),
    [
        (node("ConcatFromSequence", ["items"], ["rows"], axis=0), [SEQUENCE]),
        (node("DictVectorizer", ["map"], ["rows"], domain=ML, string_vocabulary=[*map(str, range(WIDTH))]), [MAP]),
        (node("Reshape", ["x", "sizes"], ["rows"]), [value("x"), value("sizes", [2], INT64)]),
    ],
    ids=["sequence", "map", "an earlier node rejects generated inputs"],
)
def test_ranks_are_observed_whatever_is_around_the_node(prepare, first, inputs):
    if first.op_type == "Reshape":  # gives the value its width, which a Reshape by an input does not
        nodes = [first, node("MatMul", ["rows", "w"], ["wide"]), regressor("wide", "score")]
    else:
        nodes = [first, regressor("rows", "score")]
    nodes += [node("Relu", ["score"], ["positive"]), node("Gather", ["positive", "far"], ["y"])]
    prepared = prepare(model(nodes, [constant("far", [99]), weight("w")], inputs, [value("y", None)], [ML]))
    assert len(shape_of(value_types(prepared.graph)["score"])) == 2
    assert list(prepared.graph.input) == inputs


def test_no_shape_is_asked_for_a_sequence(prepare):
    with pytest.raises(ModelError, match="not tensors") as refusal:
        prepare(model([node("ConcatFromSequence", ["items"], ["y"], axis=0)], inputs=[SEQUENCE]), static_shapes=True)
    assert "shape=" not in refusal.value.detail


def test_the_copy_of_a_source_with_a_long_split_runs(prepare, tmp_path):
    parts = [f"part{n}" for n in range(600)]
    nodes = [node("Split", ["x", "sizes"], parts, axis=1), node("Sub", [parts[0], parts[-1]], ["y"])]
    source = model(nodes, [constant("sizes", [1] * 600)], [value("x", (2, 600))], [value("y", (2, 1))])
    prepare(source)
    feed = models.feed(width=600)
    stock.assert_close(stock.reference(tmp_path / "source.onnx", feed), stock.reference(source, feed))


def test_only_integers_that_may_be_large_are_known_faults(prepare, tmp_path):
    def branch(operator):
        return helper.make_graph(
            [
                node("Abs", ["ids"], [f"{operator}_in"]),
                node(operator, [f"{operator}_in", "two"], [f"{operator}_mid"]),
                node("Cast", [f"{operator}_mid"], [operator], to=TensorProto.FLOAT),
            ],
            operator,
            [],
            [value(operator, ["n"])],
        )

    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Div", ["shape", "two"], ["half_shape"]),
        node("ArgMax", ["x"], ["best"], axis=1),
        node("Mod", ["best", "two"], ["parity"]),
        node("Slice", ["x", "start", "no_limit"], ["rest"]),
        node("CumSum", ["ids", "zero"], ["positions"]),
        node("Gather", ["w", "positions"], ["embedded"]),
        node("Gather", ["large_table", "best"], ["looked_up"]),
        node("If", ["flag"], ["divided"], then_branch=branch("Div"), else_branch=branch("Add")),
    ]
    constants = [constant("two", 2), constant("zero", 0), constant("start", [1]), constant("no_limit", [2**63 - 1])]
    constants += [weight("w"), constant("large_table", [*range(1000), 2**40])]
    inputs = [value("x"), value("ids", ["n"], INT64), value("flag", [], TensorProto.BOOL)]
    outputs = [value(name, None, INT64) for name in ("half_shape", "parity", "looked_up")]
    outputs += [value(name, None) for name in ("rest", "embedded", "divided")]
    prepared = prepare(model(nodes, constants, inputs, outputs))
    assert {prepared.graph.node[index].output[0] for index in known_faults(prepared, tmp_path)} == {
        "looked_up",
        "divided",
    }


def test_of_a_real_voice_only_the_draws_are_planned_for_the_cpu(prepare, tmp_path):
    source = models.from_hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    prepared = prepare(source.read_bytes())
    backend = types.SimpleNamespace(updates_caches_in_place=True, has_floats=True)
    on_cpu = apply_plan(prepared, {"cpu": [], "repairs": []}, backend, known_faults(prepared, tmp_path))
    assert [each.op_type for each in prepared.graph.node if each.output[0] in on_cpu] == ["RandomNormalLike"] * 2


@pytest.mark.parametrize("declared", [(1, 1, 4, 4), None])
def test_the_cpu_decides_a_shape_that_inference_gets_wrong(prepare, declared):
    pool = node("AveragePool", ["x"], ["small"], kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4, ceil_mode=1)
    nodes = [pool, node("Shape", ["small"], ["sizes"]), node("Expand", ["small", "sizes"], ["y"])]
    source, feed = model(nodes, [], [value("x", (1, 1, 7, 7))], [value("y", declared)]), {"x": models.array(1, 1, 7, 7)}
    assert shape_of(onnx.shape_inference.infer_shapes(source).graph.value_info[0].type) == [1, 1, 5, 5]
    prepared = prepare(source)
    assert shape_of(prepared.graph.output[0].type) == [1, 1, 4, 4]
    assert stock.reference(prepared, feed)[0].shape == (1, 1, 4, 4)


def test_a_reshaped_weight_is_the_same_bytes_under_another_shape(prepare):
    nodes = [
        node("Reshape", ["w", "flat"], ["rows"]),
        node("Gather", ["rows", "ids"], ["e"]),
        node("MatMul", ["x", "w"], ["y"]),
    ]
    inputs, outputs = [value("x"), value("ids", [3], INT64)], [value("y"), value("e", None)]
    graph = prepare(model(nodes, [weight("w"), constant("flat", [-1, 4])], inputs, outputs)).graph
    weights = {each.name: each for each in graph.initializer}
    assert sorted(each.op_type for each in graph.node) == ["Gather", "MatMul"]
    assert (sorted(weights), weights["rows"].dims) == (["rows", "w"], [WIDTH * WIDTH // 4, 4])
    assert weights["rows"].external_data == weights["w"].external_data != []


@pytest.mark.parametrize(
    ("names", "kept"),
    [
        (["Relu"], {"a", "y"}),
        (["last"], {"y"}),
        (["a"], {"a"}),
        (["block"], {"inner", "b"}),
        (["own.F"], {"inner", "b"}),
    ],
)
def test_names_for_the_cpu_mean_the_nodes_of_the_source(prepare, names, kept):
    body = [node("Sin", ["p"], ["inner"]), node("Cos", ["inner"], ["q"])]
    function = helper.make_function("own", "F", ["p"], ["q"], body, [helper.make_opsetid("", 18)])
    nodes = [
        node("Relu", ["x"], ["a"]),
        node("F", ["a"], ["b"], "block", domain="own"),
        node("Relu", ["b"], ["y"], "last"),
    ]
    prepare(model(nodes, domains=["own"], functions=[function]), cpu=names)
    assert set(prepare.result["cpu"]) == kept


def test_a_constant_of_one_branch_may_have_the_name_of_a_value_of_the_other(prepare):
    two = node("Constant", [], ["same"], value=constant("two", 2, np.float32))
    bodies = {"then_branch": [two], "else_branch": [node("Abs", ["x"], ["same"])]}
    branches = {
        side: helper.make_graph([*nodes, node("Mul", ["x", "same"], [side])], side, [], [value(side)])
        for side, nodes in bodies.items()
    }
    source = model([node("If", ["flag"], ["y"], **branches)], inputs=[value("x"), value("flag", [], TensorProto.BOOL)])
    prepared = prepare(source)
    for flag in (False, True):
        feed = models.feed() | {"flag": np.array(flag)}
        np.testing.assert_array_equal(stock.reference(prepared, feed), stock.reference(source, feed))


def decoder(cache=("batch", 3, "past", 64)):
    caches = [value(f"past_key_values.{layer}.{part}", cache) for layer in range(30) for part in ("key", "value")]
    inputs = [value("x", ("batch", "new")), value("mask", ("batch", "past + new")), *caches]
    return model([node("Relu", ["x"], ["y"])], inputs=inputs, outputs=[value("y", ("batch", "new"))])


@pytest.mark.parametrize(
    ("source", "asked", "wanted"),
    [
        (decoder(), {}, ": --dim batch=N --dim new=N --dim past=N (dim"),
        (decoder(), {"dims": {"batch": 1, "new": 1}}, "Not fixed: past in 'past_key_values.*.key', "),
        (decoder((None, 3, None, 64)), {}, "--dim 'past + new=N' --shape past_key_values.0.key=Nx3xNx64"),
        (decoder(), {"dims": {"bach": 1}}, "Its dimensions are 'batch', 'new', 'past', 'past + new'."),
        (decoder(), {"shapes": {"z": [1]}}, "'mask', 'past_key_values.*.key', 'past_key_values.*.value'."),
    ],
)
def test_a_message_about_many_inputs_is_short_and_has_the_way_out(prepare, source, asked, wanted):
    with pytest.raises(ModelError) as raised:
        prepare(source, static_shapes=True, **asked)
    assert wanted in raised.value.detail
    assert len(raised.value.detail) < 500


def test_a_target_with_fixed_shapes_needs_no_size_for_a_sum(prepare):
    prepared = prepare(decoder(), static_shapes=True, dims={"batch": 1, "new": 2, "past": 7})
    assert shape_of(prepared.graph.input[1].type) == [1, 9]


def test_an_invalid_node_with_many_inputs_gets_a_short_message(prepare):
    source = decoder()
    source.graph.node[0].input.extend(each.name for each in source.graph.input)
    with pytest.raises(ModelError, match=r"Relu.*input size 63") as raised:
        prepare(source)
    assert len(raised.value.detail) < 300
