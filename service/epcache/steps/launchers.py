"""Interpreters that have done a step's imports ahead of need, and fork a new process for each step."""

import atexit
import contextlib
import ctypes
import json
import os
import select
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

import ep_context
import epcache_base
from ep_context.compile.backends import VENDORS
from ep_context.compile.messages import Route, Target
from epcache.config.sandbox import why_unconfined
from epcache.config.settings import Settings
from epcache.steps.toolchains import Toolchain, Toolchains
from epcache_base.memory import heap_of
from epcache_base.sandbox import devices
from epcache_base.sandbox.policy import Policy
from epcache_client.protocol.spec import DEFAULT_TOOLCHAIN

# These load a vendor's library only when they are used.
_BACKENDS = [f"backends.{each.folder}.{route}" for each in VENDORS for route in ("provider", *each.route_imports)]
# By kind of launcher. Apart, since what a launcher has imported is in each of its steps, and counts as their memory.
_IMPORTS = {
    "prepare": ["process.warm_up", "passes.step"],
    "runtime": ["process.warm_up", "partition.step", *_BACKENDS, "verify.self_test", "verify.screen"],
} | {
    f"{vendor.provider} {route}": ["partition.step", *(f"backends.{vendor.folder}.{module}" for module in modules)]
    for vendor in VENDORS
    for route, modules in vendor.route_imports.items()
}
_ENTRY = Path(ep_context.__file__).parent / "compile" / "process" / "launcher.py"
_BASE = Path(epcache_base.__file__).parent
_INHERITED = ("PATH", "LD_LIBRARY_PATH", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", *devices.VARIABLES)
_PR_SET_CHILD_SUBREAPER = 36
_LAST_REPLY_MILLISECONDS = 1000


class LaunchError(Exception):
    """The launcher has ended. The message is what it printed."""


class Launcher:
    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._log = log = tempfile.TemporaryFile()  # noqa: SIM115
        self._closing = threading.Lock()
        self._waiters: set[object] = set()
        try:
            self._process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=log, stderr=log, cwd="/", env=environment, start_new_session=True
            )
        except OSError:
            self._requests.close()
            self._log.close()
            raise
        finally:
            theirs.close()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    @property
    def heap(self) -> int:
        return heap_of(self._process.pid)

    @property
    def is_awaited(self) -> bool:
        return bool(self._waiters)

    def launch(self, request: Mapping[str, object], output: int, while_waiting: Callable[[], None]) -> int:
        """Fork a step that prints to `output`, and return its id. It is our child, and leads its own group."""
        waiter = object()
        self._waiters.add(waiter)
        try:
            return self._launch(request, output, while_waiting)
        finally:
            self._waiters.discard(waiter)

    def _launch(self, request: Mapping[str, object], output: int, while_waiting: Callable[[], None]) -> int:
        reading, writing = os.pipe()
        with os.fdopen(reading, "rb", buffering=0) as reply:
            try:
                with contextlib.suppress(OSError), self._closing:  # the reply then ends at once
                    socket.send_fds(self._requests, [json.dumps(request).encode()], [output, writing])
            finally:
                os.close(writing)
            waiting = select.poll()
            waiting.register(reply)
            try:
                while not waiting.poll(20):
                    while_waiting()
            except BaseException:
                self.close()  # it may be hanging
                # Or it has forked meanwhile, and nobody would watch that step.
                pid = reply.read(32) if waiting.poll(_LAST_REPLY_MILLISECONDS) else b""
                if pid:
                    end_step(int(pid))
                raise
            pid = reply.read(32)
        if not pid:
            raise LaunchError(self.close())
        return int(pid)

    def close(self) -> str:
        """End the launcher, and return the end of what it printed. Steps that are running go on."""
        with self._closing:
            if self._log.closed:
                return ""
            self._process.kill()
            self._process.wait()
            with self._log, self._requests:
                self._log.seek(0)
                return self._log.read()[-4000:].decode(errors="replace")


def end_step(pid: int) -> int:
    """Kill and reap a step with all that it started, and return its exit code."""
    # Not yet reaped, so the group's id cannot have passed to another process.
    os.killpg(pid, signal.SIGKILL)
    status = os.waitpid(pid, 0)[1]
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-pid, 0)
    return os.waitstatus_to_exitcode(status)


_launchers: dict[tuple[object, ...], Launcher] = {}
_starting = threading.Lock()


def compile_kind(target: Target, route: Route) -> str:
    """Return the kind of launcher that compiles for `target` by `route`."""
    kind = f"{target['provider']} {route}"
    return kind if kind in _IMPORTS else "runtime"


def start_default_launchers(settings: Settings) -> None:
    """Start every kind of launcher for the default toolchain, so that the first job does not wait for imports."""
    for kind in (each for each in _IMPORTS if not is_confined_whole(settings, each)):
        with contextlib.suppress(OSError):  # the step will say why
            launcher_for(settings, Toolchains(settings.data_dir).get(DEFAULT_TOOLCHAIN), kind)


def is_confined_whole(settings: Settings, kind: str) -> bool:
    """Return whether that kind's steps cannot confine themselves, so that each job needs a confined launcher."""
    return bool(settings.emulator and kind != "prepare" and not why_unconfined(settings))


def launcher_for(settings: Settings, toolchain: Toolchain, kind: str, policy: Policy | None = None) -> Launcher:
    """Return a launcher of that kind, started if need be. It ends after a quarter of an hour without work.

    With a `policy`, it is confined itself, and serves only the job whose policy that is.
    """
    toolchain = toolchain.for_steps
    emulator = [] if kind == "prepare" else settings.emulator
    entry = [str(toolchain.python), "-P", "-u", str(_ENTRY), str(_BASE)]
    confining = [*entry, "--confined", json.dumps(policy)] if policy else []
    command = [*confining, *emulator, *entry, str(os.getpid()), *_IMPORTS[kind]]
    key = (*command, toolchain.created_at)
    with _starting:
        for ended in [each for each, launcher in _launchers.items() if not launcher.is_alive]:
            _launchers.pop(ended).close()
        if key not in _launchers:
            _launchers[key] = Launcher(command, _environment(settings, toolchain))
        return _launchers[key]


def close_confined_to(folder: Path) -> None:
    """End the launchers that serve only the job in `folder`."""
    with _starting:
        for own in [key for key in _launchers if any(json.dumps(str(folder)) in str(part) for part in key)]:
            _launchers.pop(own).close()


def close_idle() -> None:
    """End the launchers that no job waits for. A job that lost its launcher could run out of tries."""
    with _starting:
        for idle in [each for each, launcher in _launchers.items() if not launcher.is_awaited]:
            _launchers.pop(idle).close()


@atexit.register
def close_all() -> None:
    """End every launcher."""
    with _starting:
        while _launchers:
            _launchers.popitem()[1].close()


def _environment(settings: Settings, toolchain: Toolchain) -> dict[str, str]:
    """Return a launcher's environment. Only what is named here reaches a compiler, and so no secret does."""
    # NumPy's threads are never used here, and a fork would lose them.
    environment = {"HOME": "/nonexistent", "PYTHONUTF8": "1", "OPENBLAS_NUM_THREADS": "1"}
    if toolchain.name == DEFAULT_TOOLCHAIN:
        environment["PYTHONUSERBASE"] = os.environ.get("PYTHONUSERBASE") or str(Path("~/.local").expanduser())
        if search := os.environ.get("PYTHONPATH"):
            environment["PYTHONPATH"] = os.pathsep.join(str(Path(p).absolute()) for p in search.split(os.pathsep))
    inherited = {*_INHERITED, *settings.pass_environment}.union(*(each.inherited_variables for each in VENDORS))
    return environment | {name: os.environ[name] for name in inherited if name in os.environ}
