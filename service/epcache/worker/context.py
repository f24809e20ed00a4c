"""A worker as its jobs see it, and how a job reports to the index while it runs."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from epcache.domain.catalog import Catalog
from epcache.domain.errors import Outage
from epcache.store.database import IndexFullError
from epcache.store.job_records import JobRecords
from epcache.worker.admission import Admission
from epcache.worker.progress import Progress
from epcache_client.wire import Build

_REPORT_SECONDS = 0.25
_RETRY_SECONDS = 2
_KEEP_RESULT_SECONDS = 600
_Result = TypeVar("_Result")


class StopError(Exception):
    """This worker gives the job up: it is stopping, it has waited long enough, or the job is no longer its own."""


@dataclass(frozen=True)
class WorkerContext:
    id: str
    catalog: Catalog
    can_build: Callable[[Build], bool]
    admission: Admission
    draining: threading.Event
    stopped: threading.Event

    def pause(self) -> bool:
        """Before another try. Returns whether the worker has stopped."""
        return self.stopped.wait(_RETRY_SECONDS)

    def retry(self, action: Callable[[], _Result]) -> _Result:
        """An accepted job is not lost to an outage, nor to an index that has no room for its end."""
        while True:
            try:
                return action()
            except (Outage, IndexFullError):
                if self.pause():
                    raise StopError from None


class JobProgress(Progress):
    def __init__(self, records: JobRecords, job_id: str, worker: WorkerContext) -> None:
        super().__init__(records.log(job_id))
        self._records = records
        self._job_id = job_id
        self._worker = worker
        self._saved = (self.phase, self.log)
        self._due = 0.0

    def enter(self, phase: str) -> None:
        super().enter(phase)
        self._due = 0.0
        self.check()

    def check(self) -> None:
        if self._worker.stopped.is_set():
            raise StopError
        if time.monotonic() >= self._due:
            # A compile goes on while the index is out of reach.
            with contextlib.suppress(Outage, OSError):
                self.save()
                if not self._records.is_with(self._job_id, self._worker.id):
                    raise StopError
            self._due = time.monotonic() + _REPORT_SECONDS

    def persist(self, action: Callable[[], object]) -> None:
        deadline = time.monotonic() + _KEEP_RESULT_SECONDS

        def once() -> None:
            self.check()
            if time.monotonic() > deadline:
                raise StopError
            action()

        self._worker.retry(once)

    def save(self) -> None:
        if self._saved != (self.phase, self.log):
            self._records.report(self._job_id, self._worker.id, self.phase, self.log)
            self._saved = (self.phase, self.log)
