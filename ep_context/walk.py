"""Visit the parts of a model, however deep they are nested."""

from collections.abc import Iterable, Iterator

import onnx

from ep_context.graph import CONTEXT_DOMAIN, CONTEXT_OP


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """Yield the graphs among a node's attributes, but not those nested in them."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yield each of `nodes`, followed by the nodes of its subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested_nodes(graph.node)


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Yield every node of the main graph, the functions and their subgraphs."""
    yield from nested_nodes(model.graph.node)
    for function in model.functions:
        yield from nested_nodes(function.node)


def all_graphs(model: onnx.ModelProto) -> Iterator[onnx.GraphProto]:
    """Yield the main graph and every subgraph, each before those nested in it."""
    yield model.graph
    for node in all_nodes(model):
        yield from subgraphs(node)


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield every tensor: initializers, attributes, and the parts of sparse ones."""
    attributes = [attribute for node in all_nodes(model) for attribute in node.attribute]
    attributes += [attribute for function in model.functions for attribute in function.attribute_proto]
    sparse: list[onnx.SparseTensorProto] = []
    for graph in all_graphs(model):
        yield from graph.initializer
        sparse += graph.sparse_initializer
    for attribute in attributes:
        if attribute.HasField("t"):
            yield attribute.t
        yield from attribute.tensors
        if attribute.HasField("sparse_tensor"):
            sparse.append(attribute.sparse_tensor)
        sparse += attribute.sparse_tensors
    for tensor in sparse:
        yield tensor.values
        yield tensor.indices


def is_context(node: onnx.NodeProto) -> bool:
    """Return whether `node` is an `EPContext` node."""
    return node.op_type == CONTEXT_OP and node.domain == CONTEXT_DOMAIN


def context_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Return the model's `EPContext` nodes, nested ones included."""
    return [node for node in all_nodes(model) if is_context(node)]


def values_read(node: onnx.NodeProto) -> list[str]:
    """Return the values that `node` needs: its inputs, then what its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        names += outer_values(graph)
    return list(dict.fromkeys(names))


def outer_values(graph: onnx.GraphProto) -> list[str]:
    """Return the values that a subgraph takes from the graphs around it."""
    own = {value.name for value in (*graph.input, *graph.initializer)}  # type: ignore[attr-defined]
    own.update(name for node in graph.node for name in node.output)
    used = [name for node in graph.node for name in values_read(node)]
    return [name for name in dict.fromkeys((*used, *(output.name for output in graph.output))) if name not in own]


def operator_name(node: onnx.NodeProto) -> str:
    """Return the node's operator, after its domain if it has one."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type
