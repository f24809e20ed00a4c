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
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ep_context.compile.hosts.agent_calls import CALL_FILE
from ep_context.compile.messages import Target
from ep_context.compile.process.journal import journal_length, record_interruption
from epcache.config.settings import Settings
from epcache.domain.admission import Share
from epcache.domain.agents import NO_CREW, Crew, Role
from epcache.domain.partitioning import MemoryLimit
from epcache.domain.steps import Crash, MemoryTimeline, OutOfMemory
from epcache.steps import confinement, launchers
from epcache.steps.progress import Progress, WithinPhase
from epcache.steps.relay import AgentFault, Relay
from epcache.steps.toolchains import Toolchain
from epcache_base.memory import heap_of
from epcache_base.problems import Problem
from epcache_base.sandbox.devices import KINDS
from epcache_base.sandbox.policy import Policy
from epcache_client.protocol.reports import Phase

_POLL_MILLISECONDS = 20
_LAUNCH_ATTEMPTS = 3
_LOG_TAIL = 4000


def _as_own_end(fault: AgentFault, step: str, log: str) -> Problem:
    """Return what would be raised if the step's own process had ended as the agent's did."""
    outcome, detail, where = fault.answer.outcome, fault.answer.detail, f"on the agent {fault.name!r}"
    if outcome == "out_of_memory":
        return OutOfMemory(step, f"more than {detail or 'there is'} of memory {where}. Raise its --memory", log)
    if outcome == "out_of_time":
        cause = f"The {step} step was stopped after {detail} {where}"
        return Problem("timeout", f"{cause}. If it was not hanging, raise the agent's --timeout.", log=log)
    code = {"hung": -signal.SIGALRM, "killed": -signal.SIGKILL}.get(outcome, 1)
    return Crash(step, code, log, f"{detail or 'it hung'} {where}")


class _Start(NamedTuple):
    """How a step's process is started."""

    step: str
    kind: str
    """Of its launcher."""
    environment: Mapping[str, str]
    policy: Policy | None


@dataclass
class Steps:
    """Runs steps with `folder` as their home, and keeps each one's time and memory in `phases`."""

    settings: Settings
    toolchain: Toolchain
    folder: Path
    progress: Progress
    heap_limit: int
    has_budget: bool = False
    """Under a memory budget, no launcher waits beside the step."""
    relay: Relay | None = None
    """To the task's agents, if it has any."""
    private_folder: Path | None = None
    """The steps' temporary folder, if they need one for links and sockets, as Wine does."""
    share: Share | None = None
    """The task's part of the worker's memory."""
    phases: list[Phase] = field(default_factory=list)

    @property
    def crew(self) -> Crew:
        return self.relay.crew if self.relay else NO_CREW

    def log(self, line: str) -> None:
        """Add a line to the job's log."""
        self.progress.write(f"{line}\n")

    def within_phase(self, heap_limit: int | None = None) -> "Steps":
        """Return a runner whose steps count as part of the job's present phase. It has `phases` of its own."""
        limit = min(self.heap_limit, heap_limit or self.heap_limit)
        return replace(self, progress=WithinPhase(self.progress), heap_limit=limit, phases=[])

    def limit_for(self, role: Role | None) -> MemoryLimit:
        """Return the limit on the heap of an agent's work, or without one, of a step's."""
        if role is None:
            return self._own_limit
        memory, name = role.agent.equipment.announcement.memory, role.agent.identity.name
        return MemoryLimit(memory, f"--memory of the agent {name!r}")

    def warm_for(self, target: Target) -> None:
        """Start the launchers that a build for `target` needs, so that their imports overlap its first steps."""
        if self.has_budget:
            return
        compilers = [launchers.compile_kind(target, route) for route in target["routes"]]
        policy = self._policy(confinement.devices_for(target))
        with contextlib.suppress(OSError):  # the step will say why
            for kind in ("prepare", *compilers, "runtime"):
                self._launcher(kind, policy)

    def close(self) -> None:
        """End what waits for more steps in this folder."""
        launchers.close_confined_to(self.folder)

    def run(self, step: str, request: Mapping[str, Any], journal: Path | None = None) -> Any:
        """Run a step and return its result, or raise a `Problem`. With a `journal` folder, it resumes after a crash."""
        self.progress.enter(step)
        (self.folder / "request.json").write_text(json.dumps(request))
        kind = "prepare" if step in ("prepare", "quantize", "adopt") else "runtime"
        if step == "compile":
            kind = launchers.compile_kind(request["recipe"]["target"], request["route"])
        environment = {"HOME": str(self.folder), "TMPDIR": str(self.private_folder or self.folder)}
        devices = list(KINDS) if step == "probe" else []  # the probe reads no model
        if "recipe" in request:
            environment |= request["recipe"]["target"]["environment"]
            devices = confinement.devices_for(request["recipe"]["target"])
        start = _Start(step, kind, environment, self._policy(devices))
        started, timeline = time.monotonic(), MemoryTimeline()
        try:
            while True:
                since = journal_length(journal) if journal else 0
                try:
                    return self._run_process(start, started, timeline)
                except (Crash, OutOfMemory) as end:
                    if not (journal and end.cause and record_interruption(journal, end.cause, end.how, since)):
                        raise
        finally:
            seconds = round(time.monotonic() - started, 3)
            phase = Phase(name=step, seconds=seconds, peak_heap_bytes=timeline.peak, heap_mib=timeline.mib())
            self.phases.append(phase)

    def _policy(self, devices: list[str]) -> Policy | None:
        return confinement.policy_for(self.settings, self.toolchain, self.folder, self.private_folder, devices)

    def _launcher(self, kind: str, policy: Policy | None) -> launchers.Launcher:
        own = policy if launchers.is_confined_whole(self.settings, kind) else None
        return launchers.launcher_for(self.settings, self.toolchain, kind, own)

    def _run_process(self, start: _Start, started: float, timeline: MemoryTimeline) -> Any:
        step, result_file = start.step, self.folder / "result.json"
        for left in (result_file, self.folder / CALL_FILE):
            left.unlink(missing_ok=True)
        reading, writing = os.pipe()
        with os.fdopen(reading, "rb", buffering=0) as output:
            try:
                pid = self._launch(start, writing, started, timeline)
            finally:
                os.close(writing)
            try:
                if self.has_budget:
                    launchers.close_idle()
                self._watch(step, pid, output.fileno(), started, timeline)
            finally:
                code = launchers.end_step(pid)
                if self.share:
                    self.share.use(0)
        if code == errno.ENOSPC:
            raise OSError(errno.ENOSPC, "no room for the step's output")
        if code or not result_file.exists():
            raise Crash(step, code, self._log_tail)
        # Messages name files, and where the server keeps them is no client's business.
        answer = json.loads(result_file.read_text().replace(json.dumps(f"{self.folder}/")[1:-1], ""))
        if "result" not in answer:
            raise Problem(answer["code"], answer["detail"])
        return answer["result"]

    def _launch(self, start: _Start, output: int, started: float, timeline: MemoryTimeline) -> int:
        step = start.step
        policy = None if launchers.is_confined_whole(self.settings, start.kind) else start.policy
        request = {"step": step, "folder": str(self.folder), "environment": start.environment, "policy": policy}
        if self.has_budget:
            launchers.close_idle()
        # A launcher may have been killed, or have ended just now for want of work.
        for _ in range(_LAUNCH_ATTEMPTS):
            try:
                launcher = self._launcher(start.kind, start.policy)
                pid = launcher.launch(request, output, lambda: self._check(step, started))
            except (FileNotFoundError, PermissionError) as error:
                raise Problem("unavailable", f"The {step} step cannot start: {error}.") from None
            except launchers.LaunchError as error:
                self.progress.write(str(error))
            else:
                # A step begins with its launcher's heap, and a quick one ends before its own is first sampled.
                timeline.add(time.monotonic() - started, launcher.heap)
                return pid
        detail = f"The {step} step ended as it started. The job's log has its output."
        raise Problem("interrupted", detail, log=self._log_tail)

    def _watch(self, step: str, pid: int, output: int, started: float, timeline: MemoryTimeline) -> None:
        printed, wait = select.poll(), _POLL_MILLISECONDS
        printed.register(output)
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        while True:
            ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if printed.poll(0 if ended else wait):
                text = os.read(output, 1 << 20)
                self.progress.write(decoder.decode(text).replace(f"{self.folder}/", ""))
                if not text:  # the step has closed its output, and so is about to end
                    printed.unregister(output)
                    wait = 1
            if ended:
                break
            heap = _group_heap(pid) if self.toolchain.platform else heap_of(pid)  # Wine's processes count too
            timeline.add(time.monotonic() - started, heap)
            if heap > self.heap_limit:
                needs = f"more than {self.heap_limit >> 20:,} MiB of memory ({self._own_limit.name})"
                raise OutOfMemory(step, f"{needs}. Raise the limit, or make the shapes smaller", self._log_tail)
            if self.share:
                self.share.use(heap)
            self._check(step, started)
            if self.relay:
                try:
                    self.relay.serve(self.folder, lambda: self._check(step, started))
                except AgentFault as fault:
                    raise _as_own_end(fault, step, self._log_tail) from None

    def _check(self, step: str, started: float) -> None:
        if time.monotonic() - started > self.settings.compile_timeout:
            detail = f"The {step} step was stopped after {self.settings.compile_timeout:g} s (compile_timeout)."
            raise Problem("timeout", f"{detail} If it was not hanging, raise the limit.", log=self._log_tail)
        self.progress.check()

    @property
    def _own_limit(self) -> MemoryLimit:
        names = [
            name for name in ("compile_memory", "worker_memory") if getattr(self.settings, name) == self.heap_limit
        ]
        return MemoryLimit(self.heap_limit, " and ".join(names) or "compile_memory")

    @property
    def _log_tail(self) -> str:
        return self.progress.log[-_LOG_TAIL:]


def _group_heap(leader: int) -> int:
    """Return the anonymous memory of all processes in a group. This looks at every process of the machine."""
    total = 0
    for pid in (int(each.name) for each in Path("/proc").iterdir() if each.name.isdigit()):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if os.getpgid(pid) == leader:
                total += heap_of(pid)
    return total
