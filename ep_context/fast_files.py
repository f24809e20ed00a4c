"""Write a large file at the speed of the slowest of hash, memory and disk, not of all three in a row. Linux only."""

import ctypes
import hashlib
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from epcache_base.writeback import start_writeback

_WORTH_A_THREAD_BYTES = 256 << 10
_MAX_UNHASHED_WRITES = 3
"""The hash is the slowest part, so its thread must always find the next write waiting."""
_WRITEBACK_BYTES = 8 << 20
_PUNCH_HOLE = 3
_ZERO = ctypes.c_int64(0)

# Python lacks the call that punches a hole. It is only a hint, so a file system that refuses it does no harm.
_libc = ctypes.CDLL(None)


class HashingWriter:
    """A new file, hashed as it is written. The disk begins at once, so that a later fsync has little to wait for."""

    def __init__(self, path: Path) -> None:
        self.size = 0
        self._file = path.open("xb")
        self._digest = hashlib.sha256()
        self._handed_over = 0
        self._hasher = ThreadPoolExecutor(1, "hash")  # one thread keeps the order
        self._hashing: deque[Future[None]] = deque()

    def write(self, data: bytes | memoryview) -> None:
        """Append `data` to the file. It may be hashed only later, so it must not change."""
        if len(data) < _WORTH_A_THREAD_BYTES:
            self._wait_for_hash(0)
            self._digest.update(data)
        else:
            self._hashing.append(self._hasher.submit(self._digest.update, data))
        self._store(data)
        self._wait_for_hash(_MAX_UNHASHED_WRITES)

    def digest(self) -> str:
        """Return the SHA-256 of all that was written."""
        self._wait_for_hash(0)
        return self._digest.hexdigest()

    def close(self) -> None:
        """Close the file. This does not wait for the disk."""
        self._hasher.shutdown()
        self._file.close()

    def _wait_for_hash(self, unhashed_writes: int) -> None:
        while len(self._hashing) > unhashed_writes:
            self._hashing.popleft().result()

    def _store(self, data: bytes | memoryview) -> None:
        self.size += self._file.write(data)
        if self.size - self._handed_over >= _WRITEBACK_BYTES:
            self._handed_over = self.size
            start_writeback(self._file.fileno())


def discard_start(descriptor: int, size: int) -> None:
    """Give back the space of a file's first bytes, which then read as zeros.

    The file keeps its date, so that a payload that is being read beyond them goes on.
    """
    before = os.fstat(descriptor)
    _libc.fallocate(descriptor, _PUNCH_HOLE, _ZERO, ctypes.c_int64(size))
    os.utime(descriptor, ns=(before.st_atime_ns, before.st_mtime_ns))
