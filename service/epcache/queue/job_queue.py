"""Put jobs into DBOS's queues, and take them out. Every pool has one, in which each task is a workflow."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dbos import DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions
from sqlalchemy import Connection

from epcache.build.shared_preparations import release_preparations
from epcache.domain import keys
from epcache.domain.preparations import preparing_first
from epcache.domain.results import Miss
from epcache.domain.scheduling import Need, Pool, match
from epcache.store.index.records import JobRecord, identity_of
from epcache.store.namespace import tasks
from epcache.store.namespace.cache import Cache
from epcache.store.namespace.tasks import NewTask, TaskId, TaskRow
from epcache.store.store import Store
from epcache.store.workers import Fleet
from epcache_base.problems import Problem
from epcache_client.protocol.builds import AcceptedJob

APPLICATION, WORKFLOW = "epcache", "build"
APPLICATION_VERSION = "1"
"""Fixed, or an upgrade would strand the queued tasks."""
LONE_POOL = "lone"
"""The only pool of a server on SQLite. It has whichever toolchains are there when a task starts."""


def new_workflow_id(task: TaskId) -> str:
    """Return an id for a workflow that runs `task`. A task has another each time that it is put off."""
    return f"{task.job}-{task.position}-{secrets.token_hex(6)}"


def task_of(workflow: str) -> TaskId:
    """Return the task that the workflow with this id is for."""
    job_id, position, _ = workflow.split("-")
    return TaskId(job_id, int(position))


class Queue:
    """DBOS keeps its tables in the index, so a job and its workflows are written in one transaction."""

    def __init__(self, store: Store, fleet: Fleet) -> None:
        self._store = store
        self._database = store.database
        self._fleet = fleet
        self.on_change: Callable[[], None] = lambda: None
        """Called when there may be a task to start, so that this process's worker need not wait for its next poll."""
        self.dbos = DBOSClient(
            system_database_engine=self._database.engine,
            serializer=DBOSPortableJSONSerializer(),
            application_name=APPLICATION,
            lazy=True,
            retry_connection_errors=False,
        )

    def submit(self, cache: Cache, miss: Miss, title: str | None) -> AcceptedJob:
        """Record a job and enqueue its tasks, or join the active job of an identical request. Its files must be held.

        Raises `queue_full` if the namespace would have more than `max_queued_jobs` builds waiting.
        """
        record, identity, pools = JobRecord.of(miss), identity_of(miss), self._fleet.pools()
        new = [
            NewTask(list(group), min(keys.request_keys(list(group.values()))), record.need(list(group)))
            for group in preparing_first(miss.groups)
        ]
        with self._database.write() as connection:
            job_id = active = cache.jobs.find_active(connection, identity)
            if job_id is None:
                _require_room(connection, cache, sum(map(len, miss.groups)))
                job_id = cache.jobs.add(connection, record, identity, dict(miss.cached), title)
                self.add_tasks(connection, cache.namespace, job_id, new, pools)
        self.on_change()
        return AcceptedJob(**dict(cache.jobs.get(job_id)), cache="joined" if active else "miss")

    def cancel(self, cache: Cache, job_id: str) -> None:
        """End a job that has not ended, and take its tasks out of the queues. Running ones stop within a second."""
        with self._database.write() as connection:
            cache.jobs.finish(connection, job_id, Problem("cancelled", "The job was cancelled."))
        with self._database.reaching():
            self.dbos.cancel_workflows(self.waiting_workflows(workflow_id_prefix=f"{job_id}-"))
        release_preparations(self._store, cache.namespace, job_id)  # which also collects the sources
        self.on_change()

    def add_tasks(
        self, connection: Connection, namespace: str, job_id: str, new: Iterable[NewTask], pools: Sequence[Pool]
    ) -> None:
        """Record a job's tasks, and enqueue those that have a pool and wait for no other task."""
        load = tasks.load(connection)
        for task in new:
            pool = self.choose_pool(task.need, pools, load)
            row = tasks.add(connection, namespace, job_id, task, pool)
            if pool and row.phase != tasks.WAIT:
                self.enqueue(connection, row, pool)
                load[pool] += 1
        tasks.summarise(connection, job_id, self._database.now())

    def choose_pool(self, need: Need, pools: Sequence[Pool], load: dict[str, int]) -> str | None:
        """Return the least busy pool that can run a task; None if there is none now."""
        return match(need, pools).choose(load) if self._database.is_shared else LONE_POOL

    def enqueue(self, connection: Connection, row: TaskRow, pool: str) -> None:
        """Start a workflow for a task in the queue of `pool`, with its turn as its priority."""
        task = TaskId(row.job, row.position)
        options: EnqueueOptions = {
            "workflow_name": WORKFLOW,
            "workflow_id": new_workflow_id(task),
            "queue_name": pool,
            "priority": row.turn,
            "app_version": APPLICATION_VERSION,
        }
        self.dbos.enqueue_in_transaction(connection, options, *task, 0, None)
        tasks.change(connection, task, self._database.now(), pool=pool, is_enqueued=True, phase=None)

    def move(self, workflow: str, pool: str) -> None:
        """Put a waiting workflow into the queue of another pool. It keeps its turn."""
        with self._database.reaching():
            self.dbos.resume_workflows([workflow], queue_name=pool)
        with self._database.write() as connection:
            tasks.change(connection, task_of(workflow), self._database.now(), pool=pool)

    def waiting_workflows(self, **filters: Any) -> list[str]:
        """Return the ids of the tasks' workflows that wait in a queue, and match DBOS's `filters`."""
        return self.find_workflows(name=WORKFLOW, status=["ENQUEUED", "DELAYED"], **filters)

    def find_workflows(self, **filters: Any) -> list[str]:
        """Return the ids of the workflows that match DBOS's `filters`."""
        with self._database.reaching():
            found = self.dbos.list_workflows(**filters, load_input=False, load_output=False)
        return [each.workflow_id for each in found]


def _require_room(connection: Connection, cache: Cache, builds: int) -> None:
    limit = cache.settings.max_queued_jobs
    if builds > limit:
        detail = f"The job has {builds} builds to compile, and at most {limit:,} may wait (max_queued_jobs). Split it."
        raise Problem("too_large", detail)
    if (waiting := tasks.waiting_builds(connection, cache.namespace)) + builds > limit:
        detail = f"{waiting:,} builds are waiting, and at most {limit:,} may (max_queued_jobs). Try again later."
        raise Problem("queue_full", detail)
