"""Describe a weight's bytes again, under another shape or name, so that a compiler takes them as they are meant."""

import itertools

from ep_context import tensors
from ep_context.compile.passes.draft import Draft
from ep_context.signature import is_static, shape_of, value_types
from ep_context.walk import nested_nodes, values_read

_VIEWS = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def fold_views(draft: Draft) -> None:
    """Replace each reshaping of a large weight by a new weight over the same bytes.

    Compilers take an embedding table or a packed matrix only if it is a constant as it stands.
    """
    graph = draft.proto.graph
    types, outputs = value_types(graph), {value.name for value in graph.output}
    weights = {tensor.name: tensor for tensor in graph.initializer if tensors.is_external(tensor)}
    folded = []
    for index, node in enumerate(graph.node):
        is_view = not node.domain and node.op_type in _VIEWS and node.input[0] in weights
        if not is_view:
            continue
        name = node.output[0]
        if name not in outputs and name in types and is_static(types[name]):
            weights[name] = view = graph.initializer.add()
            view.CopyFrom(weights[node.input[0]])
            view.name, view.dims[:] = name, [int(size or 0) for size in shape_of(types[name]) or []]
            folded.append(index)
    if not folded:
        return
    for index in reversed(folded):
        del graph.node[index]
    read = outputs.union(*map(values_read, graph.node))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in read:
            del graph.initializer[index]
    for index in reversed(range(len(graph.value_info))):
        if graph.value_info[index].name in weights:
            del graph.value_info[index]


def separate_quantised_constants(draft: Draft) -> None:
    """Give a constant a name of its own for each way in which it is dequantised.

    Every positive scalar is quantised to the same integer, so such constants are equal and get shared. A compiler that
    keeps the scale with the tensor then reads all of them with the first one's. Large ones still share their bytes.
    """
    graph = draft.proto.graph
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
