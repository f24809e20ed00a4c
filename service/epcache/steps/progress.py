"""How running work tells what it is doing, and learns that it should stop."""

from collections.abc import Callable
from typing import NoReturn

from typing_extensions import override

from epcache.store.namespace.jobs import MAX_LOG_CHARACTERS
from epcache.store.namespace.tasks import AGENT, WAIT
from epcache_base.problems import Problem


class Progress:
    """By itself it only keeps the end of the log."""

    def __init__(self, log: str = "") -> None:
        self.log = log
        self.phase: str | None = None

    def enter(self, phase: str) -> None:
        """Begin a phase."""
        self.phase = phase
        self.write(f"== {phase}\n")

    def write(self, text: str) -> None:
        """Add to the log."""
        self.log = (self.log + text)[-MAX_LOG_CHARACTERS:]

    def wait_for(self, lock: str) -> None:
        """Note that somebody else holds `lock`. It is called until that is free, and may raise to give up."""
        if self.phase != WAIT:
            self.enter(WAIT)

    def wait_for_agent(self) -> None:
        """Note that no agent is free. It is called until one is, and may raise to give up."""
        if self.phase != AGENT:
            self.enter(AGENT)

    def lose_agent(self, problem: Problem) -> NoReturn:
        """End the work, since its agent has gone. Work that can be started again raises something else."""
        raise problem

    def persist(self, action: Callable[[], object]) -> None:
        """Do something that must not be lost to an outage, if this work can wait for the end of one."""
        action()

    def check(self) -> None:
        """Raise if the work should stop. It is called many times a second."""


class WithinPhase(Progress):
    """Logs to the job, which stays in the phase that it is in."""

    def __init__(self, job: Progress) -> None:
        super().__init__(job.log)
        self._job = job

    @override
    def write(self, text: str) -> None:
        super().write(text)
        self._job.write(text)

    @override
    def check(self) -> None:
        self._job.check()
