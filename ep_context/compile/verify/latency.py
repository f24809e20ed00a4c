"""Time one inference: of the artifact within its proof, and in the latency step, of the source on the CPU provider.

The two never run in one process, so neither's weights or spinning threads are in the other's way.
"""

import functools
import os
import pickle
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnxruntime as ort

from ep_context.compile.backends.interface import Runner
from ep_context.compile.graph.runtime import RUNTIME_ERRORS, explain, run_session, session_options
from ep_context.compile.hosts.agent import AgentSession
from ep_context.compile.messages import SOURCE_MODEL, ArtifactTiming, CpuTiming, LatencyRequest, Timing
from ep_context.compile.process.journal import Journal, Unfinished
from ep_context.compile.verify.reference import Case
from epcache_base.plugins import is_emulated

_FEED = "timed.feed"
_MIN_RUNS, _USUAL_RUNS, _MAX_RUNS = 3, 5, 50
_USUAL_SHARE = 0.025
"""Of the time that is allowed, this much is used unless the usual number of runs needs more."""
_TOO_SLOW = "takes too long to be timed within a small share of the compile"
_ENDS = {"crash": "crashes while it is timed", "memory": "needs more memory than the compile did"}


def time_artifact(
    run_artifact: Runner, case: Case, journal: Journal, name: str, seconds: float
) -> ArtifactTiming | str:
    """Return the artifact's latency on `case`, or why there is none. The inputs are left for the latency step."""
    if is_emulated():
        return "this machine's CPU is emulated"

    def work() -> Timing | str:
        feed = case.read()[0]
        with (case.folder / _FEED).open("wb") as file:
            pickle.dump(feed, file, protocol=5)
        return median_of(run_artifact, feed, seconds)

    timing = _described(journal.attempt(name, work, seconds=seconds))
    if isinstance(timing, str):
        return f"the result {timing}"
    return {**timing, "case": case.summary, "machine": _machine()}


def time_on_agent(
    opened: Callable[[], AgentSession], case: Case, journal: Journal, name: str, seconds: float
) -> ArtifactTiming | str:
    """Return the artifact's latency on `case` as an agent measures it, or why there is none."""
    # Its own limit ends the runs first, unless one of them hangs.
    timing = _described(journal.attempt(name, lambda: opened().time(case.read()[0], seconds), seconds=4 * seconds))
    return f"the result {timing}" if isinstance(timing, str) else {**timing, "case": case.summary, "machine": ""}


def run(request: LatencyRequest) -> CpuTiming | str:
    """Return the source's latency on the CPU provider with its default settings, or why there is none."""
    folder = Path(request["folder"])
    journal = Journal(folder, time.monotonic() + request["opening_seconds"] + request["seconds"])

    def work(prepacks: bool) -> Timing | str:
        options = session_options({} if prepacks else {"session.disable_prepacking": "1"})
        try:
            session = ort.InferenceSession(folder / SOURCE_MODEL, options, providers=["CPUExecutionProvider"])
        except RUNTIME_ERRORS as error:
            return f"does not load with its optimisations: {explain(error)}"
        feed = pickle.loads((folder / _FEED).read_bytes())
        seconds = min(request["seconds"], journal.deadline - time.monotonic())
        return median_of(functools.partial(run_session, session), feed, seconds)

    for prepacks in (True, False):  # prepacking copies the weights, which are otherwise mapped
        outcome = journal.attempt(f"{request['round']} latency {prepacks}", functools.partial(work, prepacks))
        if not (isinstance(outcome, Unfinished) and outcome.cause == "memory"):
            break
    timing = _described(outcome)
    return f"the CPU provider {timing}" if isinstance(timing, str) else {**timing, "prepacked": prepacks}


def median_of(
    run_once: Runner, feed: Mapping[str, Any], seconds: float, clock: Callable[[], float] = time.perf_counter
) -> Timing | str:
    """Return the median time of several runs after one that warms up, or why `seconds` do not allow that."""
    started, times = clock(), list[float]()
    while len(times) <= _MAX_RUNS:
        before = clock()
        try:
            run_once(feed)
        except RUNTIME_ERRORS as error:
            return f"fails while it is timed: {explain(error)}"
        times.append(clock() - before)
        spent, runs = clock() - started, len(times) - 1
        # The first run also allocates and picks kernels, so it says little of the others.
        if 0 < runs < _MIN_RUNS and spent + (_MIN_RUNS - runs) * times[-1] > seconds:
            return _TOO_SLOW
        is_enough = runs >= _USUAL_RUNS and spent >= seconds * _USUAL_SHARE
        if is_enough or (runs >= _MIN_RUNS and spent + 2 * times[-1] > seconds):
            break
    return {"seconds": statistics.median(times[1:]), "runs": len(times) - 1}


def _described(outcome: Timing | str | Unfinished) -> Timing | str:
    return _ENDS.get(outcome.cause, _TOO_SLOW) if isinstance(outcome, Unfinished) else outcome


def _machine() -> str:
    name = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    return f"{name[1] if name else os.uname().machine}, {len(os.sched_getaffinity(0))} logical cores"
