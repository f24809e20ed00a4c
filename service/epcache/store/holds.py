"""Who needs which blob. Hold a blob first, then put or look for it: it is deleted only while nobody holds it."""

import time
from collections.abc import Iterable

from sqlalchemy import ColumnElement, Connection, delete, insert, select

from epcache.store.blobs import Blobs
from epcache.store.database import Database
from epcache.store.schema import holds

UPLOAD = "upload"
UPLOAD_SECONDS = 24 * 3600


def hold(connection: Connection, namespace: str, owner: str, digests: Iterable[str], expires: bool = False) -> None:
    expires_at = time.time() + UPLOAD_SECONDS if expires else None
    for digest in set(digests):
        row = {"namespace": namespace, "digest": digest, "owner": owner}
        connection.execute(delete(holds).filter_by(**row))
        connection.execute(insert(holds), row | {"expires_at": expires_at})


def expire(connection: Connection, *conditions: ColumnElement[bool]) -> None:
    """End holds. Their blobs go with the next `collect`, so a transaction that fails loses no bytes."""
    connection.execute(holds.update().where(*conditions).values(expires_at=0))


def release(connection: Connection, namespace: str, owner: str) -> None:
    expire(connection, holds.c.namespace == namespace, holds.c.owner == owner)


def release_uploads(connection: Connection, namespace: str, digests: Iterable[str]) -> None:
    for digest in digests:
        expire(connection, holds.c.namespace == namespace, holds.c.owner == UPLOAD, holds.c.digest == digest)


def collect(database: Database, blobs: Blobs) -> None:
    """Forget the holds that have ended, and delete each blob that has no other."""
    with database.write() as connection:
        ended = delete(holds).where(holds.c.expires_at < time.time()).returning(holds.c.namespace, holds.c.digest)
        for namespace, digest in set(connection.execute(ended)):
            if not connection.scalar(select(holds.c.owner).filter_by(namespace=namespace, digest=digest).limit(1)):
                blobs.delete(namespace, digest)
