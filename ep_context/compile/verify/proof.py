"""The prove step: open the artifact from its own folder, and compare it with the source on the CPU."""

import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import onnx

from ep_context.compile.backends import backend_for
from ep_context.compile.backends.interface import Runner, Values
from ep_context.compile.backends.plugin.on_agent import AgentSession
from ep_context.compile.journal import Journal, Unfinished
from ep_context.compile.messages import (
    ARTIFACT_FOLDER,
    ARTIFACT_MODEL,
    PREPARED_MODEL,
    ArtifactTiming,
    Failure,
    Proved,
    ProveRequest,
)
from ep_context.compile.piecewise import open_timed
from ep_context.compile.runtime import RUNTIME_ERRORS
from ep_context.compile.verify.judging import Judged, describe_end, failure_on, hang_timeout, judge, load_failure
from ep_context.compile.verify.latency import time_artifact, time_on_agent
from ep_context.compile.verify.opening import opener_for
from ep_context.compile.verify.quantising_cost import keep_outputs
from ep_context.compile.verify.reference import Case, Reference

_NEVER_TOGETHER = "loading all partitions at once: to save memory, each was freed before the next"


class _OutOfMemoryError(Exception):
    """The artifact, and not the source, needs more than there is."""


def run(request: ProveRequest) -> Proved | str:
    """Load the artifact and compare it on each case, up to the first failure.

    Returns what was shown, or else how the artifact ran out of memory.
    """
    try:
        return _prove(request)
    except _OutOfMemoryError as error:
        return str(error)


def _prove(request: ProveRequest) -> Proved:
    folder = Path(request["model"]["folder"])
    journal = Journal(folder, request["deadline"])
    reference = Reference(request, onnx.load(folder / PREPARED_MODEL, load_external_data=False), journal)
    cases = reference.cases(generated=request["generate"], samples=True)
    proved: Proved = {
        "failure": None,
        "load_seconds": 0.0,
        "differences": {},
        "reason": None,
        "cases": [],
        "left_out": reference.left_out,
        "finished": [],
        "timing": None,
    }
    artifact = _Artifact(request, journal)
    loaded = artifact.load()
    if not isinstance(loaded, float):
        return {**proved, "failure": loaded}
    proved["load_seconds"], finished = loaded, []
    for case in cases:
        judged = artifact.judge(case)
        if judged is None:
            proved["left_out"].append(f"{case.label}: the proof's time ran out (proof_timeout)")
            continue
        if judged["failure"]:
            return {**proved, "failure": judged["failure"]}
        finished.append(case)
        for name, found in judged["differences"].items():
            known = proved["differences"].get(name, found)
            proved["differences"][name] = max(known, found, key=lambda each: each["error"])
    proved["cases"] = [case.summary for case in finished if case.compared]
    proved["finished"] = [case.name for case in finished]
    if request.get("one_at_a_time"):
        proved["left_out"].append(_NEVER_TOGETHER)
        proved["timing"] = "its partitions do not fit into memory together, so each run loads them anew"
    elif finished and request["timing_seconds"]:
        proved["timing"] = artifact.latency(finished[0], request["timing_seconds"])
    if cases and not finished:
        proved["reason"] = "the compiled model did not finish within the proof's time (proof_timeout)"
    elif request["generate"] or request["samples"]:
        proved["reason"] = reference.reason(finished)
    return proved


class _Artifact:
    def __init__(self, request: ProveRequest, journal: Journal) -> None:
        self._request = request
        self._journal = journal

    def load(self) -> float | Failure:
        """Return how long it took. No time limit excuses an artifact from loading."""
        outcome = self._journal.attempt(f"{self._request['round']} load", self._time_load, deadline=math.inf)
        if isinstance(outcome, Unfinished):
            _require_memory(outcome)
            return failure_on(None, f"the result {describe_end(outcome)} as it loads")
        return outcome

    def judge(self, case: Case) -> Judged | None:
        """Return None if the time ran out."""
        request = self._request
        for turn in ("first", "second"):  # a busy machine can look like a hang once, and a disproof is for good
            name, seconds = f"{request['round']} {case.name} {turn}", hang_timeout(case, request)
            outcome = self._journal.attempt(name, lambda: self._judge_once(case), seconds=seconds)
            if not (isinstance(outcome, Unfinished) and outcome.cause == "timeout"):
                break
        if not isinstance(outcome, Unfinished):
            return outcome
        _require_memory(outcome)
        if outcome.cause == "no_time":
            return None
        return {"differences": {}, "failure": failure_on(case, f"the result {describe_end(outcome)} on {case.label}")}

    def latency(self, case: Case, seconds: float) -> ArtifactTiming | str:
        """Return the latency on `case`, or why there is none."""
        name = f"{self._request['round']} latency"
        # After a restart the journal has the outcome, and the artifact need not be opened.
        if self._request.get("runs_on_agent"):
            return time_on_agent(lambda: cast(AgentSession, self._run), case, self._journal, name, seconds)
        return time_artifact(lambda feed: self._run(feed), case, self._journal, name, seconds)

    def _judge_once(self, case: Case) -> Judged:
        opened, outputs = self._run, Values()

        def run_and_keep(feed: Mapping[str, Any]) -> Values:
            outputs.update(opened(feed))
            return outputs

        judged = judge(run_and_keep, case, self._request)
        if self._request["keep_outputs"] and not judged["failure"]:
            keep_outputs(case, outputs)
        return judged

    def _time_load(self) -> float | Failure:
        try:
            return self._opened[1]
        except RUNTIME_ERRORS as error:
            return load_failure(error)

    @property
    def _run(self) -> Runner:
        return self._opened[0]

    @functools.cached_property
    def _opened(self) -> tuple[Runner, float]:
        request, folder = self._request, Path(self._request["model"]["folder"])
        backend = backend_for(request["recipe"], request["route"], folder)
        model = (folder / ARTIFACT_FOLDER / ARTIFACT_MODEL).absolute()
        return open_timed(functools.partial(opener_for(backend, request), model))


def _require_memory(outcome: Unfinished) -> None:
    if outcome.cause == "memory":
        raise _OutOfMemoryError(outcome.detail)
