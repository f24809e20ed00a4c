"""How a memory budget for the whole process tree is divided."""

from dataclasses import dataclass

from ep_context.compile.messages import Cuts
from epcache.domain.errors import Problem

# Fixed, so that one budget gives the same cuts on every machine. benchmarks/ checks that they hold.
_SERVICE_BYTES = 160 << 20
_COMPILER_BYTES = 96 << 20
_SMALLEST_PARTITION = 8 << 20


@dataclass(frozen=True)
class Budget:
    total: int

    def require_room(self) -> None:
        if self.weight_room < _SMALLEST_PARTITION:
            least = (_SERVICE_BYTES + _COMPILER_BYTES + _SMALLEST_PARTITION) >> 20
            raise Problem(
                "budget_too_small",
                f"A memory_budget of {self.total:,} bytes leaves no room for weights beside the service and the "
                f"compiler. Give at least {least}MiB.",
            )

    @property
    def child(self) -> int:
        return self.total - _SERVICE_BYTES

    @property
    def weight_room(self) -> int:
        return self.child - _COMPILER_BYTES

    def partition_sizes(self) -> list[int]:
        """Bytes of weights in one partition, to try in turn: some operators need several times their weights."""
        return [self.weight_room * 4 // 5 >> halvings for halvings in range(4)]

    def cuts(self, partition_bytes: int) -> Cuts:
        return {"partition_bytes": partition_bytes, "weight_room": self.weight_room}

    def exceeded(self, step: str) -> Problem:
        return Problem(
            "budget_too_small",
            f"No cut meets the memory budget of {self.total >> 20:,} MiB: the {step} step needs more than the "
            f"{self.child >> 20:,} MiB left beside the service. Raise memory_budget, or make the shapes smaller.",
        )
