"""A job's tasks: one for each build that was not cached, or for each group that shares weights.

DBOS decides when and where a task runs. Its row here is what users see of that: the job's status, phase and log.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, delete, exists, func, insert, select, update

from epcache.domain.scheduling import Need, next_turn
from epcache.store.index.schema import jobs, tasks, workers
from epcache.store.namespace.jobs import IS_ACTIVE

WAIT = "wait"
"""The phase of a task while somebody else compiles its model."""
AGENT = "agent"
"""The phase of a task while no agent is free for it."""
NO_WORKER = "no_worker"
"""The phase of a task while no live worker can run it."""
MAX_DEATHS = 3
"""A task fails once it has lost so many workers and agents, since it may be what ends them."""

TaskRow = Row[*tuple[Any, ...]]
_WITHOUT_LOG = select(*(column for column in tasks.c if column.name != "log"))
_HAS_ACTIVE_JOBS = select(exists().where(IS_ACTIVE))


class TaskId(NamedTuple):
    job: str
    position: int
    """Of its first build."""

    @property
    def row(self) -> ColumnElement[bool]:
        return (tasks.c.job == self.job) & (tasks.c.position == self.position)


class NewTask(NamedTuple):
    positions: list[int]
    key: str
    """Tasks with one key would compile the same thing, so only one of them is in a queue at a time."""
    need: Need


def add(connection: Connection, namespace: str, job_id: str, task: NewTask, pool: str | None) -> TaskRow:
    """Record a task for `pool`, in its namespace's next turn. If another has its key, it waits for that one instead."""
    same_key = select(tasks.c.turn).filter_by(namespace=namespace, key=task.key)
    leaders_turn = connection.scalar(same_key.limit(1))
    row = {
        "job": job_id,
        "position": task.positions[0],
        "namespace": namespace,
        "positions": task.positions,
        "builds": len(task.positions),
        "key": task.key,
        "need": task.need.model_dump_json(),
        "turn": leaders_turn or _next_turn(connection, namespace, pool),
        "deaths": 0,
        "is_enqueued": False,
        "phase": WAIT if leaders_turn else None,
        "pool": pool,
        "log": "",
    }
    return connection.execute(insert(tasks).values(row).returning(tasks)).one()


def get(connection: Connection, task: TaskId) -> TaskRow | None:
    """Return a task with what it needs of its job; None if either has ended."""
    of_job = (jobs.c[name] for name in ("record", "outcomes", "created_at", "title", "asked_by"))
    query = select(tasks, *of_job).join(jobs, jobs.c.id == tasks.c.job).where(task.row)
    return connection.execute(query).first()


def has_any(connection: Connection, job_id: str) -> bool:
    """Return whether a job has a task left, which one that has ended never has."""
    return connection.scalar(select(tasks.c.job).filter_by(job=job_id).limit(1)) is not None


def is_run_by(connection: Connection, task: TaskId, worker: str) -> bool:
    """Return whether the task is still wanted, and still that worker's."""
    return connection.scalar(select(tasks.c.job).where(task.row, tasks.c.worker == worker)) is not None


def change(connection: Connection, task: TaskId, now: float, *conditions: ColumnElement[bool], **values: Any) -> None:
    """Set columns of a task, if the conditions hold, and bring its job up to date."""
    if connection.execute(update(tasks).where(task.row, *conditions).values(values)).rowcount:
        summarise(connection, task.job, now)


def remove(connection: Connection, task: TaskId, worker: str | None) -> str | None:
    """Delete a task if it is that worker's, and return its log; otherwise None."""
    return connection.scalars(delete(tasks).where(task.row, tasks.c.worker == worker).returning(tasks.c.log)).first()


def summarise(connection: Connection, job_id: str, now: float) -> None:
    """Derive an active job's status and phase from its tasks."""
    query = select(tasks.c.worker, tasks.c.phase).filter_by(job=job_id).order_by(tasks.c.position)
    own = connection.execute(query).all()
    if not own:
        return
    job = update(jobs).filter_by(id=job_id)
    if running := next((each for each in own if each.worker), None):
        connection.execute(job.filter_by(status="queued").values(started_at=now))
        connection.execute(job.values(status="running", phase=running.phase))
    else:
        phase = own[0].phase if all(each.phase in (WAIT, AGENT) for each in own) else None
        if any(each.phase == NO_WORKER for each in own):
            phase = NO_WORKER
        connection.execute(job.values(status="queued", phase=phase))


def waiting_builds(connection: Connection, namespace: str) -> int:
    """Return how many of a namespace's builds are not running yet."""
    query = select(func.sum(tasks.c.builds)).filter_by(namespace=namespace, worker=None)
    return int(connection.scalar(query) or 0)


def load(connection: Connection) -> Counter[str]:
    """Return how many tasks each pool has."""
    query = select(tasks.c.pool, func.count()).where(tasks.c.is_enqueued).group_by(tasks.c.pool)
    return Counter(dict(connection.execute(query).all()))


def running(connection: Connection) -> dict[TaskId, str]:
    """Return the worker of each task that is running."""
    query = select(tasks.c.job, tasks.c.position, tasks.c.worker).where(tasks.c.worker.is_not(None))
    return {TaskId(job, position): worker for job, position, worker in connection.execute(query)}


def without_queue(connection: Connection, deserted: Collection[TaskId]) -> list[TaskRow]:
    """Return the tasks that could start but are in no queue, and those among `deserted`, in their turns."""
    leader = tasks.alias()
    has_leader = exists().where(
        leader.c.namespace == tasks.c.namespace, leader.c.key == tasks.c.key, leader.c.is_enqueued
    )
    is_wanted = (~tasks.c.is_enqueued & ~has_leader) | tasks.c.job.in_({task.job for task in deserted})
    query = _WITHOUT_LOG.where(is_wanted)
    accepted_at = select(jobs.c.created_at).where(jobs.c.id == tasks.c.job).scalar_subquery()
    rows = connection.execute(query.order_by(tasks.c.turn, accepted_at))
    return [row for row in rows if not row.is_enqueued or (row.job, row.position) in deserted]


def without_live_worker(connection: Connection, now: float) -> Sequence[TaskRow]:
    """Return the tasks that wait, and those whose worker's lease has lapsed."""
    is_run = exists().where(workers.c.id == tasks.c.worker, workers.c.expires_at > now)
    return connection.execute(_WITHOUT_LOG.where(~is_run)).all()


def has_active_jobs(connection: Connection) -> bool:
    """Return whether any namespace has a job that is queued or running."""
    return bool(connection.scalar(_HAS_ACTIVE_JOBS))


def jobs_without_tasks(connection: Connection) -> Sequence[TaskRow]:
    """Return the active jobs that have no task: a hit has gone, or they were stored in format 1 or 2."""
    query = select(jobs).where(IS_ACTIVE, ~exists().where(tasks.c.job == jobs.c.id)).order_by(jobs.c.created_at)
    return connection.execute(query).all()


def _next_turn(connection: Connection, namespace: str, pool: str | None) -> int:
    is_running = tasks.c.worker.is_not(None)
    turns = select(
        func.max(tasks.c.turn).filter(is_running),
        func.min(tasks.c.turn).filter(~is_running),
        func.max(tasks.c.turn).filter(tasks.c.namespace == namespace),
    )
    return next_turn(*connection.execute(turns.filter_by(pool=pool)).one())
