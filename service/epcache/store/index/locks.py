"""Named locks, and leases: rows that last only while their process renews them, so that a dead one's lapse."""

import abc
import contextlib
import fcntl
import hashlib
import os
import secrets
import struct
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from sqlalchemy import Connection, delete, insert, select

from epcache.domain.errors import Outage
from epcache.store.index.database import Database
from epcache.store.index.schema import claims

_RETRY_SECONDS = 0.2
LEASE_SECONDS = 15
_BEAT_SECONDS = 3

Renewal = Callable[[Connection, float], object]
"""Makes its rows last until the given time."""


class Locks(abc.ABC):
    """Take them in this order: a scratch folder's, a key's, a blob's, then the database's."""

    @abc.abstractmethod
    def attempt(self, name: str) -> contextlib.AbstractContextManager[bool]:
        """Try to take the lock for a block, without waiting. The block gets whether it was taken."""

    @contextlib.contextmanager
    def hold(self, name: str, while_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Wait for the lock, and hold it for the block. `while_waiting` is called between attempts, and may raise."""
        while True:
            with self.attempt(name) as held:
                if held:
                    yield
                    return
            while_waiting()
            time.sleep(_RETRY_SECONDS)


class FileLocks(Locks):
    """Each name is one byte of one file, so a lock leaves nothing behind, and ends with its process."""

    def __init__(self, file: Path) -> None:
        self._file = file

    @contextlib.contextmanager
    def attempt(self, name: str) -> Iterator[bool]:
        """Try to lock the byte that the name hashes to."""
        offset = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
        descriptor = os.open(self._file, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            try:
                fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, offset, 1, 0))
                held = True
            except BlockingIOError:
                held = False
            yield held
        finally:
            os.close(descriptor)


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
