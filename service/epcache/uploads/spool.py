"""Bytes on their way to disk: hashed as they pass, and counted against the limits."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ep_context.fast_files import HashingWriter
from ep_context.formats import HEAD_BYTES
from epcache.config.settings import Settings
from epcache.store.blobs import disk_space
from epcache_base.problems import Problem

_MAX_KEPT_FOR_SENDER = 256 << 20
_RESERVED_FROM_BYTES = 4 << 20
"""A smaller write finds out for itself just as soon."""


@dataclass(frozen=True)
class SpooledFile:
    path: Path
    digest: str
    size: int
    head: bytes


class UploadLimits:
    """Counts the bytes and files of one upload. The contents of its archives are counted apart."""

    def __init__(self, settings: Settings, what: str = "The upload") -> None:
        self.settings = settings
        self._what = what
        self.max_files = settings.max_upload_files
        self._bytes = self._files = 0

    def charge(self, size: int = 0, files: int = 0) -> None:
        """Count more bytes and files. Raises `too_large` past a limit."""
        self._bytes += size
        self._files += files
        if self._bytes > self.settings.max_upload_size:
            raise self._too_large(f"{self.settings.max_upload_size:,} bytes (max_upload_size)")
        if self._files > self.settings.max_upload_files:
            raise self._too_large(f"{self.settings.max_upload_files:,} files (max_upload_files)")

    def _too_large(self, limit: str) -> Problem:
        return Problem("too_large", f"{self._what} is past the limit of {limit}. Send less, or raise the limit.")


class Spool:
    def __init__(self, path: Path) -> None:
        self.head = b""
        self._path = path
        self._file = HashingWriter(path)

    def write(self, data: bytes | memoryview) -> None:
        """Append `data` to the file."""
        self.head += data[: HEAD_BYTES - len(self.head)]
        self._file.write(data)

    def finish(self) -> SpooledFile:
        """Close the file, and return its description."""
        self._file.close()
        return SpooledFile(self._path, self._file.digest(), self._file.size, self.head)

    def abandon(self) -> None:
        """Close the file, ignoring errors."""
        with contextlib.suppress(OSError):
            self._file.close()


class Spools:
    """Makes spools in one folder, under neutral names, and closes any that is left open."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._count = 0
        self._last: Spool | None = None

    def reserve(self, size: int) -> None:
        """Reserve room for that many more bytes. Raises OSError if the disk lacks it."""
        if size >= _RESERVED_FROM_BYTES:
            disk_space.reserve(self._folder, size)

    def expect(self, size: int) -> None:
        """Do as `reserve` does, but keep only a part of a large size, since the sender may never send it."""
        self.reserve(size)
        if size > _MAX_KEPT_FOR_SENDER:
            self.reserve(_MAX_KEPT_FOR_SENDER)

    def new(self) -> Spool:
        """Open the next spool. The one before must be finished."""
        self._count += 1
        self._last = Spool(self._folder / f"received-{self._count}")
        return self._last

    def copy(self, chunks: Iterable[bytes]) -> SpooledFile:
        """Write `chunks` to a new file."""
        spool = self.new()
        for chunk in chunks:
            spool.write(chunk)
        return spool.finish()

    @classmethod
    @contextlib.contextmanager
    def within(cls, folder: Path) -> Iterator["Spools"]:
        """Yield the spools of `folder`, and close the last one afterwards."""
        spools = cls(folder)
        try:
            yield spools
        finally:
            if spools._last:
                spools._last.abandon()


def check_digest(expected: str | None, found: str) -> None:
    """Raise `digest_mismatch` if a SHA-256 is expected and `found` is another."""
    if expected not in (None, found):
        raise Problem("digest_mismatch", f"The bytes have the SHA-256 {found}, not {expected}. Send them again.")
