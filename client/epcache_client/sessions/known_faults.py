"""Remember what has gone wrong with a model: what a provider gets wrong in it, and why a server gave no artifact."""

from typing import Any, NamedTuple

from epcache_base.digests import digest_of
from epcache_base.problems import Problem, fault_in
from epcache_client.local.cache import LocalCache
from epcache_client.local.model import LocalModel
from epcache_client.sessions.request import ModelRequest

_ANY_PROVIDER = "*"


class _Faults(NamedTuple):
    by_provider: dict[str, str]
    lasting: bool = True


class _Miss(NamedTuple):
    asked: str | None = None
    """A digest of the server and the token."""
    problem: dict[str, Any] | None = None
    is_wrong: bool = False
    """An earlier release has stored that a server found the outputs wrong."""


class KnownFaults:
    """They hold whatever shapes, options or runtime they were found with, and outweigh a local check."""

    def __init__(self, cache: LocalCache, request: ModelRequest, local: LocalModel | None) -> None:
        self._cache = cache
        self._key = ["faults", [local.model, local.files] if local else request.model]

    def on(self, provider: str) -> str | None:
        """Return what is known against the source on this provider."""
        known = self._read()
        return known.get(provider) or known.get(_ANY_PROVIDER)

    def add(self, provider: str, detail: str) -> None:
        """Keep one fault."""
        self._write(self._read() | {provider: detail})

    def add_from(self, refusal: Problem) -> None:
        """Keep what a server's refusal shows. One that names no provider counts for all."""
        listed = {each["provider"]: each["detail"] for each in reversed(refusal.extra.get("faults", []))}
        if fault := fault_in(refusal):
            self._write(self._read() | (listed or {_ANY_PROVIDER: fault}))

    def clear(self, provider: str) -> None:
        """Forget a provider's, since its outputs were proven with no repair."""
        self._write({name: detail for name, detail in self._read().items() if name not in (provider, _ANY_PROVIDER)})

    def _read(self) -> dict[str, str]:
        faults = self._cache.read(self._key, _Faults)
        return faults.by_provider if faults else {}

    def _write(self, known: dict[str, str]) -> None:
        if known != self._read():
            self._cache.write(self._key, _Faults(known, lasting=bool(known)))


class ServerMiss:
    """The last failed fetch of one artifact, so that a start with a local one need not wait for the server again."""

    def __init__(self, cache: LocalCache, request: ModelRequest, artifact_key: object) -> None:
        self._cache = cache
        self._key = ["missed", artifact_key]
        self._asked = digest_of([request.server, request.token])

    def is_recorded(self) -> bool:
        """Return whether it was this server, with this token, that failed."""
        return self._read().asked == self._asked

    def problem(self) -> Problem | None:
        """Return that failure. A start that does not wait for the server again still reports it."""
        miss = self._read()
        return Problem.from_document(miss.problem) if miss.problem and miss.asked == self._asked else None

    def had_wrong_outputs(self) -> bool:
        """Return whether an earlier release has stored that a server found the outputs wrong."""
        return self._read().is_wrong

    def record(self, problem: Problem) -> None:
        """Store a failure."""
        document = {name: value for name, value in problem.document().items() if name != "log"}
        self._cache.write(self._key, self._read()._replace(asked=self._asked, problem=document))

    def clear(self) -> None:
        """Forget it, since the artifact has come."""
        self._cache.forget(self._key)

    def _read(self) -> _Miss:
        return self._cache.read(self._key, _Miss) or _Miss()
