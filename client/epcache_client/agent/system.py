"""What an agent asks of Linux and of Windows: the processor's name, and that no child outlives it."""

import contextlib
import ctypes
import platform
import re
import signal
import sys
from pathlib import Path

if sys.platform == "win32":
    import winreg
    from ctypes import wintypes

    _EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE = 9, 0x2000
    _NO_ERROR_DIALOGS = 0x8003
    _FIRST_CPU = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"

    _kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    for _function in (_kernel32.CreateJobObjectW, _kernel32.GetCurrentProcess):
        _function.restype = wintypes.HANDLE

    class _JobLimits(ctypes.Structure):
        _fields_ = [("times", ctypes.c_int64 * 2), ("flags", wintypes.DWORD), ("others", ctypes.c_uint64 * 15)]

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


else:
    import resource

    _PR_SET_PDEATHSIG = 1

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
