"""What an agent asks of Linux and of Windows: how much memory is in use, and that no child outlives it."""

import contextlib
import ctypes
import os
import platform
import re
import signal
import sys
import threading
from pathlib import Path

if sys.platform == "win32":
    import winreg
    from ctypes import wintypes

    _PROCESS_QUERY_AND_READ = 0x1010
    _EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE = 9, 0x2000
    _NO_ERROR_DIALOGS = 0x8003
    _FIRST_CPU = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"

    _kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    for _function in (_kernel32.OpenProcess, _kernel32.CreateJobObjectW, _kernel32.GetCurrentProcess):
        _function.restype = wintypes.HANDLE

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

    class _JobLimits(ctypes.Structure):
        _fields_ = [("times", ctypes.c_int64 * 2), ("flags", wintypes.DWORD), ("others", ctypes.c_uint64 * 15)]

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

    def bind_children() -> None:
        """Put this process into a job that ends with it. Its children inherit that, and show no dialog on a crash."""
        job, limits = wintypes.HANDLE(_kernel32.CreateJobObjectW(None, None)), _JobLimits(flags=_KILL_ON_JOB_CLOSE)
        is_set = _kernel32.SetInformationJobObject(job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits))
        if not (is_set and _kernel32.AssignProcessToJobObject(job, wintypes.HANDLE(_kernel32.GetCurrentProcess()))):
            raise ctypes.WinError(ctypes.get_last_error())
        _kernel32.SetErrorMode(_NO_ERROR_DIALOGS)

    def bind_to_parent() -> None:
        """Do nothing: the parent's job holds this process."""

    def cpu_name() -> str:
        """Return the processor's public name."""
        with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _FIRST_CPU) as key:
            return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()
        return platform.machine()

    def is_emulated() -> bool:
        """Return False: a plugin has a real device only in a process of the machine's own architecture."""
        return False

else:
    import resource

    _PR_SET_PDEATHSIG = 1

    def total_memory() -> int:
        """Return the machine's memory, in bytes."""
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def heap_of(pid: int) -> int:
        """Return the bytes of a process's anonymous memory; 0 if it has ended."""
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{pid}/status").read_bytes()
            return sum(map(int, re.findall(rb"^(?:RssAnon|VmSwap):\s*(\d+)", status, re.M))) << 10
        return 0

    def release_freed_memory() -> None:
        """Return what the C library keeps for reuse, which would count against the next partition."""
        if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):  # only glibc has it
            libc.malloc_trim(0)

    def bind_children() -> None:
        """Let no child dump its core, which would hold the model. Each binds itself to this process."""
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def bind_to_parent() -> None:
        """End this process when the thread that started it ends."""
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def cpu_name() -> str:
        """Return the processor's public name."""
        found = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(errors="replace"), re.M)
        return found[1].strip() if found else platform.machine()

    def is_emulated() -> bool:
        """Return whether qemu runs this process. It hides its name for the process, but not for a thread."""
        thread = Path(f"/proc/self/task/{threading.get_native_id()}/exe")
        return not thread.exists() or thread.readlink() != Path("/proc/self/exe").readlink()
