"""Keep a worker's tasks within its memory: by what each is expected to take, and by what it then does take."""

import contextlib
import threading
from collections.abc import Callable, Iterator

_ASK_SECONDS = 0.25


class CrowdedOutError(Exception):
    """Together the tasks have passed the limit, and this one is the furthest past its share. It must start again."""


class Share:
    """One task's part of the memory."""

    def __init__(self, admission: "Admission", while_waiting: Callable[[], None]) -> None:
        self.reserved = self.used = 0
        self._admission = admission
        self._while_waiting = while_waiting

    def grow_to(self, size: int) -> None:
        """Reserve `size` bytes in all. If they are not free, the task waits behind the others, so no step may run."""
        if size > self.reserved:
            self._admission.reserve(self, size, self._while_waiting)

    def use(self, heap: int) -> None:
        """Record what the task's step takes now. Raises `CrowdedOutError`."""
        self._admission.measure(self, heap)


class Admission:
    """First come, first served, so that small tasks cannot starve a large one. One past the limit runs alone."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._shares: list[Share] = []
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def admit(self, size: int, while_waiting: Callable[[], None]) -> Iterator[Share]:
        """Reserve `size` bytes for the block, once they are free. `while_waiting` may raise to give up."""
        share = Share(self, while_waiting)
        try:
            self.reserve(share, size, while_waiting)
            yield share
        finally:
            with self._changed:
                self._shares.remove(share)
                self._changed.notify_all()

    def reserve(self, share: Share, size: int, while_waiting: Callable[[], None]) -> None:
        """Give `share` that size, and wait until it fits."""
        with self._changed:
            share.reserved = size
            if share in self._shares and sum(each.reserved for each in self._shares) <= self.limit:
                return
            # At the back, or two tasks that grow could wait for each other.
            self._shares = [*(each for each in self._shares if each is not share), share]
            self._changed.notify_all()
        while not self._wait(share):
            while_waiting()

    def measure(self, share: Share, heap: int) -> None:
        """Record a task's heap. Raises `CrowdedOutError` if it is the one that must make room for the others."""
        with self._changed:
            share.used = heap
            using = [each for each in self._shares if each.used]
            if len(using) < 2 or sum(each.used for each in using) <= self.limit:
                return
            if share is max(using, key=lambda each: each.used - each.reserved):
                raise CrowdedOutError

    def _wait(self, share: Share) -> bool:
        def fits() -> bool:
            ahead = self._shares.index(share)
            return not ahead or sum(each.reserved for each in self._shares[: ahead + 1]) <= self.limit

        with self._changed:
            return self._changed.wait_for(fits, _ASK_SECONDS)
