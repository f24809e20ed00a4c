"""A process's heap, now and over time."""

import contextlib
import os
from pathlib import Path

from epcache_base.memory import heap_of

_PARTS = 24


def group_heap(leader: int) -> int:
    """Return the anonymous memory of all processes in a group. This looks at every process of the machine."""
    total = 0
    for pid in (int(each.name) for each in Path("/proc").iterdir() if each.name.isdigit()):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if os.getpgid(pid) == leader:
                total += heap_of(pid)
    return total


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
