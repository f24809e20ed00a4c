"""Estimate how much arithmetic each node of a model does in one run.

A node that multiplies matrices counts its products, and any other its elements. Moving values about counts nothing,
and neither does what follows from weights and shapes alone.
"""

import contextlib
import math
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import onnx
from onnx import numpy_helper, shape_inference

from ep_context import attributes, tensors
from ep_context.compile.graph.operators import draws_random_numbers
from ep_context.signature import is_static, shape_of, value_types
from ep_context.walk import all_graphs, is_context, subgraphs, values_read

_RESHAPING = {"Flatten", "Reshape", "Squeeze", "Unsqueeze", "DepthToSpace", "SpaceToDepth"}
_REARRANGING = _RESHAPING | {
    *("CenterCropPad", "Compress", "Concat", "Dropout", "Expand", "Identity", "Pad", "ReverseSequence", "Slice"),
    *("Split", "Tile", "Transpose", "Trilu", "Gather", "GatherElements", "GatherND", "TensorScatter"),
    *("Scatter", "ScatterElements", "ScatterND", "Optional", "OptionalGetElement", "OptionalHasElement"),
    *("ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceErase", "SequenceInsert", "SplitToSequence"),
}
_MEASURING = {"Shape", "Size", "SequenceLength"}
_MAX_TRIPS = 1 << 16
"""A loop with a higher limit is one that ends by its condition."""
NOMINAL_SIZE = 128
"""Of a free dimension. One that leads an input of several axes is taken for the batch, and is 1."""

Sizes = Sequence[int]


class Work(NamedTuple):
    operations: int = 0
    layers: int = 0
    """How many nodes multiply by a matrix of weights."""
    weights: int = 0
    """How many numbers those matrices hold."""


_SMALLEST_NETWORK = Work(operations=100_000, layers=3, weights=20_000)


def is_network(work: Work) -> bool:
    """Return whether that is the work of a network, rather than of an operator or two. Only then do shares matter."""
    return all(has >= needs for has, needs in zip(work, _SMALLEST_NETWORK, strict=True))


def total(works: Iterable[Work]) -> Work:
    """Return the sum of `works`."""
    return Work(*map(sum, zip(*works, strict=True)))


def computes(node: onnx.NodeProto) -> bool:
    """Return whether the node does arithmetic of its own, if it is given data."""
    return node.op_type not in _REARRANGING and node.op_type not in _MEASURING and not is_context(node)


class _Value(NamedTuple):
    sizes: Sizes
    is_data: bool = True
    """False if it follows from weights and shapes alone."""
    tensor: onnx.TensorProto | None = None


_ABSENT = _Value((), is_data=False)


class Arithmetic:
    """`work` has an entry for each node of the main graph, which includes its subgraphs. A partition counts nothing."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._values = ChainMap[str, _Value]()
        self.work = self._count(_with_nominal_shapes(model).graph, self._values, [1, NOMINAL_SIZE])

    def is_data(self, name: str) -> bool:
        """Return whether a value of the main graph depends on more than weights and shapes."""
        return self._values.get(name, _ABSENT).is_data

    def _count(self, graph: onnx.GraphProto, values: ChainMap[str, _Value], like: Sizes) -> list[Work]:
        """Count the nodes of `graph`, and add its values. An input of unknown shape is taken to be `like` that."""
        types, work = value_types(graph), []
        values.update({each.name: _Value(_guessed(each.type, like)) for each in graph.input})
        values.update({each.name: _Value(each.dims, False, each) for each in graph.initializer})
        for node in graph.node:
            read = [values.get(name, _ABSENT) for name in values_read(node)]
            is_data = any(each.is_data for each in read) and node.op_type not in _MEASURING
            is_data = is_data or draws_random_numbers(node)
            operands = [each.sizes for each in read if each.is_data] or [each.sizes for each in read]
            largest = max(operands, key=math.prod, default=())
            for name in filter(None, node.output):
                sizes = _guessed(
                    types.get(name), _expected(node, largest, operands), keeps_elements=node.op_type in _RESHAPING
                )
                constant = attributes.find(node, "value") if node.op_type == "Constant" else None
                values[name] = _Value(sizes, is_data, constant.t if constant else None)
            if bodies := list(subgraphs(node)):
                # One branch runs, so the heaviest stands for all.
                heaviest = max(total(self._count(body, values.new_child(), largest)) for body in bodies)
                work.append(heaviest._replace(operations=heaviest.operations * _trips(node, values)))
            elif is_data and computes(node):
                work.append(_work_of(node, values))
            else:
                work.append(Work())
        return work


def _trips(node: onnx.NodeProto, values: Mapping[str, _Value]) -> int:
    if node.op_type == "If":
        return 1
    if node.op_type == "Scan":
        axes, scanned = attributes.find(node, "scan_input_axes"), values.get(node.input[-1], _ABSENT).sizes
        return _size(scanned, axes.ints[-1] if axes and axes.ints else 0)
    limit = values.get(node.input[0], _ABSENT).tensor if node.op_type == "Loop" else None
    if limit is None or tensors.is_external(limit) or math.prod(limit.dims) != 1:
        return NOMINAL_SIZE
    trips = int(numpy_helper.to_array(limit).item())
    return max(trips, 0) if trips <= _MAX_TRIPS else NOMINAL_SIZE


def _work_of(node: onnx.NodeProto, values: Mapping[str, _Value]) -> Work:
    inputs, outputs = ([values.get(name, _ABSENT) for name in names] for names in (node.input, node.output))
    result = max((each.sizes for each in outputs), key=math.prod, default=())
    products = _products(node, [each.sizes for each in inputs], result)
    if products is None:
        return Work(max(map(math.prod, (result, *(each.sizes for each in inputs if each.is_data)))))
    weights = sum(math.prod(each.sizes) for each in inputs if len(each.sizes) > 1 and not each.is_data)
    return Work(products, int(weights > 0), weights)


def _products(node: onnx.NodeProto, inputs: Sequence[Sizes], result: Sizes) -> int | None:
    """Return how many products the node sums up; None if it is not of that kind."""
    operator = node.op_type
    first, second, third, fourth = [*inputs, (), (), (), ()][:4]
    rows = math.prod(first[:-1])
    # These have a scale and a zero point after each operand.
    weights = fourth if operator.startswith(("QLinear", "QGemm")) else second
    if "MatMul" in operator or "Gemm" in operator:
        packed = attributes.integer(node, "K", 0) * attributes.integer(node, "N", 0)
        height = _size(first, -1 if attributes.integer(node, "transA", 0) else -2)
        batch = max(math.prod(first[:-2]), 1 if packed else math.prod(weights[:-2]))
        return batch * height * (packed or math.prod(weights[-2:]))
    if "Conv" in operator:
        image = first if "Transpose" in operator else result
        channels = _size(image, -1 if "Nhwc" in operator or attributes.integer(node, "channels_last", 0) else 1)
        return math.prod(image) // max(channels, 1) * math.prod(weights)
    if operator.endswith(("LSTM", "GRU", "RNN")):
        return rows * (math.prod(second) + math.prod(third))
    if "Attention" in operator:
        keys = max((sizes[-2] for sizes in inputs if len(sizes) > 2), default=rows)
        projection = rows * math.prod(second) if len(second) == 2 else 0
        return projection + 2 * math.prod(first) * keys
    if operator.endswith("MoE"):
        return rows * attributes.integer(node, "k", 1) * sum(math.prod(each[1:]) for each in inputs[2:] if each[2:])
    if operator == "Einsum":
        return _einsum_products(attributes.text(node, "equation"), inputs)
    if operator.startswith("Linear") and (coefficients := attributes.find(node, "coefficients")):
        return rows * len(coefficients.floats)
    return None


def _einsum_products(equation: str, inputs: Sequence[Sizes]) -> int:
    extents: dict[str, int] = {}
    for term, sizes in zip(equation.replace(" ", "").partition("->")[0].split(","), inputs, strict=False):
        before, _, after = term.partition("...")
        end = len(sizes) - len(after)
        letters = (*zip(before, sizes, strict=False), *zip(after, sizes[end:], strict=False))
        for letter, size in (*letters, ("...", math.prod(sizes[len(before) : end]))):
            extents[letter] = max(size, extents.get(letter, 0))
    return math.prod(extents.values())


def _size(sizes: Sizes, axis: int) -> int:
    return sizes[axis] if -len(sizes) <= axis < len(sizes) else 1


def _with_nominal_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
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


def _expected(node: onnx.NodeProto, largest: Sizes, operands: Sequence[Sizes]) -> Sizes:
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


def _guessed(stated: onnx.TypeProto | None, like: Sizes, *, keeps_elements: bool = False) -> Sizes:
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
