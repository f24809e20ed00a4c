"""Hold the types that values really have against those that a graph states."""

from collections.abc import Mapping
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import helper

from ep_context.signature import shape_of, value_types

FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)


def type_of(array: NDArray[Any]) -> onnx.TypeProto:
    """Return an array's element type and shape as an ONNX type."""
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def element_of(name: str, types: Mapping[str, onnx.TypeProto]) -> int:
    """Return a value's element type, which is `UNDEFINED` if the graph states none."""
    return types[name].tensor_type.elem_type if name in types else onnx.TensorProto.UNDEFINED


def shapes_agree(first: onnx.TypeProto, second: onnx.TypeProto) -> bool:
    """Return whether one tensor could have both shapes. What either leaves open fits anything."""
    ours, theirs = shape_of(first), shape_of(second)
    if ours is None or theirs is None:
        return True
    fixed = [(a, b) for a, b in zip(ours, theirs, strict=False) if isinstance(a, int) and isinstance(b, int)]
    return len(ours) == len(theirs) and all(a == b for a, b in fixed)


def types_agree(first: onnx.TypeProto, second: onnx.TypeProto) -> bool:
    """Return whether one tensor could have both types."""
    elements = {first.tensor_type.elem_type, second.tensor_type.elem_type} - {onnx.TensorProto.UNDEFINED}
    return len(elements) <= 1 and shapes_agree(first, second)


def all_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    """Return the stated types of the main graph's values, weights included."""
    weights = {each.name: helper.make_tensor_type_proto(each.data_type, each.dims) for each in model.graph.initializer}
    return value_types(model.graph) | weights
