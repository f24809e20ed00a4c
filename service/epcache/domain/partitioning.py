"""In which cuts a model is tried, so that its compile fits a memory budget, and its worker even without one."""

from dataclasses import dataclass
from typing import NamedTuple

from ep_context.compile.backends import traits_of
from ep_context.compile.messages import NO_CUTS, Cuts, Route, Target, Weight
from epcache.domain.budget import SMALLEST_PARTITION, Budget, compiler_heap, weight_room
from epcache_base.problems import Problem

_MAX_CUTS = 4


class MemoryLimit(NamedTuple):
    size: int
    name: str
    """What sets it, as a message calls that."""


class Attempt(NamedTuple):
    cuts: Cuts
    reason: str | None = None
    """Why the model is cut finer than the request asks."""


class PartitionTooLarge(Problem):
    """A compiler or its result ran out of memory, so smaller partitions may help."""

    def __init__(self, detail: str, step: str, **extra: object) -> None:
        super().__init__("out_of_memory", detail, step=step, **extra)
        self.step = step


@dataclass(frozen=True)
class Partitioning:
    target: Target
    limit: MemoryLimit
    """Of the process that compiles."""
    budget: Budget | None
    weight_bytes: int
    largest_weight: Weight
    most_at_once: int | None = None
    """Bytes of weights that no partition is to pass, whatever the memory."""

    def routes(self) -> list[Route]:
        """Return the routes to try. The first needs the least memory."""
        return self.target["routes"][:1] if self.budget else self.target["routes"]

    def attempts(self) -> list[Attempt]:
        """Return the cuts to try. Each is for when the one before it runs out of memory."""
        budgeted = [Attempt(self.budget.cuts(size)) for size in self.budget.partition_sizes()] if self.budget else []
        if self._binding_budget:
            return budgeted
        asked = budgeted[0] if budgeted else Attempt({**NO_CUTS, "partition_bytes": self.most_at_once})
        most = asked.cuts["partition_bytes"] or self.weight_bytes
        room = weight_room(self.limit.size, compiler_heap(self.target))
        # A guess is no reason to cut: the compiler may keep the weights on its device.
        is_known = traits_of(self.target).compiler_heap is not None
        at_once = min(most, self.weight_bytes)
        is_too_large = is_known and at_once > room
        finer = [
            Attempt({**asked.cuts, "partition_bytes": size}, self._reason(size, by_estimate=is_too_large and not turn))
            for turn, size in enumerate(self._sizes_below(at_once, room))
        ]
        return finer if is_too_large and finer else [asked, *finer]

    def refusal(self, failure: PartitionTooLarge, last: Attempt) -> Problem:
        """Return the end of a build whose last attempt ran out of memory too."""
        obstacle = self._obstacle(last.cuts["partition_bytes"])
        if budget := self._binding_budget:
            return budget.exceeded(failure.step, obstacle)
        return PartitionTooLarge(f"{failure.detail} {obstacle}".strip(), **failure.extra)

    @property
    def _binding_budget(self) -> Budget | None:
        return self.budget if self.budget and self.budget.child <= self.limit.size else None

    def _sizes_below(self, too_many_bytes: int, room: int) -> list[int]:
        floor = max(self.largest_weight["size"], SMALLEST_PARTITION)
        if too_many_bytes < self.largest_weight["size"] + SMALLEST_PARTITION:
            return []
        # More than half, or whole nodes would leave a small third partition.
        sizes = [max(min(room * 4 // 5, too_many_bytes * 3 // 5), SMALLEST_PARTITION)]
        while len(sizes) < _MAX_CUTS and sizes[-1] > floor:
            sizes.append(max(sizes[-1] // 2, SMALLEST_PARTITION))
        return sizes

    def _reason(self, size: int, *, by_estimate: bool) -> str:
        needs = "would need" if by_estimate else "needed"
        cause = f"The build {needs} more than {self.limit.size >> 20:,} MiB ({self.limit.name})"
        return f"{cause}, so the graph is cut into partitions of up to {size >> 20:,} MiB of weights."

    def _obstacle(self, partition_bytes: int | None) -> str:
        name, size = self.largest_weight["name"], self.largest_weight["size"]
        if size >= max(partition_bytes or 0, SMALLEST_PARTITION):
            cause = f"The weight {name!r} alone has {size >> 20:,} MiB, and a weight is never divided"
            return f"{cause}; its node can be kept on the CPU (cpu)."
        if partition_bytes and partition_bytes < self.weight_bytes:
            return f"Partitions of {partition_bytes >> 20:,} MiB of weights did not help."
        return ""
