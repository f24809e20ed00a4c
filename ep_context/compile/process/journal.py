"""A record of risky work, from which a step goes on after a crash, a hang or a runaway allocation has ended it.

The step runs again from its start, and is handed each earlier outcome instead of doing that work twice.
This module is light on purpose: the serving process imports it.
"""

import json
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ep_context.compile.messages import Cause

_FILE = "journal.jsonl"
_Result = TypeVar("_Result")


class Unfinished(NamedTuple):
    cause: Cause
    detail: str = ""


class Journal:
    def __init__(self, folder: Path, deadline: float) -> None:
        """Read the journal in `folder`. `deadline` is by `time.monotonic`, which a machine's processes share."""
        self.deadline = deadline
        self._folder = folder
        latest = {entry["name"]: entry for entry in _read(folder)}
        self._outcomes = {name: entry for name, entry in latest.items() if "result" in entry or "cause" in entry}
        self._is_fresh = True

    def attempt(
        self, name: str, work: Callable[[], _Result], *, seconds: float | None = None, deadline: float | None = None
    ) -> _Result | Unfinished:
        """Return what `work` returns, which must be JSON, or why it did not finish. It is done once under a name.

        It has `seconds` at most, and until `deadline`, by default the step's. Then SIGALRM ends the process, which
        needs no help from a thread that is stuck in a vendor's code.
        """
        if name not in self._outcomes:
            left = (deadline or self.deadline) - time.monotonic()
            if left <= 0:
                return Unfinished("no_time")
            limit = min(left, seconds or left)
            _append(self._folder, {"name": name, "fresh": self._is_fresh, "ends_at_deadline": limit == left})
            self._is_fresh = False
            signal.setitimer(signal.ITIMER_REAL, min(limit, 1e8))
            try:
                self._outcomes[name] = {"name": name, "result": work()}
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
                # An exception is the step's own, and no crash to go on from.
                _append(self._folder, self._outcomes.get(name, {"name": name}))
        outcome = self._outcomes[name]
        result: _Result | Unfinished = outcome["result"] if "result" in outcome else Unfinished(*outcome["cause"])
        return result


def journal_length(folder: Path) -> int:
    """Return how many entries the journal has."""
    return len(_read(folder))


def record_interruption(folder: Path, cause: Cause, detail: str, since: int = 0) -> bool:
    """Record why a step's process ended. Returns whether an attempt is to blame, so that the step can go on.

    `since` is the journal's length when that process began.
    """
    entries = _read(folder)[since:]
    begun = [entry for entry in entries if "fresh" in entry]
    # Memory is sampled from outside, so the attempt that filled it may have ended before the process is stopped.
    if not begun or (begun[-1] is not entries[-1] and cause != "memory"):
        return False
    last = begun[-1]
    if cause == "timeout" and last["ends_at_deadline"]:
        cause = "no_time"
    # Earlier work may have damaged or filled the memory, so the blame needs a process that did nothing else.
    is_certain = last["fresh"] or cause in ("timeout", "no_time")
    _append(folder, {"name": last["name"], "cause": [cause, detail]} if is_certain else {"name": last["name"]})
    return True


def _read(folder: Path) -> list[dict[str, Any]]:
    path = folder / _FILE
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def _append(folder: Path, entry: dict[str, Any]) -> None:
    with (folder / _FILE).open("a") as file:
        file.write(json.dumps(entry) + "\n")
