"""A worker as its tasks see it, and how a task reports to the index while it runs."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn, TypeVar

from sqlalchemy import delete, insert, select
from typing_extensions import override

from epcache.domain.admission import Admission
from epcache.domain.errors import Outage
from epcache.domain.scheduling import Need, match
from epcache.domain.targets import Catalog
from epcache.steps.progress import Progress
from epcache.store.index import schema
from epcache.store.index.database import IndexFullError
from epcache.store.index.schema import claims, workers
from epcache.store.namespace import tasks
from epcache.store.namespace.cache import Cache
from epcache.store.namespace.tasks import TaskId, TaskRow
from epcache.store.store import Store
from epcache.store.workers import Fleet
from epcache_base.problems import Problem

_REPORT_SECONDS = 0.25
_RETRY_SECONDS = 2
_KEEP_RESULT_SECONDS = 600

_Result = TypeVar("_Result")
_MAX_TRIES = 3
_REMEMBERED_SECONDS = 24 * 3600


class PutOff(Exception):
    """This worker gives the task up for now: it cannot go on, or the task is no longer its own."""

    def __init__(self, lock: str | None = None) -> None:
        """`lock` is what somebody else holds, if that is the reason; or `tasks.AGENT`, if it lacks an agent."""
        self.lock = lock


class FullDisk:
    """Leaves a task that has met a full disk to the fleet's other workers.

    Each worker that has no room for a task leaves a claim that says so, since those lapse by themselves.
    """

    def __init__(self, store: Store, worker_id: str) -> None:
        self._database = store.database
        self._fleet = Fleet(store)
        self._own_id = worker_id

    def is_left_to_others(self, task: TaskId, row: TaskRow) -> bool:
        """Return whether this worker had no room for the task, and another may still try it."""
        tried = self._tried(task) if self._database.is_shared else set()
        return self._own_id in tried and len(tried) < _MAX_TRIES and bool(self._able(row) - tried)

    def hand_over(self, task: TaskId, row: TaskRow) -> bool:
        """Record that this worker has no room for the task. Returns whether another may still try it."""
        if not self._database.is_shared:
            return False
        claim = {"name": _prefix(task) + self._own_id, "owner": self._own_id}
        with self._database.write() as connection:
            connection.execute(delete(claims).filter_by(**claim))
            connection.execute(insert(claims), {**claim, "expires_at": self._database.now() + _REMEMBERED_SECONDS})
        return self.is_left_to_others(task, row)

    def _tried(self, task: TaskId) -> set[str]:
        with self._database.read() as connection:
            return set(connection.scalars(select(claims.c.owner).where(claims.c.name.startswith(_prefix(task)))))

    def _able(self, row: TaskRow) -> set[str]:
        pools = [pool.name for pool in match(Need.model_validate_json(row.need), self._fleet.pools()).able]
        taking = (workers.c.pool.in_(pools), ~workers.c.draining, workers.c.expires_at > self._database.now())
        with self._database.read() as connection:
            return set(connection.scalars(select(workers.c.id).where(*taking)))


@dataclass(frozen=True)
class WorkerContext:
    id: str
    store: Store
    catalog: Catalog
    cache_of: Callable[[str], Cache]
    admission: Admission
    full_disk: FullDisk
    draining: threading.Event
    stopped: threading.Event

    def pause(self) -> bool:
        """Wait before another try. Returns whether the worker has stopped."""
        return self.stopped.wait(_RETRY_SECONDS)

    def retry(self, action: Callable[[], _Result]) -> _Result:
        """Repeat `action` through an outage or a full index, and return its result. Raises `PutOff` on a stop."""
        while True:
            try:
                return action()
            except (Outage, IndexFullError):
                if self.pause():
                    raise PutOff from None


class TaskProgress(Progress):
    """Writes a task's phase and log to the index, and raises `PutOff` when the task should stop."""

    def __init__(self, task: TaskId, worker: WorkerContext, log: str) -> None:
        super().__init__(log)
        self._task = task
        self._worker = worker
        self._database = worker.store.database
        self._saved = (self.phase, self.log)
        self._due = 0.0

    @override
    def enter(self, phase: str) -> None:
        super().enter(phase)
        self._due = 0.0
        self.check()

    @override
    def check(self) -> None:
        if self._worker.stopped.is_set():
            raise PutOff
        if time.monotonic() >= self._due:
            # A compile goes on while the index is out of reach.
            with contextlib.suppress(Outage, OSError):
                self.save()
                with self._database.read() as connection:
                    if not tasks.is_run_by(connection, self._task, self._worker.id):
                        raise PutOff
            self._due = time.monotonic() + _REPORT_SECONDS

    @override
    def wait_for(self, lock: str) -> None:
        super().wait_for(lock)
        raise PutOff(lock)

    @override
    def wait_for_agent(self) -> None:
        raise PutOff(tasks.AGENT)

    @override
    def lose_agent(self, problem: Problem) -> NoReturn:
        with self._database.write() as connection:
            is_own = schema.tasks.c.worker == self._worker.id
            tasks.change(connection, self._task, self._database.now(), is_own, deaths=schema.tasks.c.deaths + 1)
            row = tasks.get(connection, self._task)
        if row and row.deaths >= tasks.MAX_DEATHS:
            raise Problem(problem.code, f"{problem.detail} The job has lost its agent or worker {row.deaths} times.")
        self.write(f"{problem.detail}\n")
        raise PutOff(tasks.AGENT)

    @override
    def persist(self, action: Callable[[], object]) -> None:
        deadline = time.monotonic() + _KEEP_RESULT_SECONDS

        def once() -> None:
            self.check()
            if time.monotonic() > deadline:
                raise PutOff
            action()

        self._worker.retry(once)

    def save(self) -> None:
        """Write the phase and the log, if they have changed and the task is still this worker's."""
        if self._saved != (self.phase, self.log):
            log = self.log.encode(errors="replace").decode().replace("\0", "\ufffd")
            is_own = schema.tasks.c.worker == self._worker.id
            with self._database.write() as connection:
                tasks.change(connection, self._task, self._database.now(), is_own, phase=self.phase, log=log)
            self._saved = (self.phase, self.log)


def _prefix(task: TaskId) -> str:
    return f"no-room:{task.job}:{task.position}:"
