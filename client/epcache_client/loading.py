"""Load an artifact from the local cache, and keep away for a while from one that did not load."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from epcache_client.builtin_targets import ProviderChoice
from epcache_client.local_cache import CacheRecord, LocalCache
from epcache_client.problems import Problem
from epcache_client.runtime import Configure, Runtime

_SHUN_SECONDS = 600
_FIRST_LOAD_SECONDS = 60


class DamagedCopyError(Exception):
    """The local copy is at fault, not the artifact."""


class Loader:
    def __init__(
        self,
        cache: LocalCache,
        runtime: Runtime,
        configure: Configure | None,
        warn: Callable[[Problem], None],
        *,
        strict: bool,
    ) -> None:
        self._cache = cache
        self._runtime = runtime
        self._configure = configure
        self._warn = warn
        self._strict = strict

    def load(self, note: CacheRecord) -> Any:
        """A blob can also take the process down, so its first load leaves a mark that only an ended load removes."""
        trial = ["trial", self._runtime.identity(), note["entry"]]
        if self._cache.note(trial).get("loads"):
            return self._open(note, trial)
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                stack.enter_context(self._cache.lock(f"trial:{note['entry']}", _FIRST_LOAD_SECONDS))
            earlier = self._cache.note(trial)
            if earlier.get("until", 0) > time.time() and not self._strict:
                raise Problem("load_failed", earlier["reason"])
            if earlier.get("loads"):
                stack.close()
            else:
                self._shun(trial, "An earlier process ended while it loaded the artifact.")
            try:
                session = self._open(note, trial)
            except (KeyboardInterrupt, SystemExit):
                self._cache.write_note(trial, {})
                raise
            self._cache.write_note(trial, {"loads": True})
            return session

    def _open(self, note: CacheRecord, trial: object) -> Any:
        where = ProviderChoice(note["provider"], note["device"], note["provider_options"])
        model = self._cache.folder_of(note["entry"]) / note["model"]
        try:
            return self._runtime.open(model, where, {}, self._configure)
        except Exception as error:
            reason = f"The artifact {note['key']} does not load: {error}"
        if not self._cache.is_whole(note["entry"], rehash=True):
            self._cache.write_note(trial, {})
            self._warn(Problem("digest_mismatch", "The local copy is damaged or gone. It is fetched again."))
            raise DamagedCopyError
        self._shun(trial, reason)
        # One caller's own options must not take the artifact from the others.
        if self._configure:
            with contextlib.suppress(Exception):
                self._runtime.open(model, where, {}, None)
                self._cache.write_note(trial, {"loads": True})
                reason += " It loads without `configure`."
        raise Problem("load_failed", reason)

    def _shun(self, trial: object, reason: str) -> None:
        self._cache.write_note(trial, {"reason": reason, "until": time.time() + _SHUN_SECONDS})
