"""Find the nodes that would cost a partition of their own, and do next to none of the work."""

from collections.abc import Collection, Iterable, Mapping

import onnx

from ep_context import tensors
from ep_context.compile.graph.arithmetic import Arithmetic, total
from ep_context.compile.graph.cutting import Cutter
from ep_context.compile.partition.coverage import is_network
from ep_context.signature import is_static

_NEGLIGIBLE = 1e-4
"""Of the arithmetic that the backend gets. Handing values to a device and back takes longer than that."""


def leading_on_cpu(cutter: Cutter, done: Collection[int], on_cpu: Collection[int]) -> list[int]:
    """Return the nodes on the CPU that can run before any more is compiled, and so need not part two partitions."""
    found: dict[int, None] = {}
    for index in sorted(each for each in on_cpu if each not in done):
        makers = (cutter.maker[name] for name in cutter.reads[index] if name in cutter.maker)
        if all(maker in found or maker in done or maker in cutter.constant for maker in makers):
            found[index] = None
    return list(found)


def slivers(cutter: Cutter, on_cpu: Collection[int], types: Mapping[str, onnx.TypeProto]) -> list[int]:
    """Return the nodes that save a partition by joining those `on_cpu`. Only a network has any.

    A partition ends because nodes on the CPU wait for some of its values. If those take next to no arithmetic, as an
    attention mask does, the CPU can make them too, and the rest of the partition joins the next.
    """
    runs = list(cutter.runs(set(leading_on_cpu(cutter, (), on_cpu)), on_cpu, None)) if on_cpu else []
    compiled = [position for position, run in enumerate(runs) if not run.on_cpu]
    if len(compiled) < 2:
        return []
    arithmetic = Arithmetic(cutter.model)
    offered = total(arithmetic.work[index] for position in compiled for index in runs[position].nodes)
    if not is_network(offered):
        return []

    def is_sliver(nodes: set[int]) -> bool:
        # A size that crossed a cut would hide the shapes after it from the compiler.
        made = (name for index in nodes for name in cutter.nodes[index].output)
        crossing = (n for n in made if any(r not in nodes and r not in on_cpu for r in cutter.readers.get(n, ())))
        return (
            total(arithmetic.work[index] for index in nodes).operations <= offered.operations * _NEGLIGIBLE
            and not any(tensors.is_external(cutter.weights[name]) for name in cutter.weights_of(list(nodes)))
            and all(name in types and is_static(types[name]) and arithmetic.is_data(name) for name in crossing)
        )

    found, partition = set[int](), set[int]()
    for position in compiled:
        partition.update(runs[position].nodes)
        awaited = partition if position == compiled[-1] else _ancestors(cutter, runs[position + 1].nodes, partition)
        if is_sliver(awaited):
            found |= awaited
            partition -= awaited
        else:
            partition = set()
    return sorted(found)


def _ancestors(cutter: Cutter, nodes: Iterable[int], among: Collection[int]) -> set[int]:
    found, unvisited = set[int](), list(nodes)
    while unvisited:
        for name in cutter.reads[unvisited.pop()]:
            if (maker := cutter.maker.get(name, -1)) in among and maker not in found:
                found.add(maker)
                unvisited.append(maker)
    return found
