"""Run one step in a child process, so that a crash, a hang or a runaway allocation costs one job."""

import codecs
import contextlib
import errno
import json
import os
import select
import signal
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from epcache.jobs import launchers
from epcache.jobs.heap import HeapCourse, heap_of
from epcache.jobs.progress import Progress
from epcache.problems import Problem
from epcache.settings import Settings
from epcache.toolchains import Toolchain
from epcache_client.wire import Phase

_POLL_MILLISECONDS = 20
_LAUNCH_ATTEMPTS = 3
_LOG_TAIL = 4000


@dataclass
class Steps:
    """Runs steps with `folder` as their home, and keeps each one's time and memory in `phases`."""

    settings: Settings
    toolchain: Toolchain
    folder: Path
    progress: Progress
    heap_limit: int
    frugal: bool = False
    """Under a memory budget, no launcher waits beside the step."""
    phases: list[Phase] = field(default_factory=list)

    def warm(self, *kinds: launchers.Kind) -> None:
        """Have the imports of later steps done meanwhile."""
        with contextlib.suppress(OSError):  # the step will say why
            for kind in () if self.frugal else kinds:
                launchers.launcher_for(self.settings, self.toolchain, kind)

    def run(self, step: str, request: Mapping[str, Any], environment: Mapping[str, str] | None = None) -> Any:
        self.progress.enter(step)
        answered, started = self.folder / "result.json", time.monotonic()
        (self.folder / "request.json").write_text(json.dumps(request))
        answered.unlink(missing_ok=True)
        kind: launchers.Kind = "native" if request.get("route") == "native" else "runtime"
        variables = {"HOME": str(self.folder), "TMPDIR": str(self.folder), **(environment or {})}
        reading, writing = os.pipe()
        with os.fdopen(reading, "rb", buffering=0) as output:
            try:
                order = {"step": step, "folder": str(self.folder), "environment": variables}
                pid = self._launch("prepare" if step == "prepare" else kind, order, writing, started)
            finally:
                os.close(writing)
            try:
                if self.frugal:
                    launchers.close_idle()
                self._watch(step, pid, output.fileno(), started)
            finally:
                code = launchers.end_step(pid)
        if code == errno.ENOSPC:
            raise OSError(errno.ENOSPC, "no room for the step's output")
        if code or not answered.exists():
            how = f"was killed ({signal.strsignal(-code)})" if code < 0 else f"ended with status {code}"
            raise self._failure("compiler_crashed", f"The {step} step {how}. The job's log has its output.")
        # Messages name files, and where the server keeps them is no client's business.
        answer = json.loads(answered.read_text().replace(json.dumps(f"{self.folder}/")[1:-1], ""))
        if "result" not in answer:
            raise Problem(answer["code"], answer["detail"])
        return answer["result"]

    def _launch(self, kind: launchers.Kind, order: Mapping[str, Any], output: int, started: float) -> int:
        step = order["step"]
        if self.frugal:
            launchers.close_idle()
        # A launcher may have been killed, or have ended just now for want of work.
        for _ in range(_LAUNCH_ATTEMPTS):
            try:
                launcher = launchers.launcher_for(self.settings, self.toolchain, kind)
                return launcher.launch(order, output, lambda: self._check(step, started))
            except (FileNotFoundError, PermissionError) as error:
                raise Problem("unavailable", f"The {step} step cannot start: {error}.") from None
            except launchers.LaunchError as error:
                self.progress.write(str(error))
        raise self._failure("compiler_crashed", f"The {step} step ended as it started. The job's log has its output.")

    def _watch(self, step: str, pid: int, output: int, started: float) -> None:
        course, is_open, printed = HeapCourse(), True, select.poll()
        printed.register(output)
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        while True:
            ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if printed.poll(0 if ended else _POLL_MILLISECONDS if is_open else 1):
                text = os.read(output, 1 << 20)
                self.progress.write(decoder.decode(text).replace(f"{self.folder}/", ""))
                if not (is_open := bool(text)):
                    printed.unregister(output)
            if ended:
                break
            course.add(time.monotonic() - started, heap_of(pid))
            if course.peak > self.heap_limit:
                detail = f"The {step} step needs more than {self.heap_limit >> 20:,} MiB of memory (compile_memory)."
                raise self._failure("out_of_memory", f"{detail} Raise the limit, or set a memory_budget.", step=step)
            self._check(step, started)
        seconds = round(time.monotonic() - started, 3)
        self.phases.append(Phase(name=step, seconds=seconds, peak_heap_bytes=course.peak, heap_mib=course.mib()))

    def _check(self, step: str, started: float) -> None:
        if time.monotonic() - started > self.settings.compile_timeout:
            detail = f"The {step} step was stopped after {self.settings.compile_timeout:g} s (compile_timeout)."
            raise self._failure("timeout", f"{detail} If it was not hanging, raise the limit.")
        self.progress.check()

    def _failure(self, code: str, detail: str, **extra: str) -> Problem:
        return Problem(code, detail, log=self.progress.log[-_LOG_TAIL:], **extra)
