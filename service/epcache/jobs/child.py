"""Run one step in a child process, so that a crash, a hang or a runaway allocation costs one job."""

import codecs
import contextlib
import errno
import json
import os
import re
import select
import signal
import subprocess
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ep_context
from epcache.jobs.progress import Progress
from epcache.problems import Problem
from epcache.settings import Settings
from epcache.toolchains import Toolchain
from epcache_client.wire import DEFAULT_TOOLCHAIN, Phase

_ENTRY = Path(ep_context.__file__).parent / "steps" / "__main__.py"
_INHERITED = ("PATH", "LD_LIBRARY_PATH", "ONEDNN_MAX_CPU_ISA", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
_POLL_SECONDS = 0.02
_LOG_TAIL = 4000
_HEAP = re.compile(rb"RssAnon:\s+(\d+) kB")


@dataclass
class Steps:
    """Runs steps with `folder` as their home, and keeps each one's time and memory in `phases`."""

    settings: Settings
    toolchain: Toolchain
    folder: Path
    progress: Progress
    heap_limit: int
    phases: list[Phase] = field(default_factory=list)

    def run(self, step: str, request: Mapping[str, Any], environment: Mapping[str, str] | None = None) -> Any:
        self.progress.enter(step)
        asked, answered = self.folder / "request.json", self.folder / "result.json"
        asked.write_text(json.dumps(request))
        answered.unlink(missing_ok=True)
        emulator = [] if step == "prepare" else self.settings.emulator
        command = [*emulator, self.toolchain.python, "-P", "-u", _ENTRY, str(os.getpid()), step, asked, answered]
        try:
            child = subprocess.Popen(
                list(map(str, command)),
                cwd=self.folder,
                env=self._environment() | dict(environment or {}),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except (FileNotFoundError, PermissionError) as error:
            raise Problem("unavailable", f"The {step} step cannot start: {error}.") from None
        with child:
            try:
                self._watch(step, child)
            finally:
                # Not yet reaped, so the group's id cannot have passed to another process.
                os.killpg(child.pid, signal.SIGKILL)
        if child.returncode == errno.ENOSPC:
            raise OSError(errno.ENOSPC, "no room for the step's output")
        if child.returncode or not answered.exists():
            code = child.returncode
            how = f"was killed ({signal.strsignal(-code)})" if code < 0 else f"ended with status {code}"
            raise self._failure("compiler_crashed", f"The {step} step {how}. The job's log has its output.")
        # Messages name files, and where the server keeps them is no client's business.
        answer = json.loads(answered.read_text().replace(json.dumps(f"{self.folder}/")[1:-1], ""))
        if "result" not in answer:
            raise Problem(answer["code"], answer["detail"])
        return answer["result"]

    def _watch(self, step: str, child: subprocess.Popen[bytes]) -> None:
        started, peak = time.monotonic(), 0
        output = [child.stdout] if child.stdout else []
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        while True:
            ended = os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if select.select(output, [], [], 0 if ended else _POLL_SECONDS if output else 0.002)[0]:
                text = os.read(output[0].fileno(), 1 << 20)
                self.progress.write(decoder.decode(text).replace(f"{self.folder}/", ""))
                output = output if text else []
            if ended:
                break
            peak = max(peak, heap_of(child.pid))
            if peak > self.heap_limit:
                detail = f"The {step} step needs more than {self.heap_limit >> 20:,} MiB of memory (compile_memory)."
                raise self._failure("out_of_memory", f"{detail} Raise the limit, or set a memory_budget.", step=step)
            if time.monotonic() - started > self.settings.compile_timeout:
                detail = f"The {step} step was stopped after {self.settings.compile_timeout:g} s (compile_timeout)."
                raise self._failure("timeout", f"{detail} If it was not hanging, raise the limit.")
            self.progress.check()
        self.phases.append(Phase(name=step, seconds=round(time.monotonic() - started, 3), peak_heap_bytes=peak))

    def _environment(self) -> dict[str, str]:
        """Only what is named here reaches a compiler, and so none of the server's secrets."""
        inherited = [*_INHERITED, *self.settings.pass_environment]
        environment = {"HOME": str(self.folder), "TMPDIR": str(self.folder), "PYTHONUTF8": "1"}
        # NumPy's threads are never used here, and each reserves memory.
        environment["OPENBLAS_NUM_THREADS"] = "1"
        if self.toolchain.name == DEFAULT_TOOLCHAIN:
            environment["PYTHONUSERBASE"] = os.environ.get("PYTHONUSERBASE") or str(Path("~/.local").expanduser())
            if search := os.environ.get("PYTHONPATH"):
                environment["PYTHONPATH"] = os.pathsep.join(str(Path(p).absolute()) for p in search.split(os.pathsep))
        return environment | {name: os.environ[name] for name in inherited if name in os.environ}

    def _failure(self, code: str, detail: str, **extra: str) -> Problem:
        return Problem(code, detail, log=self.progress.log[-_LOG_TAIL:], **extra)


def heap_of(pid: int) -> int:
    """Anonymous memory. Plain RSS would also count mapped files, which the kernel can drop."""
    with contextlib.suppress(ProcessLookupError):
        if found := _HEAP.search(Path(f"/proc/{pid}/status").read_bytes()):
            return int(found[1]) << 10
    return 0
