"""Name nodes, and rename values."""

from collections.abc import Mapping

import onnx

from ep_context.walk import outer_values, subgraphs

EMPTY_CHOICE = "/epcache.empty"
"""Ends the name of an `If` that preparation has split off, and that only chooses an empty result."""


def node_id(node: onnx.NodeProto) -> str:
    """Return the node's first output. Unlike its name, that is always there and is no other node's."""
    return next(filter(None, node.output), node.name)


def node_label(node: onnx.NodeProto) -> str:
    """Return what messages call the node, and what `cpu` takes."""
    return node.name or node_id(node)


def rename_values(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """Rename values of `graph` wherever they are made, described or read."""
    for node in graph.node:
        node.output[:] = [names.get(name, name) for name in node.output]
        rename_inputs(node, names)
    for value in (*graph.input, *graph.output, *graph.value_info):
        value.name = names.get(value.name, value.name)
    for tensor in graph.initializer:
        tensor.name = names.get(tensor.name, tensor.name)


def rename_inputs(node: onnx.NodeProto, names: Mapping[str, str]) -> None:
    """Have `node` and its subgraphs read other values."""
    node.input[:] = [names.get(name, name) for name in node.input]
    for body in subgraphs(node):
        rename_outer_values(body, names)


def rename_outer_values(body: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """Have a subgraph read other values of the graphs around it."""
    outer = {name: names[name] for name in outer_values(body) if name in names}
    for node in body.node:
        rename_inputs(node, outer)
    for value in body.output:
        value.name = outer.get(value.name, value.name)
