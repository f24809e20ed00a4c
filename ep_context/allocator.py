"""Give freed memory back to the system."""

import ctypes

_libc = ctypes.CDLL(None)


def release_freed_memory() -> None:
    """Return what the C library keeps for reuse. It would count as heap, and what comes next may not fit into it."""
    if hasattr(_libc, "malloc_trim"):  # only glibc has it
        _libc.malloc_trim(0)
