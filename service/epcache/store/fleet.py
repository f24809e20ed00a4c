"""The workers, what their pools offer, and which pool has which job."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from sqlalchemy import Connection, delete, func, insert, select

from ep_context.compile.messages import Probed
from epcache.domain.catalog import merge
from epcache.domain.errors import Problem, listing
from epcache.store.job_records import BACK_TO_ROUTING
from epcache.store.leases import LEASE_SECONDS
from epcache.store.schema import jobs, pools, workers
from epcache.store.store import Store
from epcache_client.spec import DEFAULT_TOOLCHAIN
from epcache_client.wire import ACTIVE, WorkerInfo

Offers = Mapping[str, Probed]
"""By toolchain."""


class Pool(NamedTuple):
    name: str
    offers: Offers
    slots: int
    """Of its live workers that take jobs."""


class Fleet:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._database = store.database
        self._offers: dict[str, Offers] = {}

    def join(self, worker: Mapping[str, Any], offers: Offers) -> None:
        """`worker` is its row without the lease, and is read again at every heartbeat."""

        def renew(connection: Connection, until: float) -> None:
            # Written whole, since a worker that stalled may have been given up for dead.
            connection.execute(delete(workers).filter_by(id=worker["id"]))
            connection.execute(insert(workers), {**worker, "expires_at": until})

        with self._database.write() as connection:
            connection.execute(delete(pools).filter_by(name=worker["pool"]))
            connection.execute(
                insert(pools), {"name": worker["pool"], "offers": offers, "announced_at": self._database.now()}
            )
            renew(connection, self._database.now() + LEASE_SECONDS)
        self._store.heartbeat.keep(worker["id"], renew)

    def leave(self, worker: str) -> None:
        self._store.heartbeat.drop(worker)
        self._remove(workers.c.id == worker)

    def remove_all(self) -> None:
        self._remove(workers.c.id.is_not(None))

    def remove_dead(self) -> None:
        lapsed = workers.c.expires_at < self._database.now()
        with self._database.read() as connection:
            found = connection.scalar(select(workers.c.id).where(lapsed).limit(1))
        if found and self._database.steady_for(LEASE_SECONDS):
            self._remove(lapsed)

    def pools(self) -> list[Pool]:
        """Those without a live worker too, for their targets' hits. The live ones come last, newest last of all."""
        taking = (workers.c.expires_at > self._database.now()) & ~workers.c.draining
        slots = select(func.sum(workers.c.jobs)).where(workers.c.pool == pools.c.name, taking).scalar_subquery()
        with self._database.read() as connection:
            rows = connection.execute(select(pools.c.name, slots).order_by(pools.c.announced_at)).all()
            for name, _ in rows:
                if name not in self._offers:
                    self._offers[name] = connection.execute(select(pools.c.offers).filter_by(name=name)).scalar_one()
        return sorted((Pool(name, self._offers[name], count or 0) for name, count in rows), key=lambda p: p.slots > 0)

    def workers(self) -> list[WorkerInfo]:
        offers = {pool.name: pool.offers for pool in self.pools()}
        with self._database.read() as connection:
            rows = connection.execute(select(workers).where(workers.c.expires_at > self._database.now())).all()
            running = Counter(connection.scalars(select(jobs.c.worker).filter_by(status="running")))
        names = {
            pool: {toolchain: [target["name"] for target in probed["targets"]] for toolchain, probed in each.items()}
            for pool, each in offers.items()
        }
        more = ({"running": running[row.id], "targets": names.get(row.pool, {})} for row in rows)
        return [WorkerInfo.model_validate(row._asdict() | each) for row, each in zip(rows, more, strict=True)]

    def waiting(self) -> list[Any]:
        """Every queued job's place in the routing, oldest first."""
        columns = (jobs.c[name] for name in ("namespace", "id", "need", "pool", "round"))
        with self._database.read() as connection:
            return list(connection.execute(select(*columns).filter_by(status="queued").order_by(jobs.c.created_at)))

    def load(self) -> Counter[str]:
        with self._database.read() as connection:
            return Counter(connection.scalars(select(jobs.c.pool).where(jobs.c.status.in_(ACTIVE))))

    def record_route(self, job: Any, pool: str) -> None:
        with self._database.write() as connection:
            connection.execute(jobs.update().filter_by(id=job.id, round=job.round).values(pool=pool))

    def unroute(self, pool_names: Collection[str]) -> None:
        with self._database.write() as connection:
            _unroute(connection, pool_names)

    def _remove(self, which: Any) -> None:
        with self._database.write() as connection:
            gone = set(connection.scalars(delete(workers).where(which).returning(workers.c.pool)))
            # It may have taken their tickets from the queue. A second ticket for a job does no harm.
            _unroute(connection, gone)
            orphaned = jobs.update().filter_by(status="running").where(jobs.c.worker.not_in(select(workers.c.id)))
            connection.execute(orphaned.values(BACK_TO_ROUTING))


def _unroute(connection: Connection, pool_names: Collection[str]) -> None:
    routed = jobs.update().filter_by(status="queued").where(jobs.c.pool.in_(pool_names))
    connection.execute(routed.values(BACK_TO_ROUTING))


class FleetCatalog:
    """What the workers have announced. Where they differ on a target, the newest live pool's word counts."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def toolchains(self) -> list[str]:
        return sorted({name for pool in self._fleet.pools() for name in pool.offers})

    def offer(self, toolchain: str, wanted: str | None = None) -> Probed:
        if offers := [pool.offers[toolchain] for pool in self._fleet.pools() if toolchain in pool.offers]:
            return merge(offers)
        if toolchain == DEFAULT_TOOLCHAIN:
            raise Problem("no_worker", "No worker has joined yet. Start one with `epcache worker`.")
        raise Problem(
            "unknown_toolchain", f"No worker has the toolchain {toolchain!r}, only {listing(self.toolchains())}."
        )
