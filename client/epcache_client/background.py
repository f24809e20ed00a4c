"""Work that an application waits for only as long as it likes, and that then goes on for its next start."""

import atexit
import threading
import time
from collections.abc import Callable
from typing import Any

from epcache_client.problems import Problem

ANSWER_SECONDS = 5
_EXIT_SECONDS = 10


class Errand:
    """The work sets `asking` before its first request, `answered` after it, and `handed_over` once a job has it."""

    def __init__(self, work: Callable[["Errand"], dict[str, Any]]) -> None:
        self.asking, self.answered, self.handed_over = threading.Event(), threading.Event(), threading.Event()
        self._outcome: dict[str, Any] | Exception = {}
        self._thread = threading.Thread(target=self._run, args=(work,), name="epcache", daemon=True)
        self._thread.start()

    def result(self, seconds: float | None, *, impatient: bool) -> dict[str, Any]:
        """If `impatient`, a server that is silent at first is not waited for."""
        deadline = None if seconds is None else time.monotonic() + seconds
        if impatient and self.asking.wait(seconds) and not self.answered.wait(min(seconds or 1e6, ANSWER_SECONDS)):
            raise Problem("slow_server", f"The server has not answered in {min(seconds or 1e6, ANSWER_SECONDS):g} s.")
        self._thread.join(None if deadline is None else max(deadline - time.monotonic(), 0))
        if self._thread.is_alive():
            raise Problem("slow_server", f"The compiled model was not there in {seconds:g} s (timeout).")
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def outlast_the_application(self) -> None:
        """A short-lived application would otherwise end before the server has its model, at every start."""
        atexit.register(self._linger)

    def _linger(self) -> None:
        if self.asking.wait(_EXIT_SECONDS) and self.answered.wait(1):
            self.handed_over.wait(_EXIT_SECONDS)

    def _run(self, work: Callable[["Errand"], dict[str, Any]]) -> None:
        try:
            self._outcome = work(self)
        except Exception as error:
            self._outcome = error
        for event in (self.asking, self.answered, self.handed_over):
            event.set()
