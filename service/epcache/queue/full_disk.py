"""Leave a task that has met a full disk to the fleet's other workers."""

from sqlalchemy import delete, insert, select

from epcache.domain.scheduling import Need, match
from epcache.store.index.schema import claims, workers
from epcache.store.namespace.tasks import TaskId, TaskRow
from epcache.store.store import Store
from epcache.store.workers import Fleet

_MAX_TRIES = 3
_REMEMBERED_SECONDS = 24 * 3600


class FullDisk:
    """Each worker that has no room for a task leaves a claim that says so, since those lapse by themselves."""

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


def _prefix(task: TaskId) -> str:
    return f"no-room:{task.job}:{task.position}:"
