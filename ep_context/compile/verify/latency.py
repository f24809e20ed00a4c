"""Time one inference: of the artifact within its proof, and in the latency step, of the source on the CPU provider.

The two never run in one process, so neither's weights or spinning threads are in the other's way.
"""

import functools
import pickle
import time
from collections.abc import Callable
from pathlib import Path

import onnxruntime as ort

from ep_context.compile.backends.interface import Runner
from ep_context.compile.graph.runtime import RUNTIME_ERRORS, explain, run_session, session_options
from ep_context.compile.hosts.here import TOO_SLOW, median_of
from ep_context.compile.hosts.interface import Host
from ep_context.compile.messages import SOURCE_MODEL, ArtifactTiming, CpuTiming, LatencyRequest, Timing
from ep_context.compile.process.journal import Journal, Unfinished
from ep_context.compile.verify.reference import Case

_FEED = "timed.feed"
_ENDS = {"crash": "crashes while it is timed", "memory": "needs more memory than the compile did"}


def time_artifact(
    host: Host, opened: Callable[[], Runner], case: Case, journal: Journal, name: str, seconds: float
) -> ArtifactTiming | str:
    """Return the artifact's latency on `case`, or why there is none. The inputs are left for the latency step."""
    if (machine := host.machine()) is None:
        return "this machine's CPU is emulated"

    def work() -> Timing | str:
        feed = case.read()[0]
        with (case.folder / _FEED).open("wb") as file:
            pickle.dump(feed, file, protocol=5)
        return host.time(opened(), feed, seconds)

    timing = _described(journal.attempt(name, work, seconds=host.timing_slack * seconds))
    return f"the result {timing}" if isinstance(timing, str) else {**timing, "case": case.summary, "machine": machine}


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


def _described(outcome: Timing | str | Unfinished) -> Timing | str:
    return _ENDS.get(outcome.cause, TOO_SLOW) if isinstance(outcome, Unfinished) else outcome
