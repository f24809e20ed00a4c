"""What DBOS leaves to its application: find dead workers, give every task a live queue, and delete what is over.

Each worker does this, and any number may do it at once.
"""

import functools
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from datetime import UTC, datetime

from dbos import DBOS
from sqlalchemy import ColumnElement, true

from epcache.domain.scheduling import Match, Need, Pool, match, superseded
from epcache.queue.job_queue import LONE_POOL, WORKFLOW, Queue, task_of
from epcache.store.index import schema
from epcache.store.index.database import Database
from epcache.store.index.locks import LEASE_SECONDS
from epcache.store.index.records import JobRecord
from epcache.store.namespace import tasks
from epcache.store.namespace.cache import Cache
from epcache.store.namespace.tasks import NO_WORKER, NewTask, TaskId, TaskRow
from epcache.store.store import Store
from epcache.store.workers import Fleet
from epcache_base.digests import digest_of
from epcache_base.problems import Problem

_DROPPED_SECONDS = 5
_KEEP_WORKFLOWS_SECONDS = 600
_LONG_PAUSE_SECONDS = LEASE_SECONDS * 2 / 3
"""A database that freezes and thaws raises no error, but holds up the looks as it does the workers' heartbeats."""

logger = logging.getLogger("epcache")


class Supervisor:
    def __init__(self, store: Store, fleet: Fleet, queue: Queue, cache_of: Callable[[str], Cache]) -> None:
        self._database = store.database
        self._fleet = fleet
        self._queue = queue
        self._cache_of = cache_of
        self._not_running_since: dict[str, float] = {}

    def has_jobs(self) -> bool:
        """Return whether any job is active. It costs an idle worker far less than the looks below."""
        with self._database.read() as connection:
            return tasks.has_active_jobs(connection)

    def recover(self, own_id: str, own_workflows: Collection[str]) -> None:
        """Have DBOS run again, in the turn that they had, the tasks whose worker or workflow has died.

        `own_workflows` are those that the calling worker is running.
        """
        with self._database.read() as connection:
            running = tasks.running(connection)
        statuses = ["PENDING", "ERROR", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"]
        with self._database.reaching():
            found = self._queue.dbos.list_workflows(name=WORKFLOW, status=statuses, load_input=False, load_output=False)
            alive = self._fleet.remove_dead(own_id)  # last, so that one that has just joined is not taken for dead
            for task, worker in running.items():
                if worker not in alive:
                    self.count_death(task, schema.tasks.c.worker == worker)
            pending = {each.workflow_id: str(each.executor_id) for each in found if each.status == "PENDING"}
            if dead := set(pending.values()) - alive:
                DBOS.recover_workflows(list(dead))
            self._resume_dropped([each for each in pending if pending[each] == own_id and each not in own_workflows])
            for failed in (each.workflow_id for each in found if each.workflow_id not in pending):
                self.count_death(task_of(failed), true(), is_enqueued=False)
                self._queue.dbos.delete_workflows([failed])

    def adopt(self, pools: Sequence[Pool]) -> None:
        """Make tasks for the active jobs that have none, or end them if no build is left."""
        with self._database.read() as connection:
            if not tasks.jobs_without_tasks(connection):
                return
        with self._database.write() as connection:
            for job in tasks.jobs_without_tasks(connection):
                if new := _tasks_of(job):
                    self._queue.add_tasks(connection, job.namespace, job.id, new, pools)
                else:
                    self._cache_of(job.namespace).jobs.finish_with_outcomes(connection, job.id)

    def dispatch(self, pools: Sequence[Pool]) -> None:
        """Give a queue to the tasks that waited for another task or for a worker, or whose pool has gone.

        One that only other versions of its target could run fails with `workers_changed`.
        """

        @functools.cache
        def match_for(need: str) -> Match:
            return match(Need.model_validate_json(need), pools)

        dead_pools = [pool.name for pool in pools if not pool.slots]
        waiting = self._queue.waiting_workflows(queue_name=dead_pools) if dead_pools else []
        deserted = {task_of(workflow): workflow for workflow in waiting}
        with self._database.read() as connection:
            rows = tasks.without_queue(connection, deserted)
            load = tasks.load(connection) if rows else Counter[str]()
        placed = set()
        for row in rows:
            task, found = TaskId(row.job, row.position), match_for(row.need)
            pool = found.choose(load) if self._database.is_shared else LONE_POOL
            if pool and (row.namespace, row.key) not in placed:
                self._place(task, deserted.pop(task, None), pool)
                placed.add((row.namespace, row.key))
                load[pool] += 1
            elif not pool and not found.able and found.shortfalls:
                self.fail(task, Need.model_validate_json(row.need).workers_changed(found.shortfalls[0]))
        if over := deserted.keys() - {(row.job, row.position) for row in rows}:
            with self._database.reaching():
                self._queue.dbos.cancel_workflows([deserted[task] for task in over])

    def prune(self, pools: Sequence[Pool]) -> None:
        """Delete the workflows that have ended, and the dead pools that add no target, with their queues."""
        queue, before = self._queue, datetime.fromtimestamp(time.time() - _KEEP_WORKFLOWS_SECONDS, UTC).isoformat()
        with self._database.reaching():
            over = queue.find_workflows(status=["SUCCESS", "CANCELLED"], completed_before=before, limit=10_000)
            queue.dbos.delete_workflows(over)
            for name in superseded(pools):
                is_used = queue.find_workflows(
                    queue_name=name, name=WORKFLOW, status=["ENQUEUED", "DELAYED", "PENDING"]
                )
                if not is_used and self._fleet.remove_pool(name):
                    queue.dbos.delete_queue(name)

    def count_death(self, task: TaskId, condition: ColumnElement[bool], **values: bool) -> None:
        """Take a task from its dead worker, and fail it if it has lost too many.

        DBOS has a count of its own, but resets it when a workflow moves to another queue.
        """
        lost = {"worker": None, "phase": None, "deaths": schema.tasks.c.deaths + 1}
        with self._database.write() as connection:
            tasks.change(connection, task, self._database.now(), condition, **lost, **values)
            row = tasks.get(connection, task)
        if row and row.deaths >= tasks.MAX_DEATHS:
            self.fail(task, Problem("compiler_crashed", f"{row.deaths} workers died while they ran this job."))

    def fail(self, task: TaskId, problem: Problem) -> None:
        """End a task with a problem, unless a worker is running it."""
        with self._database.read() as connection:
            row = tasks.get(connection, task)
        if row:
            self._cache_of(row.namespace).settle(task, None, dict.fromkeys(row.positions, problem))

    def _resume_dropped(self, not_running: list[str]) -> None:
        """DBOS drops a workflow whose state it cannot write, as on a full disk, and leaves it pending for ever."""
        now = time.monotonic()
        self._not_running_since = {each: self._not_running_since.get(each, now) for each in not_running}
        if dropped := [each for each, since in self._not_running_since.items() if now - since > _DROPPED_SECONDS]:
            self._queue.dbos.resume_workflows(dropped)
            self._not_running_since = {}

    def _place(self, task: TaskId, workflow: str | None, pool: str) -> None:
        if workflow:
            self._queue.move(workflow, pool)
            return
        with self._database.write() as connection:
            row = tasks.get(connection, task)
            if row and not row.is_enqueued:  # another worker may have been quicker
                self._queue.enqueue(connection, row, pool)


def _tasks_of(job: TaskRow) -> list[NewTask]:
    record = JobRecord.model_validate(job.record)
    groups: dict[object, list[int]] = {}
    for position in range(len(record.builds)):
        if str(position) not in job.outcomes:
            need = record.need([position])
            groups.setdefault((need.toolchain, need.target) if record.share_weights else position, []).append(position)
    return [NewTask(group, digest_of([job.id, group]), record.need(group)) for group in groups.values()]


class AbsenceWatch:
    """Marks the tasks that no live worker can run, and fails them after `worker_wait`.

    Every process of a fleet has one, since there may be no worker left. It counts only the time for which it has itself
    seen a task without a worker, so an outage is left out.
    """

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
