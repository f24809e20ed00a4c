"""Preparation, and the analysis that follows it, in this process: no compiler runs."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from ep_context.compile.backends.openvino.known_faults import known_faults
from ep_context.compile.prepare import pipeline
from ep_context.errors import ModelError
from ep_context.signature import shape_of, value_types
from support import models, stock
from support.models import WIDTH, constant, model, node, value, weight

INT64, ML = TensorProto.INT64, "ai.onnx.ml"


@pytest.fixture
def prepare(tmp_path):
    def run(source, **request):
        models.saved(source, tmp_path / "upload")
        defaults = {"files": {}, "samples": {}, "dims": {}, "shapes": {}, "cpu": [], "static_shapes": False}
        run.result = pipeline.run(
            {"folder": str(tmp_path), "model": "upload", "max_graph_bytes": 1 << 26, **defaults, **request}
        )
        return onnx.load(tmp_path / "prepared.onnx", load_external_data=False)

    return run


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
