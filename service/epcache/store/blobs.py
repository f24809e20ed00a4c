"""Bytes by their SHA-256: the interface, and the store on disk."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from ep_context.payload import CHUNK_BYTES


class Stat(NamedTuple):
    size: int
    stamp: str
    """Changes whenever the blob is written."""


class BlobReader(Protocol):
    stat: Stat

    def chunks(self, offset: int, size: int) -> Iterator[bytes]:
        """Raises EOFError if the blob is shorter."""

    def close(self) -> None: ...


class Blobs(Protocol):
    """A blob appears whole or not at all. `open` and `link` raise FileNotFoundError for a missing one."""

    is_local: bool
    """If so, a reader outlives its blob's deletion."""

    def put(self, namespace: str, digest: str, file: Path) -> None:
        """Store `file` durably, in place of any blob of that digest. It may be moved."""

    def stat(self, namespace: str, digest: str) -> Stat | None: ...

    def open(self, namespace: str, digest: str) -> BlobReader: ...

    def link(self, namespace: str, digest: str, file: Path) -> bool:
        """Give the blob the further name `file`, if this store can. The caller must not change it."""

    def address(self, namespace: str, digest: str, seconds: int) -> str | None:
        """A URL from which anyone can read the blob for a while, if this store has such."""

    def delete(self, namespace: str, digest: str) -> None: ...

    def ping(self) -> None:
        """Raises `Outage` if the store cannot be reached."""

    def abort_unfinished(self, is_being_written: Callable[[str, str], bool]) -> bool:
        """Drop what dead processes had begun to put. Returns False if some had to be left for now."""


def blob_path(namespace: str, digest: str) -> str:
    return f"{namespace}/{digest[:2]}/{digest}"


class DiskBlobs:
    """Files are moved and linked, never copied, so callers' files must be on the same file system."""

    is_local = True

    def __init__(self, root: Path) -> None:
        self._root = root
        root.mkdir(exist_ok=True)

    def put(self, namespace: str, digest: str, file: Path) -> None:
        path = self._root / blob_path(namespace, digest)
        path.parent.mkdir(parents=True, exist_ok=True)
        _sync(file)
        file.replace(path)
        for folder in (path.parent, path.parent.parent, self._root):
            _sync(folder)

    def stat(self, namespace: str, digest: str) -> Stat | None:
        try:
            return _stat(os.stat(f"{self._root}/{blob_path(namespace, digest)}"))  # noqa: PTH116 (on a hit's path)
        except FileNotFoundError:
            return None

    def open(self, namespace: str, digest: str) -> BlobReader:
        return _FileReader(self._root / blob_path(namespace, digest))

    def link(self, namespace: str, digest: str, file: Path) -> bool:
        file.hardlink_to(self._root / blob_path(namespace, digest))
        return True

    def address(self, namespace: str, digest: str, seconds: int) -> str | None:
        return None

    def delete(self, namespace: str, digest: str) -> None:
        (self._root / blob_path(namespace, digest)).unlink(missing_ok=True)

    def ping(self) -> None:
        self._root.mkdir(exist_ok=True)

    def abort_unfinished(self, is_being_written: Callable[[str, str], bool]) -> bool:
        """A rename is never unfinished."""
        return True


class _FileReader:
    def __init__(self, path: Path) -> None:
        self._file = path.open("rb", buffering=0)
        self.stat = _stat(os.fstat(self._file.fileno()))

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


def _stat(found: os.stat_result) -> Stat:
    return Stat(found.st_size, str(found.st_mtime_ns))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
