"""How much of a model's arithmetic is compiled, and when that is too little to count."""

from typing import NamedTuple

from ep_context.compile.graph.arithmetic import Arithmetic, Work, computes, total
from ep_context.compile.partition.origins import Origins

_NEXT_TO_NONE = 0.01
_SMALLEST_NETWORK = Work(operations=100_000, layers=3, weights=20_000)
_FILTER_BANK_LAYERS = 3
"""A spectrogram has so many, and float16 cannot hold it. Its repair is the right result, however little is left."""


def is_network(work: Work) -> bool:
    """Return whether that is the work of a network, rather than of an operator or two. Only then do shares matter."""
    return all(has >= needs for has, needs in zip(work, _SMALLEST_NETWORK, strict=True))


class Coverage(NamedTuple):
    share: float
    on_cpu: dict[int, Work]
    """By the index of a source node. It leaves out those that are compiled."""

    def is_next_to_none(self, *, has_repairs: bool) -> bool:
        """Return whether a network is left on the CPU, and the partitions do hardly anything."""
        left = total(self.on_cpu.values())
        is_filter_bank = has_repairs and left.layers <= _FILTER_BANK_LAYERS
        return self.share < _NEXT_TO_NONE and is_network(left) and not is_filter_bank


def coverage_of(origins: Origins) -> Coverage:
    """Compare the arithmetic of a result's partitions with that of its nodes on the CPU."""
    source, result = origins.source, origins.result
    if origins.partitions and len(origins.partitions) == len(result.nodes):
        return Coverage(1.0, {})
    work = Arithmetic(source.model).work
    left = {index: origins.of(index) for index, node in enumerate(result.nodes) if computes(node)}
    compiled = {origin for index in origins.partitions for origin in origins.of(index)}
    compiled.difference_update(*left.values())
    done, whole = total(work[index] for index in compiled).operations, total(work).operations
    # A node that the provider made up, between two partitions, took its work out of what they seem to do.
    if made_up := [index for index, found in left.items() if not found and index not in result.constant]:
        after = Arithmetic(result.model).work
        done = max(done - total(after[index] for index in made_up).operations, 0)
    on_cpu = {index: each for index, each in enumerate(work) if index not in compiled}
    return Coverage(done / whole if whole else float(bool(origins.partitions)), on_cpu)
