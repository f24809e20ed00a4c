"""Locks between threads and processes. Each ends with its process, and a forked child does not inherit it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

_POLL_SECONDS = 0.02


@contextlib.contextmanager
def locked(file: Path, seconds: float) -> Iterator[None]:
    """Hold the lock on `file`. Raises TimeoutError after `seconds`, and OSError if the file cannot be used."""
    from filelock import FileLock  # slow, and a start from the cache takes no lock

    # A soft lock would outlive a process that is killed.
    with FileLock(file, seconds, poll_interval=_POLL_SECONDS, fallback_to_soft=False, preserve_lock_file=True):
        yield
