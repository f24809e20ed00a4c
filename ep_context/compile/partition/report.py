"""Describe a compiled graph for people: why each node on the CPU is there, and how its parts are connected."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

import onnx

from ep_context.compile.graph.cutter import Cutter
from ep_context.compile.graph.defaults import is_relay
from ep_context.compile.graph.names import node_id, node_label, shortened
from ep_context.compile.messages import CpuOperator, Flow, FlowPart, Repair
from ep_context.compile.partition.origins import Origins, nodes_behind
from ep_context.compile.partition.placement import INDEPENDENT
from ep_context.walk import is_context, nested_nodes, operator_name

_QUOTED_NAME = re.compile(r"(?<!\w)'[^']*'")
_MAX_PARTS = 64
_MAX_NAMES = 256
"""A manifest is read for each hit, so these keep it small."""


def cpu_operators(
    origins: Origins, reasons: Mapping[int, str], repairs: Sequence[Repair], unexplained: str
) -> list[CpuOperator]:
    """Count the result's nodes on the CPU by cause and operator, the largest cause first.

    `reasons` is by the index of a source node. A node in a subgraph has the cause of the node that holds it.
    """
    result, causes = origins.result, dict[int, str]()
    wordings = _merged(origins, reasons, {repair["output"] for repair in repairs})
    for index in reversed(range(len(result.nodes))):
        if is_context(result.nodes[index]) or is_relay(result.nodes[index]):
            continue
        found = (wordings.get(origin) for origin in origins.of(index))
        if index in result.constant:  # it only prepares a weight for another node
            found = (causes.get(each) for name in result.nodes[index].output for each in result.readers.get(name, ()))
        is_alone = index in result.constant and result.readers.keys().isdisjoint(result.nodes[index].output)
        causes[index] = next(filter(None, found), INDEPENDENT if is_alone else unexplained)
    by_cause: dict[str, list[onnx.NodeProto]] = {}
    for index in sorted(causes):
        by_cause.setdefault(causes[index], []).append(result.nodes[index])
    counted = {cause: Counter(map(operator_name, nested_nodes(nodes))) for cause, nodes in by_cause.items()}
    entries: list[CpuOperator] = []
    for cause, counts in sorted(counted.items(), key=lambda pair: -pair[1].total()):
        outer = set(map(operator_name, by_cause[cause]))  # the cause is theirs, so they come first
        ordered = sorted(counts.most_common(), key=lambda pair: pair[0] not in outer)
        entries += [{"operator": operator, "count": count, "reason": cause} for operator, count in ordered]
    return entries


def _merged(origins: Origins, reasons: Mapping[int, str], repaired: set[str]) -> dict[int, str]:
    """Let the first of several reasons stand for all that differ only in names, or are one operator's repairs."""
    groups: dict[tuple[bool, str], list[int]] = {}
    for index, reason in sorted(reasons.items()):
        node = origins.source.nodes[index]
        key = (True, operator_name(node)) if node_id(node) in repaired else (False, _QUOTED_NAME.sub("", reason))
        groups.setdefault(key, []).append(index)
    wordings: dict[int, str] = {}
    for first, *others in groups.values():
        differs = any(reasons[index] != reasons[first] for index in others)
        likewise = f"{reasons[first].rstrip('.')}; likewise for {len(others)} more"
        wordings |= dict.fromkeys([first, *others], likewise if differs else reasons[first])
    return wordings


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
                "nodes": [] if is_partition else _names(map(node_label, nodes[:8])),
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
