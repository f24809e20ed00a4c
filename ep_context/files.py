"""Write files so that a reader sees all of one or none."""

import contextlib
import ctypes
import hashlib
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path

_SYNC_FILE_RANGE_WRITE = 2


@contextlib.contextmanager
def temporary_name(folder: Path) -> Iterator[Path]:
    """A free name in `folder`. Whatever is still under it on leaving is removed."""
    path = folder / f".{secrets.token_hex(8)}.partial"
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


def start_writeback(descriptor: int) -> None:
    """Have the disk begin on what is written so far, so that a later fsync has little left to wait for."""
    whole = ctypes.c_int64(0)
    ctypes.CDLL(None).sync_file_range(descriptor, whole, whole, _SYNC_FILE_RANGE_WRITE)


def sha256_of(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()
