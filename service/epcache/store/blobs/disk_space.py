"""Reserve room on the disk for a scratch folder, so that two writers do not each count on the same free bytes."""

import contextlib
import errno
import os
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path

_SPARE_BYTES = 1 << 20
"""Left for the index."""
_WAIT_SECONDS = 0.25
_MAX_WAIT_SECONDS = 300

_promised: dict[Path, int] = {}
"""The size that each folder may reach. Other processes know nothing of it."""
_lock = threading.Lock()


def reserve(folder: Path, size: int, while_waiting: Callable[[], None] | None = None) -> None:
    """Reserve `size` more bytes for `folder`, in place of what it had left. Raises OSError if they are not free.

    With `while_waiting`, which may raise to give up, it waits for bytes that are free but promised to other folders,
    for five minutes at most.
    """
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    while True:
        with _lock:
            _promised.pop(folder, None)  # first, or two that wait could wait for each other
            room = shutil.disk_usage(folder).free - _SPARE_BYTES - size
            # Looking into the folders is slow, and needed only when the disk is nearly full.
            if room >= sum(_promised.values()) or room >= sum(map(_unwritten, _promised)):
                _promised[folder] = _size_of(folder) + size
                return
        if room < 0 or while_waiting is None or time.monotonic() > deadline:
            raise OSError(errno.ENOSPC, f"no room for {size:,} bytes")
        while_waiting()
        time.sleep(_WAIT_SECONDS)


def release(folder: Path) -> None:
    """End the folder's reservation, if it has one."""
    with _lock:
        _promised.pop(folder, None)


def _unwritten(folder: Path) -> int:
    return max(_promised[folder] - _size_of(folder), 0)


def _size_of(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += Path(parent, name).lstat().st_size
    return total
