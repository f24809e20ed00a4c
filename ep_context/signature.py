"""A graph's inputs and outputs, and the types of its values."""

import onnx
from onnx import TensorProto

from epcache_base.dimensions import is_placeholder

Shape = list[int | str | None]
"""A size, a dimension's name, or None for a free dimension without one."""


def true_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Return the inputs that a caller must feed. Old exporters list the weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    weights.update(tensor.values.name for tensor in graph.sparse_initializer)
    return [value for value in graph.input if value.name not in weights]


def value_types(graph: onnx.GraphProto) -> dict[str, onnx.TypeProto]:
    """Return the type of each value for which `graph` states one, by name."""
    values = (*graph.value_info, *graph.output, *graph.input)
    return {value.name: value.type for value in values if value.type.WhichOneof("value")}


def shape_of(value_type: onnx.TypeProto) -> Shape | None:
    """Return the shape of a tensor of known rank; None for any other type."""
    if not value_type.tensor_type.HasField("shape"):
        return None
    return [_size_of(dim) for dim in value_type.tensor_type.shape.dim]


def _size_of(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if is_placeholder(dim.dim_param) else dim.dim_param


def is_static(value_type: onnx.TypeProto) -> bool:
    """Return whether the type is a tensor with every size fixed."""
    shape = shape_of(value_type)
    return shape is not None and all(isinstance(size, int) for size in shape)


def describe_type(value_type: onnx.TypeProto) -> str:
    """Return a type as messages show it: `float[batch,3,?]`."""
    if not value_type.HasField("tensor_type"):
        return (value_type.WhichOneof("value") or "unknown").removesuffix("_type")
    code = value_type.tensor_type.elem_type
    element = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else "unknown"
    shape = shape_of(value_type)
    if shape is None:
        return f"{element}[...]"
    return f"{element}[{','.join('?' if size is None else str(size) for size in shape)}]"
