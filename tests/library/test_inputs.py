"""Generated inputs: what the graph says of each, and sizes that fit together. Only the CPU provider runs."""

import numpy as np
import pytest
from onnx import TensorProto, helper, shape_inference

from ep_context.compile.inputs.capture import open_on_cpu
from ep_context.compile.inputs.generation import InputGenerator, RejectedInputsError
from support import models
from support.models import constant, model, node, value, weight

INT64, BOOL = TensorProto.INT64, TensorProto.BOOL


@pytest.fixture
def cases(tmp_path):
    def generate(source):
        for position, each in enumerate(source.graph.node):
            each.name = f"n{position}"
        generator, run = InputGenerator(shape_inference.infer_shapes(source)), open_on_cpu(source, tmp_path)
        return [generator.generate(number, run, 60) for number in range(len(generator.profiles()))]

    return generate


def test_roles_come_from_the_graph_whatever_the_names(cases):
    nodes = [
        node("Cast", ["a"], ["narrow"], to=TensorProto.INT32),
        node("Gather", ["table", "narrow"], ["rows"]),
        node("Cast", ["b"], ["kept"], to=TensorProto.FLOAT),
        node("Sub", ["one", "kept"], ["hidden"]),
        node("Less", ["steps", "c"], ["within"]),
    ]
    constants = [weight("table", 500, 2), constant("one", 1, np.float32), constant("steps", range(40))]
    inputs = [value("a", ("n", "s"), INT64), value("b", ("n", "s"), INT64), value("c", ("n", 1), INT64)]
    outputs = [value("rows", None), value("hidden", None), value("within", None, BOOL)]
    feeds = [case.feed for case in cases(model(nodes, constants, inputs, outputs))]
    assert all((feed["a"].min(), feed["a"].max()) == (0, 499) and len(np.unique(feed["a"])) > 10 for feed in feeds)
    assert [np.unique(feed["b"]).tolist() for feed in feeds[:2]] == [[1], [0, 1]]
    assert all(
        feed["b"][:, 0].all() and 1 <= feed["c"].min() <= feed["c"].max() <= feed["a"].shape[1] for feed in feeds
    )
    assert {feed["a"].shape[1] % 2 for feed in feeds} == {0, 1}


def test_a_decoder_gets_a_prompt_and_a_step_with_a_head_size_that_is_left_free(cases):
    prompt, ragged, step = (case.feed for case in cases(models.attention(head=48)))
    assert [feed["past_key"].shape for feed in (prompt, ragged, step)] == [(1, 2, 0, 48), (2, 2, 12, 48), (1, 2, 5, 48)]
    assert [feed["x"].shape[1] for feed in (prompt, ragged, step)] == [7, 1, 1]
    assert [feed["attention_mask"].sum(axis=1).tolist() for feed in (prompt, ragged, step)] == [[7], [13, 9], [6]]


@pytest.mark.parametrize("name", ["first + second", "whole", None])
def test_a_size_that_is_a_sum_is_found_from_its_name_or_from_errors(cases, name):
    nodes = [node("Concat", ["a", "b"], ["joined"], axis=1), node("Add", ["joined", "c"], ["y"])]
    inputs = [value("a", ("n", "first")), value("b", ("n", "second")), value("c", ("n", name))]
    for case in cases(model(nodes, inputs=inputs, outputs=[value("y", None)])):
        assert case.feed["c"].shape[1] == case.feed["a"].shape[1] + case.feed["b"].shape[1]


def test_an_image_gets_a_size_that_the_model_can_halve(cases):
    nodes = [node("SpaceToDepth", ["x"], ["y"], blocksize=32)]
    found = cases(model(nodes, inputs=[value("x", ("n", 1, "h", "w"))], outputs=[value("y", None)]))
    assert [case.outputs["y"].shape[1] for case in found] == [1024] * 3


def test_every_branch_of_nested_ifs_is_taken(cases):
    def leaf(number):
        made = node("Constant", [], [f"c{number}"], value_float=float(number))
        return helper.make_graph([made], "leaf", [], [value(f"c{number}", [])])

    def fork(name, first):
        inner = node("If", ["inner"], [name], then_branch=leaf(first), else_branch=leaf(first + 1))
        return helper.make_graph([inner], "fork", [], [value(name, [])])

    nodes = [node("If", ["outer"], ["y"], then_branch=fork("p", 0), else_branch=fork("q", 2))]
    source = model(nodes, inputs=[value("outer", [], BOOL), value("inner", [], BOOL)], outputs=[value("y", [])])
    assert {case.outputs["y"].item() for case in cases(source)} == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("operator", "arguments", "shape"),
    [
        ("Reshape", {"sizes": [2]}, (10, 6)),
        ("Expand", {"sizes": [4]}, (2, 3, 4, 5)),
        ("Tile", {"times": [3]}, (6, 4, 15)),
        ("Pad", {"amounts": [6]}, (3, 7, 9)),
        ("ReduceSum", {"along": [1]}, (3, 1, 5)),
        ("Unsqueeze", {"at": [1]}, (3, 1, 4, 5)),
        ("Slice", {"a": [2], "b": [2], "along": [2], "by": [2]}, (2, 4, 2)),
    ],
)
def test_arguments_give_the_shape_that_the_model_declares(cases, operator, arguments, shape):
    inputs = [value("x", (3, 4, 5)), *(value(name, size, INT64) for name, size in arguments.items())]
    found = cases(model([node(operator, ["x", *arguments], ["y"])], inputs=inputs, outputs=[value("y", shape)]))
    assert {case.outputs["y"].shape for case in found} == {shape}


def test_boxes_lie_in_the_image(cases):
    nodes = [node("RoiAlign", ["x", "b", "which"], ["y"], spatial_scale=0.125)]
    inputs = [value("x", (3, 1, 20, 20)), value("b", (30, 4)), value("which", [30], INT64)]
    for case in cases(model(nodes, inputs=inputs, outputs=[value("y", None)])):
        corners = case.feed["b"]
        assert (corners[:, :2] <= corners[:, 2:]).all() and corners.min() >= 0 and 100 < corners.max() <= 160
        assert set(case.feed["which"]) == {0, 1, 2}


def test_a_model_that_accepts_nothing_says_its_first_error(cases):
    source = model([node("Gather", ["x", "far"], ["y"], axis=1)], [constant("far", 10**6)], [value("x", (1, "s"))])
    source.graph.output[0].CopyFrom(value("y", None))
    with pytest.raises(RejectedInputsError, match="out of data bounds"):
        cases(source)


def test_ids_that_start_far_from_zero_reach_their_table(cases):
    nodes = [node("Sub", ["user", "first"], ["row"]), node("Gather", ["table", "row"], ["y"])]
    source = model(
        nodes, [constant("first", 10**8), weight("table", 30, 2)], [value("user", [9], INT64)], [value("y", None)]
    )
    assert {(case.feed["user"].min(), case.feed["user"].max()) for case in cases(source)} == {(10**8, 10**8 + 29)}


def test_the_like_dimensions_of_many_layers_are_found_together(cases):
    nodes = [node("MatMul", [f"x{n}", "w"], [f"y{n}"]) for n in range(40)]
    inputs, outputs = [value(f"x{n}", (2, None)) for n in range(40)], [value(f"y{n}", None) for n in range(40)]
    for case in cases(model(nodes, [weight("w", 80, 2)], inputs, outputs)):
        assert {array.shape for array in case.feed.values()} == {(2, 80)}
