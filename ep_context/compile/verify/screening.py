"""The screen step: try each distinct kind of node alone, on hard inputs, unless its verdict is known.

A whole model's error can hide a wrong node, and its generated inputs may never reach the node's weak spot.
"""

import contextlib
import functools
import json
import math
import pickle
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ep_context import tensors
from ep_context.compile.backends.interface import Values
from ep_context.compile.capture import open_on_cpu, probe_of, shape_name
from ep_context.compile.editing import node_id, node_label
from ep_context.compile.inputs.samples import Feed
from ep_context.compile.journal import Journal, Unfinished
from ep_context.compile.messages import PREPARED_MODEL, Screened, ScreenRequest, Verdict
from ep_context.compile.quantisation import is_quantised
from ep_context.compile.repairs import apply_plan, repair_for
from ep_context.compile.runtime import RUNTIME_ERRORS
from ep_context.compile.verify.hard_inputs import STYLES, attention_mask, invent
from ep_context.compile.verify.reference import Case, Reference
from ep_context.compile.verify.trials import Trials
from ep_context.compile.verify.units import Unit, Units
from ep_context.signature import shape_of
from ep_context.walk import operator_name

# By the number of values that go into a node. Few values need many runs to meet each combination.
_RUNS = ((1 << 8, 12), (1 << 14, 6), (1 << 18, 3), (math.inf, 1))
_SMALL_WORK = 1 << 20
_NO_INPUTS = "no inputs could be made for them"


def run(request: ScreenRequest) -> Screened:
    return _Screening(request).run()


class _Screening:
    def __init__(self, request: ScreenRequest) -> None:
        self._request = request
        self._trials = Trials(request)
        self._journal = Journal(self._trials.folder, request["deadline"])
        self._model = onnx.load(self._trials.folder / PREPARED_MODEL, load_external_data=False)
        plan = request["model"]
        settled = {*apply_plan(self._model, {**plan, "repairs": []}, self._trials.backend)}
        self._settled = settled | {repair["output"] for repair in plan["repairs"]}
        self._units = Units(self._model)

    def run(self) -> Screened:
        nodes, kinds = self._units.cutter.nodes, dict[str, list[Unit]]()
        for unit in self._units.on_data(self._settled):
            kinds.setdefault(self._units.kind(unit), []).append(unit)
        known = _read_verdicts(Path(self._request["verdicts"]), kinds)
        untried = {
            kind: min(units, key=lambda unit: node_id(nodes[unit.index]))  # the order of nodes varies between runs
            for kind, units in kinds.items()
            if kind not in known
        }
        captures = self._capture([unit for unit in untried.values() if self._units.needs_capture(unit)])
        outcomes = {kind: self._try(kind, unit, captures) for kind, unit in untried.items()}
        new = {kind: outcome for kind, outcome in outcomes.items() if not isinstance(outcome, str)}
        repairs = [
            repair_for(nodes[unit.index], error, rewritten=verdict["rewritten"])
            for kind, verdict in (known | new).items()
            if (error := verdict["error"])
            for unit in kinds[kind]
        ]
        missed = {operator_name(nodes[untried[k].index]): each for k, each in outcomes.items() if isinstance(each, str)}
        left_out = [
            f"trying {', '.join(name for name in missed if missed[name] == reason)} nodes alone: {reason}"
            for reason in Counter(missed.values())
        ]
        return {"repairs": repairs, "kinds": len(known) + len(new), "left_out": left_out, "verdicts": new}

    def _capture(self, units: list[Unit]) -> list[Values]:
        """Return, for each case, the shapes of the units' inputs, and the values of those that cannot be invented."""
        if not units:
            return []
        reference = Reference(self._request, self._model, self._journal)
        cases = reference.cases(generated=True, samples=False) or reference.cases(generated=False, samples=True)
        shapes = sorted({name for unit in units for name in unit.inputs})
        values = sorted({name for unit in units for name, origin in unit.inputs.items() if origin == "captured"})
        probe = functools.cache(lambda: open_on_cpu(probe_of(self._units.cutter, values, shapes), self._trials.folder))

        def capture(case: Case) -> str | None:
            with contextlib.suppress(*RUNTIME_ERRORS):
                path = case.folder / f"{case.name}.captured"
                path.write_bytes(pickle.dumps(probe()(case.read()[0])))
                return str(path)
            return None

        seconds, label = self._request["source_seconds"], f"{self._request['round']} capture"
        paths = [
            self._journal.attempt(f"{label} {c.name}", functools.partial(capture, c), seconds=seconds) for c in cases
        ]
        return [pickle.loads(Path(path).read_bytes()) for path in paths if isinstance(path, str)]

    def _try(self, kind: str, unit: Unit, captures: list[Values]) -> Verdict | str:
        """Return the verdict, or why there is none."""
        if not self._units.needs_capture(unit):
            captures = [{shape_name(name): shape_of(self._units.types[name]) for name in unit.inputs}]
        if not captures:
            return _NO_INPUTS
        cutter = self._units.cutter
        node = cutter.nodes[unit.index]
        size = max(sum(math.prod(each[shape_name(name)]) for name in unit.inputs) for each in captures)
        work = size + sum(tensors.byte_size(cutter.weights[name]) for name in cutter.weights_of(unit.nodes))

        def judge() -> Verdict | None:
            feeds = self._feeds(unit, captures, next(runs for limit, runs in _RUNS if size <= limit))
            verdict = self._trials.verdict(self._units.model_of(unit, feeds[0]), node_id(node), feeds, generated=True)
            if verdict and verdict["error"]:
                print(f"When the {node.op_type} node {node_label(node)!r} is compiled, {verdict['error']}")
            return verdict

        # Only with little work to do is a long time a sure sign of a hang.
        seconds = self._request["source_seconds"] if work < _SMALL_WORK else None
        outcome = self._journal.attempt(f"{self._request['round']} {kind}", judge, seconds=seconds)
        if not isinstance(outcome, Unfinished):
            return outcome or _NO_INPUTS
        if outcome.cause == "crash":
            return {"error": f"the process crashes ({outcome.detail})", "rewritten": False}
        if outcome.cause == "timeout":
            return f"they did not finish within {seconds:g} s"
        return "the memory ran out" if outcome.cause == "memory" else "the proof's time ran out (proof_timeout)"

    def _feeds(self, unit: Unit, captures: list[Values], runs: int) -> list[Feed]:
        """Return at least `runs` sets of inputs, with each capture, and each state of a flag, among them."""
        node, random = self._units.cutter.nodes[unit.index], np.random.default_rng(0)
        distinct = list({self._digest(unit, each): each for each in captures}.values())
        states = (False, True) if "flag" in unit.inputs.values() else (False,)
        settings = [(captured, state) for captured in distinct for state in states]
        feeds = []
        for number in range(max(runs, len(settings))):
            (captured, state), feed = settings[number % len(settings)], dict[str, Any]()
            # Each setting meets each style in turn, also where their numbers have a common factor.
            style = (number % len(settings) + number // len(settings)) % STYLES
            for name, origin in unit.inputs.items():
                dtype, shape = (
                    helper.tensor_dtype_to_np_dtype(self._units.element(name)),
                    list(captured[shape_name(name)]),
                )
                if origin == "invented":
                    feed[name] = invent(random, dtype, shape, style, node)
                elif origin == "mask":
                    feed[name] = attention_mask(random, dtype, shape, style)
                else:
                    feed[name] = np.full(shape, state, dtype) if origin == "flag" else captured[name]
            feeds.append(feed)
        if is_quantised(node):  # silence has no range to take a scale from
            silent = [name for name, origin in unit.inputs.items() if origin == "invented"]
            feeds.append(feeds[0] | {name: np.zeros_like(feeds[0][name]) for name in silent})
        return feeds

    @staticmethod
    def _digest(unit: Unit, captured: Values) -> tuple[bytes, ...]:
        taken = [name for name, origin in unit.inputs.items() if origin == "captured"]
        return tuple(np.asarray(captured[name]).tobytes() for name in (*map(shape_name, unit.inputs), *taken))


def _read_verdicts(path: Path, wanted: Collection[str]) -> dict[str, Verdict]:
    """A line that another worker has not finished writing is skipped."""
    found: dict[str, Verdict] = {}
    with contextlib.suppress(FileNotFoundError), path.open() as file:
        for line in file:
            if line[2:34] in wanted:
                with contextlib.suppress(ValueError):
                    found.update([json.loads(line)])
    return found
