"""Rows that last only while their process renews them, so that whatever a dead process had lapses by itself."""

import contextlib
import secrets
import threading
from collections.abc import Callable, Iterator

from sqlalchemy import Connection, delete, insert, select

from epcache.domain.errors import Outage
from epcache.store.index.database import Database
from epcache.store.index.locks import Locks
from epcache.store.index.schema import claims

LEASE_SECONDS = 15
_BEAT_SECONDS = 3

Renewal = Callable[[Connection, float], object]
"""Makes its rows last until the given time."""


class Heartbeat:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._renewals: dict[str, Renewal] = {}
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def keep(self, name: str, renewal: Renewal) -> None:
        """Call `renewal` every few seconds, until `name` is dropped."""
        self._renewals[name] = renewal

    def drop(self, name: str) -> bool:
        """Stop renewing `name`, and return whether it was being renewed."""
        return self._renewals.pop(name, None) is not None

    def close(self) -> None:
        """Stop all renewals, and wait for the thread to end."""
        self._closed.set()
        self._thread.join()

    def _beat(self) -> None:
        while not self._closed.wait(_BEAT_SECONDS):
            if self._renewals:
                with contextlib.suppress(Outage, OSError), self._database.write() as connection:
                    for renew in list(self._renewals.values()):
                        renew(connection, self._database.now() + LEASE_SECONDS)


class Claims(Locks):
    """Named locks between machines. One can lapse under a stalled owner, so they save work and promise nothing."""

    def __init__(self, database: Database, heartbeat: Heartbeat) -> None:
        self._database = database
        self._heartbeat = heartbeat

    @contextlib.contextmanager
    def attempt(self, name: str) -> Iterator[bool]:
        """Try to insert the lock's row, and renew it until the block ends."""
        row = {"name": name, "owner": secrets.token_hex(12)}
        with self._database.write() as connection:
            connection.execute(delete(claims).where(claims.c.expires_at < self._database.now()))
            free = not connection.scalar(select(claims.c.owner).filter_by(name=name))
            if free:
                connection.execute(insert(claims), {**row, "expires_at": self._database.now() + LEASE_SECONDS})
        if not free:
            yield False
            return
        own_row = claims.update().filter_by(**row)
        self._heartbeat.keep(row["owner"], lambda each, until: each.execute(own_row.values(expires_at=until)))
        try:
            yield True
        finally:
            self._heartbeat.drop(row["owner"])
            with contextlib.suppress(Outage), self._database.write() as connection:
                connection.execute(delete(claims).filter_by(**row))
