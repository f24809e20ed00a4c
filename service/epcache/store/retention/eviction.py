"""Keep the store within its quotas and its age limit, by dropping what was used least recently."""

import heapq
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, Literal

from sqlalchemy import ColumnElement, Connection, Table, exists, func, select, tuple_

from epcache.config.settings import Settings
from epcache.store.index.holds import REDIRECT, RETRY, TASK, UPLOAD, in_force
from epcache.store.index.schema import artifacts, blobs, bundles, holds
from epcache.store.namespace.artifacts import owners_of, remove_artifact
from epcache.store.namespace.bundles import artifacts_of, bundles_with, owner_of, remove_bundle
from epcache.store.namespace.releases import served_keys
from epcache.store.store import Store
from epcache_client.protocol.spec import OpenModel

_PAGE = 200
_DOWNLOAD_SECONDS = 3600
"""An artifact that was used this long after its bundle has a use of its own, and outlives the bundle."""


class Evicted(OpenModel):
    namespace: str
    key: str
    reason: str
    freed_bytes: int
    kind: Literal["artifact", "bundle"] = "artifact"


def stored_bytes(connection: Connection, *conditions: ColumnElement[bool]) -> int:
    """Return the total size of the blobs that meet the conditions."""
    return int(connection.scalar(select(func.sum(blobs.c.size)).where(*conditions)) or 0)


def has_limits(settings: Settings) -> bool:
    """Return whether the settings ever call for an eviction."""
    return bool(settings.max_store_size or settings.namespace_quotas or settings.max_age_days)


def evict(
    store: Store, settings: Settings, spare_since: float, spare: Collection[str] = (), *, dry_run: bool = False
) -> list[Evicted]:
    """Remove artifacts and bundles until the limits are met, and return them. With `dry_run`, only return them.

    What is pinned or an alias serves stays. So do the keys in `spare` and those used since `spare_since`, which may be
    about to be downloaded. An artifact stays for as long as any of its bundles does.
    """
    if not has_limits(settings):
        return []
    with store.database.read() as connection:
        plan = _Planner(connection, settings, store.database.now(), spare_since, spare).plan()
    if dry_run:
        return [each for each, _ in plan]
    done = []
    for each, used_at in plan:
        table, remove = (bundles, remove_bundle) if each.kind == "bundle" else (artifacts, remove_artifact)
        # Not if it was used, pinned or put into a bundle since the plan.
        row = select(table.c.key).filter_by(namespace=each.namespace, key=each.key, used_at=used_at, pinned=False)
        with store.database.write() as connection:
            if connection.scalar(row) and not bundles_with(connection, each.namespace, each.key):
                remove(connection, each.namespace, each.key)
                done.append(each)
    store.collector.collect()
    return done


class _Planner:
    def __init__(
        self, connection: Connection, settings: Settings, now: float, spare_since: float, spare: Collection[str]
    ) -> None:
        self._connection = connection
        self._spare_since, self._spare = spare_since, spare
        self._served = set(map(tuple, connection.execute(served_keys())))
        # The holds of downloads and of unused uploads end by themselves, so their blobs are as good as freed.
        self._lasting = (
            in_force(now) & ~holds.c.owner.startswith(TASK) & holds.c.owner.not_in([REDIRECT, RETRY, UPLOAD])
        )
        self._quota, self._own_quotas = settings.max_store_size, settings.namespace_quotas
        self._sizes = self._lasting_sizes() if self._quota or self._own_quotas else Counter[str]()
        self._too_old = now - settings.max_age_days * 86400 if settings.max_age_days else 0
        self._released: set[tuple[str, str]] = set()
        self._planned: list[tuple[Evicted, float]] = []

    def plan(self) -> list[tuple[Evicted, float]]:
        """Return what should go, in order, each with the time of its last use."""
        for namespace in self._own_quotas:
            if self._is_over_quota(namespace):
                self._plan_within(namespace)
        self._plan_within(None)
        return self._planned

    def _lasting_sizes(self) -> Counter[str]:
        of_blob = (holds.c.namespace == blobs.c.namespace) & (holds.c.digest == blobs.c.digest)
        query = select(blobs.c.namespace, func.sum(blobs.c.size)).where(exists().where(of_blob, self._lasting))
        rows = self._connection.execute(query.group_by(blobs.c.namespace))
        return Counter({namespace: int(size) for namespace, size in rows})

    def _is_over_quota(self, namespace: str | None) -> bool:
        if namespace:
            return self._sizes[namespace] > self._own_quotas[namespace]
        # What a namespace keeps beyond its own quota, as by pins, must not push out the others' results.
        counted = sum(min(size, self._own_quotas.get(each, size)) for each, size in self._sizes.items())
        return self._quota is not None and counted > self._quota

    def _plan_within(self, namespace: str | None) -> None:
        """Plan for one namespace's limits, or with None for the whole store's."""
        of_each_kind = (self._least_recently_used(table, namespace) for table in (bundles, artifacts))
        for table, row in heapq.merge(*of_each_kind, key=lambda found: found[1].used_at):
            if row.used_at >= self._too_old and not self._is_over_quota(namespace):
                break
            reason = "age" if row.used_at < self._too_old else "quota"
            if table is bundles:
                self._plan_bundle(row, reason)
            else:
                self._plan_artifact(row, reason)

    def _plan_bundle(self, row: Any, reason: str) -> None:
        if (row.namespace, row.key) in self._served:
            return
        parts = self._connection.execute(artifacts_of(row.namespace, row.key)).all()
        if (row.namespace, owner_of(row.key)) in self._released or any(part.key in self._spare for part in parts):
            return
        self._add("bundle", row, [owner_of(row.key)], reason)
        for part in parts:
            if not part.pinned and part.used_at < min(self._spare_since, row.used_at + _DOWNLOAD_SECONDS):
                self._plan_artifact(part, reason)

    def _plan_artifact(self, row: Any, reason: str) -> None:
        owners = owners_of(row.key)
        if (
            row.key in self._spare
            or (row.namespace, row.key) in self._served
            or (row.namespace, owners[0]) in self._released
        ):
            return
        containing = bundles_with(self._connection, row.namespace, row.key)
        if all((row.namespace, owner_of(bundle)) in self._released for bundle in containing):
            self._add("artifact", row, owners, reason)

    def _add(self, kind: Literal["artifact", "bundle"], row: Any, owners: list[str], reason: str) -> None:
        self._released.update((row.namespace, owner) for owner in owners)
        lasting = select(holds.c.digest).filter_by(namespace=row.namespace).where(self._lasting)
        freed = 0
        for digest in set(self._connection.scalars(lasting.where(holds.c.owner.in_(owners)))):
            holders = lasting.filter_by(digest=digest).with_only_columns(holds.c.namespace, holds.c.owner)
            if self._released.issuperset(self._connection.execute(holders).all()):
                freed += stored_bytes(self._connection, blobs.c.namespace == row.namespace, blobs.c.digest == digest)
        self._sizes[row.namespace] -= freed
        evicted = Evicted(namespace=row.namespace, key=row.key, reason=reason, freed_bytes=freed, kind=kind)
        self._planned.append((evicted, row.used_at))

    def _least_recently_used(self, table: Table, namespace: str | None) -> Iterator[tuple[Table, Any]]:
        order = (table.c.used_at, table.c.namespace, table.c.key)
        query = select(*order).filter_by(pinned=False).where(table.c.used_at < self._spare_since)
        if namespace:
            query = query.filter_by(namespace=namespace)
        if table is bundles:  # one that waits for its job is in use
            query = query.where(bundles.c.job.is_(None), bundles.c.contents.is_not(None))
        query = query.order_by(*order).limit(_PAGE)
        rows = self._connection.execute(query).all()
        while rows:
            yield from ((table, row) for row in rows)
            rows = self._connection.execute(query.where(tuple_(*order) > tuple(rows[-1]))).all()
