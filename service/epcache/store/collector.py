"""Delete the blobs that nothing holds any more."""

import contextlib
import random
from collections.abc import Collection

from sqlalchemy import ColumnElement, Connection, delete, select

from epcache.domain.errors import Outage
from epcache.store.blobs.blob_store import Blobs
from epcache.store.index.database import Database
from epcache.store.index.holds import RELEASED, TASK, in_force
from epcache.store.index.locks import LEASE_SECONDS, Locks
from epcache.store.index.schema import blobs, holds
from epcache.store.watchdog import GivenUp


class Collector:
    """Bytes are deleted outside any transaction, under a lock on the blob.

    Whoever wants a blob first holds it and then calls `wait_for`. Either the collector sees that hold, or it had
    the lock already and the wait outlasts the deletion.
    """

    def __init__(self, database: Database, store: Blobs, locks: Locks) -> None:
        self._database = database
        self._blobs = store
        self._locks = locks
        self.may_have_unfinished = False

    def wait_for(self, namespace: str, digests: Collection[str]) -> None:
        """Wait until no deletion of these blobs is under way. The caller must hold them first."""
        # A blob's row goes before its bytes, so one that still has a row is not being deleted.
        listed = select(blobs.c.digest).filter_by(namespace=namespace).where(blobs.c.digest.in_(digests))
        with self._database.read() as connection:
            unlisted = set(digests).difference(connection.scalars(listed))
        for digest in unlisted:
            if self._blobs.is_frozen:  # it could not be put, and requests that fail must not crowd the index
                raise Outage("The object store")
            with self._locks.hold(f"blob:{namespace}:{digest}"):
                pass

    def collect(self) -> None:
        """Delete the blobs whose holds have all ended. Just after an outage, a hold that only expired still counts."""
        if self._blobs.is_frozen:
            return
        at = self._database.now() if self._database.steady_for(LEASE_SECONDS) else RELEASED
        with self._database.read() as connection:
            ended = connection.execute(select(holds).where(holds.c.expires_at <= at)).all()
        self.may_have_unfinished |= any(row.owner.startswith(TASK) and row.expires_at != RELEASED for row in ended)
        # What cannot be deleted now waits for a later sweep. The order is random, so it does not block the rest.
        candidates = list({(row.namespace, row.digest) for row in ended})
        with contextlib.suppress(Outage):
            for namespace, digest in random.sample(candidates, len(candidates)):
                self._collect(namespace, digest, at)

    def abort_unfinished(self, *, always: bool = False) -> None:
        """Abort abandoned uploads to the store: `always`, or only after a put has failed or a process has died."""
        if always or self.may_have_unfinished:
            self.may_have_unfinished = not self._blobs.abort_unfinished(self._is_being_written)

    def _collect(self, namespace: str, digest: str, at: float) -> None:
        blob = {"namespace": namespace, "digest": digest}
        forget = delete(holds).filter_by(**blob).where(~in_force(at))
        with contextlib.ExitStack() as lock:
            if not lock.enter_context(self._locks.attempt(f"blob:{namespace}:{digest}")):
                return
            with self._database.write() as connection:
                if _has_hold(connection, blob, in_force(at)) or not _has_hold(connection, blob, ~in_force(at)):
                    connection.execute(forget)
                    return
                connection.execute(delete(blobs).filter_by(**blob))
            try:
                self._blobs.delete(namespace, digest)
            except GivenUp as error:  # it may yet arrive, so nobody may put this blob meanwhile
                kept = lock.pop_all()
                error.outcome.add_done_callback(lambda _: kept.close())
                raise
            with self._database.write() as connection:
                connection.execute(forget)

    def _is_being_written(self, namespace: str, digest: str) -> bool:
        by_live_task = holds.c.owner.startswith(TASK) & in_force(self._database.now())
        with self._database.read() as connection:
            return _has_hold(connection, {"namespace": namespace, "digest": digest}, by_live_task)


def _has_hold(connection: Connection, blob: dict[str, str], condition: ColumnElement[bool]) -> bool:
    return connection.scalar(select(holds.c.owner).filter_by(**blob).where(condition).limit(1)) is not None
