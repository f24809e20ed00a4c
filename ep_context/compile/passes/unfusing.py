"""Take apart the fused nodes that a vendor refuses, so that they do not cut the model at every layer."""

from collections.abc import Collection, Mapping

import onnx

from ep_context.compile.backends.interface import Backend
from ep_context.compile.graph.cutting import Cutter
from ep_context.compile.graph.editing import node_id
from ep_context.compile.graph.shapes import all_types
from ep_context.compile.passes.rewrites import FUSED_OPERATORS, rewrite_nodes
from ep_context.signature import describe_type, shape_of
from ep_context.walk import operator_name


def unfuse_refused(model: onnx.ModelProto, backend: Backend, on_cpu: Collection[str]) -> onnx.ModelProto:
    """Return `model`, or a copy in which such nodes are rewritten, apart from those whose ids are `on_cpu`.

    One node of each kind is offered alone. Its kind is rewritten only if the vendor takes all of the rewrite.
    """
    fused = [
        index
        for index, node in enumerate(model.graph.node)
        if operator_name(node) in FUSED_OPERATORS and node_id(node) not in on_cpu
    ]
    if not fused:
        return model
    cutter, types = Cutter(model), all_types(model)
    kinds: dict[str, list[int]] = {}
    for index in fused:
        kinds.setdefault(_kind(cutter, index, types), []).append(index)
    refused = [index for alike in kinds.values() if _gains(cutter, alike[0], types, backend) for index in alike]
    if not refused:
        return model
    operators = sorted({operator_name(cutter.nodes[index]) for index in refused})
    print(f"Rewriting {len(refused)} nodes that {backend.vendor} does not take: {', '.join(operators)}")
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    rewrite_nodes(copy, {node_id(cutter.nodes[index]) for index in refused})
    return copy


def _kind(cutter: Cutter, index: int, types: Mapping[str, onnx.TypeProto]) -> str:
    node = cutter.nodes[index]
    values = [(name in cutter.weights, name in types and describe_type(types[name])) for name in node.input]
    attributes = sorted(each.SerializeToString(deterministic=True) for each in node.attribute)
    return repr([operator_name(node), attributes, values, list(map(bool, node.output))])


def _gains(cutter: Cutter, index: int, types: Mapping[str, onnx.TypeProto], backend: Backend) -> bool:
    """Return whether the vendor refuses the node, and takes its rewrite."""
    alone, rewritten = (cutter.submodel([index], types) for _ in range(2))
    if index in cutter.constant or any(shape_of(value.type) is None for value in alone.graph.input):
        return False
    has_rewrite = rewrite_nodes(rewritten, {node_id(cutter.nodes[index])})
    return has_rewrite and not backend.takes(alone) and backend.takes(rewritten)
