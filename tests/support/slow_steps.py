"""A small model's steps end too soon to be caught. This makes each wait a moment first, while a marker file exists."""

import os

_SITECUSTOMIZE = """
import os, sys, time

def wait(event, arguments):
    if event == "open" and str(arguments[0]) == "request.json" and os.path.exists({marker!r}):
        time.sleep(0.7)

os.register_at_fork(after_in_child=lambda: sys.argv[0].endswith("process/launcher.py") and os.getsid(0) == os.getppid()
    and sys.addaudithook(wait))
"""


def install(folder):
    """For the servers that this process starts from now on. Returns the marker."""
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(marker=str(folder / "marker")))
    os.environ["PYTHONPATH"] = str(folder)
    return folder / "marker"
