"""Find the few units that need more bits for the outputs to stay within an error."""

import bisect
import heapq
import math
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx

from ep_context.compile.backends.interface import Values
from ep_context.compile.inputs.calibration import Calibration, Example
from ep_context.compile.inputs.capture import open_on_cpu
from ep_context.compile.messages import Agreement
from ep_context.compile.quantise.agreement import agreements, usual_sizes, worst_error
from ep_context.compile.quantise.widths import FLOAT, Unit, Units, Widths
from ep_context.compile.quantise.writer import Writer

_RANKING_RUNS = 48
_RANKING_WORK, _CHECKING_WORK = 40e6, 300e6
"""How many numbers the activations of one trial's inputs may have together."""
_MOST_FLOAT = 0.5
"""With a larger share of its numbers in float, a model is not worth calling quantised."""


class Judge:
    """Holds models against what the float model gave."""

    def __init__(self, model: onnx.ModelProto, folder: Path, judged: list[str], examples: Sequence[Example]) -> None:
        """Run the float `model` on the examples, whose outputs then wait in files."""
        self._folder = folder
        self._judged = judged
        run = open_on_cpu(self._showing(model), folder)
        for example in examples:
            outputs = run(example.read())
            example.path.with_suffix(".float").write_bytes(pickle.dumps({name: outputs[name] for name in judged}))
        self._sizes = usual_sizes(map(self._wanted, examples))

    def compare(self, model: onnx.ModelProto, examples: Sequence[Example]) -> dict[str, Agreement]:
        """Return how each judged value agrees on the examples."""
        run = open_on_cpu(self._showing(model), self._folder)
        return agreements(((run(each.read()), self._wanted(each)) for each in examples), self._sizes)

    def _wanted(self, example: Example) -> Values:
        wanted: Values = pickle.loads(example.path.with_suffix(".float").read_bytes())
        return wanted

    def _showing(self, model: onnx.ModelProto) -> onnx.ModelProto:
        shown = onnx.ModelProto()
        shown.CopyFrom(model)
        outputs = {value.name for value in model.graph.output}
        shown.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self._judged if name not in outputs)
        return shown


def examples_for(units: Units, calibration: Calibration) -> tuple[list[Example], list[Example]]:
    """Return the inputs that rank the units, and those besides the held-out ones that check a choice."""
    work = sum(map(units.elements, units.range)) or 1
    ranking = min(max(int(_RANKING_WORK / work), 1), 16)
    checking = min(max(int(_CHECKING_WORK / work) - len(calibration.held_out), 0), 32)
    return calibration.seen[:ranking], calibration.seen[:checking]


class Search:
    def __init__(self, writer: Writer, judge: Judge, calibration: Calibration) -> None:
        self.harms: dict[Unit, tuple[float, int]] = {}
        """For a unit that was raised: the error of rounding only its group, and how many units that has."""
        self._writer = writer
        self._units = writer.units
        self._judge = judge
        self._held_out = calibration.held_out
        self._ranking, self._checking = examples_for(writer.units, calibration)
        self._errors: dict[tuple[int, ...], float] = {}

    def run(self, activation_bits: int, aim: float) -> Widths:
        """Return the narrowest widths that keep the error within `aim`, or else the best that there are."""
        units = self._units
        start = {unit: activation_bits if unit.kind == "activation" else 8 for unit in units.all}
        if self.error(start) <= aim:
            return start
        widest = dict.fromkeys(start, 16)
        if self.error(widest) > aim / 2:  # which would leave 8 bits no room
            ranked = self._affordable(self._ranked(list(start), 16), widest)
            half = aim / 2 if self.error(widest | dict.fromkeys(ranked, FLOAT)) <= aim / 2 else aim
            floats = dict.fromkeys(self._fewest(ranked, widest, FLOAT, half), FLOAT)
            start, widest = start | floats, widest | floats
        if self.error(widest) > aim:
            return widest
        if self.error(start) <= aim:
            return start
        ranked = self._ranked([unit for unit in start if start[unit] == 8], 8)
        return start | dict.fromkeys(self._fewest(ranked, start, 16, aim), 16)

    def error(self, widths: Widths) -> float:
        """Return the error on the held-out inputs. Where those are few and cheap, the others must bear it out."""
        if (key := tuple(widths.values())) not in self._errors:
            model = self._writer.quantised(widths)
            sets = filter(None, (self._held_out, self._checking if len(self._checking) >= len(self._held_out) else []))
            self._errors[key] = max(worst_error(self._judge.compare(model, each)) for each in sets)
            raised = {bits: sum(each == bits for each in key) for bits in (8, 16, FLOAT)}
            print(f"With {raised[8]} values of 8 bits, {raised[16]} of 16 and {raised[FLOAT]} in float,", end=" ")
            print(f"the error is {self._errors[key]:.3g}")
        return self._errors[key]

    def _fewest(self, ranked: list[Unit], base: Widths, bits: int, aim: float) -> list[Unit]:
        """Return a short start of `ranked` that meets `aim` once it has `bits`, or else all."""
        counts = sorted({*(round(1.2**power) for power in range(64) if 1.2**power < len(ranked)), len(ranked)})

        def meets(count: int) -> bool:
            return self.error({**base, **dict.fromkeys(ranked[:count], bits)}) <= aim

        return ranked[: counts[bisect.bisect_left(counts, True, hi=len(counts) - 1, key=meets)]]

    def _affordable(self, ranked: list[Unit], base: Widths) -> list[Unit]:
        def is_too_many(count: int) -> bool:
            return shares(self._units, {**base, **dict.fromkeys(ranked[:count], FLOAT)}, None)[FLOAT] > _MOST_FLOAT

        return ranked[: bisect.bisect_left(range(1, len(ranked) + 1), True, key=is_too_many)]

    def _ranked(self, units: list[Unit], bits: int) -> list[Unit]:
        """Return the units by the harm that rounding them to `bits` does, for what it costs to raise them.

        A run for each would take too long. So groups are rounded, and the most harmful one is halved again and again.
        Independent errors add up by their squares.
        """

        def harm_of(group: list[Unit]) -> float:
            return worst_error(self._judge.compare(self._writer.rounding_only(group, bits), self._ranking)) ** 2

        by_kind = [[unit for unit in units if unit.kind == kind] for kind in ("activation", "weights")]
        by_kind[0].sort(key=self._units.coarseness, reverse=True)
        groups = _halved_by_harm([each for each in by_kind if each], harm_of)
        groups.sort(key=lambda pair: -pair[0] / sum(map(self._units.elements, pair[1])))
        for harm, group in groups:
            self.harms |= {unit: (math.sqrt(harm), len(group)) for unit in group}
        return [unit for _, group in groups for unit in group]


def _halved_by_harm(groups: list[list[Unit]], harm_of: Callable[[list[Unit]], float]) -> list[tuple[float, list[Unit]]]:
    done, waiting = list[tuple[float, list[Unit]]](), [(-harm_of(group), group) for group in groups]
    heapq.heapify(waiting)
    runs = len(waiting)
    while waiting and runs < _RANKING_RUNS:
        negative, group = heapq.heappop(waiting)
        if len(group) == 1:
            done.append((-negative, group))
            continue
        for half in (group[: len(group) // 2], group[len(group) // 2 :]):
            heapq.heappush(waiting, (-harm_of(half), half))
        runs += 2
    return [*done, *((-negative, group) for negative, group in waiting)]


def shares(units: Units, widths: Widths, kind: str | None) -> dict[int, float]:
    """Return the share of one kind's numbers, or of all, that has each width in the graph."""
    of_nodes, cutter = units.node_widths(widths), units.layout.cutter
    totals = dict.fromkeys((8, 16, FLOAT), 0.0)
    for unit in (each for each in units.all if kind in (None, each.kind)):
        maker = cutter.maker.get(unit.name, -1)
        width = of_nodes.get(maker, FLOAT) if maker in units.of_node else widths[unit]
        totals[widths[unit] if unit.kind == "weights" and width != FLOAT else width] += units.elements(unit)
    return {width: total / (sum(totals.values()) or 1) for width, total in totals.items()}
