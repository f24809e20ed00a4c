"""The screen step: try each distinct kind of node alone on hard inputs that it can get, unless that has passed.

A whole model's error can hide a wrong node, and its generated inputs may never reach the node's weak spot.
"""

import contextlib
import functools
import pickle
from collections.abc import Sequence
from pathlib import Path

import onnx

from ep_context.compile.backends.interface import Values
from ep_context.compile.graph.names import first_few, node_id, node_label
from ep_context.compile.graph.runtime import RUNTIME_ERRORS
from ep_context.compile.inputs.capture import open_on_cpu, probe_of
from ep_context.compile.messages import Screened, ScreenRequest, Verdict
from ep_context.compile.process.journal import Unfinished
from ep_context.compile.rewrites.repairs import repair_for
from ep_context.compile.verify.expectation import Expectation
from ep_context.compile.verify.node_trials import NodeTrial, group_key, trial_of
from ep_context.compile.verify.reference import Case
from ep_context.compile.verify.survey import Survey
from ep_context.compile.verify.sweeps import counting_trial, counting_units, is_resize_of_free_size, resize_trial
from ep_context.compile.verify.trials import Trials
from ep_context.compile.verify.units import Unit, Units
from ep_context.walk import operator_name

_SMALL_WORK = 1 << 20
_NO_INPUTS = "no inputs could be made for them"


def run(request: ScreenRequest) -> Screened:
    """Run each trial that is not known to pass, and return a repair for every node that fails one."""
    return _Screening(request).run()


class _Screening:
    def __init__(self, request: ScreenRequest) -> None:
        self._request = request
        self._survey = Survey(request)
        self._trials = Trials(request)
        self._units = Units(self._survey)
        self._nodes = self._survey.cutter.nodes
        file = Path(request["sound_kinds"])
        self._known = set(file.read_bytes().decode("latin-1").split() if file.exists() else ())
        self._screened: Screened = {"repairs": [], "kinds": 0, "left_out": [], "sound_kinds": []}
        self._missed: dict[str, set[str]] = {}
        self._tried: set[str] = set()

    def run(self) -> Screened:
        survey, units = self._survey, self._units
        compiled = {*Expectation(survey, self._trials.backend).compiled}
        compiled -= {repair["output"] for repair in self._request["model"]["repairs"]}
        single, counting = units.on_data(compiled), counting_units(units, compiled)
        resizing = [unit for unit in single if is_resize_of_free_size(units, unit)]
        survey.observe_all()
        captures = self._capture([*filter(units.needs_capture, single), *counting], resizing)
        for unit in counting:
            self._screen(counting_trial(units, unit, captures, self._request), unit)
        for unit in resizing:
            self._screen(resize_trial(units, unit, captures, self._request), unit)
        repaired, groups = {each["output"] for each in self._screened["repairs"]}, dict[str, list[Unit]]()
        for unit in single:
            if node_id(self._nodes[unit.index]) not in repaired:
                groups.setdefault(group_key(units, unit, captures), []).append(unit)
        for group in groups.values():
            self._screen_group(group, captures)
        print(f"Ran {len(self._tried)} new trials for {self._screened['kinds']} kinds of node")
        left_out = [f"{first_few(sorted(names))} nodes alone: {why}" for why, names in self._missed.items()]
        return {**self._screened, "left_out": left_out}

    def _screen(self, trial: NodeTrial | None, unit: Unit) -> None:
        if trial and (verdict := self._counted(self._verdict(trial), unit)):
            self._repair(trial.repaired, verdict)

    def _screen_group(self, group: list[Unit], captures: list[Values]) -> None:
        """Try one node on all that any of the group can get. If that fails, each node answers for itself."""
        verdict = self._counted(self._verdict(trial_of(self._units, group, captures)), group[0])
        if verdict and verdict["error"]:
            for unit in group:
                own = self._verdict(trial_of(self._units, [unit], captures))
                self._repair([unit.index], verdict if isinstance(own, str) else own)

    def _counted(self, verdict: Verdict | str, unit: Unit) -> Verdict | None:
        if isinstance(verdict, str):
            self._missed.setdefault(verdict, set()).add(operator_name(self._nodes[unit.index]))
            return None
        self._screened["kinds"] += 1
        return verdict

    def _repair(self, indices: Sequence[int], verdict: Verdict) -> None:
        if error := verdict["error"]:
            self._screened["repairs"] += [
                repair_for(self._nodes[i], error, rewritten=verdict["rewritten"]) for i in indices
            ]

    def _capture(self, units: list[Unit], resizing: list[Unit]) -> list[Values]:
        """Return, for each case, the shapes of the units' inputs, and the values of those that cannot be invented."""
        if not units:
            return []
        survey = self._survey
        shapes = {name for unit in units for name in unit.inputs} | {
            self._nodes[unit.index].output[0] for unit in resizing
        }
        values = {name for unit in units for name, origin in unit.inputs.items() if origin == "captured"}
        probe = functools.cache(
            lambda: open_on_cpu(probe_of(survey.cutter, sorted(values), sorted(shapes)), survey.folder)
        )

        def capture(case: Case) -> str | None:
            with contextlib.suppress(*RUNTIME_ERRORS):
                path = case.folder / f"{case.name}.captured"
                path.write_bytes(pickle.dumps(probe()(case.read()[0])))
                return str(path)
            return None

        seconds, label = self._request["source_seconds"], f"{self._request['round']} capture"
        # Samples often have one size, so sizes are taken from generated inputs wherever the source accepts those.
        cases = survey.reference.cases(generated=True, samples=False, varied=False) or survey.cases
        paths = [
            survey.journal.attempt(f"{label} {c.name}", functools.partial(capture, c), seconds=seconds) for c in cases
        ]
        return [pickle.loads(Path(path).read_bytes()) for path in paths if isinstance(path, str)]

    def _verdict(self, trial: NodeTrial | None) -> Verdict | str:
        """Return the verdict, or why there is none."""
        if trial is None:
            return _NO_INPUTS
        if trial.digest in self._known:
            return {"error": None, "rewritten": False}
        self._tried.add(trial.digest)
        # A small node that takes long must not use up the time of all the others.
        seconds = self._request["source_seconds"] if trial.work < _SMALL_WORK else None
        work = functools.partial(self._judge, trial, self._nodes[trial.repaired[-1]])
        outcome = self._survey.journal.attempt(f"{self._request['round']} {trial.digest}", work, seconds=seconds)
        if not isinstance(outcome, Unfinished):
            if outcome and not outcome["error"]:
                self._known.add(trial.digest)
                self._screened["sound_kinds"].append(trial.digest)
            return outcome or _NO_INPUTS
        if outcome.cause == "crash":
            return {"error": f"the process crashes ({outcome.detail})", "rewritten": False}
        if outcome.cause == "timeout":
            return f"they did not finish within {seconds:g} s"
        return "the memory ran out" if outcome.cause == "memory" else "the proof's time ran out (proof_timeout)"

    def _judge(self, trial: NodeTrial, node: onnx.NodeProto) -> Verdict | None:
        model, feeds = trial.make()
        rewritable = None if trial.is_sweep else node_id(node)
        verdict = self._trials.verdict(model, rewritable, feeds, generated=True, counts=trial.is_sweep)
        if verdict and verdict["error"]:
            print(f"When the {node.op_type} node {node_label(node)!r} is compiled, {verdict['error']}")
        return verdict
