"""Leave a task that has met a full disk to the fleet's other workers."""

import collections

from sqlalchemy import func, select

from epcache.domain.scheduling import Need, match
from epcache.store import schema, tasks
from epcache.store.fleet import Fleet
from epcache.store.store import Store
from epcache.store.tasks import TaskId, TaskRow

_REMEMBERED_TASKS = 10_000


class FullDisk:
    """Each worker that has no room counts as one that the task has lost, so it is tried by three at most."""

    def __init__(self, store: Store) -> None:
        self._database = store.database
        self._fleet = Fleet(store)
        self._tried: collections.deque[TaskId] = collections.deque(maxlen=_REMEMBERED_TASKS)

    def is_left_to_others(self, task: TaskId, row: TaskRow) -> bool:
        """Return whether this worker had no room for the task, and another may still try it."""
        return task in self._tried and row.deaths < self._possible_tries(row)

    def hand_over(self, task: TaskId, row: TaskRow) -> bool:
        """Record that this worker has no room for the task. Returns whether another may still try it."""
        if not self._database.is_shared or row.deaths + 1 >= self._possible_tries(row):
            return False
        with self._database.write() as connection:
            tasks.change(connection, task, self._database.now(), deaths=schema.tasks.c.deaths + 1)
        self._tried.append(task)
        return True

    def _possible_tries(self, row: TaskRow) -> int:
        able = [pool.name for pool in match(Need.model_validate_json(row.need), self._fleet.pools()).able]
        workers = schema.workers.c
        taking = (workers.pool.in_(able), ~workers.draining, workers.expires_at > self._database.now())
        with self._database.read() as connection:
            return min(connection.execute(select(func.count()).where(*taking)).scalar_one(), tasks.MAX_DEATHS)
