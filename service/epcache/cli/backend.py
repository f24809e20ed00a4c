"""Where the command's work is done: in this process, or on a server."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Protocol

from epcache.cli.terminal import Show
from epcache.settings import Settings
from epcache_client.wire import Answer, ArtifactSummary, File, Order, TargetList


class Backend(Protocol):
    def targets(self, toolchain: str) -> TargetList: ...

    def build(self, order: Order, files: Mapping[str, Path]) -> list[Answer]:
        """`files` are by digest. Only those that the cache lacks are read."""

    def download(self, answer: Answer, file: File) -> Iterator[bytes]: ...

    def check(self, answer: Answer) -> None:
        """Have the stored files hashed again, so that a damaged one is rebuilt by the next `build`."""

    def artifacts(self) -> Iterator[ArtifactSummary]: ...

    def pin(self, key: str, pinned: bool) -> None: ...

    def delete(self, key: str) -> None: ...

    def close(self) -> None: ...


def open_backend(settings: Settings, server: str | None, show: Show) -> contextlib.closing[Backend]:
    if server:
        from epcache.cli.remote import Remote

        return contextlib.closing(Remote(server, settings.retry_timeout, show))
    from epcache.cli.local import Local

    return contextlib.closing(Local(settings, show))
