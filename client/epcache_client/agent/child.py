"""Run a provider in a child process, so that a crash, a hang or a runaway allocation never costs the agent."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from epcache_base.memory import heap_of
from epcache_client.agent.confinement import Confinement
from epcache_client.protocol.agents import MAX_LOG_CHARACTERS, Outcome

_POLL_SECONDS = 0.02
_KILL = getattr(signal, "SIGKILL", signal.SIGTERM)
_ENDED_FROM_OUTSIDE = (1,) if sys.platform == "win32" else (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT)


class Limits(NamedTuple):
    memory: int
    seconds: float


class ChildEnded(Exception):
    def __init__(self, outcome: Outcome, detail: str = "") -> None:
        self.outcome = outcome
        self.detail = detail


class Child:
    """Start it from a thread that lasts, since on Linux it ends with that thread."""

    def __init__(self, folder: Path, limits: Limits, confinement: Confinement) -> None:
        """`folder` is for the temporary files of its libraries. The first request must be `start`."""
        self.peak_heap = 0
        self.allowed_heap: int | None = None
        """A limit for the present work, beside the agent's own."""
        self._limits = limits
        self._pid: int | None = None
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._log = bytearray()
        environment = confinement.environment(folder)
        # In a group of its own, so that Ctrl+C reaches the agent alone and is not taken for a crash.
        apart: dict[str, Any] = {"start_new_session": True}
        if sys.platform == "win32":
            apart = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-P", "-m", "epcache_client.agent.child_main"]
        self._process = subprocess.Popen(command, cwd=folder, env=environment, **pipes, **apart)
        self._requests = cast(IO[bytes], self._process.stdin)
        self._log_reader = threading.Thread(target=self._read_log, args=[self._process.stderr], daemon=True)
        self._log_reader.start()
        threading.Thread(target=self._read_replies, args=[self._process.stdout], daemon=True).start()

    def ask(
        self, name: str, arguments: Mapping[str, Any], check: Callable[[], None], seconds: float | None = None
    ) -> dict[str, Any]:
        """Return the reply to a request of `child_main`. Raises `ChildEnded`, or what `check` raises meanwhile.

        The work hangs if it takes longer than `seconds`. After any exception, the child is of no more use.
        """
        with contextlib.suppress(OSError):  # it has ended, which its replies show
            self._requests.write(json.dumps([name, arguments]).encode() + b"\n")
            self._requests.flush()
        started = time.monotonic()
        while True:
            with contextlib.suppress(queue.Empty):
                reply = self._next_reply()
                if self._pid:  # only its first line, from before it has seen a model, may say whom to kill
                    return reply
                self._pid = reply["pid"]
            self._enforce_limits(time.monotonic() - started, seconds)
            check()

    def take_log(self) -> str:
        """Return the start of what the child has printed since this was last asked."""
        log, self._log = self._log, bytearray()
        return log[:MAX_LOG_CHARACTERS].replace(b"\0", b"").decode(errors="replace")

    def close(self) -> None:
        """End the process, and wait until it has released its files."""
        if self._process.poll() is None:
            with contextlib.suppress(OSError):
                os.kill(self._pid or self._process.pid, _KILL)
        self._process.wait()
        with contextlib.suppress(OSError):
            self._requests.close()

    def _next_reply(self) -> dict[str, Any]:
        if line := self._replies.get(timeout=_POLL_SECONDS):
            return dict(json.loads(line))
        status = self._process.wait()
        self._log_reader.join(1)
        how = str(signal.strsignal(-status)) if status < 0 else f"status {status:#x}"
        raise ChildEnded("killed" if status in _ENDED_FROM_OUTSIDE else "crashed", how)

    def _enforce_limits(self, elapsed: float, seconds: float | None) -> None:
        heap = heap_of(self._pid) if self._pid else 0
        self.peak_heap = max(self.peak_heap, heap)
        limit = min(self._limits.memory, self.allowed_heap or self._limits.memory)
        if heap > limit:
            raise ChildEnded("out_of_memory", f"{limit >> 20:,} MiB")
        if elapsed > self._limits.seconds:
            raise ChildEnded("out_of_time", f"{self._limits.seconds:g} s")
        if seconds is not None and elapsed > seconds:
            raise ChildEnded("hung")

    def _read_replies(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                if line.endswith(b"\n"):
                    self._replies.put(line)
        self._replies.put(b"")

    def _read_log(self, pipe: IO[bytes]) -> None:
        with pipe:
            while chunk := os.read(pipe.fileno(), 1 << 16):
                if len(self._log) < MAX_LOG_CHARACTERS:
                    self._log += chunk
