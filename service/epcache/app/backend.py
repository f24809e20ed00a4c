"""Where the command's work is done: in this process, or on a server."""

import contextlib
from typing import TYPE_CHECKING, TypeAlias

from epcache.config.settings import Settings
from epcache_client.http.client import Client
from epcache_client.terminal import Show

if TYPE_CHECKING:
    from epcache.app.local_backend import LocalBackend

CacheBackend: TypeAlias = "Client | LocalBackend"


def open_backend(settings: Settings, server: str | None, show: Show) -> contextlib.closing[CacheBackend]:
    """Return a client of `server`, or without one, this machine's own cache. `show` is told what is going on."""
    if server:
        return contextlib.closing(Client(server, patience=settings.retry_timeout, progress=show))
    from epcache.app.local_backend import LocalBackend  # slow, and not needed with a server

    return contextlib.closing(LocalBackend(settings, show))
