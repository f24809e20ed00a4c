"""Fold a change of shape of a large weight, by describing the same bytes again."""

import onnx

from ep_context import tensors
from ep_context.signature import is_static, shape_of, value_types
from ep_context.walk import values_read

_VIEWS = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def fold_views(graph: onnx.GraphProto) -> None:
    """Replace each reshaping of a large weight by a new weight over the same bytes.

    Compilers take an embedding table or a packed matrix only if it is a constant as it stands.
    """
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
