"""What nodes and values are called: in a graph, and in messages, which stay short however many there are."""

import re
from collections.abc import Iterable, Mapping

import onnx

from ep_context.signature import describe_type
from ep_context.walk import outer_values, subgraphs

EMPTY_CHOICE = "/epcache.empty"
"""Ends the name of an `If` that preparation has split off, and that only chooses an empty result."""
IN_PLACE = "/epcache.in_place"
"""Ends the name of a chat model's attention that is to be compiled, with one buffer for its past and its present."""
_LIST_CHARACTERS = 160
_TEXT_CHARACTERS = 360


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


def first_few(items: Iterable[str], separator: str = ", ", room: int = _LIST_CHARACTERS) -> str:
    """Join as many distinct items as fit, at least one, and say how many are left."""
    distinct, shown = list(dict.fromkeys(items)), list[str]()
    for item in distinct:
        if shown and len(separator.join([*shown, item])) > room:
            break
        shown.append(shortened(item))
    left = len(distinct) - len(shown)
    return separator.join(shown) + (f" and {left} more" if left else "")


def collapsed(names: Iterable[str]) -> dict[str, str]:
    """Return what to call each name. Three or more that differ only in their numbers share one with `*` for those."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(re.sub(r"\d+", "*", name), []).append(name)
    return {name: pattern if alike[2:] else name for pattern, alike in groups.items() for name in alike}


def listed(names: Iterable[str], room: int = _LIST_CHARACTERS) -> str:
    """Return names in quotes, as in `'input_ids', 'past.*.key' and 2 more`."""
    return first_few(map(repr, collapsed(names).values()), room=room)


def described(values: Iterable[onnx.ValueInfoProto]) -> str:
    """Return names with their types, as in `'past.*.key' float[batch,3,past,64]`."""
    types = {value.name: describe_type(value.type) for value in values}
    return first_few(f"{label!r} {types[name]}" for name, label in collapsed(types).items())


def shortened(text: str) -> str:
    """Return a library's message without its middle if it is long. The cause is at one end or the other."""
    half = _TEXT_CHARACTERS // 2
    return text if len(text) <= _TEXT_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
