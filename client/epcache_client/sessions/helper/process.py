"""Run a fetch in a helper process, so that the application has no thread of ours whose locks a fork could inherit.

The two exchange lines of JSON. The helper reads a `FetchTask`. If that is awaited, it writes `[event, value]` pairs
up to a `record` or a `problem`, and reads the reply to each `check`. The last line that it reads is `continue` or
`stop`.
"""

import atexit
import contextlib
import io
import json
import math
import os
import selectors
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import epcache_base
import epcache_client
from epcache_base.problems import Problem
from epcache_client.sessions.request import FetchTask

# It forks at once and its parent ends, so the application has no child to reap. `site` comes later, since it is slow.
_BOOTSTRAP = """# epcache_client's helper
import os, sys
if hasattr(os, "fork"):
    os.closerange(3, 65536)
    os.setsid()
    if os.fork():
        os._exit(0)
events = open(os.dup(1), "wb", 0)
os.dup2(2, 1)
import gc, json, site
gc.set_threshold(10_000)  # its life is mostly imports, which leave nothing to collect
site.main()
sys.path[:] = json.loads(sys.stdin.buffer.readline())
sys.modules["httpx._main"] = None  # its command, which would import rich and pygments wherever they are installed
from epcache_client.sessions.helper.main import serve
serve(sys.stdin.buffer, events)
os._exit(0)
"""
_THREAD_EXIT_SECONDS = 10
_POLL_SECONDS = 0.02
_adopted_groups: set[int] = set()


def fetch_in_background(task: FetchTask) -> None:
    """Start a fetch whose result and warnings a later start finds in the local cache."""
    for pipe in _start(task._replace(is_awaited=False)):
        pipe.close()


def fetch(
    task: FetchTask, handlers: Mapping[str, Callable[..., object]], timeout: float | None, silence: float | None
) -> list[Any]:
    """Run a fetch and return the fields of its record. `handlers` get the helper's events, by name.

    Raises the helper's problem, or `interrupted` if it dies. Raises `slow_server`, and lets the helper continue, after
    `timeout` seconds in all, or `silence` seconds without the server's first response.
    """
    deadline, response_deadline, last_line = _deadline(timeout), math.inf, "stop"
    commands, events = _start(task)
    try:
        for event, value in _read_events(events):
            if event == "record":
                return list(value)
            if event == "problem":
                raise Problem.from_document(value)
            if event == "connecting":
                response_deadline = _deadline(silence)
            elif event == "responded":
                response_deadline, silence = math.inf, None
            elif event == "check":
                _send(commands, {"refusal": handlers[event](*value)})
            elif event in handlers:
                handlers[event](*value)
            elif time.monotonic() >= min(deadline, response_deadline):
                last_line = "continue"
                if response_deadline < deadline:
                    raise Problem("slow_server", f"The server has not answered in {silence:g} s.")
                raise Problem("slow_server", f"The compiled model was not there in {timeout:g} s (timeout).")
        commands.close()
        raise Problem("interrupted", "The helper process that fetches the model was killed, or could not start.")
    finally:
        # Closing would not tell it, if a forked child has the pipe too.
        _send(commands, last_line)
        commands.close()
        events.close()


def _deadline(seconds: float | None) -> float:
    return math.inf if seconds is None else time.monotonic() + seconds


def _start(task: FetchTask) -> tuple[IO[bytes], IO[bytes]]:
    """Start a helper on `task`, and return the pipes to and from it."""
    try:
        commands, events = _start_process()
    except OSError:
        commands, events = _start_thread(task.is_awaited)
    _send(commands, task)
    return commands, events


def _start_process() -> tuple[Any, Any]:
    flags = {"-E": sys.flags.ignore_environment, "-s": sys.flags.no_user_site, "-B": sys.dont_write_bytecode}
    command = [_interpreter(), "-P", "-S", f"-Xutf8={sys.flags.utf8_mode}", *filter(flags.get, flags), "-c", _BOOTSTRAP]
    arguments: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    arguments |= {"bufsize": 0, "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}
    if sys.platform == "win32":
        detached = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
        process = subprocess.Popen(command, creationflags=detached, **arguments)
        process.returncode = 0  # there is nothing to reap, and so nothing for Popen to warn of
    else:
        # This makes it posix_spawn. Otherwise Popen waits on a pipe, which another thread's fork could keep open.
        process = subprocess.Popen(command, close_fds=False, **arguments)
        if process.wait():
            process.communicate()
            raise ChildProcessError
        if os.getpid() == 1:
            _reap_adopted(process.pid)
    _send(process.stdin, _import_path())
    return process.stdin, process.stdout


def _interpreter() -> str:
    """Return the path of this Python. In a frozen or embedded one, `sys.executable` may be the application."""
    installed = Path(sys.exec_prefix, "bin", f"python3.{sys.version_info.minor}")
    for path in (Path(sys.executable or ""), installed):
        if path.name.lower().startswith("python") and path.is_file() and not getattr(sys, "frozen", False):
            return str(path)
    raise FileNotFoundError


def _import_path() -> list[str]:
    """Return `sys.path` with our packages' folders, and without the entries that stand for the current folder."""
    entries = [Path(entry) for entry in sys.path if isinstance(entry, str)]
    folders = [str(entry.absolute()) for entry in entries if entry != Path()]
    own = (str(Path(package.__path__[0]).parent) for package in (epcache_client, epcache_base))
    return [*(folder for folder in dict.fromkeys(own) if folder not in folders), *folders]


def _reap_adopted(new_group: int) -> None:
    """Reap the helpers that have ended. A container's first process adopts every orphan."""
    _adopted_groups.add(new_group)
    for group in list(_adopted_groups):
        try:
            os.waitpid(-group, os.WNOHANG)
        except ChildProcessError:
            _adopted_groups.discard(group)


def _start_thread(is_awaited: bool) -> tuple[IO[bytes], IO[bytes]]:
    """Run the helper in a thread, where no process can be started."""
    from epcache_client.sessions.helper.main import serve

    (command_reader, command_writer), (event_reader, event_writer) = os.pipe(), os.pipe()
    ends = (io.BufferedReader(io.FileIO(command_reader)), io.FileIO(event_writer, "w"))
    thread = threading.Thread(target=serve, args=ends, name="epcache", daemon=True)
    thread.start()
    if not is_awaited:
        atexit.register(thread.join, _THREAD_EXIT_SECONDS)  # or a short-lived application would never be served
    return io.FileIO(command_writer, "w"), io.FileIO(event_reader)


def _send(pipe: Any, message: object) -> None:
    line = json.dumps(message).encode() + b"\n"
    with contextlib.suppress(OSError):  # the helper has died, which its other pipe shows
        while line and not pipe.closed:
            line = line[pipe.write(line) :]


def _read_events(pipe: IO[bytes]) -> Iterator[Any]:
    """Yield each event until the pipe ends, and `idle` while there is none."""
    rest = b""
    while True:
        while not _is_readable(pipe):
            yield "idle", None
        chunk = pipe.read(1 << 16)
        if not chunk:
            return
        *lines, rest = (rest + chunk).split(b"\n")
        yield from map(json.loads, lines)


def _is_readable(pipe: IO[bytes]) -> bool:
    """Wait for a moment, and return whether a read would not block."""
    if sys.platform == "win32":  # where only sockets can be selected
        import _winapi
        import msvcrt

        time.sleep(_POLL_SECONDS)
        with contextlib.suppress(BrokenPipeError):
            return _winapi.PeekNamedPipe(msvcrt.get_osfhandle(pipe.fileno()))[0] != 0
        return True
    with selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        return bool(selector.select(_POLL_SECONDS))
