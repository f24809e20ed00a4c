"""One measure of epcache beside its peer."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

MIB = 1 << 20
HEADER = "| measure | epcache | peer | ratio (range) | goal | |\n|---|---|---|---|---|---|"


class Point(NamedTuple):
    plot: str
    x: float | str
    values: dict[str, float]


@dataclass(frozen=True)
class Result:
    measure: str
    unit: str
    ours: Sequence[float]
    peer: str
    theirs: Sequence[float]
    """Of the same rounds."""
    at_most: float | None = None
    at_least: float | None = None
    """Goals for the median of the rounds' ratios."""
    point: Point | None = None

    @property
    def ratios(self) -> list[float]:
        return [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    @property
    def is_missed(self) -> bool:
        return not (self.at_least or 0) <= statistics.median(self.ratios) <= (self.at_most or float("inf"))

    def row(self) -> str:
        ratios = self.ratios
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else "one run"
        goal = f"≤ {self.at_most:g}" if self.at_most else f"≥ {self.at_least:g}" if self.at_least else ""
        cells = [self.measure, self._figure(self.ours), f"{self.peer}: {self._figure(self.theirs)}"]
        cells += [
            f"{statistics.median(ratios):.2f} ({spread})",
            goal,
            goal and ("**missed**" if self.is_missed else "met"),
        ]
        return f"| {' | '.join(cells)} |"

    def _figure(self, values: Sequence[float]) -> str:
        value = statistics.median(values)
        return f"{value:,.0f} {self.unit}" if value >= 20 else f"{value:.2f} {self.unit}"


class Check(NamedTuple):
    """A goal that is no ratio."""

    measure: str
    ours: str
    theirs: str
    goal: str
    is_met: bool

    @property
    def is_missed(self) -> bool:
        return not self.is_met

    def row(self) -> str:
        cells = [self.measure, self.ours, self.theirs, "", self.goal, "met" if self.is_met else "**missed**"]
        return f"| {' | '.join(cells)} |"


def in_turn(rounds: int, *measures: Callable[[], float]) -> list[list[float]]:
    """Each one's values. They take turns, so that a slow minute of the machine hits all alike."""
    return [list(values) for values in zip(*([each() for each in measures] for _ in range(rounds)), strict=True)]
