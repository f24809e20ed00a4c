"""What a server and a worker both run in the background, and how they stop."""

import logging
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from epcache.app.service import Service
from epcache.domain.errors import Outage

if TYPE_CHECKING:
    from epcache.worker.worker import Worker

_SWEEP_SECONDS = 5
_TIDY_SECONDS = 60

logger = logging.getLogger("epcache")


class Lifecycle:
    def __init__(self, service: Service) -> None:
        self.draining = threading.Event()
        self.stopped = threading.Event()
        self.worker: Worker | None = None
        self.on_job_end: dict[str, Callable[[], object]] = {}
        """By job, what this process's worker calls, so that a request need not wait for its next poll."""
        self._service = service
        self._deadline = float("inf")
        if service.settings.jobs:
            from epcache.worker import worker  # an API process needs no DBOS

            self.worker = worker.Worker(service, self.draining, self.stopped, self._job_has_ended)
            self.worker.start()
        threading.Thread(target=self._maintain, daemon=True).start()

    def wake(self) -> None:
        """A job has been recorded."""
        if worker := self.worker:
            worker.wake()

    def drain(self) -> None:
        """Start no more jobs, and give the running ones `shutdown_timeout`."""
        self._deadline = min(self._deadline, time.monotonic() + self._service.settings.shutdown_timeout)
        self.draining.set()
        if self.worker:
            self.worker.stop_taking_jobs()

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() >= self._deadline

    @property
    def is_drained(self) -> bool:
        return self.is_overdue or (self.draining.is_set() and not (self.worker and self.worker.is_busy))

    def close(self) -> None:
        """Jobs that still run are handed back, for another worker or the next start."""
        self.drain()
        self.stopped.set()
        if worker := self.worker:
            self.worker = None
            worker.close()

    def _job_has_ended(self, job_id: str) -> None:
        if waiting := self.on_job_end.get(job_id):
            waiting()

    def _maintain(self) -> None:
        tidy_at = 0.0
        while not self.stopped.wait(_SWEEP_SECONDS):
            try:
                if time.monotonic() >= tidy_at:
                    tidy_at = time.monotonic() + _TIDY_SECONDS
                    self._service.tidy()
                    if worker := self.worker:
                        worker.forget_old_tickets()
                self._service.store.sweep()
                self._service.tallies.write()
            except (Outage, OSError) as error:
                logger.warning("The sweep must wait: %s", error)
            except Exception:
                if not self.stopped.is_set():
                    logger.exception("The sweep failed")
