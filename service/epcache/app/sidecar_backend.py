"""This machine's own cache, for a sidecar that has no server."""

import contextlib
import threading
from collections.abc import Iterator

from epcache.app.backend import CacheBackend, open_backend
from epcache.config.settings import Settings
from epcache_client.terminal import silent


class SidecarBackend:
    """Opens the cache when it is first needed, and lends it to one update at a time."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._compiling = threading.Lock()
        self._backend: CacheBackend | None = None
        self._closing = contextlib.ExitStack()

    @contextlib.contextmanager
    def connect(self, _retry: bool) -> Iterator[CacheBackend]:
        """Yield the cache."""
        with self._compiling:  # one at a time, beside an application that needs the memory
            if not self._backend:
                self._backend = self._closing.enter_context(open_backend(self._settings, None, silent))
            yield self._backend

    def close(self) -> None:
        """Close the cache, unless a compile still uses it."""
        if not self._compiling.locked():
            self._closing.close()
