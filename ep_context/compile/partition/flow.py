"""Describe a compiled graph for people: its partitions, its connected nodes on the CPU, and the values between them."""

from collections import Counter
from collections.abc import Collection, Iterable

import onnx

from ep_context.compile.graph.cutting import Cutter
from ep_context.compile.graph.wording import shortened
from ep_context.compile.messages import Flow, FlowPart
from ep_context.compile.partition.origins import nodes_behind
from ep_context.walk import is_context, operator_name

_MAX_PARTS = 64
_MAX_NAMES = 256
"""A manifest is read for each hit, so these keep it small."""


def flow_of(source: Cutter, compiled: onnx.ModelProto, repaired: Collection[str]) -> Flow:
    """Return the flow of the model that was `compiled` from `source`. `repaired` are first outputs of source nodes."""
    result = Cutter(compiled)
    result.find_constants(excluding=[index for index, node in enumerate(result.nodes) if is_context(node)])
    groups = _groups(result)
    position_of = {index: position for position, group in enumerate(groups) for index in group}
    inputs = [value.name for value in compiled.graph.input]
    parts: list[FlowPart] = []
    for position, group in enumerate(groups[:_MAX_PARTS]):
        nodes = [result.nodes[index] for index in group]
        read = {name for index in group for name in result.reads[index]}
        made = [name for node in nodes for name in node.output]
        is_partition = is_context(nodes[0])
        inner = [source.nodes[index] for index in nodes_behind(source, made, result.maker)] if is_partition else nodes
        parts.append(
            {
                "kind": "partition" if is_partition else "cpu",
                "operators": dict(Counter(map(operator_name, inner)).most_common()),
                "reads": sorted({position_of.get(result.maker.get(name, -1), position) for name in read} - {position}),
                "inputs": _names(name for name in inputs if name in read)[:8],
                "outputs": _names(name for name in made if name in result.graph_outputs)[:8],
                "repaired": [name for node in inner for name in node.output if name in repaired],
            }
        )
    outputs = _names(value.name for value in compiled.graph.output)
    return {"inputs": _names(inputs), "parts": parts, "parts_left_out": len(groups) - len(parts), "outputs": outputs}


def _names(names: Iterable[str]) -> list[str]:
    return [shortened(name) for name in names][:_MAX_NAMES]


def _groups(graph: Cutter) -> list[list[int]]:
    """Return each context node alone and the other nodes in groups, in an order in which they can run.

    Connected nodes on the CPU are joined if as many partitions lie before each, so no group both feeds and reads one.
    """
    depths: dict[int, int] = {}
    leaders: dict[int, int] = {}

    def leader_of(index: int) -> int:
        while leaders[index] != index:
            leaders[index] = leaders[leaders[index]]
            index = leaders[index]
        return index

    for index, node in enumerate(graph.nodes):
        if index in graph.constant:
            continue
        before = [maker for name in graph.reads[index] if (maker := graph.maker.get(name, -1)) in depths]
        depths[index], leaders[index] = max((depths[each] for each in before), default=0) + is_context(node), index
        for each in before:
            if depths[each] == depths[index] and not is_context(graph.nodes[each]):
                leaders[leader_of(each)] = leader_of(index)
    groups: dict[int, list[int]] = {}
    for index in sorted(depths, key=lambda index: (depths[index], not is_context(graph.nodes[index]))):
        groups.setdefault(leader_of(index), []).append(index)
    return list(groups.values())
