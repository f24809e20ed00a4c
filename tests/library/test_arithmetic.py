"""The estimate of a model's arithmetic."""

import pytest
from onnx import TensorProto, helper, shape_inference

from ep_context.compile.graph.arithmetic import NOMINAL_SIZE, Arithmetic, Work, total
from support import models
from support.models import constant, node, value, weight

MS = {"domain": "com.microsoft"}


def operations(nodes, inputs, weights=(), output=None):
    source = models.model(nodes, weights, inputs, [value("y", output)], ["com.microsoft"], opset=23)
    return total(Arithmetic(shape_inference.infer_shapes(source)).work).operations


@pytest.mark.parametrize(
    ("operator", "shapes", "attributes", "expected"),
    [
        ("MatMul", [(2, 3, 5), (5, 7)], {}, 2 * 3 * 5 * 7),
        ("MatMul", [(3, 5), (2, 5, 7)], {}, 2 * 3 * 5 * 7),
        ("MatMul", [(3, 5), (5,)], {}, 3 * 5),
        ("Gemm", [(5, 3), (7, 5)], {"transA": 1, "transB": 1}, 3 * 5 * 7),
        ("QLinearMatMul", [(3, 5), (), (), (5, 7), (), (), (), ()], {}, 3 * 5 * 7),
        ("MatMulNBits", [(3, 64), (7, 2, 16), (14,)], {"K": 64, "N": 7, **MS}, 3 * 64 * 7),
        ("Conv", [(1, 4, 9, 9), (6, 2, 3, 3)], {"group": 2, "strides": [2, 2]}, 4 * 4 * 6 * 2 * 9),
        ("ConvTranspose", [(1, 4, 5), (4, 6, 3)], {"strides": [2]}, 5 * 4 * 6 * 3),
        ("Einsum", [(2, 3, 5), (2, 5, 7)], {"equation": "...ij, ...jk -> ...ik"}, 2 * 3 * 5 * 7),
        ("LSTM", [(9, 2, 5), (1, 12, 5), (1, 12, 3)], {"hidden_size": 3}, 9 * 2 * 12 * (5 + 3)),
        ("Attention", [(1, 2, 3, 8), (1, 2, 5, 8), (1, 2, 5, 8)], {}, 2 * 2 * 3 * 8 * 5),
        ("Attention", [(1, 3, 8), (8, 24)], {"num_heads": 2, **MS}, 3 * 8 * 24 + 2 * 3 * 8 * 3),
        ("Add", [(3, 1), (1, 5)], {}, 15),
        ("ReduceSum", [(3, 5)], {}, 15),
        ("Transpose", [(3, 5)], {}, 0),
        ("Concat", [(3, 5), (3, 5)], {"axis": 0}, 0),
        ("Relu", [("batch", "length", None)], {}, NOMINAL_SIZE**2),
        ("Relu", [("?", 3, "?")], {}, 3 * NOMINAL_SIZE),
    ],
)
def test_one_node(operator, shapes, attributes, expected):
    inputs = [value(f"x{number}", shape) for number, shape in enumerate(shapes)]
    assert operations([node(operator, [each.name for each in inputs], ["y"], **attributes)], inputs) == expected


def test_work_on_shapes_and_weights_is_free():
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Mul", ["shape", "one"], ["same"]),
        node("Reshape", ["x", "same"], ["again"]),
        node("Neg", ["w"], ["negated"]),
        node("MatMul", ["again", "negated"], ["y"]),
    ]
    source = models.model(nodes, [constant("one", 1), weight("w")])
    assert Arithmetic(source).work == [Work()] * 4 + [Work(48 * 48, layers=1, weights=48 * 48)]


def test_a_size_that_depends_on_data_is_nominal_and_follows_strides():
    nodes = [
        node("Range", ["zero", "length", "step"], ["ramp"]),
        node("Unsqueeze", ["ramp", "axes"], ["signal"]),
        node("ConvTranspose", ["signal", "w"], ["longer"], strides=[4]),
        node("Conv", ["longer", "w"], ["y"]),
    ]
    weights = [constant("zero", 0, "f4"), constant("step", 1, "f4"), constant("axes", [0, 1]), weight("w", 1, 1, 4)]
    assert operations(nodes, [value("length", ())], weights) == NOMINAL_SIZE * (1 + 4 + 4 * 4)


def test_the_heavier_branch_counts():
    light, heavy = (
        helper.make_graph([node(operator, inputs, ["out"])], operator, [], [value("out", None)])
        for operator, inputs in (("Relu", ["x"]), ("MatMul", ["x", "w"]))
    )
    choice = node("If", ["flag"], ["y"], then_branch=light, else_branch=heavy)
    assert operations([choice], [value("x"), value("flag", (), TensorProto.BOOL)], [weight("w")]) == 48 * 48


@pytest.mark.parametrize(("limit", "trips"), [(5, 5), (2**63 - 1, NOMINAL_SIZE)])
def test_a_loop_counts_each_trip(limit, trips):
    going = value("going", (), TensorProto.BOOL)
    inputs = [value("trip", (), TensorProto.INT64), going, value("state", None)]
    body = helper.make_graph([node("MatMul", ["state", "w"], ["next"])], "body", inputs, [going, value("next", None)])
    loop = node("Loop", ["limit", "", "x"], ["y"], body=body)
    assert operations([loop], [value("x")], [weight("w"), constant("limit", limit)]) == trips * 48 * 48
