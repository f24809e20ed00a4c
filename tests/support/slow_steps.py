"""A small model's steps end too soon to be caught. While a marker file exists, some wait a moment first.

They are a build's first step, which gives a test the time to say what it looks for, and any step that it looks for.
"""

import os

_SITECUSTOMIZE = """
import gc, os, sys, time

gc.set_threshold(50_000)  # most of the tests' processes do little but import

def is_expected():
    import ctypes
    ctypes.CDLL(None).prctl(16, name := ctypes.create_string_buffer(16), 0, 0, 0)  # PR_GET_NAME
    sign = os.path.join({folder!r}, name.value.decode())
    return name.value == b"epcache-prepare" or (os.path.exists(sign) and time.time() - os.path.getmtime(sign) < 5)

def wait(event, arguments):
    if event == "open" and str(arguments[0]) == "request.json" and os.path.exists({marker!r}) and is_expected():
        time.sleep(0.7)

os.register_at_fork(after_in_child=lambda: sys.argv[0].endswith("process/launcher.py") and os.getsid(0) == os.getppid()
    and os.path.exists({marker!r}) and sys.addaudithook(wait))
"""
_folders = []


def install(folder):
    """For the servers that this process starts from now on. Returns the marker."""
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(folder=str(folder), marker=str(folder / "marker")))
    os.environ["PYTHONPATH"] = str(folder)
    _folders.append(folder)
    return folder / "marker"


def expect(step):
    """Has that step wait if it starts in the next few seconds."""
    for folder in _folders:
        (folder / f"epcache-{step}").touch()
