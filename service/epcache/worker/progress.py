"""How running work tells what it is doing, and learns that it should stop."""

from collections.abc import Callable

MAX_LOG_CHARACTERS = 256 * 1024


class Progress:
    """By itself it only keeps the end of the log."""

    def __init__(self, log: str = "") -> None:
        self.log = log
        self.phase: str | None = None

    def enter(self, phase: str) -> None:
        self.phase = phase
        self.write(f"== {phase}\n")

    def write(self, text: str) -> None:
        self.log = (self.log + text)[-MAX_LOG_CHARACTERS:]

    def persist(self, action: Callable[[], object]) -> None:
        """Do something that must not be lost to a passing outage, if this work can wait for one."""
        action()

    def check(self) -> None:
        """Called many times a second. Raises to stop the work."""
