"""Locks between threads and processes. SQLite's is the one that every system has, and it ends with its process."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

_POLL_SECONDS = 0.02
_held: set[sqlite3.Connection] = set()


@contextlib.contextmanager
def locked(file: Path, seconds: float) -> Iterator[None]:
    """Hold the lock on `file`. Raises TimeoutError after `seconds`, and OSError if the file cannot be used."""
    deadline = time.monotonic() + seconds
    while not (holder := _take(file)):
        if time.monotonic() >= deadline:
            raise TimeoutError(f"{file} is locked")
        time.sleep(_POLL_SECONDS)
    try:
        yield
    finally:
        _release(holder)


def _take(file: Path) -> sqlite3.Connection | None:
    with contextlib.ExitStack() as undo:
        try:
            holder = sqlite3.connect(file, timeout=0, isolation_level=None, check_same_thread=False)
            undo.callback(holder.close)
            holder.executescript("PRAGMA journal_mode=OFF; BEGIN EXCLUSIVE")
        except sqlite3.Error as error:
            if "locked" in str(error):
                return None
            raise OSError(f"{file}: {error}") from None
        undo.pop_all()
        _held.add(holder)
        return holder


def _release(holder: sqlite3.Connection) -> None:
    _held.discard(holder)
    holder.close()


def _forget_in_child() -> None:
    """Drop the parent's locks, which a forked child's copy of SQLite would take for its own."""
    for holder in list(_held):
        _release(holder)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
