"""Bytes by their SHA-256: the interface, and the store on disk."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from ep_context.payload import CHUNK_BYTES

_SPAN_BYTES = 16 << 20
MIN_CHUNK_BYTES = 64 << 10
_SLOW_SECONDS = 0.25


class Stat(NamedTuple):
    size: int
    stamp: str
    """Changes whenever the blob is written."""


class FileSpan(NamedTuple):
    """Bytes of an open file that are in the kernel's cache, so that sending them waits for no disk."""

    descriptor: int
    offset: int
    size: int


class BlobReader(Protocol):
    stat: Stat

    def spans(self, offset: int, size: int) -> Iterator[bytes | FileSpan]:
        """Do as `chunks` does, but leave the bytes in their file if the store has one."""

    def chunks(self, offset: int, size: int) -> Iterator[bytes]:
        """Stream `size` bytes from `offset`. Raises EOFError if the blob is shorter."""

    def close(self) -> None:
        """Release the file or the connection."""


class Blobs(Protocol):
    """A blob appears whole or not at all. `open` and `link` raise FileNotFoundError for a missing one."""

    is_local: bool
    """If so, a reader outlives its blob's deletion."""

    @property
    def is_frozen(self) -> bool:
        """Whether the store is known not to answer, so that any call would fail at once."""

    def put(self, namespace: str, digest: str, file: Path) -> None:
        """Store `file` durably, in place of any blob of that digest. It may be moved."""

    def stat(self, namespace: str, digest: str) -> Stat | None:
        """Return the blob's size and stamp, or None if it is missing."""

    def open(self, namespace: str, digest: str) -> BlobReader:
        """Open the blob for reading."""

    def link(self, namespace: str, digest: str, file: Path) -> bool:
        """Make `file` a hard link to the blob, and return whether this store can. The caller must not change it."""

    def address(self, namespace: str, digest: str, seconds: int) -> str | None:
        """Return a URL from which anyone can read the blob for `seconds`, or None if this store has none."""

    def delete(self, namespace: str, digest: str) -> None:
        """Delete the blob, if it exists."""

    def ping(self) -> None:
        """Raise `Outage` if the store cannot be reached."""

    def abort_unfinished(self, is_being_written: Callable[[str, str], bool]) -> bool:
        """Drop what dead processes had begun to put. Returns False if some had to be left for now."""


def blob_path(namespace: str, digest: str) -> str:
    """Return a blob's path relative to the store's root."""
    return f"{namespace}/{digest[:2]}/{digest}"


class DiskBlobs:
    """Files are moved and linked, never copied, so callers' files must be on the same file system."""

    is_local = True
    is_frozen = False

    def __init__(self, root: Path) -> None:
        self._root = root
        root.mkdir(exist_ok=True)

    def put(self, namespace: str, digest: str, file: Path) -> None:
        """Flush `file` and rename it into place, then flush the folders above it."""
        path = self._root / blob_path(namespace, digest)
        path.parent.mkdir(parents=True, exist_ok=True)
        _sync(file)
        file.replace(path)
        for folder in (path.parent, path.parent.parent, self._root):
            _sync(folder)

    def stat(self, namespace: str, digest: str) -> Stat | None:
        """Return the file's size, with its time of modification as the stamp."""
        try:
            return _stat(os.stat(f"{self._root}/{blob_path(namespace, digest)}"))  # noqa: PTH116 (on a hit's path)
        except FileNotFoundError:
            return None

    def open(self, namespace: str, digest: str) -> BlobReader:
        """Open the file, which stays readable even if it is deleted."""
        return _FileReader(self._root / blob_path(namespace, digest))

    def link(self, namespace: str, digest: str, file: Path) -> bool:
        """Hard-link the file, which a disk always can."""
        file.hardlink_to(self._root / blob_path(namespace, digest))
        return True

    def address(self, namespace: str, digest: str, seconds: int) -> str | None:
        """Return None: a disk has no URLs."""
        return None

    def delete(self, namespace: str, digest: str) -> None:
        """Unlink the file. Its folder stays."""
        (self._root / blob_path(namespace, digest)).unlink(missing_ok=True)

    def ping(self) -> None:
        """Create the root folder again if it is gone."""
        self._root.mkdir(exist_ok=True)

    def abort_unfinished(self, is_being_written: Callable[[str, str], bool]) -> bool:
        """Do nothing: a rename is never unfinished."""
        return True


class _FileReader:
    def __init__(self, path: Path) -> None:
        self._file = path.open("rb", buffering=0)
        self.stat = _stat(os.fstat(self._file.fileno()))

    def chunks(self, offset: int, size: int) -> Iterator[bytes]:
        end, sizes = offset + size, chunk_sizes()
        while offset < end:
            chunk = os.pread(self._file.fileno(), min(next(sizes), end - offset), offset)
            if not chunk:
                raise EOFError(f"the stored blob {self._file.name} is cut short")
            offset += len(chunk)
            yield chunk

    def spans(self, offset: int, size: int) -> Iterator[bytes | FileSpan]:
        end, descriptor = offset + size, self._file.fileno()
        while offset < end:
            # This has the kernel read the disk now, and copies nothing.
            with Path(os.devnull).open("wb", buffering=0) as nowhere:
                cached = os.sendfile(nowhere.fileno(), descriptor, offset, min(_SPAN_BYTES, end - offset))
            if not cached:
                raise EOFError(f"the stored blob {self._file.name} is cut short")
            yield FileSpan(descriptor, offset, cached)
            offset += cached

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


def chunk_sizes() -> Iterator[int]:
    """Yield the size of each next chunk. It follows the reader's pace, so that a slow one holds little memory."""
    size = MIN_CHUNK_BYTES
    while True:
        offered_at = time.monotonic()
        yield size
        is_slow = time.monotonic() - offered_at > _SLOW_SECONDS
        # It grows gently, since a socket's buffers take the first chunks at once even if nobody reads.
        size = max(size // 2, MIN_CHUNK_BYTES) if is_slow else min(size + size // 8, CHUNK_BYTES)


def paced(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Join a stream's small pieces into chunks of at least the `chunk_sizes`."""
    sizes, batch = chunk_sizes(), []
    missing = next(sizes)
    for piece in pieces:
        batch.append(piece)
        missing -= len(piece)
        if missing <= 0:
            chunk, batch = b"".join(batch), []
            yield chunk
            missing = next(sizes)
    if batch:
        yield b"".join(batch)
