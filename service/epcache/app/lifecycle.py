"""What a server and a worker both run in the background, and how they stop."""

import logging
import threading
import time

from epcache.app.fleet import run_due_tasks
from epcache.app.queued_builds import QueuedSubmitter
from epcache.app.service import Service
from epcache.domain.errors import Outage
from epcache.queue.job_queue import Queue
from epcache.queue.supervisor import AbsenceWatch, Supervisor
from epcache.queue.worker import Worker

_SWEEP_SECONDS = 5
_TIDY_SECONDS = 60
_WATCH_SECONDS = 3
_LAST_LOOK_SECONDS = 2

logger = logging.getLogger("epcache")


class Lifecycle:
    """Starts this process's worker, if it has `jobs`, and its housekeeping."""

    def __init__(self, service: Service) -> None:
        self.draining = threading.Event()
        self.queue = Queue(service.store, service.fleet)
        self.worker = None
        self._service = service
        self._stopped = threading.Event()
        self._deadline = float("inf")
        if service.settings.jobs:
            self.worker = Worker(service.settings, service.store, self.queue, service.local_catalog)
            self.worker.start()
        threading.Thread(target=self._maintain, daemon=True).start()
        # Apart from the sweep, which an object store's outage holds up.
        self._watch = threading.Thread(target=self._watch_workers, daemon=True)
        if service.store.database.is_shared:
            self._watch.start()

    def drain(self) -> None:
        """Start no more jobs, and give the running ones `shutdown_timeout`."""
        self._deadline = min(self._deadline, time.monotonic() + self._service.settings.shutdown_timeout)
        self.draining.set()
        if self.worker:
            self.worker.drain()

    def is_drained(self) -> bool:
        """Return whether the process is stopping, and has no job left to wait for."""
        is_busy = self.worker and self.worker.is_busy
        return time.monotonic() >= self._deadline or (self.draining.is_set() and not is_busy)

    def must_end_requests(self) -> bool:
        """Return whether requests must stop waiting for their jobs. In a fleet, other workers may still end those."""
        return time.monotonic() >= self._deadline if self._service.store.database.is_shared else self.is_drained()

    def must_end_streams(self) -> bool:
        """Return whether event streams must end. In a fleet they do so at once, and clients go to another server."""
        return self.draining.is_set() if self._service.store.database.is_shared else self.is_drained()

    def close(self) -> None:
        """Stop. Jobs that still run are handed back, for another worker or the next start."""
        self.drain()
        self._stopped.set()
        if self.worker:
            self.worker.close()
        if self._watch.is_alive():  # or it could open a connection after the database is closed
            self._watch.join(_LAST_LOOK_SECONDS)

    def _watch_workers(self) -> None:
        service = self._service
        supervisor = Supervisor(service.store, service.fleet, self.queue, service.cache)
        watch = AbsenceWatch(service.store.database, service.fleet, supervisor, service.settings.worker_wait)
        while not self.draining.wait(_WATCH_SECONDS):
            try:
                watch.look()
            except (Outage, OSError):
                pass  # the store has logged it
            except Exception:
                if not self.draining.is_set():
                    logger.exception("The workers cannot be watched")

    def _maintain(self) -> None:
        tidy_at = 0.0
        while not self._stopped.wait(_SWEEP_SECONDS):
            try:
                if time.monotonic() >= tidy_at:
                    tidy_at = time.monotonic() + _TIDY_SECONDS
                    self._service.tidy()
                self._service.store.sweep()
                self._service.usage.write()
                run_due_tasks(self._service, QueuedSubmitter(self._service, self.queue))
            except (Outage, OSError) as error:
                logger.warning("The sweep must wait: %s", error)
            except Exception:
                if not self._stopped.is_set():
                    logger.exception("The sweep failed")
