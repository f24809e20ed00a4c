"""Where the command's work is done: in this process, or on a server."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Protocol

from epcache.config.settings import Settings
from epcache_client.model_wire import ModelVersion, PendingResolve, Publication, Resolved, ResolveRequest
from epcache_client.terminal import Show
from epcache_client.wire import ArtifactSummary, BatchRequest, CompileResult, File, TargetList


class CacheBackend(Protocol):
    """The part of `epcache_client.Client` that the command needs, and that has its docstrings."""

    def targets(self, toolchain: str) -> TargetList: ...

    def build(self, order: BatchRequest, files: Mapping[str, Path]) -> list[CompileResult]: ...

    def resolve(self, wish: ResolveRequest, files: Mapping[str, Path]) -> Resolved: ...

    def request(self, wish: ResolveRequest, files: Mapping[str, Path]) -> Resolved | PendingResolve | None:
        """Return the result if it is cached, and never wait for a compile."""

    def download(self, file: File, offset: int = 0) -> Iterator[bytes]: ...

    def check(self, key: str) -> None: ...

    def check_copy(self, key: str, digests: Iterable[str]) -> None: ...

    def artifacts(self) -> Iterator[ArtifactSummary]: ...

    def pin(self, key: str, pinned: bool) -> None: ...

    def delete(self, key: str) -> None: ...

    def publish(self, reference: str, publication: Publication, files: Mapping[str, Path]) -> ModelVersion: ...

    def point(self, alias: str, version: str) -> ModelVersion: ...

    def model(self, reference: str) -> ModelVersion: ...

    def models(self, name: str | None) -> Iterator[ModelVersion]: ...

    def delete_model(self, reference: str) -> None: ...

    def close(self) -> None: ...


def open_backend(settings: Settings, server: str | None, show: Show) -> contextlib.closing[CacheBackend]:
    """Return a client of `server`, or without one, this machine's own cache. `show` is told what is going on."""
    if server:
        from epcache_client.api import Client

        return contextlib.closing(Client(server, patience=settings.retry_timeout, progress=show))
    from epcache.app.local_backend import LocalBackend

    return contextlib.closing(LocalBackend(settings, show))
