"""What the cache has done for each namespace. Counted in memory and written in batches, so that no hit waits."""

import threading
from collections import defaultdict

from sqlalchemy import insert, select

from epcache.store.database import Database
from epcache.store.schema import tallies
from epcache_client.wire import CacheState

SAVED_SECONDS = "saved_seconds"


class UsageCounters:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._unwritten: dict[tuple[str, str], float] = defaultdict(float)
        self._counting = threading.Lock()

    def add(self, namespace: str, result: CacheState, saved_seconds: float) -> None:
        """Count one request, and the compile time that it saved."""
        self._add({(namespace, result): 1, (namespace, SAVED_SECONDS): saved_seconds})

    def write(self) -> None:
        """Add the counts to the database. If that fails, they are kept for the next call."""
        with self._counting:
            batch, self._unwritten = self._unwritten, defaultdict(float)
        if not batch:
            return
        try:
            with self._database.write() as connection:
                for (namespace, name), amount in batch.items():
                    row = tallies.update().filter_by(namespace=namespace, name=name)
                    if not connection.execute(row.values(total=tallies.c.total + amount)).rowcount:
                        connection.execute(insert(tallies), {"namespace": namespace, "name": name, "total": amount})
        except Exception:
            self._add(batch)
            raise

    def totals(self, namespace: str) -> dict[str, float]:
        """Return the namespace's written totals: `hit`, `miss`, `joined` and `saved_seconds`."""
        with self._database.read() as connection:
            rows = connection.execute(select(tallies).filter_by(namespace=namespace))
            return defaultdict(float, {row.name: row.total for row in rows})

    def _add(self, amounts: dict[tuple[str, str], float]) -> None:
        with self._counting:
            for name, amount in amounts.items():
                self._unwritten[name] += amount
