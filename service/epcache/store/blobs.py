"""Bytes by their SHA-256."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from ep_context.payload import CHUNK_BYTES


class BlobReader(Protocol):
    def chunks(self, offset: int, size: int) -> Iterator[bytes]: ...

    def close(self) -> None: ...


class Blobs(Protocol):
    """A blob appears whole or not at all. `open` and `fetch` raise FileNotFoundError for a missing one."""

    def put(self, namespace: str, digest: str, file: Path) -> None:
        """Take `file` over, durably, in place of any blob of that digest."""

    def size(self, namespace: str, digest: str) -> int | None: ...

    def open(self, namespace: str, digest: str) -> BlobReader: ...

    def fetch(self, namespace: str, digest: str, file: Path) -> None:
        """Make the blob readable as the new local `file`, which the caller must not change."""

    def delete(self, namespace: str, digest: str) -> None: ...


class DiskBlobs:
    """Files are moved and linked, never copied, so callers' files must be on the same file system."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def put(self, namespace: str, digest: str, file: Path) -> None:
        path = self._path(namespace, digest)
        path.parent.mkdir(parents=True, exist_ok=True)
        _sync(file)
        file.replace(path)
        for folder in (path.parent, path.parent.parent, self._root):
            _sync(folder)

    def size(self, namespace: str, digest: str) -> int | None:
        try:
            return self._path(namespace, digest).stat().st_size
        except FileNotFoundError:
            return None

    def open(self, namespace: str, digest: str) -> BlobReader:
        return _FileReader(self._path(namespace, digest))

    def fetch(self, namespace: str, digest: str, file: Path) -> None:
        file.hardlink_to(self._path(namespace, digest))

    def delete(self, namespace: str, digest: str) -> None:
        self._path(namespace, digest).unlink(missing_ok=True)

    def _path(self, namespace: str, digest: str) -> Path:
        return self._root / namespace / digest[:2] / digest


class _FileReader:
    """Holds the file open, so that a download outlives the blob's deletion."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb", buffering=0)

    def chunks(self, offset: int, size: int) -> Iterator[bytes]:
        end = offset + size
        while offset < end:
            chunk = os.pread(self._file.fileno(), min(CHUNK_BYTES, end - offset), offset)
            if not chunk:
                raise EOFError(f"the stored blob {self._file.name} is cut short")
            offset += len(chunk)
            yield chunk

    def close(self) -> None:
        self._file.close()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
