"""Give every value of a model one size to be counted at, though its dimensions are free or unknown."""

import contextlib
import math
from collections.abc import Sequence

import onnx
from onnx import shape_inference

from ep_context import attributes
from ep_context.signature import is_static, shape_of, value_types
from ep_context.walk import all_graphs

NOMINAL_SIZE = 128
"""Of a free dimension. One that leads an input of several axes is taken for the batch, and is 1."""

Sizes = Sequence[int]


def with_nominal_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model`, or a copy whose inputs have nominal sizes and whose other shapes are inferred from those."""
    types = value_types(model.graph)
    made = (name for node in model.graph.node for name in node.output if name)
    if len(list(all_graphs(model))) == 1 and all(name in types and is_static(types[name]) for name in made):
        return model
    sized = onnx.ModelProto()
    sized.CopyFrom(model)
    graph, named = sized.graph, _named_sizes(model.graph)
    for value in (*graph.input, *graph.value_info, *graph.output):
        dims = value.type.tensor_type.shape.dim
        for axis, size in enumerate(shape_of(value.type) or ()):
            if size in named:
                dims[axis].dim_value = named[size]
            elif not isinstance(size, int):
                dims[axis].Clear()
    for value in graph.input:
        dims = value.type.tensor_type.shape.dim
        for axis, dim in enumerate(dims):
            dim.dim_value = dim.dim_value if dim.HasField("dim_value") else _nominal(axis, len(dims))
    with contextlib.suppress(shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return shape_inference.infer_shapes(sized, data_prop=True)
    return sized  # the nominal sizes do not suit it, so the rest is guessed


def expected(node: onnx.NodeProto, largest: Sizes, operands: Sequence[Sizes]) -> Sizes:
    """Return roughly the shape of a node's output, from those of its operands alone."""
    if node.op_type == "Transpose":
        order = attributes.find(node, "perm")
        return [largest[axis] for axis in order.ints] if order and len(order.ints) == len(largest) else largest[::-1]
    if "MatMul" in node.op_type and len(operands) > 1:
        return [*operands[0][:-1], *operands[1][-1:]]
    if strides := attributes.find(node, "strides"):
        steps = zip(largest[2:], strides.ints, strict=False)
        grows = "Transpose" in node.op_type
        return [*largest[:2], *(size * step if grows else -(-size // max(step, 1)) for size, step in steps)]
    alike = (sizes for sizes in operands if len(sizes) == len(largest))
    return [max(sizes) for sizes in zip(*alike, strict=True)]


def guessed(stated: onnx.TypeProto | None, like: Sizes, *, keeps_elements: bool = False) -> Sizes:
    """Return the stated shape, with what it leaves open taken from `like`."""
    shape = None if stated is None else shape_of(stated)
    if shape is None:
        return like
    sizes = [size if isinstance(size, int) else 1 for size in shape]
    unknown = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    if len(unknown) == 1 and math.prod(like) <= len(shape):  # it is made from sizes alone, as by Range
        sizes[unknown[0]] = 1 if keeps_elements else NOMINAL_SIZE
        return sizes
    if len(shape) == len(like) and not keeps_elements:
        return [like[axis] if axis in unknown else size for axis, size in enumerate(sizes)]
    for axis in unknown:
        left = max(math.prod(like) // max(math.prod(sizes), 1), 1)
        sizes[axis] = left if axis == unknown[-1] or axis >= len(like) else min(left, like[axis])
    return sizes


def _named_sizes(graph: onnx.GraphProto) -> dict[int | str | None, int]:
    named: dict[int | str | None, int] = {}
    for shape in (shape_of(value.type) or [] for value in graph.input):
        for axis, size in enumerate(shape):
            # A placeholder such as `?` does not say that two dimensions are equal.
            if isinstance(size, str) and any(map(str.isalnum, size)):
                named[size] = min(named.get(size, NOMINAL_SIZE), _nominal(axis, len(shape)))
    return named


def _nominal(axis: int, rank: int) -> int:
    return 1 if axis == 0 and rank > 1 else NOMINAL_SIZE
