"""Named locks, and those between the threads and processes that share a data folder."""

import abc
import contextlib
import fcntl
import hashlib
import os
import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_RETRY_SECONDS = 0.2


class Locks(abc.ABC):
    """Take them in this order: a scratch folder's, a key's, a blob's, then the database's."""

    @abc.abstractmethod
    def attempt(self, name: str) -> contextlib.AbstractContextManager[bool]:
        """Try to take the lock for a block, without waiting. The block gets whether it was taken."""

    @contextlib.contextmanager
    def hold(self, name: str, while_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Wait for the lock, and hold it for the block. `while_waiting` is called between attempts, and may raise."""
        while True:
            with self.attempt(name) as held:
                if held:
                    yield
                    return
            while_waiting()
            time.sleep(_RETRY_SECONDS)


class FileLocks(Locks):
    """Each name is one byte of one file, so a lock leaves nothing behind, and ends with its process."""

    def __init__(self, file: Path) -> None:
        self._file = file

    @contextlib.contextmanager
    def attempt(self, name: str) -> Iterator[bool]:
        """Try to lock the byte that the name hashes to."""
        offset = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
        descriptor = os.open(self._file, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            try:
                fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, offset, 1, 0))
                held = True
            except BlockingIOError:
                held = False
            yield held
        finally:
            os.close(descriptor)
