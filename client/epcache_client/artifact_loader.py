"""Load an artifact from the local cache, and skip for a while one that did not load."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from epcache_client.builtin_targets import ProviderChoice
from epcache_client.configuration import Configuration
from epcache_client.local_cache import CacheRecord, LocalCache
from epcache_client.problems import Code, Problem
from epcache_client.runtime import Runtime

_FAILURE_SECONDS = 600
_FIRST_LOAD_SECONDS = 60

Warn = Callable[[Code, str], None]


class DamagedCopyError(Exception):
    """The local copy is at fault, not the artifact."""


class ArtifactLoader:
    def __init__(self, cache: LocalCache, runtime: Runtime, configuration: Configuration, *, strict: bool) -> None:
        self._cache = cache
        self._runtime = runtime
        self._configuration = configuration
        self._strict = strict

    def load(self, record: CacheRecord) -> Any:
        """Return a session of a cached artifact. Raises `load_failed`, or DamagedCopyError.

        A blob can crash the process, so its first load is recorded as a failure until it has succeeded.
        """
        trial = self._trial_key(record)
        if self.is_known_to_load(record):
            return self._open(record, trial)
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                stack.enter_context(self._cache.lock(f"trial:{record['entry']}", _FIRST_LOAD_SECONDS))
            earlier = self._cache.read(trial)
            if earlier.get("until", 0) > time.time() and not self._strict:
                raise Problem("load_failed", earlier["reason"])
            if earlier.get("loads"):
                stack.close()
            else:
                self._record_failure(trial, "An earlier process ended while it loaded the artifact.")
            try:
                session = self._open(record, trial)
            except (KeyboardInterrupt, SystemExit):
                self._cache.write(trial, {})
                raise
            self._cache.write(trial, {"loads": True})
            return session

    def is_known_to_load(self, record: CacheRecord) -> bool:
        """Return whether the artifact's last load succeeded, if only without `configure`."""
        return bool(self._cache.read(self._trial_key(record)).get("loads"))

    def _trial_key(self, record: CacheRecord) -> object:
        return ["trial", self._runtime.identity(), record["entry"]]

    def _open(self, record: CacheRecord, trial: object) -> Any:
        choice = ProviderChoice(record["provider"], record["device"], record["provider_options"])
        model = self._cache.folder_of(record["entry"]) / record["model"]
        try:
            return self._runtime.open(model, choice, self._configuration.for_artifact())
        except Exception as error:
            reason = f"The artifact {record.get('key', 'that was compiled here')} does not load: {error}"
        if not self._cache.is_whole(record["entry"], rehash=True):
            self._cache.write(trial, {})
            raise DamagedCopyError
        self._record_failure(trial, reason)
        # One caller's own options must not take the artifact from the others.
        if self._configuration.configure:
            with contextlib.suppress(Exception):
                self._runtime.open(model, choice, self._runtime.configuration(None).for_artifact())
                self._cache.write(trial, {"loads": True})
                reason += " It loads without `configure`."
        raise Problem("load_failed", reason)

    def _record_failure(self, trial: object, reason: str) -> None:
        self._cache.write(trial, {"reason": reason, "until": time.time() + _FAILURE_SECONDS})
