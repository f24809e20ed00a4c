"""Read files in bounded memory, and write them so that a reader sees all of one or none."""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from epcache_base.problems import ModelError

_CHUNK_BYTES = 1 << 20


def chunks_of(path: Path, offset: int, size: int) -> Iterator[bytes]:
    """Yield `size` bytes of a file, from `offset` on. Raises `invalid_model` if it ends before that."""
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        while size:
            chunk = file.read(min(size, _CHUNK_BYTES))
            if not chunk:
                raise ModelError("invalid_model", f"{path} was cut short while it was being read.")
            size -= len(chunk)
            yield chunk


def sha256_of(path: Path, offset: int = 0, size: int | None = None) -> str:
    """Return the SHA-256 of a file, or of `size` bytes from `offset` on."""
    return sha256_of_chunks(chunks_of(path, offset, path.stat().st_size if size is None else size))


def sha256_of_chunks(chunks: Iterable[bytes]) -> str:
    """Return the SHA-256 of the chunks, in hexadecimal."""
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def partial_name(folder: Path) -> Path:
    """Return a free name in `folder`, for something that is not finished."""
    return folder / f".{os.urandom(8).hex()}.partial"


@contextlib.contextmanager
def temporary_name(folder: Path) -> Iterator[Path]:
    """Yield a free name in `folder`. Whatever is still under it on leaving is removed."""
    path = partial_name(folder)
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def write_chunks(path: Path, chunks: Iterable[bytes]) -> str:
    """Write `chunks` to a new file, flush it to disk, and return its SHA-256."""
    digest = hashlib.sha256()
    with path.open("xb") as file:
        for chunk in chunks:
            digest.update(chunk)
            file.write(chunk)
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()
