"""The screen step: try each distinct kind of node alone, on hard inputs, unless it is known to be sound.

A whole model's error can hide a wrong node, and its generated inputs may never reach the node's weak spot.
"""

import contextlib
import functools
import pickle
from pathlib import Path

import onnx

from ep_context import tensors
from ep_context.compile.backends.interface import Values
from ep_context.compile.capture import open_on_cpu, probe_of
from ep_context.compile.editing import node_id, node_label
from ep_context.compile.journal import Journal, Unfinished
from ep_context.compile.messages import PREPARED_MODEL, Screened, ScreenRequest, Verdict
from ep_context.compile.repairs import apply_plan, repair_for
from ep_context.compile.runtime import RUNTIME_ERRORS
from ep_context.compile.verify.reference import Case, Reference
from ep_context.compile.verify.trial_feeds import feeds_for, settings_for, size_of
from ep_context.compile.verify.trials import Trials
from ep_context.compile.verify.units import Unit, Units
from ep_context.compile.wording import first_few
from ep_context.walk import operator_name

_SMALL_WORK = 1 << 20
_NO_INPUTS = "no inputs could be made for them"


def run(request: ScreenRequest) -> Screened:
    """Try each kind of node that is not known to be sound, and return a repair for every node of a wrong kind."""
    return _Screening(request).run()


class _Screening:
    def __init__(self, request: ScreenRequest) -> None:
        self._request = request
        self._trials = Trials(request)
        self._journal = Journal(self._trials.folder, request["deadline"])
        self._model = onnx.load(self._trials.folder / PREPARED_MODEL, load_external_data=False)
        plan = request["model"]
        on_cpu = {*apply_plan(self._model, {**plan, "repairs": []}, self._trials.backend)}
        self._skipped = on_cpu | {repair["output"] for repair in plan["repairs"]}
        self._units = Units(self._model)

    def run(self) -> Screened:
        nodes, kinds = self._units.cutter.nodes, dict[str, list[Unit]]()
        for unit in self._units.on_data(self._skipped):
            kinds.setdefault(self._units.kind(unit), []).append(unit)
        file = Path(self._request["sound_kinds"])
        known = kinds.keys() & (file.read_bytes().decode("latin-1").split() if file.exists() else ())
        untried = {
            kind: min(units, key=lambda unit: node_id(nodes[unit.index]))  # the order of nodes varies between runs
            for kind, units in kinds.items()
            if kind not in known
        }
        print(f"Trying {len(untried)} of {len(kinds)} kinds of node")
        captures = self._capture([unit for unit in untried.values() if self._units.needs_capture(unit)])
        screened: Screened = {"repairs": [], "kinds": len(known), "left_out": [], "sound_kinds": []}
        missed: dict[str, set[str]] = {}
        for kind, unit in untried.items():
            verdict = self._try(kind, unit, captures)
            if isinstance(verdict, str):
                missed.setdefault(verdict, set()).add(operator_name(nodes[unit.index]))
                continue
            screened["kinds"] += 1
            if error := verdict["error"]:
                wrong = (nodes[each.index] for each in kinds[kind])
                screened["repairs"] += [repair_for(node, error, rewritten=verdict["rewritten"]) for node in wrong]
            else:
                screened["sound_kinds"].append(kind)
        screened["left_out"] = [f"{first_few(sorted(names))} nodes alone: {why}" for why, names in missed.items()]
        return screened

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
        settings = settings_for(self._units, unit, captures)
        if not settings:
            return _NO_INPUTS
        cutter = self._units.cutter
        node, size = cutter.nodes[unit.index], size_of(unit, settings)
        work = size + sum(tensors.byte_size(cutter.weights[name]) for name in cutter.weights_of(unit.nodes))

        def judge() -> Verdict | None:
            feeds = feeds_for(self._units, unit, settings)
            verdict = self._trials.verdict(self._units.model_of(unit, feeds[0]), node_id(node), feeds, generated=True)
            if verdict and verdict["error"]:
                print(f"When the {node.op_type} node {node_label(node)!r} is compiled, {verdict['error']}")
            return verdict

        # A small node that takes long must not use up the time of all the others.
        seconds = self._request["source_seconds"] if work < _SMALL_WORK else None
        outcome = self._journal.attempt(f"{self._request['round']} {kind}", judge, seconds=seconds)
        if not isinstance(outcome, Unfinished):
            return outcome or _NO_INPUTS
        if outcome.cause == "crash":
            return {"error": f"the process crashes ({outcome.detail})", "rewritten": False}
        if outcome.cause == "timeout":
            return f"they did not finish within {seconds:g} s"
        return "the memory ran out" if outcome.cause == "memory" else "the proof's time ran out (proof_timeout)"
