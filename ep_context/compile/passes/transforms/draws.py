"""Let a random draw of a fixed shape run first. It stays on the CPU, where it would otherwise part two partitions."""

from collections import Counter

from onnx import helper

from ep_context.compile.passes.draft import Draft
from ep_context.signature import is_static, shape_of, value_types
from ep_context.walk import values_read


def detach_draws(draft: Draft) -> None:
    """Have each such draw state its shape, rather than take it from a value that other nodes compute and read."""
    graph = draft.proto.graph
    types, readers = value_types(graph), Counter(name for node in graph.node for name in values_read(node))
    for node in (node for node in graph.node if node.op_type in ("RandomNormalLike", "RandomUniformLike")):
        like = types.get(node.input[0])
        if like and is_static(like) and shape_of(like) and readers[node.input[0]] > 1:
            readers[node.input.pop()] -= 1
            node.op_type = node.op_type.removesuffix("Like")
            node.attribute.append(helper.make_attribute("shape", shape_of(like)))
            if all(each.name != "dtype" for each in node.attribute):
                node.attribute.append(helper.make_attribute("dtype", like.tensor_type.elem_type))
