"""Keep the store within its quota and its age limit, by dropping the artifacts that were used least recently."""

from collections.abc import Collection, Iterator
from typing import Any

from sqlalchemy import ColumnElement, Connection, exists, func, select, tuple_

from epcache.config.settings import Settings
from epcache.store.artifacts import owners_of, remove_artifact
from epcache.store.holds import REDIRECT, RETRY, TASK, UPLOAD, in_force
from epcache.store.schema import artifacts, blobs, holds
from epcache.store.store import Store
from epcache_client.wire import OpenModel

_PAGE = 200


class Evicted(OpenModel):
    namespace: str
    key: str
    reason: str
    freed_bytes: int


def stored_bytes(connection: Connection, *conditions: ColumnElement[bool]) -> int:
    """Return the total size of the blobs that meet the conditions."""
    return int(connection.scalar(select(func.sum(blobs.c.size)).where(*conditions)) or 0)


def evict(
    store: Store, settings: Settings, spare_since: float, spare: Collection[str] = (), *, dry_run: bool = False
) -> list[Evicted]:
    """Remove artifacts until the limits are met, and return them. With `dry_run`, only return them.

    Pinned artifacts stay. So do the keys in `spare` and those used since `spare_since`, which may be about to be
    downloaded.
    """
    if not (settings.max_store_size or settings.max_age_days):
        return []
    with store.database.read() as connection:
        plan = list(_plan(connection, settings, store.database.now(), spare_since, spare))
    if dry_run:
        return [each for each, _ in plan]
    done = []
    for each, used_at in plan:
        row = select(artifacts.c.key).filter_by(namespace=each.namespace, key=each.key)
        with store.database.write() as connection:
            if connection.scalar(row.filter_by(used_at=used_at, pinned=False)):  # not used or pinned since the plan
                remove_artifact(connection, each.namespace, each.key)
                done.append(each)
    store.collector.collect()
    return done


def _plan(
    connection: Connection, settings: Settings, now: float, spare_since: float, spare: Collection[str]
) -> Iterator[tuple[Evicted, float]]:
    # The holds of downloads and of unused uploads end by themselves, so their blobs are as good as freed.
    lasting = in_force(now) & ~holds.c.owner.startswith(TASK) & holds.c.owner.not_in([REDIRECT, RETRY, UPLOAD])
    of_blob = (holds.c.namespace == blobs.c.namespace) & (holds.c.digest == blobs.c.digest)
    quota = settings.max_store_size
    excess = stored_bytes(connection, exists().where(of_blob, lasting)) - quota if quota else 0
    too_old = now - settings.max_age_days * 86400 if settings.max_age_days else 0
    released: set[tuple[str, str]] = set()
    for row in _least_recently_used(connection, spare_since):
        if excess <= 0 and row.used_at >= too_old:
            return
        if row.key in spare:
            continue
        owners = owners_of(row.key)
        released.update((row.namespace, owner) for owner in owners)
        held = select(holds.c.digest).filter_by(namespace=row.namespace).where(holds.c.owner.in_(owners), lasting)
        freed = 0
        for digest in set(connection.scalars(held)):
            holders = select(holds.c.namespace, holds.c.owner).filter_by(namespace=row.namespace, digest=digest)
            if released.issuperset(connection.execute(holders.where(lasting)).all()):
                freed += stored_bytes(connection, blobs.c.namespace == row.namespace, blobs.c.digest == digest)
        excess -= freed
        reason = "age" if row.used_at < too_old else "quota"
        yield Evicted(namespace=row.namespace, key=row.key, reason=reason, freed_bytes=freed), row.used_at


def _least_recently_used(connection: Connection, before: float) -> Iterator[Any]:
    order = (artifacts.c.used_at, artifacts.c.namespace, artifacts.c.key)
    query = select(*order).filter_by(pinned=False).where(artifacts.c.used_at < before).order_by(*order).limit(_PAGE)
    rows = connection.execute(query).all()
    while rows:
        yield from rows
        rows = connection.execute(query.where(tuple_(*order) > tuple(rows[-1]))).all()
