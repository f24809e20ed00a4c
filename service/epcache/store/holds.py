"""Who needs which blob. A blob is deleted only while nothing holds it.

An owner is `artifact:KEY`, `source:KEY`, `samples:KEY`, `job:ID`, `delivery:ID`, `model:NAME:VERSION`, `upload`,
`retry`, `redirect`, or a `task:` of a live process. Any job's end releases `upload`, and only its success `retry`.
"""

from collections.abc import Collection, Iterable

from sqlalchemy import ColumnElement, Connection, delete, insert, or_, select

from epcache.store.schema import holds

UPLOAD, RETRY, REDIRECT, TASK = "upload", "retry", "redirect", "task:"
UPLOAD_SECONDS = 24 * 3600
RELEASED = 0
"""The expiry of a hold that was given up. The row stays until its blob is dealt with."""


def hold(
    connection: Connection, namespace: str, owner: str, digests: Iterable[str], until: float | None = None
) -> None:
    if rows := [{"namespace": namespace, "digest": digest, "owner": owner} for digest in set(digests)]:
        same = delete(holds).filter_by(namespace=namespace, owner=owner)
        connection.execute(same.where(holds.c.digest.in_([row["digest"] for row in rows])))
        connection.execute(insert(holds), [{**row, "expires_at": until} for row in rows])


def prolong(connection: Connection, namespace: str, owner: str, digests: Collection[str], until: float) -> None:
    """As `hold`, but one that already lasts longer stays as it is."""
    own = select(holds.c.digest).filter_by(namespace=namespace, owner=owner).where(holds.c.digest.in_(digests))
    longer = connection.scalars(own.where(holds.c.expires_at > until))
    hold(connection, namespace, owner, set(digests).difference(longer), until)


def release(connection: Connection, namespace: str, owner: str, digests: Iterable[str] | None = None) -> None:
    """Their blobs go with the next collection, so a transaction that fails loses no bytes."""
    ended = holds.update().filter_by(namespace=namespace, owner=owner).values(expires_at=RELEASED)
    connection.execute(ended if digests is None else ended.where(holds.c.digest.in_(list(digests))))


def in_force(at: float) -> ColumnElement[bool]:
    return or_(holds.c.expires_at.is_(None), holds.c.expires_at > at)
