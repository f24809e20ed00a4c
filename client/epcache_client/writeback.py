"""Have the disk write a download while it arrives, so that the fsync at its end has little left to wait for."""

import contextlib
import sys
from typing import BinaryIO

_STEP_BYTES = 4 << 20
_SYNC_FILE_RANGE_WRITE = 2

# Python lacks this call, which only Linux has. It is a hint, so a file system that refuses it does no harm.
_sync_file_range = None
if sys.platform == "linux":
    with contextlib.suppress(ImportError, OSError, AttributeError):  # an application's Python may have no ctypes
        import ctypes

        _sync_file_range = ctypes.CDLL(None).sync_file_range
        _sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]


class EagerWriter:
    """Writes on from a file's position. Its owner must still flush and fsync it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._position = self._handed_over = file.tell()

    def write(self, data: bytes) -> None:
        """Write `data`, and every few MiB start the disk on what has gathered."""
        self._position += self._file.write(data)
        if _sync_file_range and self._position - self._handed_over >= _STEP_BYTES:
            span = (self._handed_over, self._position - self._handed_over)
            _sync_file_range(self._file.fileno(), *span, _SYNC_FILE_RANGE_WRITE)
            self._handed_over = self._position
