"""Load an artifact from the local cache once it has passed its self-test, and skip one that has failed."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from epcache_base.problems import Code, Problem, as_problem
from epcache_client.local.cache import LocalCache
from epcache_client.protocol.layout import INDEX_FILE
from epcache_client.sessions.configuration import Configuration
from epcache_client.sessions.records import CachedArtifact
from epcache_client.sessions.runtime import Runtime

_FAILURE_SECONDS = 600
_FIRST_LOAD_SECONDS = 60

Warn = Callable[[Code, str], None]


class DamagedCopyError(Exception):
    """The local copy is at fault, not the artifact."""


class _Trial(NamedTuple):
    """The record of an artifact's first use on this device, with this driver."""

    loads: bool = False
    passed: list[str] | None = None
    """The models of a bundle that have passed their self-tests."""
    mismatch: str | None = None
    """How it failed its self-test, which is for good."""
    lasting: bool = False
    reason: str = ""
    until: float = 0
    """Why it did not load, and when it may be tried again."""


class ArtifactLoader:
    def __init__(
        self,
        cache: LocalCache,
        runtime: Runtime,
        configuration: Configuration,
        *,
        strict: bool,
        part: Sequence[str] = (),
    ) -> None:
        """`part` names some graphs of a bundle, which are then on trial apart from its others."""
        self._part = part
        self._cache = cache
        self._runtime = runtime
        self._configuration = configuration
        self._strict = strict

    def load(self, record: CachedArtifact) -> Any:
        """Return a session of a cached artifact. Raises `load_failed`, `output_mismatch`, or DamagedCopyError."""
        if self.is_known_to_load(record):
            return self._open(record)
        with self._on_trial(record) as trial:
            if record.self_test and not trial.loads:
                self._self_test(record)
            session = self._open(record)
            self._cache.write(self._trial_key(record), _Trial(loads=True))
        return session

    def passed_in_folder(self, record: CachedArtifact) -> list[str]:
        """Return the models of a cached bundle that have passed their self-tests here. Raises as `load` does."""
        passed = self._trial(record).passed if record.self_tests else []
        if passed is None:
            with self._on_trial(record) as trial:
                passed = trial.passed
                if passed is None:
                    passed = self._self_test(record)
                    self._cache.write(self._trial_key(record), _Trial(loads=True, passed=passed))
        return passed

    def is_known_to_load(self, record: CachedArtifact) -> bool:
        """Return whether the artifact has passed its self-test, and last loaded, if only without `configure`."""
        return self._trial(record).loads

    def _trial(self, record: CachedArtifact) -> _Trial:
        return self._cache.read(self._trial_key(record), _Trial) or _Trial()

    def _trial_key(self, record: CachedArtifact) -> object:
        return [*_trial_key(self._runtime.identity(), record), *self._part]

    @contextlib.contextmanager
    def _on_trial(self, record: CachedArtifact) -> Iterator[_Trial]:
        """Yield the trial so far. A blob can crash the process, so it counts as failed until it has passed."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                stack.enter_context(self._cache.lock(f"trial:{record.entry}", _FIRST_LOAD_SECONDS))
            earlier = self._trial(record)
            if earlier.mismatch:
                raise Problem("output_mismatch", earlier.mismatch)
            if earlier.until > time.time() and not self._strict:
                raise Problem("load_failed", earlier.reason)
            if earlier.loads:
                stack.close()
            else:
                self._record_failure(record, "An earlier process ended while it loaded the artifact.")
            try:
                yield earlier
            except (KeyboardInterrupt, SystemExit):
                self._cache.forget(self._trial_key(record))
                raise

    def _self_test(self, record: CachedArtifact) -> list[str]:
        """Return the models that have passed. They are opened without `configure`, as the verdict is for all."""
        from epcache_client.sessions.self_tests import run_folders_self_tests, run_self_test

        folder, choice, least = self._cache.folder_of(record.entry), record.choice, record.tolerance
        try:
            if not record.self_test:
                return run_folders_self_tests(self._runtime, folder, record.self_tests, choice, least)
            run_self_test(self._runtime, folder / record.model, folder / record.self_test, choice, least)
        except Problem as error:
            problem = as_problem(error)
        except Exception as error:
            problem = _load_failure(record, error)
        else:
            return [record.model]
        self._require_whole(record)
        if problem.code == "output_mismatch":
            self._cache.write(self._trial_key(record), _Trial(mismatch=problem.detail, lasting=True))
        else:
            self._record_failure(record, problem.detail)
        raise as_problem(problem)

    def _open(self, record: CachedArtifact) -> Any:
        model, choice = self._cache.folder_of(record.entry) / record.model, record.choice
        try:
            return self._runtime.open(model, choice, self._configuration.for_artifact())
        except Exception as error:
            reason = _load_failure(record, error).detail
        self._require_whole(record)
        self._record_failure(record, reason)
        extra = {}
        # One caller's own options must not take the artifact from the others.
        if self._configuration.configure:
            with contextlib.suppress(Exception):
                self._runtime.open(model, choice, self._runtime.configuration(None).for_artifact())
                self._cache.write(self._trial_key(record), _Trial(loads=True))
                extra["loads_unconfigured"] = True
                reason += " It loads without `configure`."
        raise Problem("load_failed", reason, **extra)

    def _require_whole(self, record: CachedArtifact) -> None:
        if not self._cache.is_whole(record.entry, rehash=True):
            self._cache.forget(self._trial_key(record))
            raise DamagedCopyError

    def _record_failure(self, record: CachedArtifact, reason: str) -> None:
        self._cache.write(self._trial_key(record), _Trial(reason=reason, until=time.time() + _FAILURE_SECONDS))


def has_worked(cache: LocalCache, runtime: list[object], record: CachedArtifact) -> bool:
    """Return whether nothing speaks against an artifact on this runtime. A bundle's graphs may be on trial apart."""
    trial = cache.read(_trial_key(runtime, record), _Trial)
    return trial.loads if trial else record.model == INDEX_FILE


def _trial_key(runtime: list[object], record: CachedArtifact) -> list[object]:
    return ["trial", runtime, record.entry, *([record.tolerance] if record.tolerance else [])]


def _load_failure(record: CachedArtifact, error: Exception) -> Problem:
    return Problem("load_failed", f"The artifact {record.key or 'that was compiled here'} does not load: {error}")
