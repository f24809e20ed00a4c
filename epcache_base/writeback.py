"""Have the disk write a file while it grows, so that the fsync at its end has little left to wait for."""

import contextlib
import sys

_SYNC_FILE_RANGE_WRITE = 2

# Python lacks this call, which only Linux has. It is a hint, so a file system that refuses it does no harm.
_sync_file_range = None
if sys.platform == "linux":
    with contextlib.suppress(ImportError, OSError, AttributeError):  # an application's Python may have no ctypes
        import ctypes

        _sync_file_range = ctypes.CDLL(None).sync_file_range
        _sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]


def start_writeback(descriptor: int, offset: int = 0, size: int = 0) -> None:
    """Start the disk on a span of a file, by default all of it, and do not wait."""
    if _sync_file_range:
        _sync_file_range(descriptor, offset, size, _SYNC_FILE_RANGE_WRITE)
