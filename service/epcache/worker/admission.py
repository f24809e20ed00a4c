"""Let a job start only when the machine has the memory for it."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from epcache.store.stored_files import StoredFiles
from epcache_client.wire import BatchRequest

_STEP_BYTES = 256 << 20


def expected_heap(order: BatchRequest, contents: StoredFiles) -> int:
    """OpenVINO's CPU targets keep to one blob. Of other compilers, expect what stock tools need."""
    needs = []
    for build in order.builds:
        size = sum(contents.size(digest) or 0 for digest in {build.model, *build.files.values()})
        blobs = 1.1 if build.target.startswith("openvino-cpu-") else 6
        needs.append(build.memory_budget or int(size * blobs) + _STEP_BYTES)
    return sum(needs) if order.share_weights else max(needs)


class Admission:
    """First come, first served, so that small jobs cannot starve a large one. One past the limit runs alone."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._jobs: dict[object, int] = {}
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def admit(self, size: int, still_wanted: Callable[[], bool]) -> Iterator[bool]:
        place = object()
        try:
            with self._changed:
                self._jobs[place] = size
            while not (admitted := self._wait(place)) and still_wanted():
                pass
            yield admitted
        finally:
            with self._changed:
                del self._jobs[place]
                self._changed.notify_all()

    def _wait(self, place: object) -> bool:
        def fits() -> bool:
            ahead = list(self._jobs).index(place)
            return not ahead or sum(list(self._jobs.values())[: ahead + 1]) <= self._limit

        with self._changed:
            return self._changed.wait_for(fits, 0.25)
