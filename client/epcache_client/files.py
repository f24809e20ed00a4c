"""Read files in bounded memory."""

import hashlib
import sys
from collections.abc import Iterator
from pathlib import Path

from epcache_client.problems import Problem

_CHUNK_BYTES = 1 << 20


def chunks_of(path: Path, offset: int, size: int) -> Iterator[bytes]:
    """Yield `size` bytes of a file, from `offset` on. Raises `invalid_model` if it ends before that."""
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        while size:
            chunk = file.read(min(size, _CHUNK_BYTES))
            if not chunk:
                raise Problem("invalid_model", f"{path} was cut short while it was being read.")
            size -= len(chunk)
            yield chunk


def sha256_of(path: Path, offset: int = 0, size: int | None = None) -> str:
    """Return the SHA-256 of a file, or of `size` bytes from `offset` on."""
    digest = hashlib.sha256()
    for chunk in chunks_of(path, offset, path.stat().st_size if size is None else size):
        digest.update(chunk)
    return digest.hexdigest()


def stamp_of(path: str | Path) -> list[int]:
    """Return a value that changes with any write, even one that keeps the size and sets the date back."""
    found = Path(path).stat()
    changed = found.st_ctime_ns
    if sys.platform == "win32":  # where st_ctime is the time of creation
        from epcache_client.change_time import change_time

        changed = change_time(path)
    return [found.st_size, found.st_mtime_ns, changed, found.st_ino]
