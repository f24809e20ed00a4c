"""`epcache fsck`: hash every blob, and drop what cannot be read back, so that the next request rebuilds it."""

from collections.abc import Callable

from pydantic import ValidationError
from sqlalchemy import delete, select

from epcache.store.index import holds
from epcache.store.index.disproof_record import DisproofRecord
from epcache.store.index.schema import artifacts, blobs, disproofs
from epcache.store.index.schema import holds as hold_rows
from epcache.store.namespace.artifacts import remove_artifact
from epcache.store.namespace.stored_files import StoredFiles
from epcache.store.store import Store
from epcache_base.problems import Problem
from epcache_client.protocol.manifest import Manifest
from epcache_client.protocol.spec import OpenModel


class Damage(OpenModel):
    namespace: str
    what: str
    fault: str


class StoreCheck(OpenModel):
    blobs: int
    artifacts: int
    damage: list[Damage]
    repaired: bool


def check_store(store: Store, show: Callable[[str], None], *, repair: bool) -> StoreCheck:
    """Check every blob, artifact and disproof. With `repair`, drop what is damaged, except pinned artifacts' rows.

    It is safe beside running servers. Raises `invalid_settings` if the object store has none of the blobs.
    """
    with store.database.read() as connection:
        listed = connection.execute(select(blobs.c.namespace, blobs.c.digest)).all()
        keys = connection.execute(select(artifacts.c.namespace, artifacts.c.key)).all()
    if listed and not store.blobs.is_local and not any(store.blobs.stat(*blob) for blob in listed):
        raise Problem("invalid_settings", "The object store has none of the index's blobs. Check store_url.")
    damage, bad = [], set()
    for number, (namespace, digest) in enumerate(listed, 1):
        show(f"hashing blob {number:,} of {len(listed):,}")
        contents = StoredFiles(store, namespace)
        fault = contents.find_damage(digest, rehash=True, mark=repair)
        if fault and contents.size(digest) is not None:
            damage.append(Damage(namespace=namespace, what=f"blob {digest}", fault=fault))
            bad.add((namespace, digest))
            if repair:
                _release(store, namespace, digest)
    for namespace, key in keys:
        if fault := _check_artifact(store, namespace, key, bad, repair):
            damage.append(Damage(namespace=namespace, what=f"artifact {key}", fault=fault))
    damage += _check_disproofs(store, repair)
    if repair:
        store.sweep()
        store.collector.abort_unfinished(always=True)
    return StoreCheck(blobs=len(listed), artifacts=len(keys), damage=damage, repaired=repair)


def _check_disproofs(store: Store, repair: bool) -> list[Damage]:
    with store.database.read() as connection:
        rows = connection.execute(select(disproofs)).all()
    damage = []
    for row in rows:
        try:
            DisproofRecord.model_validate_json(row.record)
        except ValidationError:
            damage.append(Damage(namespace=row.namespace, what=f"disproofs of {row.key}", fault="are unreadable"))
            if repair:
                with store.database.write() as connection:
                    connection.execute(delete(disproofs).filter_by(**row._asdict()))
    return damage


def _release(store: Store, namespace: str, digest: str) -> None:
    """Release every hold on a blob except those of running work, which will find the damage by itself."""
    lasting = ~(hold_rows.c.owner.startswith(holds.TASK) | hold_rows.c.owner.startswith("job:"))
    ended = hold_rows.update().filter_by(namespace=namespace, digest=digest).where(lasting)
    with store.database.write() as connection:
        connection.execute(ended.values(expires_at=holds.RELEASED))


def _check_artifact(store: Store, namespace: str, key: str, bad: set[tuple[str, str]], repair: bool) -> str | None:
    query = select(artifacts.c.manifest, artifacts.c.pinned).filter_by(namespace=namespace, key=key)
    with store.database.read() as connection:
        row = connection.execute(query).first()
    if row is None:
        return None
    contents = StoredFiles(store, namespace)
    try:
        files = Manifest.model_validate_json(row.manifest).stored_files()
        lost = [file.name for file in files if (namespace, file.sha256) in bad or contents.size(file.sha256) is None]
        fault = f"has lost {', '.join(lost)}" if lost else None
    except ValidationError:
        fault = "has an unreadable manifest"
    if fault and repair and not row.pinned:
        with store.database.write() as connection:
            if connection.execute(query).first() == row:
                remove_artifact(connection, namespace, key)
    return fault
