"""The commits and digests that have been handed out, each with the snapshot that it belongs to."""

from collections.abc import Collection, Mapping

from sqlalchemy import delete, insert, select

from epcache.domain.snapshots import Selection, Snapshot, SnapshotForm
from epcache.store.index.database import Database
from epcache.store.index.schema import snapshot_digests


class SnapshotDigests:
    def __init__(self, database: Database, namespace: str) -> None:
        self._database = database
        self._namespace = namespace

    def note(self, snapshot: Snapshot, form: SnapshotForm, layers: Mapping[str, str | None]) -> None:
        """Record a form's digests, each with its ETag if it is a layer. Those of the files before a repair go."""
        name, version, target, toolchain = snapshot.selection
        model = {"namespace": self._namespace, "name": name}
        chosen = {**model, "version": version, "target": target, "toolchain": toolchain}
        own = {**chosen, "commit_id": snapshot.commit, "form": form}
        known = select(snapshot_digests.c.digest).filter_by(**own)
        with self._database.read() as connection:
            if set(connection.scalars(known)) == layers.keys():
                return
        now, columns = self._database.now(), snapshot_digests.c
        with self._database.write() as connection:
            is_outdated = (columns.commit_id != snapshot.commit) | (columns.form == form)
            connection.execute(delete(snapshot_digests).filter_by(**chosen).where(is_outdated))
            rows = [{**own, "digest": digest, "layer": layer, "noted_at": now} for digest, layer in layers.items()]
            connection.execute(insert(snapshot_digests), rows)

    def find(self, name: str, digest: str) -> list[tuple[Selection, SnapshotForm]]:
        """Return what has had this commit or digest, the newest first."""
        query = select(snapshot_digests).filter_by(namespace=self._namespace, name=name, digest=digest)
        with self._database.read() as connection:
            rows = connection.execute(query.order_by(snapshot_digests.c.noted_at.desc()))
            return [(Selection(name, row.version, row.target, row.toolchain), row.form) for row in rows]

    def of_layers(self, name: str, etags: Collection[str]) -> dict[str, str]:
        """Return the digest of each of these layers that has been hashed, by its ETag."""
        columns = snapshot_digests.c
        query = select(columns.layer, columns.digest).filter_by(namespace=self._namespace, name=name)
        with self._database.read() as connection:
            return {row.layer: row.digest for row in connection.execute(query.where(columns.layer.in_(etags)))}
