"""Named locks on Linux. Each is one byte of one file, so it leaves nothing behind, and ends with its process."""

import contextlib
import fcntl
import hashlib
import os
import struct
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def attempt_byte_lock(file: Path, name: str) -> Iterator[bool]:
    """Try to lock the byte that `name` hashes to, without waiting. The block gets whether it was taken."""
    offset = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
    descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        try:
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, offset, 1, 0))
            held = True
        except BlockingIOError:
            held = False
        yield held
    finally:
        os.close(descriptor)
