"""How one start has gone, as its report says it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from epcache_base.problems import Problem
from epcache_client.local.cache import LocalCache
from epcache_client.local.machine_reports import ARTIFACT_FAILURES
from epcache_client.sessions.records import CachedArtifact
from epcache_client.sessions.runtime import Runtime


class _GraphTrials(NamedTuple):
    """Of a model with buckets: each graph that has been used here, with the code of its problem or None."""

    by_path: Mapping[str, str | None] = {}


class Outcome:
    def __init__(self, cache: LocalCache, runtime: Runtime) -> None:
        self._cache, self._runtime = cache, runtime
        self.load_seconds: float | None = None
        self._self_test = "none"
        self._failure: dict[str, Any] = {}

    @property
    def has_failed(self) -> bool:
        """Whether the server's artifact has not worked here."""
        return bool(self._failure)

    def fields(self) -> dict[str, Any]:
        """Return those of a `MachineReport` that it knows."""
        return {"self_test": self._self_test, "load_seconds": self.load_seconds} | self._failure

    def note_pass(self, record: CachedArtifact) -> None:
        """Note that an artifact has passed its self-test."""
        self._self_test = "emulated" if self._runtime.is_emulated(record.choice) else "passed"

    def note_problem(self, record: CachedArtifact, problem: Problem) -> None:
        """Note why an artifact was not opened. It is not at fault for the application's own options."""
        if not problem.extra.get("loads_unconfigured"):
            self._note_code(record, problem.code)

    def note_graphs(self, record: CachedArtifact, tried: Mapping[str, str | None]) -> None:
        """Note what these graphs and those of earlier starts have shown."""
        key = ["graph trials", self._runtime.identity(), record.entry]
        known = (self._cache.read(key, _GraphTrials) or _GraphTrials()).by_path
        if (trials := {**known, **tried}) != known:
            self._cache.write(key, _GraphTrials(trials))
        self._failure = {}
        if code := next(filter(None, trials.values()), None):
            self._note_code(record, code)
        elif trials and record.self_tests:
            self.note_pass(record)

    def _note_code(self, record: CachedArtifact, code: str) -> None:
        if code in ARTIFACT_FAILURES:
            self._failure = {"failed_version": record.version, "failed_key": record.key, "problem": code}
            self._failure["self_test"] = "failed" if code == "output_mismatch" else "none"
