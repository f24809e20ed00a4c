"""Spell a node that a vendor lacks or gets wrong in simpler operators. A trial decides whether that helps."""

from collections.abc import Callable, Collection

import onnx

from ep_context.compile.graph.names import node_id
from ep_context.compile.graph.shapes import all_types
from ep_context.compile.rewrites import fused_attention, fused_layers
from ep_context.compile.rewrites.attention import group_query_attention, rotary_embedding
from ep_context.compile.rewrites.gelu import spelled_out_erf, spelled_out_gelu
from ep_context.compile.rewrites.replacement import Replacement
from ep_context.compile.rewrites.standard_operators import (
    dynamic_quantize_linear,
    expand_function,
    floored_exponential,
    gathered_booleans,
    spelled_out_sigmoid,
)
from ep_context.walk import operator_name

_FLAT_FAR_BELOW = ("Exp", "Softplus", "Tanh")
# A rewrite that cannot spell its node returns False.
_REWRITES: dict[str, Callable[[Replacement], bool]] = {
    "com.microsoft.GroupQueryAttention": group_query_attention,
    "com.microsoft.RotaryEmbedding": rotary_embedding,
    "com.microsoft.Attention": fused_attention.packed_attention,
    "com.microsoft.MultiHeadAttention": fused_attention.multi_head_attention,
    "com.microsoft.BiasGelu": fused_layers.gelu,
    "com.microsoft.EmbedLayerNormalization": fused_layers.embed_layer_norm,
    "com.microsoft.FastGelu": fused_layers.fast_gelu,
    "com.microsoft.FusedMatMul": fused_layers.fused_matmul,
    "com.microsoft.Gelu": fused_layers.gelu,
    "com.microsoft.QuickGelu": fused_layers.quick_gelu,
    "com.microsoft.SkipLayerNormalization": fused_layers.skip_layer_norm,
    "com.microsoft.SkipSimplifiedLayerNormalization": fused_layers.skip_layer_norm,
    "DynamicQuantizeLinear": dynamic_quantize_linear,
    "Erf": spelled_out_erf,
    "GatherND": gathered_booleans,
    "Gelu": spelled_out_gelu,
    "RotaryEmbedding": rotary_embedding,
    "Sigmoid": spelled_out_sigmoid,
    "SimplifiedLayerNormalization": fused_layers.simplified_layer_norm,
    **dict.fromkeys(_FLAT_FAR_BELOW, floored_exponential),
}
# A vendor may refuse a quantiser alone, and yet take it with the product that follows.
FUSED_OPERATORS = _REWRITES.keys() - {"DynamicQuantizeLinear", "Erf", "Gelu", "Sigmoid", *_FLAT_FAR_BELOW}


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
