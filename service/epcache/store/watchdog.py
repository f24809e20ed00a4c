"""Tell a server that is frozen from a call that is only slow."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from epcache.domain.errors import Outage

PROBE_SECONDS = 5
"""The time limit that a probe must have. It is longer than the silence after which a server is frozen."""

_SLOW_SECONDS = 0.5
_DOUBT_SECONDS = 0.25
_FROZEN_SECONDS = 4
_LOOK_SECONDS = 0.05
_MAX_REQUEST_THREADS = 500

_Result = TypeVar("_Result")

logger = logging.getLogger("epcache")


class GivenUp(Outage):
    """The server froze during a call, which may still take effect until `outcome` is done."""

    def __init__(self, what: str, outcome: Future[Any]) -> None:
        super().__init__(what)
        self.outcome = outcome


class Watchdog:
    """No time limit suits both a look-up and an upload of gigabytes, so a call may last while its server answers.

    Once a call is slow, a thread probes the server on a connection of its own. If neither the probe nor any call gets
    an answer for some seconds, the server is frozen: calls fail, and new ones at once, until it answers again.
    """

    def __init__(self, name: str, probe: Callable[[], object]) -> None:
        self._name = name
        self._probe = probe
        self._answered_at = float("-inf")
        self._silent_since: float | None = None
        self._is_probing = False
        self._lock = threading.Lock()
        self._is_closed = False

    @property
    def is_frozen(self) -> bool:
        return self._silence() > _FROZEN_SECONDS

    def note_answer(self) -> None:
        """Record that the server has just answered."""
        self._answered_at, self._silent_since = time.monotonic(), None

    def note_waiting(self, since: float) -> None:
        """Record that a call has had no answer since that monotonic time, and probe the server if that is long."""
        if time.monotonic() - max(since, self._answered_at) > _SLOW_SECONDS:
            self._start_probing(time.monotonic())

    def note_timeout(self, since: float) -> None:
        """Record that a call which began at that monotonic time has given up. It counts as a probe's silence."""
        self._start_probing(max(since, self._answered_at))

    def call(self, action: Callable[[], _Result], *, may_be_local: bool = False) -> _Result:
        """Return the result of a call that cannot be interrupted. Raises `Outage` once the server is frozen.

        `action` runs in a thread, which is then left behind. So it needs a time limit of its own, however long.
        A result that `may_be_local`, such as bytes from a socket's buffer, does not count as the server's answer.
        """
        self._wait_while_in_doubt(lambda: False)
        outcome: Future[_Result] = Future()
        threading.Thread(target=_settle, args=(outcome, action), daemon=True).start()
        since = time.monotonic()
        while not wait([outcome], _LOOK_SECONDS).done:
            self.note_waiting(since)
            try:
                self._wait_while_in_doubt(outcome.done)
            except Outage:
                raise GivenUp(self._name, outcome) from None
        result = outcome.result()
        if not may_be_local:
            self.note_answer()
        return result

    def close(self) -> None:
        """Send no more probes."""
        self._is_closed = True

    def _silence(self) -> float:
        since = self._silent_since
        return 0 if since is None else time.monotonic() - since

    def _wait_while_in_doubt(self, is_done: Callable[[], bool]) -> None:
        if _DOUBT_SECONDS < self._silence() <= _FROZEN_SECONDS:
            with _spare_request_thread():
                while _DOUBT_SECONDS < self._silence() <= _FROZEN_SECONDS and not is_done():
                    time.sleep(_LOOK_SECONDS)
        if self.is_frozen and not is_done():
            raise Outage(self._name)

    def _start_probing(self, silent_since: float) -> None:
        with self._lock:
            # Also while a probe is out, since bytes that were on their way may have ended the last silence.
            self._silent_since = self._silent_since or silent_since
            if not self._is_probing:
                threading.Thread(target=self._probe_until_answered, daemon=True).start()
                self._is_probing = True

    def _probe_until_answered(self) -> None:
        has_warned = False
        while not (self._is_closed or self._is_answered()):
            if self.is_frozen and not has_warned:
                logger.warning("%s does not answer. Calls to it fail until it does", self._name)
                has_warned = True
        with self._lock:
            self.note_answer()
            self._is_probing = False

    def _is_answered(self) -> bool:
        started = time.monotonic()
        try:
            self._probe()
        except Exception:
            # A prompt refusal is an answer too. The calls then get their own, which says more.
            return time.monotonic() - started < _FROZEN_SECONDS
        return True


def _settle(outcome: Future[_Result], action: Callable[[], _Result]) -> None:
    try:
        outcome.set_result(action())
    except BaseException as error:
        outcome.set_exception(error)


@contextlib.contextmanager
def _spare_request_thread() -> Iterator[None]:
    """In a thread of the HTTP server's pool, let the pool have one more, for requests that do not need this server."""
    from anyio import from_thread, to_thread  # here, since a command seldom gets this far

    def resize(change: int) -> bool:
        limiter = to_thread.current_default_thread_limiter()
        if is_allowed := limiter.total_tokens + change <= _MAX_REQUEST_THREADS:
            limiter.total_tokens += change
        return is_allowed

    has_grown = False
    with contextlib.suppress(RuntimeError):  # it is some other thread
        has_grown = from_thread.run_sync(resize, 1)
    try:
        yield
    finally:
        if has_grown:
            with contextlib.suppress(RuntimeError):  # the server has stopped
                from_thread.run_sync(resize, -1)
