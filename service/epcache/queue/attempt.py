"""One attempt at a task on one worker."""

import contextlib
import logging
from datetime import UTC, datetime

from ep_context.compile.hosts import is_agents
from epcache.build.pipeline import Pipeline
from epcache.build.shared_preparations import SharedPreparations, release_preparations
from epcache.config import logs
from epcache.domain.agents import with_known_toolchain
from epcache.domain.budget import expected_heap
from epcache.domain.errors import Outage, as_problem
from epcache.domain.preparations import repeated_preparations
from epcache.domain.results import Outcomes
from epcache.domain.targets import Plan, Targets
from epcache.queue.task_reports import PutOff, TaskProgress, WorkerContext
from epcache.steps.relay import free_crews
from epcache.store.index.database import IndexFullError
from epcache.store.index.records import KNOWN_OPTIONS, JobRecord
from epcache.store.namespace import tasks
from epcache.store.namespace.cache import Cache
from epcache.store.namespace.tasks import TaskId, TaskRow
from epcache_client.protocol.manifest import Actor

logger = logging.getLogger("epcache")


def run_task(worker: WorkerContext, task: TaskId, awaited_lock: str | None) -> None:
    """Compile a task's builds and record their outcomes, unless it has ended.

    `awaited_lock` is what the attempt before this one found held. Raises `PutOff` if the task is to be run again.
    """
    row = worker.retry(lambda: _read(worker, task))
    if row is None:
        return
    logs.extend_context(namespace=row.namespace)
    execution = _Execution(worker, task, row)
    try:
        _run_and_settle(worker, task, row, execution, awaited_lock)
    finally:
        with contextlib.suppress(Outage, OSError):  # the holds then lapse
            if execution.repeated and _has_ended(worker, task.job):
                release_preparations(worker.store, row.namespace, task.job)


def _run_and_settle(
    worker: WorkerContext, task: TaskId, row: TaskRow, execution: "_Execution", awaited_lock: str | None
) -> None:
    try:
        outcomes = execution.run(awaited_lock)
    except (Outage, IndexFullError):
        worker.pause()
        raise PutOff from None
    except PutOff:
        raise
    except Exception as error:
        problem = as_problem(error)
        if problem.code == "internal_error":
            logger.exception("Job failed")
        if problem.code == "disk_full" and worker.retry(lambda: worker.full_disk.hand_over(task, row)):
            logger.warning("The disk is full, so the job is left to another worker")
            raise PutOff from None
        outcomes = dict.fromkeys(row.positions, problem)
    # A worker that stalled may have lost the task, and its timeout must not fail another's attempt.
    if not worker.retry(lambda: execution.cache.settle(task, execution.owner, outcomes)):
        raise PutOff
    codes = [getattr(each, "code", "succeeded") for each in outcomes.values()]
    logger.info("Job ended", extra={"build": task.position, "outcome": codes[0]})


def _read(worker: WorkerContext, task: TaskId) -> TaskRow | None:
    with worker.store.database.read() as connection:
        return tasks.get(connection, task)


def _has_ended(worker: WorkerContext, job_id: str) -> bool:
    with worker.store.database.read() as connection:
        return not tasks.has_any(connection, job_id)


class _Execution:
    def __init__(self, worker: WorkerContext, task: TaskId, row: TaskRow) -> None:
        self._worker, self._task, self._row = worker, task, row
        asked_by = Actor.model_validate(row.asked_by) if row.asked_by else None
        self.cache = worker.cache_of(row.namespace).used_by(asked_by)
        self.owner: str | None = None
        """This worker's id, once it has started the task."""
        self.repeated: set[str] = set()
        """The preparations that the job's builds share."""

    def run(self, awaited_lock: str | None) -> Outcomes:
        worker, row = self._worker, self._row
        if awaited_lock and awaited_lock != tasks.AGENT:  # looked at first, since the way to it is a whole preparation
            with worker.store.locks.attempt(awaited_lock) as is_free:
                if not is_free:
                    raise PutOff(awaited_lock)
        if worker.full_disk.is_left_to_others(self._task, row):
            raise PutOff
        worker.store.blobs.ping()  # a worker with a stale key must leave the tasks to the others
        record = JobRecord.model_validate(row.record)
        targets = self.cache.targets(worker.catalog, aliases={})
        plans = {position: _plan(self.cache, targets, record, position) for position in row.positions}
        if awaited_lock == tasks.AGENT and not free_crews(self.cache, list(plans.values())):
            raise PutOff(awaited_lock)
        self.repeated = repeated_preparations(each.read()[0] for each in record.builds)
        heap = sum(expected_heap(plan.target, plan.build, self.cache.files.size) for plan in plans.values())
        with worker.admission.admit(heap, self._require_wanted) as share:
            self._start()
            progress = TaskProgress(self._task, worker, row.log)
            preparations = SharedPreparations(self.cache, self._task.job, self.repeated)
            asked_at = datetime.fromtimestamp(row.created_at, UTC)
            pipeline = Pipeline(self.cache, progress, share, preparations, asked_at, row.title)
            try:
                return pipeline.run(plans, record.share_weights, [each.get("key") for each in row.outcomes.values()])
            finally:
                with contextlib.suppress(Outage, OSError):
                    progress.save()

    def _require_wanted(self) -> None:
        if self._worker.draining.is_set() or _read(self._worker, self._task) is None:
            raise PutOff

    def _start(self) -> None:
        self._require_wanted()
        database = self._worker.store.database
        with database.write() as connection:
            tasks.change(connection, self._task, database.now(), worker=self._worker.id, phase=None)
        self.owner = self._worker.id
        logger.info("Job started", extra={"build": self._task.position})


def _plan(cache: Cache, targets: Targets, record: JobRecord, position: int) -> Plan:
    """Return a build's plan. Raises `workers_changed` unless this worker builds just what the job was accepted for."""
    build, unknown = record.builds[position].read()
    need = record.need([position])
    if need.fingerprint and is_agents(need.fingerprint):
        build = with_known_toolchain(build, need.fingerprint, cache.agents.all())
    plan = targets.plan(build)
    if shortfall := need.shortfall(plan.fingerprint, [name for name in KNOWN_OPTIONS if name not in unknown]):
        raise need.workers_changed(shortfall)
    return plan
