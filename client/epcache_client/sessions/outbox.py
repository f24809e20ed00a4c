"""The last start of a named model, which waits in the local cache until a helper has told the server of it."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from epcache_base.digests import digest_of
from epcache_client.local.cache import LocalCache
from epcache_client.local.machine_reports import REPEAT_SECONDS
from epcache_client.sessions.request import ModelRequest

_MOST_ATTEMPTS, _WINDOW_SECONDS = 10, 600
_RETRY_SECONDS = 60


class _Waiting(NamedTuple):
    report: dict[str, Any]
    attempts: Sequence[float] = ()
    """When the last few helpers were started."""


class _Sent(NamedTuple):
    outcome: str
    checked_at: float


class Outbox:
    """The application writes the one record and the helper the other, so neither loses the other's."""

    def __init__(self, cache: LocalCache, request: ModelRequest) -> None:
        self._cache = cache
        self._waiting_key, self._sent_key = (
            [request.key(kind), request.target, request.options] for kind in ("report", "reported")
        )

    def put(self, report: dict[str, Any]) -> bool:
        """Keep a report unless the server knows it, and return whether a helper should be started for it now."""
        earlier, now = self._cache.read(self._waiting_key, _Waiting), time.time()
        is_same = earlier is not None and _outcome(earlier.report) == _outcome(report)
        if is_same and self._is_sent(report):
            return False
        attempts = [each for each in (earlier.attempts if earlier else ()) if abs(now - each) < _WINDOW_SECONDS]
        is_due = len(attempts) < _MOST_ATTEMPTS and not (is_same and attempts and now - attempts[-1] < _RETRY_SECONDS)
        return self._cache.write(self._waiting_key, _Waiting(report, attempts + [now] * is_due)) and is_due

    def waiting(self) -> dict[str, Any] | None:
        """Return the report, unless the server has it."""
        found = self._cache.read(self._waiting_key, _Waiting)
        return found.report if found and not self._is_sent(found.report) else None

    def mark_sent(self, report: dict[str, Any]) -> None:
        """Record that the server has taken a report, or never will."""
        self._cache.write(self._sent_key, _Sent(_outcome(report), time.time()))

    def _is_sent(self, report: dict[str, Any]) -> bool:
        sent = self._cache.read(self._sent_key, _Sent)
        return bool(sent and sent.outcome == _outcome(report) and abs(time.time() - sent.checked_at) < REPEAT_SECONDS)


def _outcome(report: dict[str, Any]) -> str:
    return digest_of(report | {"load_seconds": None})
