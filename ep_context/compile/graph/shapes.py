"""The types that a graph states: hold them against real ones, and set aside the sizes that may have gone stale."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import helper

from ep_context import attributes
from ep_context.signature import Shape, shape_of, value_types
from ep_context.walk import all_nodes, subgraphs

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


def set_shape(value: onnx.ValueInfoProto, shape: Sequence[int]) -> None:
    """Give a tensor these sizes, whatever it had."""
    dims = [onnx.TensorShapeProto.Dimension(dim_value=size) for size in shape]
    value.type.tensor_type.shape.CopyFrom(onnx.TensorShapeProto(dim=dims))


def free_declared_sizes(model: onnx.ModelProto) -> dict[str, Shape]:
    """Free every declared size but those of the model's inputs. Ranks and names stay.

    Returns the shapes that were declared for values of the main graph, also by way of a subgraph's outputs.
    """
    graph = model.graph
    given = {each.name for each in (*graph.input, *graph.initializer)}  # type: ignore[attr-defined]
    declared = {name: shape for node in graph.node for name, shape in _through_subgraphs(node).items()}
    for name, value_type in value_types(graph).items():
        if name not in given and (shape := shape_of(value_type)) is not None:
            declared[name] = shape
    values = [value for value in (*graph.output, *graph.value_info) if value.name not in given]
    for node in all_nodes(model):
        for body in subgraphs(node):
            # A loop's counter and its condition come first, and have one element whatever the inputs are.
            first_input, first_output = (2, 1) if node.op_type == "Loop" else (0, 0)
            values += [*body.input[first_input:], *body.output[first_output:], *body.value_info]
    for value in values:
        for dim in value.type.tensor_type.shape.dim:
            if dim.HasField("dim_value"):
                dim.ClearField("dim_value")
    return declared


def declare(graph: onnx.GraphProto, shapes: dict[str, Shape], types: dict[str, onnx.TypeProto]) -> None:
    """State the sizes in `shapes` for those values, which `types` has the element types of."""
    stated = {value.name: value for value in (*graph.value_info, *graph.output)}
    for name, shape in shapes.items():
        value = stated.get(name) or graph.value_info.add(name=name)
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(types[name].tensor_type.elem_type, shape))


def _through_subgraphs(node: onnx.NodeProto) -> dict[str, Shape]:
    """Return the shapes of a node's outputs, as far as its subgraphs declare them."""
    bodies = [[shape_of(value.type) for value in body.output] for body in subgraphs(node)]
    shapes: list[Shape | None] = []
    if node.op_type == "If" and len(bodies) == 2:
        shapes = [_common(*pair) for pair in zip(*bodies, strict=False)]
    elif node.op_type == "Loop" and bodies:
        carried = max(len(node.input) - 2, 0)
        shapes = [*bodies[0][1 : carried + 1], *map(_stacked, bodies[0][carried + 1 :])]
    elif node.op_type == "Scan" and bodies and not attributes.find(node, "scan_output_axes"):
        carried = len(node.input) - attributes.integer(node, "num_scan_inputs", 0)
        shapes = [*bodies[0][:carried], *map(_stacked, bodies[0][carried:])]
    return {name: shape for name, shape in zip(node.output, shapes, strict=False) if name and shape is not None}


def _common(one: Shape | None, other: Shape | None) -> Shape | None:
    if one is None or other is None or len(one) != len(other):
        return None
    return [size if size == twin else None for size, twin in zip(one, other, strict=True)]


def _stacked(shape: Shape | None) -> Shape | None:
    return None if shape is None else [None, *shape]
