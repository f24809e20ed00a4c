"""Large bytes that stay on disk and have one owner."""

import contextlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, NoReturn, Self

from epcache_base.problems import ModelError

CHUNK_BYTES = 1 << 20
_END_BYTES = 4096


class MovedError(RuntimeError):
    """A payload, node or graph was used after it gave its contents away. This is a bug in the caller."""


class _Stamp(NamedTuple):
    """What a write or a replacement changes. The ctime is left out, since a hard link or a chmod changes it too."""

    device: int
    inode: int
    size: int
    modified_ns: int

    @classmethod
    def of(cls, found: os.stat_result) -> Self:
        return cls(found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns)


class _Span(NamedTuple):
    path: Path
    offset: int
    size: int
    stamp: _Stamp
    ends: int
    """A checksum of both ends, for a write that keeps the stamp: clocks are coarse, and tools set dates back."""


class Payload:
    """A handle on `size` bytes at `offset` of a file; by default, on all of it.

    The bytes stay in the file until `chunks` or `read` is called. If the file has been replaced or written to
    since the payload was made, those raise `ModelError`. A payload keeps no file open.
    A payload cannot be copied. `move` hands it to a new owner, and any later use raises `MovedError`.
    """

    __slots__ = ("_span",)

    def __init__(self, path: str | os.PathLike[str], offset: int = 0, size: int | None = None) -> None:
        path = Path(path).absolute()
        with path.open("rb", buffering=0) as file:
            stamp = _Stamp.of(os.fstat(file.fileno()))
            available = stamp.size - offset
            size = available if size is None else size
            if offset < 0 or not 0 <= size <= available:
                raise ValueError(f"{path} has no span of {size} bytes at offset {offset}")
            self._span: _Span | None = _Span(path, offset, size, stamp, _checksum_of_ends(file, offset, size))

    @property
    def path(self) -> Path:
        return self._owned().path

    @property
    def offset(self) -> int:
        return self._owned().offset

    @property
    def size(self) -> int:
        return self._owned().size

    @property
    def moved(self) -> bool:
        return self._span is None

    def move(self) -> Self:
        """Return the new owner of the span, and leave this handle unusable. No bytes are touched."""
        owner = object.__new__(type(self))
        owner._span, self._span = self._owned(), None
        return owner

    def chunks(self) -> Iterator[bytes]:
        """Yield the bytes, at most 1 MiB at a time. The payload stays usable."""
        return _read_span(self._owned())

    def read(self) -> bytes:
        """Copy all the bytes into memory. Prefer `chunks` for anything large."""
        return b"".join(self.chunks())

    def _owned(self) -> _Span:
        if self._span is None:
            raise MovedError("this payload was moved to another owner")
        return self._span

    def __reduce__(self) -> NoReturn:
        raise TypeError("a payload has one owner and cannot be copied; use move()")

    def __repr__(self) -> str:
        if self._span is None:
            return "Payload(<moved>)"
        return f"Payload({str(self.path)!r}, offset={self.offset}, size={self.size})"


class TypedPayload(Payload):
    """A tensor's typed data field (`float_data` and its siblings) as encoded, tags included."""

    __slots__ = ()


@contextlib.contextmanager
def opened(payload: Payload) -> Iterator[BinaryIO]:
    """Open a payload's file, for a block that maps it or uses `payload.path`.

    Raises `ModelError`, before the block or after it, if the path no longer leads to the payload's bytes.
    """
    span = payload._owned()
    with _open_unchanged(span) as file:
        yield file
        _require_stamp(span, span.path.stat())


@contextlib.contextmanager
def _open_unchanged(span: _Span) -> Iterator[BinaryIO]:
    with span.path.open("rb", buffering=0) as file:
        _require_stamp(span, os.fstat(file.fileno()))
        if _checksum_of_ends(file, span.offset, span.size) != span.ends:
            raise _changed(span)
        file.seek(span.offset)
        yield file


def _checksum_of_ends(file: BinaryIO, offset: int, size: int) -> int:
    checksum, length = 0, min(size, _END_BYTES)
    for start in (offset, offset + size - length):
        file.seek(start)
        checksum = zlib.crc32(file.read(length), checksum)
    return checksum


def _require_stamp(span: _Span, found: os.stat_result) -> None:
    if _Stamp.of(found) != span.stamp:
        raise _changed(span)


def _changed(span: _Span) -> ModelError:
    detail = f"{span.path.name!r} was replaced, rewritten or cut short while it was in use. Read it again."
    return ModelError("invalid_model", detail)


def _read_span(span: _Span) -> Iterator[bytes]:
    with _open_unchanged(span) as file:
        left = span.size
        while left:
            chunk = file.read(min(left, CHUNK_BYTES))
            _require_stamp(span, os.fstat(file.fileno()))
            if not chunk:
                raise _changed(span)
            left -= len(chunk)
            yield chunk
