"""The artifacts of one namespace."""

import contextlib
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import NamedTuple

from pydantic import ValidationError
from sqlalchemy import Connection, bindparam, delete, insert, select, tuple_, update

from epcache.domain.errors import Problem
from epcache.store import holds
from epcache.store.database import Database
from epcache.store.disproofs import Disproofs
from epcache.store.schema import aliases, artifacts
from epcache.store.search import matching
from epcache.store.store import Store
from epcache.store.stored_files import StoredFiles
from epcache_client.manifest import Manifest
from epcache_client.wire import ArtifactSummary

_USE_RESOLUTION_SECONDS = 1
_SELECT = "SELECT key, manifest, used_at FROM artifacts WHERE namespace = :namespace AND key ="


class Row(NamedTuple):
    key: str
    manifest: str
    used_at: float


class DamagedError(Exception):
    """An artifact is in the index but cannot be read back. The message says why."""


def no_such_artifact(key: str) -> Problem:
    return Problem("not_found", f"There is no artifact with the key {key!r}. Compile the model first.")


def is_stale(used_at: float, database: Database) -> bool:
    return used_at < database.now() - _USE_RESOLUTION_SECONDS


def record_uses(database: Database, used: Iterable[tuple[str, str]]) -> None:
    """By namespace and key. A full disk must not stop a hit."""
    rows = [{"space": namespace, "used": key} for namespace, key in used]
    change = update(artifacts).filter_by(namespace=bindparam("space"), key=bindparam("used"))
    with contextlib.suppress(OSError), database.write() as connection:
        connection.execute(change.values(used_at=database.now()), rows)


def owners_of(key: str) -> list[str]:
    """The holds that end with an artifact."""
    return [f"artifact:{key}", f"source:{key}"]


def remove_artifact(connection: Connection, namespace: str, key: str) -> None:
    for table in (artifacts, aliases):
        connection.execute(delete(table).filter_by(namespace=namespace, key=key))
    for owner in owners_of(key):
        holds.release(connection, namespace, owner)


class Artifacts:
    def __init__(self, store: Store, namespace: str) -> None:
        self._store = store
        self._database = store.database
        self._namespace = namespace
        self._contents = StoredFiles(store, namespace)

    def get(self, key: str, *, rehash: bool = False) -> Manifest | None:
        """Counts as a use. Raises `DamagedError`."""
        row = self._database.row(f"{_SELECT} :key", namespace=self._namespace, key=key)
        return self._open(Row(*row), rehash) if row else None

    def by_request(self, request_key: str) -> Manifest | None:
        return self._open(row, rehash=False) if (row := self.row_for(request_key)) else None

    def row_for(self, request_key: str) -> Row | None:
        """As the index has it: no file is looked at, and it is no use."""
        query = f"{_SELECT} (SELECT key FROM aliases WHERE namespace = :namespace AND request_key = :request_key)"
        row = self._database.row(query, namespace=self._namespace, request_key=request_key)
        return Row(*row) if row else None

    def _open(self, found: Row, rehash: bool) -> Manifest:
        try:
            manifest = Manifest.model_validate_json(found.manifest)
        except ValidationError:
            raise DamagedError("its manifest is unreadable") from None
        for file in manifest.stored_files():
            if fault := self._contents.fault(file.sha256, rehash=rehash):
                raise DamagedError(f"its stored file {file.name} {fault}")
        if is_stale(found.used_at, self._database):
            record_uses(self._database, [(self._namespace, found.key)])
        return manifest

    def page(self, limit: int, after: str, search: str = "", *, by_use: bool = False) -> list[ArtifactSummary]:
        """By key; or, `by_use`, from the last used back."""
        columns, own = artifacts.c, select(artifacts).filter_by(namespace=self._namespace)
        query = own.where(matching(search, columns.key, columns.title, columns.target)).limit(limit)
        with self._database.read() as connection:
            if not by_use:
                query = query.where(columns.key > after).order_by(columns.key)
            else:
                query = query.order_by(columns.used_at.desc(), columns.key.desc())
                if after:
                    if (last := connection.execute(own.filter_by(key=after)).first()) is None:
                        raise no_such_artifact(after)
                    query = query.where(tuple_(columns.used_at, columns.key) < (last.used_at, after))
            rows = connection.execute(query).all()
        summaries = []
        for row in rows:
            with contextlib.suppress(ValidationError):  # fsck reports those
                manifest = Manifest.model_validate_json(row.manifest)
                described = manifest.model_dump(include={"target", "created_at", "pipeline", "disproved"})
                size = sum(file.size for file in manifest.files)
                summaries.append(ArtifactSummary.model_validate({**row._asdict(), **described, "size": size}))
        return summaries

    def publish(self, manifests: Iterable[Manifest], titles: Mapping[str, str | None]) -> None:
        """Write the rows, all or none, that make artifacts visible. Their blobs must be stored and held."""
        with self._database.write() as connection:
            for manifest in manifests:
                Disproofs(self._store, self._namespace).refuse_if_withdrawn(connection, manifest)
                row, owner = {"namespace": self._namespace, "key": manifest.key}, f"artifact:{manifest.key}"
                manifest.created_at = datetime.fromtimestamp(now := self._database.now(), UTC)
                pinned = connection.scalar(delete(artifacts).filter_by(**row).returning(artifacts.c.pinned))
                content = {"manifest": manifest.model_dump_json(), "used_at": now, "pinned": bool(pinned)}
                connection.execute(
                    insert(artifacts), row | content | {"title": titles[manifest.key], "target": manifest.target}
                )
                holds.release(connection, self._namespace, owner)
                holds.hold(connection, self._namespace, owner, (file.sha256 for file in manifest.stored_files()))

    def amend(self, manifest: Manifest) -> None:
        """Store a manifest's new proofs, unless the artifact has been disproved since it was read."""
        row = {"namespace": self._namespace, "key": manifest.key}
        with self._database.write() as connection:
            stored = connection.scalar(select(artifacts.c.manifest).filter_by(**row))
            if stored and not Manifest.model_validate_json(stored).disproved:
                connection.execute(update(artifacts).filter_by(**row).values(manifest=manifest.model_dump_json()))

    def remember(self, keys_by_request: Mapping[str, str], sources_by_key: Mapping[str, Iterable[str]]) -> None:
        """Let requests find their artifacts, and keep each one's latest source for other shapes and proofs."""
        with self._database.write() as connection:
            present = {key for key in sources_by_key if self._pinned(connection, key) is not None}
            for request_key, key in keys_by_request.items():
                row = {"namespace": self._namespace, "request_key": request_key}
                connection.execute(delete(aliases).filter_by(**row))
                if key in present:
                    connection.execute(insert(aliases), row | {"key": key})
            for key in present:
                holds.release(connection, self._namespace, f"source:{key}")
                holds.hold(connection, self._namespace, f"source:{key}", sources_by_key[key])

    def pin(self, key: str, pinned: bool) -> None:
        with self._database.write() as connection:
            row = update(artifacts).filter_by(namespace=self._namespace, key=key)
            if not connection.execute(row.values(pinned=pinned)).rowcount:
                raise no_such_artifact(key)

    def delete(self, key: str) -> None:
        with self._database.write() as connection:
            if (pinned := self._pinned(connection, key)) is None:
                raise no_such_artifact(key)
            if pinned:
                raise Problem("pinned", "The artifact is pinned. Unpin it first.")
            remove_artifact(connection, self._namespace, key)
        self._store.collector.collect()

    def _pinned(self, connection: Connection, key: str) -> bool | None:
        row = connection.execute(select(artifacts.c.pinned).filter_by(namespace=self._namespace, key=key)).first()
        return row.pinned if row else None
