"""Work out what a model would grow to, and refuse it before anything of that size is made."""

import functools
import graphlib
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import onnx
from onnx import TensorProto

from ep_context import tensors
from ep_context.compile.graph.names import shortened
from ep_context.compile.messages import Sizes
from ep_context.signature import describe_type, shape_of, value_types
from ep_context.walk import all_graphs, all_nodes, nested_nodes, operator_name, subgraphs, values_read
from epcache_base.problems import ModelError

MAX_NESTING = 16
"""A compiler's time can double with each level or two."""
MAX_INLINED_NODES = 250_000

_Call = tuple[str, str, str]


class _Extent(NamedTuple):
    """Of some nodes, once their functions are inlined."""

    nodes: int
    size: int
    nesting: int


def require_bounded_graph(model: onnx.ModelProto, max_graph_bytes: int) -> None:
    """Raise `too_large` if subgraphs are nested too deep, or if inlining the functions would add too much."""
    bodies = {(each.domain, each.name, each.overload): each.node for each in model.functions}
    callees = {call: {_call_of(node) for node in nested_nodes(body)} & bodies.keys() for call, body in bodies.items()}
    functions: dict[_Call, _Extent] = {}
    try:
        for call in graphlib.TopologicalSorter(callees).static_order():
            functions[call] = _extent(bodies[call], functions)
    except graphlib.CycleError as cycle:
        raise ModelError("invalid_model", f"The function {cycle.args[1][0][1]!r} calls itself.") from None
    for node in model.graph.node:
        if (nesting := _extent([node], functions).nesting) > MAX_NESTING:
            cause = f"In {_label(node)}, subgraphs are nested {nesting} deep, and at most {MAX_NESTING} may be"
            raise ModelError("too_large", f"{cause}. Export the model with fewer branches inside each other.")
    calls = [
        (functions[call], node) for node in nested_nodes(model.graph.node) if (call := _call_of(node)) in functions
    ]
    nodes, size = sum(each.nodes for each, _ in calls), sum(each.size for each, _ in calls)
    if nodes > MAX_INLINED_NODES or size > max_graph_bytes:
        largest = max(calls, key=lambda pair: pair[0].size)[1]
        cause = (
            f"The model's functions would expand to {nodes:,} nodes in {size:,} bytes, the most for {_label(largest)}"
        )
        limits = f"{MAX_INLINED_NODES:,} nodes and {max_graph_bytes:,} bytes (max_graph_size)"
        raise ModelError("too_large", f"{cause}. The limits are {limits}.")


def require_bounded_weights(model: onnx.ModelProto, unstored_bytes: int, limit: int) -> None:
    """Raise `too_large` if sparse tensors, with the `unstored_bytes` of weights that overlap, are past `limit`."""
    sparse = [tensor for graph in all_graphs(model) for tensor in graph.sparse_initializer]
    sparse += [a.sparse_tensor for node in all_nodes(model) for a in node.attribute if a.HasField("sparse_tensor")]
    dense = [TensorProto(name=each.values.name, data_type=each.values.data_type, dims=each.dims) for each in sparse]
    if (total := sum(map(tensors.byte_size, dense))) > limit:
        largest = max(dense, key=tensors.byte_size)
        raise _too_large(f"The sparse tensors, of which {largest.name!r} is the largest, would expand to", total, limit)
    if total + unstored_bytes > limit:
        raise _too_large("Tensors that name the same bytes of a file would add", total + unstored_bytes, limit)


def require_bounded_inputs(inputs: Iterable[onnx.ValueInfoProto], limit: int) -> None:
    """Raise `too_large` if an input's fixed sizes make it larger than `limit`."""
    for value in inputs:
        if (size := _least_bytes(value.type)) > limit:
            raise _too_large(f"The input {value.name!r}, {describe_type(value.type)}, would take", size, limit)


def require_bounded_values(model: onnx.ModelProto, limit: int) -> None:
    """Raise `too_large` if a value, or all the constants that the model fills in, would be larger than `limit`."""
    values = list(_computed(model))
    largest = max(values, key=lambda value: value.size, default=None)
    if largest and largest.size > limit:
        made = f"{_label(largest.node)} would make {describe_type(largest.type)}"
        raise _too_large(f"In this model, {made}, which takes", largest.size, limit)
    filled = _filled(model, values)
    if (total := sum(each.size for each in filled)) > limit:
        most = _label(max(filled, key=lambda value: value.size).node)
        raise _too_large(f"The constants that the model computes, the largest by {most}, would take", total, limit)


def sizes_of(model: onnx.ModelProto) -> Sizes:
    """Return what a prepared model's shapes say of the memory that it takes."""
    values = list(_computed(model))
    stored = sum(tensors.byte_size(tensor) for graph in all_graphs(model) for tensor in graph.initializer)
    inputs = [_least_bytes(value.type) for value in model.graph.input]
    return {
        "constant_bytes": stored + sum(each.size for each in _filled(model, values)),
        "largest_value_bytes": max([0, *inputs, *(each.size for each in values)]),
    }


class _Value(NamedTuple):
    name: str
    node: onnx.NodeProto
    type: onnx.TypeProto
    size: int


def _computed(model: onnx.ModelProto) -> Iterator[_Value]:
    typed = _with_typed_subgraphs(model) if any(any(subgraphs(node)) for node in model.graph.node) else model
    for graph in all_graphs(typed):
        types = value_types(graph)
        for node in graph.node:
            yield from (_Value(n, node, types[n], _least_bytes(types[n])) for n in node.output if n in types)


def _with_typed_subgraphs(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy with inferred types inside its subgraphs, for which ONNX Runtime writes none back."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    small = {tensor.name: tensor for tensor in model.graph.initializer if not tensors.is_external(tensor)}
    for graph in list(all_graphs(copy))[1:]:  # inference reads the values of a graph's own constants only
        read = {name for node in graph.node for name in node.input} - {each.name for each in graph.initializer}
        graph.initializer.extend(small[name] for name in read & small.keys())
    try:
        return onnx.shape_inference.infer_shapes(copy)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return model


def _filled(model: onnx.ModelProto, values: Iterable[_Value]) -> list[_Value]:
    """Return the constants that come from no input and no large weight, and that a compiler would keep as weights."""
    initializers = (tensor for graph in all_graphs(model) for tensor in graph.initializer)
    constants, kept = {tensor.name for tensor in initializers if not tensors.is_external(tensor)}, set[str]()
    for node in all_nodes(model):
        if any(subgraphs(node)) or not constants.issuperset(values_read(node)):
            kept.update(node.input)
        else:
            constants.update(node.output)
    kept.update(value.name for graph in all_graphs(model) for value in graph.output)
    return [value for value in values if value.name in constants and value.name in kept]


def _least_bytes(value_type: onnx.TypeProto) -> int:
    """Return a tensor's size with each free dimension at 1; 0 if its rank or its type is unknown."""
    shape, element = shape_of(value_type), value_type.tensor_type.elem_type
    return 0 if shape is None else math.prod(size for size in shape if isinstance(size, int)) * _bits_of(element) // 8


@functools.cache
def _bits_of(element: int) -> int:
    is_known = element in onnx.helper.get_all_tensor_dtypes()
    return tensors.byte_size(TensorProto(data_type=element, dims=[8])) if is_known else 0


def _extent(nodes: Iterable[onnx.NodeProto], functions: Mapping[_Call, _Extent]) -> _Extent:
    count = size = nesting = 0
    for node in nodes:
        own = functions.get(_call_of(node)) or _Extent(1, 0, 0)
        inner = [_extent(graph.node, functions) for graph in subgraphs(node)]
        count += own.nodes + sum(each.nodes for each in inner)
        size += own.size + (sum(each.size for each in inner) if inner else node.ByteSize())
        nesting = max([nesting, own.nesting, *(own.nesting + each.nesting + 1 for each in inner)])
    return _Extent(count, size, nesting)


def _call_of(node: onnx.NodeProto) -> _Call:
    return node.domain, node.op_type, node.overload


def _label(node: onnx.NodeProto) -> str:
    return shortened(f"the {operator_name(node)} node {node.name or next(iter(node.output), '')!r}")


def _too_large(cause: str, size: int, limit: int) -> ModelError:
    past = f"{cause} {size:,} bytes, and the limit is {limit:,} (max_tensor_size)"
    return ModelError("too_large", f"{past}. Make the shapes smaller, or raise the limit.")
