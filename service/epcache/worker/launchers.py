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
from typing import Literal

import ep_context
from epcache.config.settings import Settings
from epcache.worker.toolchains import Toolchain
from epcache_client.spec import DEFAULT_TOOLCHAIN

Kind = Literal["prepare", "native", "runtime"]
# Apart, since whatever a launcher has imported is in each of its steps, and counts against the memory goal.
_IMPORTS: dict[Kind, tuple[str, ...]] = {
    "prepare": ("prepare.pipeline",),
    "native": ("build", "backends.openvino.native", "backends.openvino.runtime"),
    "runtime": ("build", "backends.plugin.provider", "verify.proof", "verify.screening"),
}
_ENTRY = Path(ep_context.__file__).parent / "compile" / "__main__.py"
_INHERITED = ("PATH", "LD_LIBRARY_PATH", "ONEDNN_MAX_CPU_ISA", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
_PR_SET_CHILD_SUBREAPER = 36
_LAST_REPLY_MILLISECONDS = 1000


class LaunchError(Exception):
    """The launcher has ended. The message is what it printed."""


class Launcher:
    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._closing = threading.Lock()
        self._waiters: set[object] = set()
        streams = {"stdin": theirs.fileno(), "stdout": self._log.fileno(), "stderr": self._log.fileno()}
        try:
            self._process = subprocess.Popen(command, cwd="/", env=environment, start_new_session=True, **streams)  # type: ignore[call-overload]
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
    def is_awaited(self) -> bool:
        return bool(self._waiters)

    def launch(self, order: Mapping[str, object], output: int, while_waiting: Callable[[], None]) -> int:
        """Returns the id of a new child of this process, which leads its own group and prints to `output`."""
        self._waiters.add(waiter := object())
        try:
            return self._launch(order, output, while_waiting)
        finally:
            self._waiters.discard(waiter)

    def _launch(self, order: Mapping[str, object], output: int, while_waiting: Callable[[], None]) -> int:
        reading, writing = os.pipe()
        with os.fdopen(reading, "rb", buffering=0) as reply:
            try:
                with self._closing:
                    socket.send_fds(self._requests, [json.dumps(order).encode()], [output, writing])
            except OSError:
                pass  # the reply then ends at once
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
                if waiting.poll(_LAST_REPLY_MILLISECONDS) and (pid := reply.read(32)):
                    end_step(int(pid))
                raise
            if pid := reply.read(32):
                return int(pid)
        raise LaunchError(self.close())

    def close(self) -> str:
        """Steps that are running go on. Returns the end of what it printed."""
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


_launchers: dict[object, Launcher] = {}
_starting = threading.Lock()


def launcher_for(settings: Settings, toolchain: Toolchain, kind: Kind) -> Launcher:
    """It is started if need be, and ends by itself after a quarter of an hour without work."""
    emulator = [] if kind == "prepare" else settings.emulator
    command = [*emulator, str(toolchain.python), "-P", "-u", str(_ENTRY), str(os.getpid()), *_IMPORTS[kind]]
    key = (*command, toolchain.created_at)
    with _starting:
        for ended in [each for each, launcher in _launchers.items() if not launcher.is_alive]:
            _launchers.pop(ended).close()
        if key not in _launchers:
            _launchers[key] = Launcher(command, _environment(settings, toolchain))
        return _launchers[key]


def close_idle() -> None:
    """One that another job is waiting for stays, or that job could lose every try to start its step."""
    with _starting:
        for idle in [each for each, launcher in _launchers.items() if not launcher.is_awaited]:
            _launchers.pop(idle).close()


@atexit.register
def close_all() -> None:
    with _starting:
        while _launchers:
            _launchers.popitem()[1].close()


def _environment(settings: Settings, toolchain: Toolchain) -> dict[str, str]:
    """Only what is named here reaches a compiler, and so none of the server's secrets."""
    # NumPy's threads are never used here, and a fork would lose them.
    environment = {"HOME": "/nonexistent", "PYTHONUTF8": "1", "OPENBLAS_NUM_THREADS": "1"}
    if toolchain.name == DEFAULT_TOOLCHAIN:
        environment["PYTHONUSERBASE"] = os.environ.get("PYTHONUSERBASE") or str(Path("~/.local").expanduser())
        if search := os.environ.get("PYTHONPATH"):
            environment["PYTHONPATH"] = os.pathsep.join(str(Path(p).absolute()) for p in search.split(os.pathsep))
    inherited = [*_INHERITED, *settings.pass_environment]
    return environment | {name: os.environ[name] for name in inherited if name in os.environ}
