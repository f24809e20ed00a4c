"""The bundles of one namespace. A bundle holds its source's files, and keeps its artifacts from going without it."""

import contextlib
import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError
from sqlalchemy import Connection, Select, delete, insert, select, update

from epcache.domain.bundle_layout import BundleLayout, BundlePlan
from epcache.domain.bundle_results import BundleContents
from epcache.store.index import holds
from epcache.store.index.pages import PageQuery, cursor_of, read_page
from epcache.store.index.schema import artifacts, bundles, jobs
from epcache.store.index.schema import bundle_members as members
from epcache.store.index.search import matching
from epcache.store.namespace.artifacts import no_such_artifact, remove_artifact
from epcache.store.store import Store
from epcache_base.problems import Problem
from epcache_client.protocol.builds import ACTIVE, StoredFile
from epcache_client.protocol.bundles import BundleSummary
from epcache_client.protocol.spec import OpenModel

_USE_RESOLUTION_SECONDS = 1
_REREAD_SECONDS = 10
"""Each reading records a use, which keeps a bundle from eviction while it is downloaded."""


class StoredBundle(NamedTuple):
    key: str
    layout: BundleLayout
    contents: BundleContents | None
    """None until it is first put together."""
    job: str | None
    """The job whose results it has yet to take."""


class _Standing(OpenModel):
    """All that a list needs of a manifest."""

    disproved: bool = False


def no_such_bundle(key: str) -> Problem:
    """Return the `not_found` problem for a key."""
    return Problem("not_found", f"There is no whole bundle with the key {key!r}. Ask for its folder again.")


def owner_of(key: str) -> str:
    """Return the owner of the holds that end with a bundle."""
    return f"bundle:{key}"


def bundles_with(connection: Connection, namespace: str, artifact: str) -> list[str]:
    """Return the keys of the bundles that an artifact is part of."""
    return list(connection.scalars(select(members.c.bundle).filter_by(namespace=namespace, artifact=artifact)))


def artifacts_of(namespace: str, key: str) -> Select[Any]:
    """Return the query for the key, last use and pin of each artifact of a bundle."""
    own = select(members.c.artifact).filter_by(namespace=namespace, bundle=key)
    columns = select(artifacts.c.namespace, artifacts.c.key, artifacts.c.used_at, artifacts.c.pinned)
    return columns.filter_by(namespace=namespace).where(artifacts.c.key.in_(own))


def remove_bundle(connection: Connection, namespace: str, key: str) -> None:
    """Delete a bundle's rows and release its files. Its artifacts stay."""
    connection.execute(delete(bundles).filter_by(namespace=namespace, key=key))
    connection.execute(delete(members).filter_by(namespace=namespace, bundle=key))
    holds.release(connection, namespace, owner_of(key))


def with_ended_job(connection: Connection) -> list[tuple[str, str]]:
    """Return the namespace and key of each bundle that has yet to take the results of a job that has ended."""
    is_active = select(jobs.c.id).where(jobs.c.id == bundles.c.job, jobs.c.status.in_(ACTIVE)).exists()
    query = select(bundles.c.namespace, bundles.c.key).where(bundles.c.job.is_not(None), ~is_active)
    return [(namespace, key) for namespace, key in connection.execute(query)]


def delete_failed_before(connection: Connection, before: float) -> None:
    """Delete the rows that only say which model each build of a failed job was for."""
    connection.execute(delete(bundles).filter_by(contents=None, job=None).where(bundles.c.used_at < before))


class Bundles:
    def __init__(self, store: Store, namespace: str, keep_failed_seconds: float, *, records_use: bool = True) -> None:
        self._records_use = records_use
        self._store = store
        self._database = store.database
        self._namespace = namespace
        self._keep_failed_seconds = keep_failed_seconds

    def get(self, key: str) -> StoredBundle | None:
        """Return a bundle and record the use. Raises `newer_store` for a record that this release cannot read."""
        with self._database.read() as connection:
            row = connection.execute(select(bundles).filter_by(**self._row(key))).first()
        if row is None:
            return None
        if self._records_use and row.used_at < self._database.now() - _USE_RESOLUTION_SECONDS:
            use = update(bundles).filter_by(**self._row(key)).execution_options(records_use=True)
            # Neither a full disk nor a busy one must hold up a hit.
            with contextlib.suppress(OSError), self._database.write(durable=False) as connection:
                connection.execute(use.values(used_at=self._database.now()))
        contents = BundleContents.model_validate_json(row.contents) if row.contents else None
        return StoredBundle(key, BundleLayout.model_validate_json(row.layout), contents, row.job)

    def plain_files(self, key: str) -> Mapping[str, StoredFile]:
        """Return a bundle's files that are no artifact's, by path. A download of thousands reads the record rarely."""
        moment = int(self._database.now() / _REREAD_SECONDS)
        return _plain_files(self._store, self._namespace, key, self._database.revision(), moment)

    def add(self, plan: BundlePlan, title: str | None, job: str | None = None) -> None:
        """Record a bundle whose files are stored and held, and the job that compiles it. One that is there stays."""
        values: dict[str, Any] = {"used_at": self._database.now()} | ({"job": job} if job else {})
        with self._database.write() as connection:
            if not connection.execute(update(bundles).filter_by(**self._row(plan.key)).values(values)).rowcount:
                labels = {"title": title or ", ".join(plan.layout.chosen), "target": plan.target}
                content = {"layout": plan.layout.model_dump_json(), "pinned": False}
                connection.execute(insert(bundles), self._row(plan.key) | values | labels | content)
            holds.hold(connection, self._namespace, owner_of(plan.key), plan.layout.folder.values())
            if job and plan.key not in (known := connection.scalar(select(jobs.c.bundles).filter_by(id=job)) or []):
                connection.execute(update(jobs).filter_by(id=job).values(bundles=[*known, plan.key]))

    def complete(self, key: str, layout: BundleLayout, contents: BundleContents, job: str | None) -> None:
        """Record what a bundle is made of, which `job` compiled. Raises `not_found` if any of it has gone meanwhile."""
        wanted, row = set(contents.artifacts.values()), update(bundles).filter_by(**self._row(key))
        with self._database.write() as connection:
            connection.execute(delete(members).filter_by(namespace=self._namespace, bundle=key))
            own = {"namespace": self._namespace, "bundle": key}
            connection.execute(insert(members), [own | {"artifact": each} for each in wanted])
            is_there = connection.execute(row.values(contents=contents.model_dump_json())).rowcount
            if not is_there or len(connection.execute(artifacts_of(self._namespace, key)).all()) < len(wanted):
                raise no_such_bundle(key)
            connection.execute(row.filter_by(job=job).values(job=None))
            digests = {*layout.folder.values(), *(file.sha256 for file in contents.files)}
            holds.release(connection, self._namespace, owner_of(key))
            holds.hold(connection, self._namespace, owner_of(key), digests)
            for owner in (holds.UPLOAD, holds.RETRY):
                holds.release(connection, self._namespace, owner, digests)

    def abandon(self, key: str, layout: BundleLayout, job: str | None) -> None:
        """Stop waiting for `job`, which gave no bundle. What was put together before stays."""
        row, digests = update(bundles).filter_by(**self._row(key), job=job), set(layout.folder.values())
        with self._database.write() as connection:
            ended = connection.execute(row.values(job=None).returning(bundles.c.contents)).first()
            if ended and ended.contents is None:
                holds.release(connection, self._namespace, owner_of(key))
                holds.release(connection, self._namespace, holds.UPLOAD, digests)
                if self._keep_failed_seconds:
                    until = self._database.now() + self._keep_failed_seconds
                    holds.prolong(connection, self._namespace, holds.RETRY, digests, until)
        self._store.collector.collect()

    def with_ended_job(self) -> list[str]:
        """Return the key of each bundle that has yet to take the results of a job that has ended."""
        with self._database.read() as connection:
            return [key for namespace, key in with_ended_job(connection) if namespace == self._namespace]

    def page(self, wanted: PageQuery) -> list[BundleSummary]:
        """Return a page of the bundles that have been put together."""
        columns = bundles.c
        query = select(columns.key, columns.title, columns.target, columns.used_at, columns.pinned, columns.contents)
        query = query.where(columns.contents.is_not(None))
        query = query.where(matching(wanted.search, columns.key, columns.title, columns.target))
        with self._database.read() as connection:
            rows = read_page(connection, bundles, self._namespace, query, wanted)
            return [self._summary(connection, row) for row in rows]

    def pin(self, key: str, pinned: bool) -> None:
        """Set whether a bundle and its artifacts are protected from eviction and deletion. Raises `not_found`."""
        row = update(bundles).filter_by(**self._row(key)).where(bundles.c.contents.is_not(None))
        with self._database.write() as connection:
            if not connection.execute(row.values(pinned=pinned)).rowcount:
                raise no_such_bundle(key)

    def delete(self, key: str) -> None:
        """Delete a bundle, and its artifacts unless they are pinned or in another. Raises `not_found` or `pinned`."""
        with self._database.write() as connection:
            pinned = connection.scalar(select(bundles.c.pinned).filter_by(**self._row(key)))
            if pinned is None:
                raise no_such_bundle(key)
            if pinned:
                raise Problem("pinned", "The bundle is pinned. Unpin it first.")
            parts = connection.execute(artifacts_of(self._namespace, key)).all()
            remove_bundle(connection, self._namespace, key)
            for part in parts:
                if not (part.pinned or bundles_with(connection, self._namespace, part.key)):
                    remove_artifact(connection, self._namespace, part.key)
        self._store.collector.collect()

    def delete_artifact(self, key: str) -> None:
        """Delete an artifact, and the bundles that would be left without it. Raises `not_found` or `pinned`."""
        with self._database.write() as connection:
            for bundle in bundles_with(connection, self._namespace, key):
                if connection.scalar(select(bundles.c.pinned).filter_by(**self._row(bundle))):
                    raise Problem("pinned", f"The artifact is part of the pinned bundle {bundle}. Unpin that first.")
                remove_bundle(connection, self._namespace, bundle)
            pinned = connection.scalar(select(artifacts.c.pinned).filter_by(**self._row(key)))
            if pinned is None:
                raise no_such_artifact(key)
            if pinned:
                raise Problem("pinned", "The artifact is pinned. Unpin it first.")
            remove_artifact(connection, self._namespace, key)
        self._store.collector.collect()

    def containing(self, keys: Collection[str]) -> dict[str, dict[str, str]]:
        """Return the title of each bundle that each of these artifacts is part of, by the bundle's key."""
        same = (bundles.c.namespace == members.c.namespace) & (bundles.c.key == members.c.bundle)
        query = select(members, bundles.c.title).join_from(members, bundles, same)
        query = query.where(members.c.namespace == self._namespace, members.c.artifact.in_(keys))
        found: dict[str, dict[str, str]] = {key: {} for key in keys}
        with self._database.read() as connection:
            for row in connection.execute(query.order_by(members.c.bundle)):
                found[row.artifact][row.bundle] = row.title
        return found

    def _summary(self, connection: Connection, row: Any) -> BundleSummary:
        contents = BundleContents.model_validate_json(row.contents)
        keys = sorted(set(contents.artifacts.values()))
        stored = select(artifacts.c.manifest).filter_by(namespace=self._namespace).where(artifacts.c.key.in_(keys))
        disproved = False
        for manifest in connection.scalars(stored):
            with contextlib.suppress(ValidationError):  # fsck reports those
                disproved |= _Standing.model_validate_json(manifest).disproved
        return BundleSummary(
            **row._asdict(), artifacts=keys, failed=list(contents.failed), disproved=disproved, cursor=cursor_of(row)
        )

    def _row(self, key: str) -> dict[str, Any]:
        return {"namespace": self._namespace, "key": key}


@functools.lru_cache(maxsize=32)
def _plain_files(store: Store, namespace: str, key: str, _revision: float, _moment: int) -> Mapping[str, StoredFile]:
    stored = Bundles(store, namespace, 0).get(key)
    return {file.name: file for file in stored.contents.files} if stored and stored.contents else {}
