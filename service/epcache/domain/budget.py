"""How much memory a compile takes, and how a budget for the whole process tree is divided."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ep_context.compile.backends import traits_of
from ep_context.compile.backends.vendor import CompilerHeap
from ep_context.compile.hosts import is_agents
from ep_context.compile.messages import Cuts, Sizes, Target
from epcache_base.problems import Problem
from epcache_client.protocol.builds import Build
from epcache_client.protocol.spec import BuildSpec

# Fixed, so that one budget gives the same cuts on every machine. benchmarks/ checks that they hold.
_SERVICE_BYTES = 160 << 20
_LEANEST_COMPILER = CompilerHeap(96 << 20, 1)
_UNKNOWN_COMPILER = CompilerHeap(128 << 20, 3)
SMALLEST_PARTITION = 8 << 20
_STEP_BYTES = 256 << 20
_VALUES_AT_ONCE = 3


def expected_heap(target: Target, build: Build, size_of: Callable[[str], int | None]) -> int:
    """Return the bytes of heap that a compile is expected to take. `size_of` gives a file's size by its digest."""
    source_bytes = sum(size_of(digest) or 0 for digest in {build.model, *build.files.values()})
    return prepared_heap(target, build, {"constant_bytes": source_bytes, "largest_value_bytes": 0})


def prepared_heap(target: Target, build: Build, sizes: Sizes) -> int:
    """Return the same, once preparation has shown the model's sizes."""
    # Of a build on an agent, only the preparation and the source's own run are here.
    blobs = 1 if is_agents(target["fingerprint"]) else traits_of(target).heap_per_source_byte
    compiling, running = sizes["constant_bytes"] * blobs, sizes["largest_value_bytes"] * _VALUES_AT_ONCE
    return build.memory_budget or int(max(compiling, running)) + _STEP_BYTES


def compiler_heap(target: Target) -> CompilerHeap:
    """Return what that compiler needs, or else a guess."""
    return traits_of(target).compiler_heap or _UNKNOWN_COMPILER


def weight_room(heap: int, compiler: CompilerHeap) -> int:
    """Return the bytes of weights that a step with so much heap can compile at once."""
    return int((heap - compiler.base) / compiler.per_weight_byte)


@dataclass(frozen=True)
class Budget:
    total: int
    compiler: CompilerHeap = _LEANEST_COMPILER

    def require_room(self) -> None:
        """Raise `budget_too_small` if not even the smallest partition fits."""
        if self.weight_room < SMALLEST_PARTITION:
            needed = _SERVICE_BYTES + self.compiler.base + SMALLEST_PARTITION * self.compiler.per_weight_byte
            least = math.ceil(needed / (1 << 20))
            cause = f"A memory_budget of {self.total:,} bytes leaves no room for weights beside the service"
            raise Problem("budget_too_small", f"{cause} and the compiler. Give at least {least}MiB.")

    @property
    def child(self) -> int:
        return self.total - _SERVICE_BYTES

    @property
    def weight_room(self) -> int:
        return weight_room(self.child, self.compiler)

    def partition_sizes(self) -> list[int]:
        """Return the bytes of weights in a partition, to try in turn: some operators need several times theirs."""
        return [self.weight_room * 4 // 5 >> halvings for halvings in range(4)]

    def cuts(self, partition_bytes: int) -> Cuts:
        """Return the limits for one attempt with partitions of that size."""
        return {"partition_bytes": partition_bytes, "weight_room": self.weight_room}

    def exceeded(self, step: str, obstacle: str = "") -> Problem:
        """Return the refusal for a step that ran out of memory under this budget. `obstacle` says what was not cut."""
        cause = f"The model cannot be split to fit the memory budget of {self.total >> 20:,} MiB"
        needs = f"the {step} step needs more than the {self.child >> 20:,} MiB left beside the service"
        sentences = [f"{cause}: {needs}.", obstacle, "Raise memory_budget, or make the shapes smaller."]
        return Problem("budget_too_small", " ".join(filter(None, sentences)))


def budget_of(target: Target, build: BuildSpec) -> Budget | None:
    """Return a build's budget, if it has one. Raises `budget_too_small` if the target's compiler alone needs more."""
    if not build.memory_budget:
        return None
    budget = Budget(build.memory_budget, compiler_heap(target))
    budget.require_room()
    return budget
