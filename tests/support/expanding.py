"""Models of a few hundred bytes that ask for much more."""

import numpy as np
from onnx import TensorProto, helper

from .models import constant, model, node, value, weight

ONE = constant("one", [1], np.float32)
X, Y = value("x", [1]), value("y", [1])


def reducing(nodes, constants=(), inputs=()):
    """`nodes` make `large`."""
    last = [node("Mul", ["large", "x"], ["scaled"]), node("ReduceMax", ["scaled"], ["y"])]
    return model([*nodes, *last], constants, [X, *inputs], [Y])


def filled(size):
    return reducing(
        [node("ConstantOfShape", ["count"], ["large"], "fill", value=ONE)], [constant("count", [size // 4])]
    )


def repeated_weights(layers, times):
    """Each layer's weight is 4 MiB in the file, and so many `times` that once a compiler has folded it."""
    width, nodes = 1024, []
    names = ["x", *(f"h{n}" for n in range(1, layers)), "y"]
    for n in range(layers):
        nodes += [
            node("Concat", [f"w{n}"] * times, [f"wide{n}"], axis=1),
            node("MatMul", [names[n], f"wide{n}"], [f"m{n}"]),
            node(
                "Split",
                [f"m{n}"],
                [names[n + 1], *(f"rest{n}_{k}" for k in range(1, times))],
                axis=1,
                num_outputs=times,
            ),
        ]
    weights = [weight(f"w{n}", width, width) for n in range(layers)]
    return model(nodes, weights, [value("x", (1, width))], [value("y", (1, width))])


def branch(nodes, result):
    return helper.make_graph(nodes, result, [], [value(result, [1])])


def inside_branches(source, depth):
    nodes, result = source.graph.node, "y"
    for level in range(depth):
        other = branch([node("Neg", ["x"], [f"other{level}"])], f"other{level}")
        nodes = [node("If", ["flag"], [f"level{level}"], then_branch=branch(nodes, result), else_branch=other)]
        result = f"level{level}"
    return model(nodes, source.graph.initializer, [X, value("flag", [], TensorProto.BOOL)], [value(result, [1])])


def endless_loop(carried, result):
    steps = [node("Identity", ["on"], ["still"]), node("Neg", ["before"], ["after"])]
    given = [value("turn", [], TensorProto.INT64), value("on", [], TensorProto.BOOL), value("before", None)]
    body = helper.make_graph(steps, "body", given, [value("still", [], TensorProto.BOOL), value("after", None)])
    start = node("Constant", [], ["start"], value=constant("true", True, bool))
    return [start, node("Loop", ["", "start", carried], [result], body=body)]


def holding(size):
    """Its run keeps `size` bytes for ever. That follows from its input's values, so no shape tells of it."""
    nodes = [
        node("Equal", ["x", "x"], ["same"]),
        node("Where", ["same", "count", "none"], ["shape"]),
        node("Expand", ["one", "shape"], ["kept"]),
        node("ReduceMax", ["kept"], ["first"]),
        *endless_loop("first", "never"),
        node("Mul", ["kept", "never"], ["large"]),
    ]
    return reducing(nodes, [ONE, constant("count", [size // 4]), constant("none", [0])])
