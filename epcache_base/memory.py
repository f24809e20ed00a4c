"""How much memory a machine has and a process takes, on Linux and on Windows."""

import contextlib
import ctypes
import os
import re
import sys
from pathlib import Path

if sys.platform == "win32":
    from ctypes import wintypes

    _PROCESS_QUERY_AND_READ = 0x1010

    _kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel32.OpenProcess.restype = wintypes.HANDLE

    class _MemoryStatus(ctypes.Structure):
        _fields_ = [
            ("length", wintypes.DWORD),
            ("load", wintypes.DWORD),
            ("total", ctypes.c_uint64),
            ("others", ctypes.c_uint64 * 6),
        ]

    class _MemoryCounters(ctypes.Structure):
        _fields_ = [
            ("length", wintypes.DWORD),
            ("page_faults", wintypes.DWORD),
            ("working_set_and_pools", ctypes.c_size_t * 6),
            ("committed", ctypes.c_size_t),
            ("peak_committed", ctypes.c_size_t),
        ]

    def total_memory() -> int:
        """Return the machine's memory, in bytes."""
        status = _MemoryStatus(ctypes.sizeof(_MemoryStatus))
        _kernel32.GlobalMemoryStatusEx(ctypes.byref(status))
        return int(status.total)

    def heap_of(pid: int) -> int:
        """Return the bytes of a process's private memory; 0 if it has ended."""
        counters = _MemoryCounters(size := ctypes.sizeof(_MemoryCounters))
        process = wintypes.HANDLE(_kernel32.OpenProcess(_PROCESS_QUERY_AND_READ, False, pid))
        _kernel32.K32GetProcessMemoryInfo(process, ctypes.byref(counters), size)
        _kernel32.CloseHandle(process)
        return int(counters.committed)

    def release_freed_memory() -> None:
        """Do nothing: Windows takes large blocks back as they are freed."""

else:
    _libc = ctypes.CDLL(None)

    def total_memory() -> int:
        """Return the machine's memory, in bytes."""
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def heap_of(pid: int) -> int:
        """Return the bytes of a process's anonymous memory; 0 if it has ended. Mapped files can be dropped."""
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{pid}/status").read_bytes()
            return sum(map(int, re.findall(rb"^(?:RssAnon|VmSwap):\s*(\d+)", status, re.M))) << 10
        return 0

    def release_freed_memory() -> None:
        """Return what the C library keeps for reuse. It would count as heap against what comes next."""
        if hasattr(_libc, "malloc_trim"):  # only glibc has it
            _libc.malloc_trim(0)
