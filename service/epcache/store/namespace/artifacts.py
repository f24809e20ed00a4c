"""The artifacts of one namespace."""

import contextlib
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

from pydantic import ValidationError
from sqlalchemy import Connection, delete, insert, select, update

from epcache.domain.proofs import drop_proofs_of
from epcache.store.index import holds
from epcache.store.index.schema import agent_builds, aliases, artifact_sources, artifacts
from epcache.store.index.search import labels_of
from epcache.store.index.tokens import withdrawn_among
from epcache.store.namespace.disproofs import Disproofs
from epcache.store.namespace.stored_files import StoredFiles
from epcache.store.store import Store
from epcache_base.problems import Problem
from epcache_client.protocol.manifest import Manifest, Origin

_USE_RESOLUTION_SECONDS = 1
_RELATIVES_LISTED, _RELATIVES_READ = 500, 24
"""For each way of being related. They bound what a miss costs, however many artifacts a model has."""
_SELECT = "SELECT key, manifest, used_at FROM artifacts WHERE namespace = :namespace AND key ="


class DamagedError(Exception):
    """An artifact is in the index but cannot be read back. The message says why."""


def no_such_artifact(key: str) -> Problem:
    """Return the `not_found` problem for a key."""
    return Problem("not_found", f"There is no artifact with the key {key!r}. Compile the model first.")


def owners_of(key: str) -> list[str]:
    """Return the owners of the holds that end with an artifact."""
    return [f"artifact:{key}", f"source:{key}"]


def remove_artifact(connection: Connection, namespace: str, key: str) -> None:
    """Delete an artifact's rows and release its blobs, which the next collection deletes."""
    for table in (artifacts, aliases, artifact_sources):
        connection.execute(delete(table).filter_by(namespace=namespace, key=key))
    for owner in owners_of(key):
        holds.release(connection, namespace, owner)


def _record_agents(connection: Connection, manifest: Manifest) -> None:
    """Note who built these files, so that they can be withdrawn. Raises if that has happened during the build."""
    _drop_withdrawn_proofs(connection, manifest)
    if agent := manifest.built_by:
        if withdrawn_among(connection, [agent.token]):
            raise Problem("no_worker", f"The work of the agent {agent.name!r} has been withdrawn. Ask again.")
        digests = [file.sha256 for file in manifest.files]
        row = {"token": agent.token, "key": manifest.key, "model": digests[0]}
        connection.execute(delete(agent_builds).filter_by(**row))
        embedded = manifest.embedded.sha256 if manifest.embedded else None
        connection.execute(insert(agent_builds), {**row, "files": digests, "embedded": embedded})


def _drop_withdrawn_proofs(connection: Connection, manifest: Manifest) -> None:
    provers = {proof.agent.token for proof in manifest.proofs if proof.agent}
    drop_proofs_of(manifest, withdrawn_among(connection, provers))


class Artifacts:
    def __init__(
        self, store: Store, namespace: str, files: StoredFiles | None = None, *, records_use: bool = True
    ) -> None:
        self._records_use = records_use
        self._store = store
        self._database = store.database
        self._namespace = namespace
        self._contents = files or StoredFiles(store, namespace)

    def get(self, key: str, *, rehash: bool = False) -> Manifest | None:
        """Return an artifact's manifest and record the use. Raises `DamagedError`; `rehash` checks every byte."""
        row = self._database.row(f"{_SELECT} :key", namespace=self._namespace, key=key)
        return self._open(*row, rehash=rehash) if row else None

    def by_request(self, request_key: str) -> Manifest | None:
        """Return the manifest of the artifact that a request key leads to, as `get` does."""
        query = f"{_SELECT} (SELECT key FROM aliases WHERE namespace = :namespace AND request_key = :request_key)"
        row = self._database.row(query, namespace=self._namespace, request_key=request_key)
        return self._open(*row, rehash=False) if row else None

    def _open(self, key: str, stored: str, used_at: float, *, rehash: bool) -> Manifest:
        try:
            manifest = Manifest.model_validate_json(stored)
        except ValidationError:
            raise DamagedError("its manifest is unreadable") from None
        for file in manifest.stored_files():
            if fault := self._contents.find_damage(file.sha256, rehash=rehash):
                raise DamagedError(f"its stored file {file.name} {fault}")
        if self._records_use and used_at < self._database.now() - _USE_RESOLUTION_SECONDS:
            row = update(artifacts).filter_by(namespace=self._namespace, key=key).execution_options(records_use=True)
            # Neither a full disk nor a busy one must hold up a hit.
            with contextlib.suppress(OSError), self._database.write(durable=False) as connection:
                connection.execute(row.values(used_at=self._database.now()))
        return manifest

    def relatives(self, origin: Origin, title: str | None, target: str) -> list[Manifest]:
        """Return some artifacts with the same source, graph or title, and record no use of them.

        Within each of those kinds, the ones for `target` come first, and then the most recently used.
        """
        columns, keys = artifacts.c, list[str]()
        kinds = {"source_digest": origin.source_digest, "graph_digest": origin.graph_digest, "title": title}
        with self._database.read() as connection:
            for column, value in kinds.items():
                if value is None:
                    continue
                # Sorted here, since the database would have to read every match to sort them.
                query = select(columns.key, columns.target, columns.used_at).limit(_RELATIVES_LISTED)
                rows = connection.execute(query.filter_by(namespace=self._namespace, **{column: value}))
                ranked = sorted(rows, key=lambda row: (row.target != target, -row.used_at))
                keys += [row.key for row in ranked if row.key not in keys][:_RELATIVES_READ]
            own = select(columns.key, columns.manifest).filter_by(namespace=self._namespace)
            stored = {row.key: row.manifest for row in connection.execute(own.where(columns.key.in_(keys)))}
        found = []
        for key in keys:
            with contextlib.suppress(ValidationError):  # fsck reports those
                found.append(Manifest.model_validate_json(stored.get(key, "")))
        return found

    def publish(self, manifests: Iterable[Manifest], titles: Mapping[str, str | None]) -> None:
        """Write the rows, all or none, that make artifacts visible. Their blobs must be stored and held."""
        with self._database.write() as connection:
            for manifest in manifests:
                _record_agents(connection, manifest)
                row, owner = {"namespace": self._namespace, "key": manifest.key}, f"artifact:{manifest.key}"
                now = self._database.now()
                manifest.created_at = datetime.fromtimestamp(now, UTC)
                Disproofs(self._store, self._namespace).admit(connection, manifest)
                pinned = connection.scalar(delete(artifacts).filter_by(**row).returning(artifacts.c.pinned))
                content = {"manifest": manifest.model_dump_json(), "used_at": now, "pinned": bool(pinned)}
                labels = {
                    "title": titles[manifest.key],
                    "target": manifest.target,
                    "labels": labels_of(manifest.spec()),
                }
                if manifest.origin:
                    labels |= manifest.origin.model_dump(include={"source_digest", "graph_digest"})
                connection.execute(insert(artifacts), row | content | labels)
                holds.release(connection, self._namespace, owner)
                holds.hold(connection, self._namespace, owner, (file.sha256 for file in manifest.stored_files()))

    def amend(self, manifest: Manifest) -> None:
        """Store a manifest's new proofs, unless the artifact has been disproved since it was read."""
        row = {"namespace": self._namespace, "key": manifest.key}
        with self._database.write() as connection:
            stored = connection.scalar(select(artifacts.c.manifest).filter_by(**row))
            if stored and not Manifest.model_validate_json(stored).disproved:
                _drop_withdrawn_proofs(connection, manifest)
                connection.execute(update(artifacts).filter_by(**row).values(manifest=manifest.model_dump_json()))

    def link_requests(self, keys_by_request: Mapping[str, str], sources_by_key: Mapping[str, Iterable[str]]) -> None:
        """Map request keys to their artifacts, and hold each one's latest source for other shapes and proofs."""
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

    def link_sources(self, pairs: Iterable[tuple[str, str]]) -> None:
        """Record that sources have led to artifacts. Each pair is a source's digest and a key."""
        with self._database.write() as connection:
            for source_digest, key in set(pairs):
                row = {"namespace": self._namespace, "source_digest": source_digest, "key": key}
                connection.execute(delete(artifact_sources).filter_by(**row))
                if self._pinned(connection, key) is not None:
                    connection.execute(insert(artifact_sources), row)

    def link_hit(self, source_digest: str, key: str) -> None:
        """Record the source of a hit, unless that is known. Releases before store format 6 recorded only the first."""
        query = "SELECT 1 FROM artifact_sources WHERE namespace = :namespace AND source_digest = :source AND key = :key"
        if not self._database.row(query, namespace=self._namespace, source=source_digest, key=key):
            with contextlib.suppress(OSError):  # a full disk must not hold up a hit
                self.link_sources([(source_digest, key)])

    def pin(self, key: str, pinned: bool) -> None:
        """Set whether an artifact is protected from eviction and deletion. Raises `not_found`."""
        with self._database.write() as connection:
            row = update(artifacts).filter_by(namespace=self._namespace, key=key)
            if not connection.execute(row.values(pinned=pinned)).rowcount:
                raise no_such_artifact(key)

    def _pinned(self, connection: Connection, key: str) -> bool | None:
        """Return whether the artifact is pinned, or None if there is none."""
        row = connection.execute(select(artifacts.c.pinned).filter_by(namespace=self._namespace, key=key)).first()
        return row.pinned if row else None
