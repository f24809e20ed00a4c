"""Work that an application waits for only as long as it likes, and that then goes on for its next start."""

import atexit
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from epcache_client.forks import watch_forks, working
from epcache_client.problems import Problem, as_problem

_EXIT_SECONDS = 10
_SILENCE_AT_EXIT_SECONDS = 1
_unfinished: set["BackgroundFetch"] = set()


class BackgroundFetch:
    """The work sets `asking` before its first request, `answered` after it, and `handed_over` once a job has it."""

    def __init__(self, work: Callable[["BackgroundFetch"], dict[str, Any]], *, outlasts: bool = False) -> None:
        """If it `outlasts` the application, a short-lived one waits at its end, or no start would ever be served."""
        self.asking, self.answered, self.handed_over = threading.Event(), threading.Event(), threading.Event()
        self._outcome: dict[str, Any] | Exception = {}
        self._thread = threading.Thread(target=self._run, args=(work,), name="epcache", daemon=True)
        self.outlasts = outlasts
        watch_forks()
        _unfinished.add(self)
        self._thread.start()

    def result(self, seconds: float | None, silence: float | None) -> dict[str, Any]:
        """Waits `seconds` in all, and `silence` for the server's first answer."""
        deadline = None if seconds is None else time.monotonic() + seconds
        silence = min((each for each in (seconds, silence) if each is not None), default=None)
        if self.asking.wait(seconds) and not self.answered.wait(silence):
            raise Problem("slow_server", f"The server has not answered in {silence:g} s.")
        self._thread.join(None if deadline is None else max(deadline - time.monotonic(), 0))
        if self._thread.is_alive():
            raise Problem("slow_server", f"The compiled model was not there in {seconds:g} s (timeout).")
        if isinstance(self._outcome, Exception):
            raise as_problem(self._outcome) from self._outcome
        return self._outcome

    def _run(self, work: Callable[["BackgroundFetch"], dict[str, Any]]) -> None:
        try:
            with working():
                self._outcome = work(self)
        except Exception as error:
            self._outcome = error
        _unfinished.discard(self)
        for event in (self.asking, self.answered, self.handed_over):
            event.set()


@atexit.register
def _linger() -> None:
    def wait_for_all(events: list[threading.Event], until: float) -> None:
        for event in events:
            event.wait(max(min(until, deadline) - time.monotonic(), 0))

    errands, deadline = [each for each in list(_unfinished) if each.outlasts], time.monotonic() + _EXIT_SECONDS
    wait_for_all([each.asking for each in errands], deadline)
    wait_for_all([each.answered for each in errands], time.monotonic() + _SILENCE_AT_EXIT_SECONDS)
    wait_for_all([each.handed_over for each in errands if each.answered.is_set()], deadline)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unfinished.clear)  # the child has none of the threads
