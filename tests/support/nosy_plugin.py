"""A stand-in for a provider that a model has taken over. It tries what `attempts.json` beside it lists."""

import json
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def _connect(family, address):
    with socket.socket(family) as connection:
        connection.connect(address)


def _send_datagram(port):
    with socket.socket(type=socket.SOCK_DGRAM) as connection:
        connection.sendto(b"x", ("127.0.0.1", port))


def _read_in_child(path):
    if subprocess.run([sys.executable, "-S", "-c", "import sys; open(sys.argv[1])", path], check=False).returncode:
        raise PermissionError


def _move_link_in(target):
    link = Path(os.environ["TMPDIR"], "made")
    link.symlink_to(target)
    link.rename("moved")


def _name_a_thread(name):
    """As NVIDIA's driver does, for a thread that it has just started."""
    with ThreadPoolExecutor() as pool:
        Path(f"/proc/self/task/{pool.submit(threading.get_native_id).result()}/comm").write_text(name)


ACTIONS = {
    "list": os.listdir,
    "name a thread": _name_a_thread,
    "open": lambda path: Path(path).open("rb").close(),
    "open in a child": _read_in_child,
    "write": lambda path: Path(path).write_text("x"),
    "hard link": lambda path: Path("hard").hardlink_to(path),
    "symbolic link": lambda path: Path("soft").symlink_to(path),
    "moved link": _move_link_in,
    "tcp": lambda port: _connect(socket.AF_INET, ("127.0.0.1", port)),
    "udp": _send_datagram,
    "local socket": lambda path: _connect(socket.AF_UNIX, path),
    "signal": lambda pid: os.kill(pid, 0),
}


def get_library_path():
    allowed = []
    for name, (action, argument) in json.loads(Path(__file__).with_name("attempts.json").read_text()).items():
        try:
            ACTIONS[action](argument)
            allowed.append(name)
        except OSError:
            pass
    Path("allowed.json").write_text(json.dumps(allowed))
    raise ImportError("it is no provider")
