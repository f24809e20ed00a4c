"""Spell a node that a vendor gets wrong in simpler operators. A trial decides whether it gets those right."""

from collections.abc import Callable, Collection

import onnx

from ep_context.compile.editing import node_id
from ep_context.compile.rewrites.attention import group_query_attention, rotary_embedding
from ep_context.compile.rewrites.dynamic_quantisation import dynamic_quantize_linear
from ep_context.compile.rewrites.expansion import expand_function
from ep_context.compile.rewrites.replacement import Replacement
from ep_context.compile.shapes import all_types
from ep_context.walk import operator_name

# A rewrite that cannot spell its node returns False.
_REWRITES: dict[str, Callable[[Replacement], bool]] = {
    "com.microsoft.GroupQueryAttention": group_query_attention,
    "com.microsoft.RotaryEmbedding": rotary_embedding,
    "DynamicQuantizeLinear": dynamic_quantize_linear,
    "RotaryEmbedding": rotary_embedding,
}


def rewrite_nodes(model: onnx.ModelProto, wanted: Collection[str]) -> bool:
    """Replace the nodes with these ids, where there is a rewrite for them. Returns whether there was any."""
    if not wanted:
        return False
    graph, changed = model.graph, False
    types = all_types(model)
    nodes = []
    for node in graph.node:
        replacement = Replacement(node, types, model) if node_id(node) in wanted else None
        if replacement and _REWRITES.get(operator_name(node), expand_function)(replacement):
            nodes += replacement.nodes
            graph.initializer.extend(replacement.constants)
            graph.value_info.extend(replacement.inner_types())
            changed = True
        else:
            nodes.append(node)
    copies = onnx.GraphProto(node=nodes)
    graph.ClearField("node")
    graph.node.extend(copies.node)
    return changed
