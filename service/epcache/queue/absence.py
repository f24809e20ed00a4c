"""Mark the tasks that no live worker can run, and fail them after `worker_wait`.

Every process of a fleet does this, since there may be no worker left to.
"""

import functools
import logging
import time

from epcache.domain.scheduling import Need, match
from epcache.queue.supervisor import Supervisor
from epcache.store.index import schema
from epcache.store.index.database import Database
from epcache.store.index.leases import LEASE_SECONDS
from epcache.store.namespace import tasks
from epcache.store.namespace.tasks import NO_WORKER, TaskId, TaskRow
from epcache.store.workers import Fleet

_LONG_PAUSE_SECONDS = LEASE_SECONDS * 2 / 3
"""A database that freezes and thaws raises no error, but holds up the looks as it does the workers' heartbeats."""

logger = logging.getLogger("epcache")


class AbsenceWatch:
    """It counts only the time for which it has itself seen a task without a worker, so an outage is left out."""

    def __init__(self, database: Database, fleet: Fleet, supervisor: Supervisor, wait_seconds: float) -> None:
        self._database = database
        self._fleet = fleet
        self._supervisor = supervisor
        self._wait_seconds = wait_seconds
        self._waited: dict[TaskId, float] = {}
        self._looked_at = self._trust_leases_at = time.monotonic()

    def look(self) -> None:
        """Bring every task up to date with the live workers. Call it every few seconds."""
        with self._database.read() as connection:
            rows = tasks.without_live_worker(connection, self._database.now())
        pools = self._fleet.pools()
        now = time.monotonic()
        elapsed, self._looked_at = now - self._looked_at, now
        if elapsed > _LONG_PAUSE_SECONDS:
            self._trust_leases_at = now + LEASE_SECONDS
        if now < self._trust_leases_at or not self._database.steady_for(LEASE_SECONDS):
            return
        if not any(pool.slots for pool in pools):
            self._supervisor.adopt(pools)
        has_worker = functools.cache(lambda need: bool(match(Need.model_validate_json(need), pools).able))
        waited = {}
        for row in rows:
            task = TaskId(row.job, row.position)
            if has_worker(row.need):
                if row.phase == NO_WORKER:
                    self._unmark(task, row)
            elif row.phase != NO_WORKER:
                self._mark(task, row)
                waited[task] = 0.0
            else:
                waited[task] = self._waited.get(task, -elapsed) + elapsed
                if waited[task] >= self._wait_seconds:
                    self._fail(task, row)
        self._waited = waited

    def _mark(self, task: TaskId, row: TaskRow) -> None:
        columns, target = schema.tasks.c, Need.model_validate_json(row.need).target
        if row.worker:
            self._supervisor.count_death(task, columns.worker == row.worker)
        note = f"No live worker builds {target}. This fails in {self._wait_seconds:g} s (worker_wait) unless one joins."
        unmarked = columns.worker.is_(None) & columns.phase.is_distinct_from(NO_WORKER)
        with self._database.write() as connection:
            tasks.change(
                connection, task, self._database.now(), unmarked, phase=NO_WORKER, log=columns.log + f"{note}\n"
            )
        logger.warning(note, extra=_about(row))

    def _unmark(self, task: TaskId, row: TaskRow) -> None:
        phase = None if row.is_enqueued else tasks.WAIT
        with self._database.write() as connection:
            tasks.change(connection, task, self._database.now(), schema.tasks.c.phase == NO_WORKER, phase=phase)

    def _fail(self, task: TaskId, row: TaskRow) -> None:
        self._supervisor.fail(task, Need.model_validate_json(row.need).no_worker_came(self._wait_seconds))
        logger.info("Job ended", extra=_about(row) | {"outcome": "no_worker"})


def _about(row: TaskRow) -> dict[str, object]:
    return {"job_id": row.job, "namespace": row.namespace, "build": row.position}
