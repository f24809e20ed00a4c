"""Say why each node of a result is on the CPU, in one wording for all nodes that share a cause."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

import onnx

from ep_context.compile.graph.defaults import is_relay
from ep_context.compile.graph.editing import node_id
from ep_context.compile.messages import CpuOperator, Repair
from ep_context.compile.partition.origins import Origins
from ep_context.compile.partition.placement import INDEPENDENT
from ep_context.walk import is_context, nested_nodes, operator_name

_QUOTED_NAME = re.compile(r"(?<!\w)'[^']*'")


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
