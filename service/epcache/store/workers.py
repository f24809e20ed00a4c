"""The workers, and what their pools offer."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from sqlalchemy import ColumnElement, Connection, bindparam, delete, exists, func, insert, select, true

from epcache.domain.scheduling import Offers, Pool
from epcache.store.index.locks import LEASE_SECONDS
from epcache.store.index.records import KNOWN_OPTIONS
from epcache.store.index.schema import pools, tasks, workers
from epcache.store.store import Store
from epcache_client.protocol.listings import WorkerInfo

_TAKES_JOBS = ~workers.c.draining & (workers.c.expires_at > bindparam("now"))
_SLOTS = select(func.sum(workers.c.jobs)).where(workers.c.pool == pools.c.name, _TAKES_JOBS).scalar_subquery()
_POOLS = select(pools.c.name, _SLOTS, pools.c.options).order_by(pools.c.announced_at)


class Fleet:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._database = store.database
        self._offers: dict[str, Offers] = {}

    def join(self, worker: Mapping[str, Any], offers: Offers) -> None:
        """Announce a worker and its pool. `worker` is its row without the lease, which each heartbeat rereads."""

        def renew(connection: Connection, until: float) -> None:
            # Written whole, since a worker that stalled may have been given up for dead.
            connection.execute(delete(workers).filter_by(id=worker["id"]))
            connection.execute(insert(workers), {**worker, "expires_at": until})

        pool = {"name": worker["pool"], "offers": offers, "options": KNOWN_OPTIONS}
        with self._database.write() as connection:
            connection.execute(delete(pools).filter_by(name=worker["pool"]))
            connection.execute(insert(pools), {**pool, "announced_at": self._database.now()})
            renew(connection, self._database.now() + LEASE_SECONDS)
        self._store.heartbeat.keep(worker["id"], renew)

    def leave(self, worker: str) -> None:
        """Stop a worker's heartbeat, and delete its row."""
        self._store.heartbeat.drop(worker)
        self._remove(workers.c.id == worker)

    def remove_all(self) -> None:
        """Delete every worker's row, as a lone server does when it starts."""
        self._remove(true())

    def remove_dead(self, own: str) -> set[str]:
        """Delete the rows of the workers whose lease has lapsed, and return the ids of the others and of the caller."""
        lapsed = (workers.c.expires_at < self._database.now()) & (workers.c.id != own)
        with self._database.read() as connection:
            rows = connection.execute(select(workers.c.id, lapsed)).all()
        if any(is_lapsed for _, is_lapsed in rows) and self._database.steady_for(LEASE_SECONDS):
            self._remove(lapsed)
            return self.remove_dead(own)
        return {own, *(worker for worker, _ in rows)}

    def remove_pool(self, name: str) -> bool:
        """Delete a pool, unless it has a worker. Returns whether it did."""
        unused = delete(pools).filter_by(name=name).where(~exists().where(workers.c.pool == name))
        with self._database.write() as connection:
            return bool(connection.execute(unused).rowcount)

    def pools(self, *, count_lapsed: bool = False) -> list[Pool]:
        """Return every pool, also those without a live worker. The live ones come last, and the newest last of all.

        With `count_lapsed`, a worker is live until `remove_dead` has judged it, which waits after an outage.
        """
        with self._database.read() as connection:
            rows = connection.execute(_POOLS, {"now": 0 if count_lapsed else self._database.now()}).all()
            # A pool's name is a digest of its offers, which are large and so are read once.
            offers = self._offers = {
                name: self._offers.get(name) or connection.scalar(select(pools.c.offers).filter_by(name=name)) or {}
                for name, *_ in rows
            }
        found = [Pool(name, offers[name], count or 0, options) for name, count, options in rows]
        return sorted(found, key=lambda pool: pool.slots > 0)

    def workers(self) -> list[WorkerInfo]:
        """Return the live workers."""
        targets = {
            pool.name: {name: [each["name"] for each in offer["targets"]] for name, offer in pool.offers.items()}
            for pool in self.pools()
        }
        with self._database.read() as connection:
            rows = connection.execute(select(workers).where(workers.c.expires_at > self._database.now())).all()
            running = Counter(connection.scalars(select(tasks.c.worker)))
        return [
            WorkerInfo.model_validate(
                row._asdict() | {"running": running[row.id], "targets": targets.get(row.pool, {})}
            )
            for row in rows
        ]

    def _remove(self, which: ColumnElement[bool]) -> None:
        with self._database.write() as connection:
            connection.execute(delete(workers).where(which))
