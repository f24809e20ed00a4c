"""Who needs which blob. A blob is deleted only while nothing holds it.

An owner is `artifact:KEY`, `source:KEY`, `samples:KEY`, `bundle:KEY`, `job:ID`, `delivery:ID`, `model:NAME:VERSION`,
`call:ID`, `upload`, `retry`, `redirect`, `task:prepared:JOB:KEY`, or a `task:` of a live process. Any job's end
releases `upload`, and only its success `retry`.
"""

from collections.abc import Collection, Iterable

from sqlalchemy import ColumnElement, Connection, delete, insert, or_, select

from epcache.store.index.schema import holds

UPLOAD, RETRY, REDIRECT, TASK = "upload", "retry", "redirect", "task:"
UPLOAD_SECONDS = 24 * 3600
RELEASED = 0
"""The expiry of a hold that was given up. The row stays until the collector has seen it."""


def hold(
    connection: Connection, namespace: str, owner: str, digests: Iterable[str], until: float | None = None
) -> None:
    """Hold blobs for `owner` until the given time, or else until released. Its earlier holds on them are replaced."""
    own, distinct = {"namespace": namespace, "owner": owner}, set(digests)
    if distinct:
        connection.execute(delete(holds).filter_by(**own).where(holds.c.digest.in_(distinct)))
        connection.execute(insert(holds), [{**own, "digest": digest, "expires_at": until} for digest in distinct])


def prolong(connection: Connection, namespace: str, owner: str, digests: Collection[str], until: float) -> None:
    """Hold blobs as `hold` does, but leave a hold that already expires later."""
    own = select(holds.c.digest).filter_by(namespace=namespace, owner=owner).where(holds.c.digest.in_(digests))
    longer = connection.scalars(own.where(holds.c.expires_at > until))
    hold(connection, namespace, owner, set(digests).difference(longer), until)


def release(connection: Connection, namespace: str, owner: str, digests: Iterable[str] | None = None) -> None:
    """End the owner's holds on `digests`, or all. Only the next collection deletes, so a rollback loses no bytes."""
    ended = holds.update().filter_by(namespace=namespace, owner=owner).values(expires_at=RELEASED)
    connection.execute(ended if digests is None else ended.where(holds.c.digest.in_(list(digests))))


def in_force(at: float) -> ColumnElement[bool]:
    """Return the condition that a hold has neither expired by `at` nor been released."""
    return or_(holds.c.expires_at.is_(None), holds.c.expires_at > at)
