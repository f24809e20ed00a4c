"""Families of operators, by what they do to the values that pass through them."""

import onnx
from onnx import TensorProto

from ep_context import attributes
from ep_context.compile.graph.dataflow import carried_inputs
from ep_context.compile.graph.shapes import FLOATS


def _named(names: str) -> frozenset[str]:
    return frozenset(names.split())


MOVING = _named(
    "Compress Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Reshape Slice SpaceToDepth "
    "Split Squeeze Tile Transpose Unsqueeze Where"
)
"""They only move or pick values."""
COMPARING = _named("Equal Greater GreaterOrEqual Less LessOrEqual")
PERIODIC = _named("Cos Sin Tan")
_STEPS = COMPARING | _named("Ceil Floor Round Sign")
_SELECTING = _named("ArgMax ArgMin Hardmax NonMaxSuppression NonZero TopK")
FUNCTIONS = PERIODIC | _named(
    "Acos Acosh Asin Asinh Atan Atanh Celu Cosh Div Elu Erf Exp FastGelu Gelu HardSigmoid HardSwish Log Mish Pow "
    "QuickGelu Reciprocal Selu Sigmoid Sinh Softplus Softsign Sqrt Swish Tanh"
)
"""Functions of each value by itself, which a vendor approximates over the range that it expects."""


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
