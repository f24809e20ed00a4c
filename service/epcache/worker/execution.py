"""One attempt at a task on one worker."""

import contextlib
import logging
from datetime import UTC, datetime

from epcache.domain.budget import expected_heap
from epcache.domain.errors import Outage, as_problem
from epcache.domain.results import Outcomes
from epcache.domain.targets import Plan, Targets
from epcache.store import tasks
from epcache.store.database import IndexFullError
from epcache.store.records import JobRecord
from epcache.store.tasks import TaskId, TaskRow
from epcache.worker.pipeline import Pipeline
from epcache.worker.reporting import PutOff, TaskProgress, WorkerContext
from epcache_client.spec import Options

logger = logging.getLogger("epcache")


def run_task(worker: WorkerContext, task: TaskId, awaited_lock: str | None) -> None:
    """Compile a task's builds and record their outcomes, unless it has ended.

    `awaited_lock` is what the attempt before this one found held. Raises `PutOff` if the task is to be run again.
    """
    row = worker.retry(lambda: _read(worker, task))
    if row is None:
        return
    cache = worker.cache_of(row.namespace)
    try:
        _require_ready(worker, task, awaited_lock)
        outcomes = _compile(worker, task, row)
    except (Outage, IndexFullError):
        worker.pause()
        raise PutOff from None
    except PutOff:
        raise
    except Exception as error:
        problem = as_problem(error)
        if problem.code == "internal_error":
            logger.exception("Job failed")
        outcomes = dict.fromkeys(row.positions, problem)
    worker.retry(lambda: cache.settle(task, outcomes))
    codes = [getattr(each, "code", "succeeded") for each in outcomes.values()]
    logger.info("Job ended", extra={"build": task.position, "outcome": codes[0]})


def _read(worker: WorkerContext, task: TaskId) -> TaskRow | None:
    with worker.store.database.read() as connection:
        return tasks.get(connection, task)


def _require_ready(worker: WorkerContext, task: TaskId, awaited_lock: str | None) -> None:
    if awaited_lock:  # looked at first, since the way to it is a whole preparation
        with worker.store.locks.attempt(awaited_lock) as is_free:
            if not is_free:
                raise PutOff(awaited_lock)
    worker.store.blobs.ping()  # a worker with a stale key must leave the tasks to the others


def _compile(worker: WorkerContext, task: TaskId, row: TaskRow) -> Outcomes:
    cache, database = worker.cache_of(row.namespace), worker.store.database
    record = JobRecord.load(row.record, row.request)
    plans = {position: _plan(worker, record, position) for position in row.positions}

    def require_wanted() -> None:
        if worker.draining.is_set() or _read(worker, task) is None:
            raise PutOff

    heap = sum(expected_heap(plan.target, plan.build, cache.files.size) for plan in plans.values())
    with worker.admission.admit(heap, require_wanted):
        require_wanted()
        with database.write() as connection:
            if tasks.is_with_earlier_release(connection, task.job):
                raise PutOff
            tasks.change(connection, task, database.now(), worker=worker.id, phase=None)
        logger.info("Job started", extra={"build": task.position})
        progress = TaskProgress(task, worker, row.log)
        pipeline = Pipeline(cache, progress, datetime.fromtimestamp(row.created_at, UTC), row.title)
        try:
            return pipeline.run(plans, record.share_weights, [each.get("key") for each in row.outcomes.values()])
        finally:
            with contextlib.suppress(Outage, OSError):
                progress.save()


def _plan(worker: WorkerContext, record: JobRecord, position: int) -> Plan:
    """Return a build's plan. Raises `workers_changed` unless this worker builds just what the job was accepted for."""
    build, unknown = record.builds[position].read()
    plan, need = Targets(worker.catalog, aliases={}).plan(build), record.need([position])
    if shortfall := need.shortfall(plan.fingerprint, [name for name in Options.model_fields if name not in unknown]):
        raise need.workers_changed(shortfall)
    return plan
