"""Families of operators, by what they do to values: move them, choose among them, quantise them or draw them."""

from collections.abc import Container

import onnx
from onnx import TensorProto

from ep_context import attributes
from ep_context.compile.graph.dataflow import carried_inputs
from ep_context.compile.graph.shapes import FLOATS
from ep_context.walk import all_nodes, nested_nodes, values_read


def _named(names: str) -> frozenset[str]:
    return frozenset(names.split())


MOVING = _named(
    "Compress Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Reshape Slice SpaceToDepth "
    "Split Squeeze Tile Transpose Unsqueeze Where"
)
"""They only move or pick values."""
ATTENTION = "GroupQueryAttention"
"""It can write into a cache that has room to spare."""
RANDOM_OPERATORS = _named("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
COMPARING = _named("Equal Greater GreaterOrEqual Less LessOrEqual")
PERIODIC = _named("Cos Sin Tan")
_STEPS = COMPARING | _named("Ceil Floor Round Sign")
_SELECTING = _named("ArgMax ArgMin Hardmax NonMaxSuppression NonZero TopK")
FUNCTIONS = PERIODIC | _named(
    "Acos Acosh Asin Asinh Atan Atanh Celu Cosh Div Elu Erf Exp FastGelu Gelu HardSigmoid HardSwish Log Mish Pow "
    "QuickGelu Reciprocal Selu Sigmoid Sinh Softplus Softsign Sqrt Swish Tanh"
)
"""Functions of each value by itself, which a vendor approximates over the range that it expects."""
_QUANTISED_MARKS = ("quantize", "qlinear", "integer", "nbits", "qattention", "qgemm", "bnb4")


def moved_inputs(node: onnx.NodeProto) -> list[str]:
    """Return the inputs whose values a moving node hands on."""
    return list(node.input[1:]) if node.op_type == "Where" else carried_inputs(node)


def is_step(node: onnx.NodeProto) -> bool:
    """Return whether the node's output jumps where a float input passes some value."""
    is_to_integer = node.op_type == "Cast" and attributes.integer(node, "to", 0) not in (*FLOATS, TensorProto.BFLOAT16)
    return is_to_integer or node.op_type in _STEPS


def chosen_outputs(node: onnx.NodeProto) -> list[str]:
    """Return the outputs that the smallest change of a float input can turn into quite other ones."""
    if node.op_type == "TopK":
        return list(node.output[1:])
    return list(node.output) if node.op_type in _SELECTING or is_step(node) else []


def is_quantised(node: onnx.NodeProto) -> bool:
    """Return whether the node's operator makes or reads quantised numbers."""
    return any(mark in node.op_type.lower() for mark in _QUANTISED_MARKS)


def draws_random_numbers(node: onnx.NodeProto) -> bool:
    """Return whether `node`, or one nested in it, is random.

    Dropout counts if it has a `training_mode` input; preparation removes those that are switched off.
    """
    return any(
        inner.op_type in RANDOM_OPERATORS or (inner.op_type == "Dropout" and any(inner.input[2:]))
        for inner in nested_nodes([node])
    )


def has_generator(node: onnx.NodeProto) -> bool:
    """Return whether `node`, or one nested in it, makes random values, as a Dropout does not."""
    return any(inner.op_type in RANDOM_OPERATORS for inner in nested_nodes([node]))


def active_dropouts(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Return the Dropout nodes whose `training_mode` is anything but an initializer that is false."""
    off = {"", *(tensor.name for tensor in model.graph.initializer if tensor.raw_data == b"\0")}
    return [node for node in all_nodes(model) if node.op_type == "Dropout" and not off.issuperset(node.input[2:])]


def random_values(graph: onnx.GraphProto, held: Container[str] = ()) -> set[str]:
    """Return the values of a sorted graph that depend on random numbers, other than the draws that are `held`."""
    random: set[str] = set()
    for node in graph.node:
        draws = draws_random_numbers(node) and node.output[0] not in held
        if draws or (random and not random.isdisjoint(values_read(node))):
            random.update(node.output)
    return random
