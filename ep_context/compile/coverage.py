"""How much of a model's arithmetic is compiled, and when that is too little to count."""

from typing import NamedTuple

from ep_context.compile.arithmetic import Arithmetic, Work, total
from ep_context.compile.origins import Origins

_NEXT_TO_NONE = 0.01
_SMALLEST_NETWORK = Work(operations=100_000, layers=3)


def is_network(work: Work) -> bool:
    """Return whether that is the work of a network, rather than of an operator or two. Only then do shares matter."""
    return work.operations >= _SMALLEST_NETWORK.operations and work.layers >= _SMALLEST_NETWORK.layers


class Coverage(NamedTuple):
    share: float
    on_cpu: dict[int, Work]
    """By the index of a source node. It leaves out those that are compiled."""

    @property
    def is_next_to_none(self) -> bool:
        """Whether a network is left on the CPU, and the partitions do hardly anything."""
        return self.share < _NEXT_TO_NONE and is_network(total(self.on_cpu.values()))


def coverage_of(origins: Origins) -> Coverage:
    """Compare the arithmetic of a result's partitions with that of its nodes on the CPU."""
    source, result = origins.source, origins.result
    if origins.partitions and len(origins.partitions) == len(result.nodes):
        return Coverage(1.0, {})
    before = Arithmetic(source.model)
    left = total(Arithmetic(result.model, before).work).operations
    compiled = {origin for index in origins.partitions for origin in origins.of(index)}
    on_cpu = {index: work for index, work in enumerate(before.work) if index not in compiled}
    # Either can be too high: the first where a node is compiled in part, the second where nodes are handed back fused.
    done = min(total(before.work[index] for index in compiled).operations, total(before.work).operations - left)
    if not left:
        return Coverage(float(bool(origins.partitions)), on_cpu)
    return Coverage(max(done, 0) / (max(done, 0) + left), on_cpu)
