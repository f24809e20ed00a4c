"""Keep an application's fork away from our threads, except while they wait.

A child has none of those threads, so it would wait for ever for a lock that one of them held: that of a module being
imported, or one inside pydantic, OpenSSL, SQLite or the resolver.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator

_FORK_SECONDS = 30
_changed = threading.Condition()
_working: set[int] = set()
_forking: set[int] = set()


def working() -> contextlib.AbstractContextManager[None]:
    """A fork waits until this ends, or comes to a `waiting`."""
    watch_forks()
    return _state(works=True)


def waiting() -> contextlib.AbstractContextManager[None]:
    """For what may take long. The thread must hold no lock that a child could need, and must import nothing."""
    return _state(works=False)


@contextlib.contextmanager
def _state(*, works: bool) -> Iterator[None]:
    if works == (threading.get_ident() in _working):
        yield
        return
    _switch(works=works)
    try:
        yield
    finally:
        _switch(works=not works)


def _switch(*, works: bool) -> None:
    thread = threading.get_ident()
    with _changed:
        if works:
            _changed.wait_for(lambda: _forking <= {thread})
            _working.add(thread)
        else:
            _working.discard(thread)
            _changed.notify_all()


def _before_fork() -> None:
    with _changed:
        _forking.add(threading.get_ident())
        _changed.wait_for(lambda: _working <= _forking, _FORK_SECONDS)


def _in_parent() -> None:
    with _changed:
        _forking.discard(threading.get_ident())
        _changed.notify_all()


def _in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _forking.clear()
    _working.intersection_update({threading.get_ident()})


@functools.cache
def watch_forks() -> None:
    """Call it before starting a thread that works, or a fork could come first."""
    # Its hook takes a lock that a working thread may need. Hooks that are registered later run earlier.
    import logging  # noqa: F401

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
