"""Large bytes that stay on disk and have one owner."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn, Self

from ep_context.errors import ModelError, MovedError

CHUNK_BYTES = 1 << 20


class _Span(NamedTuple):
    path: Path
    offset: int
    size: int


class Payload:
    """A handle on `size` bytes at `offset` of a file; by default, on all of it.

    Nothing is read until `chunks` or `read` is called, so the file must stay as it is until then.
    A payload cannot be copied. `move` hands it to a new owner, and any later use raises `MovedError`.
    """

    __slots__ = ("_span",)

    def __init__(self, path: str | os.PathLike[str], offset: int = 0, size: int | None = None) -> None:
        path = Path(path).absolute()
        available = path.stat().st_size - offset
        size = available if size is None else size
        if offset < 0 or not 0 <= size <= available:
            raise ValueError(f"{path} has no span of {size} bytes at offset {offset}")
        self._span: _Span | None = _Span(path, offset, size)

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


def _read_span(span: _Span) -> Iterator[bytes]:
    with span.path.open("rb", buffering=0) as file:
        file.seek(span.offset)
        left = span.size
        while left:
            chunk = file.read(min(left, CHUNK_BYTES))
            if not chunk:
                raise ModelError("invalid_model", f"{span.path.name!r} was cut short while it was being read.")
            left -= len(chunk)
            yield chunk
