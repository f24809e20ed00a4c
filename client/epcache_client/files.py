"""Read files in bounded memory."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from epcache_client.forks import waiting
from epcache_client.problems import Problem

_CHUNK_BYTES = 1 << 20


def chunks_of(path: Path, offset: int, size: int) -> Iterator[bytes]:
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        while size:
            with waiting():
                chunk = file.read(min(size, _CHUNK_BYTES))
            if not chunk:
                raise Problem("invalid_model", f"{path} was cut short while it was being read.")
            size -= len(chunk)
            yield chunk


def sha256_of(path: Path, offset: int = 0, size: int | None = None) -> str:
    digest = hashlib.sha256()
    for chunk in chunks_of(path, offset, path.stat().st_size if size is None else size):
        digest.update(chunk)
    return digest.hexdigest()


def stamp_of(path: str | Path) -> list[int]:
    """Changes with any write, also one that keeps the size and sets the date back, as build tools do."""
    found = Path(path).stat()
    return [found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino]
