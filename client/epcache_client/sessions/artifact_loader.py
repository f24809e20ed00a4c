"""Load an artifact from the local cache once it has passed its self-test, and skip one that has failed."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from epcache_base.problems import Code, Problem, as_problem
from epcache_client.local.cache import LASTING, CacheRecord, LocalCache
from epcache_client.sessions.configuration import Configuration
from epcache_client.sessions.runtime import Runtime
from epcache_client.vendors.targets import ProviderChoice

_FAILURE_SECONDS = 600
_FIRST_LOAD_SECONDS = 60

Warn = Callable[[Code, str], None]


class DamagedCopyError(Exception):
    """The local copy is at fault, not the artifact."""


class ArtifactLoader:
    """An artifact's *trial* is the record of its first use on this device, with this driver."""

    def __init__(self, cache: LocalCache, runtime: Runtime, configuration: Configuration, *, strict: bool) -> None:
        self._cache = cache
        self._runtime = runtime
        self._configuration = configuration
        self._strict = strict

    def load(self, record: CacheRecord) -> Any:
        """Return a session of a cached artifact. Raises `load_failed`, `output_mismatch`, or DamagedCopyError."""
        if self.is_known_to_load(record):
            return self._open(record)
        with self._on_trial(record) as trial:
            if record.get("self_test") and not trial.get("loads"):
                self._self_test(record)
            session = self._open(record)
            self._cache.write(self._trial_key(record), {"loads": True})
        return session

    def passed_in_folder(self, record: CacheRecord) -> list[str]:
        """Return the models of a cached bundle that have passed their self-tests here. Raises as `load` does."""
        trial = self._cache.read(self._trial_key(record)) if record.get("self_tests") else {"passed": []}
        if "passed" not in trial:
            with self._on_trial(record) as trial:
                if "passed" not in trial:
                    trial = {"loads": True, "passed": self._self_test(record)}
                    self._cache.write(self._trial_key(record), trial)
        return list(trial["passed"])

    def is_known_to_load(self, record: CacheRecord) -> bool:
        """Return whether the artifact has passed its self-test, and last loaded, if only without `configure`."""
        return bool(self._cache.read(self._trial_key(record)).get("loads"))

    def _trial_key(self, record: CacheRecord) -> object:
        tolerance = [record["tolerance"]] if record.get("tolerance") else []
        return ["trial", self._runtime.identity(), record["entry"], *tolerance]

    @contextlib.contextmanager
    def _on_trial(self, record: CacheRecord) -> Iterator[CacheRecord]:
        """Yield the trial so far. A blob can crash the process, so it counts as failed until it has passed."""
        key = self._trial_key(record)
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                stack.enter_context(self._cache.lock(f"trial:{record['entry']}", _FIRST_LOAD_SECONDS))
            earlier = self._cache.read(key)
            if "mismatch" in earlier:
                raise Problem("output_mismatch", earlier["mismatch"])
            if earlier.get("until", 0) > time.time() and not self._strict:
                raise Problem("load_failed", earlier["reason"])
            if earlier.get("loads"):
                stack.close()
            else:
                self._record_failure(record, "An earlier process ended while it loaded the artifact.")
            try:
                yield earlier
            except (KeyboardInterrupt, SystemExit):
                self._cache.write(key, {})
                raise

    def _self_test(self, record: CacheRecord) -> list[str]:
        """Return the models that have passed. They are opened without `configure`, as the verdict is for all."""
        from epcache_client.sessions.self_tests import run_folders_self_tests, run_self_test

        folder, choice, least = self._cache.folder_of(record["entry"]), _choice_of(record), record.get("tolerance", 0)
        try:
            if "self_tests" in record:
                return run_folders_self_tests(self._runtime, folder, record["self_tests"], choice, least)
            run_self_test(self._runtime, folder / record["model"], folder / record["self_test"], choice, least)
        except Problem as error:
            problem = as_problem(error)
        except Exception as error:
            problem = _load_failure(record, error)
        else:
            return [record["model"]]
        self._require_whole(record)
        if problem.code == "output_mismatch":
            self._cache.write(self._trial_key(record), {"mismatch": problem.detail, LASTING: True})
        else:
            self._record_failure(record, problem.detail)
        raise as_problem(problem)

    def _open(self, record: CacheRecord) -> Any:
        model, choice = self._cache.folder_of(record["entry"]) / record["model"], _choice_of(record)
        try:
            return self._runtime.open(model, choice, self._configuration.for_artifact())
        except Exception as error:
            reason = _load_failure(record, error).detail
        self._require_whole(record)
        self._record_failure(record, reason)
        # One caller's own options must not take the artifact from the others.
        if self._configuration.configure:
            with contextlib.suppress(Exception):
                self._runtime.open(model, choice, self._runtime.configuration(None).for_artifact())
                self._cache.write(self._trial_key(record), {"loads": True})
                reason += " It loads without `configure`."
        raise Problem("load_failed", reason)

    def _require_whole(self, record: CacheRecord) -> None:
        if not self._cache.is_whole(record["entry"], rehash=True):
            self._cache.write(self._trial_key(record), {})
            raise DamagedCopyError

    def _record_failure(self, record: CacheRecord, reason: str) -> None:
        self._cache.write(self._trial_key(record), {"reason": reason, "until": time.time() + _FAILURE_SECONDS})


def _choice_of(record: CacheRecord) -> ProviderChoice:
    return ProviderChoice(record["provider"], record["device"], record["provider_options"])


def _load_failure(record: CacheRecord, error: Exception) -> Problem:
    return Problem("load_failed", f"The artifact {record.get('key', 'that was compiled here')} does not load: {error}")
