"""The prove step: open the artifact from its own folder, and compare it with the source on the CPU."""

import contextlib
import functools
import math
from collections.abc import Mapping
from typing import Any

from ep_context.compile.backends import backend_for
from ep_context.compile.backends.interface import Backend, Runner, Values
from ep_context.compile.backends.openers import open_timed, opener_for
from ep_context.compile.graph.runtime import RUNTIME_ERRORS
from ep_context.compile.hosts import running_host
from ep_context.compile.messages import (
    ARTIFACT_FOLDER,
    ARTIFACT_MODEL,
    ArtifactTiming,
    Failure,
    Finding,
    Proved,
    ProveRequest,
)
from ep_context.compile.process.journal import Unfinished
from ep_context.compile.verify.assessment import Assessment
from ep_context.compile.verify.expectation import Expectation
from ep_context.compile.verify.failures import (
    Differences,
    Judged,
    describe_end,
    failure_on,
    hang_timeout,
    judged,
    load_failure,
)
from ep_context.compile.verify.latency import time_artifact
from ep_context.compile.verify.partial_builds import PartialBuilds
from ep_context.compile.verify.quantising_cost import keep_outputs
from ep_context.compile.verify.reference import Case
from ep_context.compile.verify.survey import Survey
from ep_context.compile.verify.views import Outputs
from epcache_base.memory import release_freed_memory

_ILL_SUITED = "rounding ruins these inputs all over the model, so they show nothing of it"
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
    survey = Survey(request)
    backend = backend_for(request["recipe"], request["route"], survey.folder)
    expectation = Expectation(survey, backend)
    survey.observe_all()
    cases = expectation.picks()
    proved: Proved = {
        "round": request["round"],
        "failure": None,
        "load_seconds": 0.0,
        "differences": {},
        "notes": [],
        "reason": None,
        "cases": [],
        "left_out": survey.reference.left_out if survey.is_asked else [],
        "finished": [],
        "timing": None,
    }
    artifact = Artifact(survey, backend, keeps_outputs=request["keep_outputs"])
    loaded = artifact.load()
    if not isinstance(loaded, float):
        return {**proved, "failure": loaded}
    proved["load_seconds"], finished = loaded, []
    for case in cases:
        outcome = artifact.judge(case)
        if outcome is None:
            proved["left_out"].append(f"{case.label}: the proof's time ran out (proof_timeout)")
        elif outcome[1]:
            return {**proved, "failure": outcome[1]}
        else:
            finished.append((case, outcome[0]))
    proved["finished"] = [case.name for case, _ in finished]
    if request.get("one_at_a_time"):
        proved["left_out"].append(_NEVER_TOGETHER)
        proved["timing"] = "its partitions do not fit into memory together, so each run loads them anew"
    elif finished and request["timing_seconds"]:
        proved["timing"] = artifact.latency(finished[0][0], request["timing_seconds"])
    artifact.close()

    with contextlib.closing(PartialBuilds(survey, expectation.inner)) as builds:
        _assess(survey, expectation, builds, finished, proved)
    if cases and not finished:
        proved["reason"] = "the compiled model did not finish within the proof's time (proof_timeout)"
    elif survey.is_asked:
        proved["reason"] = survey.reference.reason(proved["differences"])
    return proved


def _assess(
    survey: Survey,
    expectation: Expectation,
    builds: PartialBuilds,
    runs: list[tuple[Case, Differences]],
    proved: Proved,
) -> None:
    """Put into `proved` what the runs show, or the first failure."""
    shown: list[str] = []
    # The calmest first, since a case may be set aside only once another has passed.
    for case, found in sorted(runs, key=lambda run: expectation.worst(run[0])):
        is_sample = case.samples is not None
        assessed = Assessment(survey, expectation, builds, case, found).run(
            looks_inside=is_sample or case is runs[0][0], may_set_aside=bool(shown) and not is_sample
        )
        if assessed.failure:
            proved["failure"] = assessed.failure
            return
        if assessed.findings:
            shown.append(case.name)
        elif case.compared:
            proved["left_out"].append(f"{case.label}: {_ILL_SUITED}")
        proved["notes"] = list(dict.fromkeys([*proved["notes"], *assessed.notes]))
        for name, finding in assessed.findings.items():
            proved["differences"][name] = max(proved["differences"].get(name, finding), finding, key=_gravity)
    proved["cases"] = [case.summary for case, _ in runs if case.name in shown]


def _gravity(finding: Finding) -> tuple[bool, float]:
    return finding["error"] > finding["tolerance"], finding["error"]


class Artifact:
    """It is opened when it is first run."""

    def __init__(self, survey: Survey, backend: Backend, *, keeps_outputs: bool = False) -> None:
        self._request = survey.request
        self._keeps_outputs = keeps_outputs
        self._survey = survey
        self._journal = survey.journal
        self._backend = backend

    def close(self) -> None:
        """Free the blob, so that another may be compiled."""
        vars(self).pop("_opened", None)
        release_freed_memory()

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
        return {}, failure_on(case, f"the result {describe_end(outcome)} on {case.label}")

    def latency(self, case: Case, seconds: float) -> ArtifactTiming | str:
        """Return the latency on `case`, or why there is none."""
        name = f"{self._request['round']} latency"
        # After a restart the journal has the outcome, and the artifact need not be opened.
        return time_artifact(running_host(self._request), lambda: self._run, case, self._journal, name, seconds)

    def _judge_once(self, case: Case) -> Judged:
        opened, outputs = self._run, Values()

        def run_and_keep(feed: Mapping[str, Any]) -> Values:
            outputs.update(opened(feed))
            return outputs

        found, failure = judged(case, lambda: Outputs(self._survey).compare(case, run_and_keep))
        if self._keeps_outputs and not failure:
            keep_outputs(case, outputs)
        return found, failure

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
        model = (self._survey.folder / ARTIFACT_FOLDER / ARTIFACT_MODEL).absolute()
        return open_timed(functools.partial(opener_for(self._backend, self._request), model))


def _require_memory(outcome: Unfinished) -> None:
    if outcome.cause == "memory":
        raise _OutOfMemoryError(outcome.detail)
