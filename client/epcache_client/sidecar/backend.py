"""Where a sidecar gets its models: from a server, or with the service installed, from this machine's own cache."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Protocol

from epcache_client.http.client import Client, resolve_memory
from epcache_client.protocol.builds import File
from epcache_client.protocol.bundles import BundleResult
from epcache_client.protocol.models import ModelVersion, Resolved, ResolveRequest


class Backend(Protocol):
    """The methods of `Client` that a sidecar uses."""

    def resolve(self, request: ResolveRequest, files: Mapping[str, Path], /) -> Resolved | BundleResult: ...
    def request(self, request: ResolveRequest, files: Mapping[str, Path], /) -> object: ...
    def model(self, reference: str, /) -> ModelVersion: ...
    def download(self, file: File, offset: int, /) -> Iterator[bytes]: ...
    def check(self, key: str, /) -> None: ...
    def check_bundle(self, key: str, /) -> None: ...
    def check_copy(self, key: str, digests: Iterable[str], /) -> None: ...


Connect = Callable[[bool], contextlib.AbstractContextManager[Backend]]
"""Opens the backend for one update. It is told whether an outage is worth retrying."""


def through_server(server: str | None, patience: float) -> Connect:
    """Return the way to a server."""
    resolved = resolve_memory()

    @contextlib.contextmanager
    def connect(retry: bool) -> Iterator[Backend]:
        with Client(server, patience=patience if retry else 0) as client:
            client._resolved = resolved  # so that each look at a model is not counted as another hit
            client.ping()
            yield client

    return connect
