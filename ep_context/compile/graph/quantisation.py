"""Tell which nodes compute on quantised numbers, and give each quantised constant one meaning."""

import itertools

import onnx

from ep_context.walk import nested_nodes

_MARKS = ("quantize", "qlinear", "integer", "nbits", "qattention", "qgemm", "bnb4")


def is_quantised(node: onnx.NodeProto) -> bool:
    """Return whether the node's operator makes or reads quantised numbers."""
    return any(mark in node.op_type.lower() for mark in _MARKS)


def separate_quantised_constants(graph: onnx.GraphProto) -> int:
    """Give a constant a name of its own for each way in which it is dequantised. Returns how many names were added.

    Every positive scalar is quantised to the same integer, so such constants are equal and get shared. A compiler that
    keeps the scale with the tensor then reads all of them with the first one's. Large ones still share their bytes.
    """
    weights = {tensor.name: tensor for tensor in graph.initializer}
    nodes = list(nested_nodes(graph.node))
    taken = {*weights, *(value.name for value in graph.input), *(name for node in nodes for name in node.output)}
    names: dict[str, dict[object, str]] = {}
    for node in nodes:
        if node.op_type != "DequantizeLinear" or node.input[0] not in weights:
            continue
        name = node.input[0]
        meaning = (*node.input[1:], *sorted(each.SerializeToString() for each in node.attribute))
        by_meaning = names.setdefault(name, {meaning: name})
        if meaning not in by_meaning:
            candidates = (f"{name}/{number}" for number in itertools.count(len(by_meaning)))
            copy = graph.initializer.add()
            copy.CopyFrom(weights[name])
            copy.name = by_meaning[meaning] = next(each for each in candidates if each not in taken)
            taken.add(copy.name)
        node.input[0] = by_meaning[meaning]
    return len(graph.initializer) - len(weights)


def weight_names(graph: onnx.GraphProto) -> set[str]:
    """Return the names of the weights, with those under which the graph reads quantised ones."""
    names = {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear", "Cast") and node.input[0] in names:
            names.update(node.output)
    return names
