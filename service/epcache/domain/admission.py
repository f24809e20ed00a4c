"""Let a task start only when the machine has the memory for it."""

import contextlib
import threading
from collections.abc import Callable, Iterator

_ASK_SECONDS = 0.25


class Admission:
    """First come, first served, so that small tasks cannot starve a large one. One past the limit runs alone."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._sizes: dict[object, int] = {}
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def admit(self, size: int, while_waiting: Callable[[], None]) -> Iterator[None]:
        """Reserve `size` bytes for the block, once they are free. `while_waiting` may raise to give up."""
        place = object()
        try:
            with self._changed:
                self._sizes[place] = size
            while not self._wait(place):
                while_waiting()
            yield
        finally:
            with self._changed:
                del self._sizes[place]
                self._changed.notify_all()

    def _wait(self, place: object) -> bool:
        def fits() -> bool:
            ahead = list(self._sizes).index(place)
            return not ahead or sum(list(self._sizes.values())[: ahead + 1]) <= self._limit

        with self._changed:
            return self._changed.wait_for(fits, _ASK_SECONDS)
