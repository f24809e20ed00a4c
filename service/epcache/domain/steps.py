"""What is known of a step from outside: how it may end, and how its memory went over time."""

import signal
from collections.abc import Iterable

from ep_context.compile.messages import Cause
from epcache_base.problems import Problem
from epcache_client.protocol.reports import Phase

FAILURES_OF_A_STEP = ("compiler_crashed", "interrupted", "out_of_memory", "timeout")
_PARTS = 24


class Crash(Problem):
    def __init__(self, step: str, code: int, log: str, how: str | None = None) -> None:
        self.how = how or (str(signal.strsignal(-code)) if code < 0 else f"status {code}")
        # A step's own alarm ends work that takes too long. SIGKILL comes from outside, and is no node's fault.
        by_signal: dict[int, Cause | None] = {signal.SIGALRM: "timeout", signal.SIGKILL: None}
        self.cause = by_signal.get(-code, "crash")
        ended = f"was killed ({self.how})" if code < 0 else f"ended with {self.how}"
        detail = f"The {step} step {ended}. The job's log has its output."
        super().__init__("compiler_crashed" if self.cause else "interrupted", detail, log=log)


class OutOfMemory(Problem):
    cause: Cause = "memory"

    def __init__(self, step: str, needs: str, log: str) -> None:
        self.how = f"The {step} step needs {needs}."
        super().__init__("out_of_memory", self.how, log=log, step=step)


class MemoryTimeline:
    """The peaks of equal parts of the time, which grow longer so that their number stays small."""

    def __init__(self) -> None:
        self._peaks = [0]
        self._part_seconds = 0.04

    @property
    def peak(self) -> int:
        return max(self._peaks)

    def add(self, seconds: float, heap: int) -> None:
        """Record the heap at a time since the start."""
        if not heap:  # the process is ending
            return
        while seconds >= _PARTS * self._part_seconds:
            self._peaks = [max(self._peaks[n : n + 2]) for n in range(0, len(self._peaks), 2)]
            self._part_seconds *= 2
        self._peaks += [heap] * (int(seconds / self._part_seconds) + 1 - len(self._peaks))
        self._peaks[-1] = max(self._peaks[-1], heap)

    def mib(self) -> list[int]:
        """Return each part's peak in MiB."""
        return [round(peak / (1 << 20)) for peak in self._peaks]


def add_to_proof(phases: list[Phase], measuring: Iterable[Phase]) -> None:
    """Count the time and the memory of the measuring steps as the end of the proof among `phases`."""
    for step in measuring:
        if phases[-1].name == "prove":
            _extend(phases[-1], step)
        else:
            phases.append(step.model_copy(update={"name": "prove"}))


def _extend(phase: Phase, more: Phase) -> None:
    timeline = MemoryTimeline()
    for start, part in ((0.0, phase), (phase.seconds, more)):
        for position, mib in enumerate(part.heap_mib):
            timeline.add(start + part.seconds * (position + 0.5) / len(part.heap_mib), mib << 20)
    phase.heap_mib, phase.seconds = timeline.mib(), round(phase.seconds + more.seconds, 3)
    phase.peak_heap_bytes = max(phase.peak_heap_bytes, more.peak_heap_bytes)
