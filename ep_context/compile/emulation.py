"""Tell whether this process's instructions are emulated, which makes its timings worthless."""

import threading
from pathlib import Path


def is_emulated() -> bool:
    """Return whether a user-mode emulator runs this process. qemu hides its name for the process, but not a thread."""
    thread = Path(f"/proc/self/task/{threading.get_native_id()}/exe")
    try:
        return thread.readlink() != Path("/proc/self/exe").readlink()
    except OSError:  # a real kernel has both
        return True
