"""Tell whether a file has been written, without reading it."""

import sys
from collections.abc import Mapping
from pathlib import Path


def stamp_of(path: str | Path) -> list[int]:
    """Return a value that changes with any write, even one that keeps the size and sets the date back."""
    found = Path(path).stat()
    changed = found.st_ctime_ns
    if sys.platform == "win32":  # where st_ctime is the time of creation
        changed = _change_time(path)
    return [found.st_size, found.st_mtime_ns, changed, found.st_ino]


def are_unchanged(stamps: Mapping[str, list[int]]) -> bool:
    """Return whether each path still has its stamp."""
    try:
        return all(stamp_of(path) == stamp for path, stamp in stamps.items())
    except OSError:
        return False


if sys.platform == "win32":
    import ctypes
    from ctypes import wintypes

    _FILE_READ_ATTRIBUTES = 0x80
    _FILE_SHARE_ALL = 7
    _OPEN_EXISTING = 3
    _FILE_FLAG_BACKUP_SEMANTICS = 0x02000000  # so that a folder opens too
    _FILE_BASIC_INFO = 0
    _INVALID_HANDLE = wintypes.HANDLE(-1).value

    class _FileBasicInfo(ctypes.Structure):
        _fields_ = [
            *((name, ctypes.c_int64) for name in ("created", "accessed", "written", "changed")),
            ("attributes", wintypes.DWORD),
        ]

    # An instance of our own, since the application shares the prototypes of `ctypes.windll`.
    _kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel32.CreateFileW.restype = wintypes.HANDLE

    def _change_time(path: str | Path) -> int:
        """Return when a file's content or attributes last changed, in Windows' ticks. Raises OSError."""
        opened = _kernel32.CreateFileW(
            str(path), _FILE_READ_ATTRIBUTES, _FILE_SHARE_ALL, None, _OPEN_EXISTING, _FILE_FLAG_BACKUP_SEMANTICS, None
        )
        if opened == _INVALID_HANDLE:
            raise ctypes.WinError(ctypes.get_last_error())
        handle, info = wintypes.HANDLE(opened), _FileBasicInfo()
        try:
            size = ctypes.sizeof(info)
            if not _kernel32.GetFileInformationByHandleEx(handle, _FILE_BASIC_INFO, ctypes.byref(info), size):
                raise ctypes.WinError(ctypes.get_last_error())
        finally:
            _kernel32.CloseHandle(handle)
        return int(info.changed)
