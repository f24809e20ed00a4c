"""Named locks between the threads and processes that share a data folder."""

import contextlib
import fcntl
import hashlib
import os
import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_RETRY_SECONDS = 0.05


class Locks:
    """Each name is one byte of one file, so a lock leaves nothing behind, and ends with its process.

    Order: a scratch folder's lock, then a key's, then the database's.
    """

    def __init__(self, file: Path) -> None:
        self._file = file

    @contextlib.contextmanager
    def attempt(self, name: str) -> Iterator[bool]:
        """Yields whether the lock was free and is now held."""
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

    @contextlib.contextmanager
    def hold(self, name: str, while_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
        """`while_waiting` may raise to give up."""
        while True:
            with self.attempt(name) as held:
                if held:
                    yield
                    return
            while_waiting()
            time.sleep(_RETRY_SECONDS)
