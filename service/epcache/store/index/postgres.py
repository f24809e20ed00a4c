"""Connections to PostgreSQL. They keep no state in the session, so they work through PgBouncer's transaction mode."""

import contextlib
import select
import time
from collections.abc import Callable
from typing import Any, TypeVar

import psycopg
from psycopg.abc import PQGen
from psycopg.waiting import Ready
from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, event, exc

from epcache.store.watchdog import PROBE_SECONDS, Watchdog

_UNPREPARED: dict[str, Any] = {"prepare_threshold": None}
"""A prepared statement belongs to a session, and a pooler gives each transaction another."""
_STATEMENT_SECONDS = 300
"""For one connection that hangs while the server answers on others."""

_Result = TypeVar("_Result")


class Postgres:
    """The engines of one process. None connects before it is used."""

    def __init__(self, url: URL) -> None:
        self.engine = _engine(url, pool_size=8, max_overflow=0, pool_timeout=15)
        """Its calls fail while the server is frozen."""
        self.reading_engine = self.engine.execution_options(isolation_level="AUTOCOMMIT")
        """The same connections. Each statement sees the latest commits anyway, so a transaction only costs time."""
        self.migration_engine = _engine(url, poolclass=NullPool)
        """It has no time limit. Processes that wait for a migration may leave a pooler no connection for a probe."""
        self.queue_engine = _engine(url, pool_size=4, max_overflow=0, pool_pre_ping=True)
        """For DBOS's own threads. No request waits for those, so they sit a freeze out."""
        self._arguments: dict[str, Any] = {**self.engine.dialect.create_connect_args(url)[1], **_UNPREPARED}
        self._watchdog = Watchdog("The database", self._probe)
        event.listen(self.engine, "do_connect", self._connect)
        event.listen(self.engine, "checkout", _refuse_if_closed)
        event.listen(self.queue_engine, "begin", _limit_idling)

    def close(self) -> None:
        """Close every connection."""
        self._watchdog.close()
        self.engine.dispose()
        self.queue_engine.dispose()

    def _connect(self, *_: object) -> "_WatchedConnection":
        if self._watchdog.is_frozen:
            raise psycopg.OperationalError("the server does not answer")
        started = time.monotonic()
        try:
            connection = _WatchedConnection.connect(**self._arguments)
        except psycopg.errors.ConnectionTimeout:
            self._watchdog.note_timeout(started)
            raise
        connection.on_answer, connection.must_give_up = self._watchdog.note_answer, self._must_give_up
        return connection

    def _must_give_up(self, since: float) -> bool:
        self._watchdog.note_waiting(since)
        return self._watchdog.is_frozen or time.monotonic() - since > _STATEMENT_SECONDS

    def _probe(self) -> None:
        arguments: dict[str, Any] = self._arguments | {"autocommit": True, "connect_timeout": PROBE_SECONDS}
        with contextlib.closing(_WatchedConnection.connect(**arguments)) as connection:
            connection.execute("SELECT 1")  # a pooler lets a client in without asking the server


class _WatchedConnection(psycopg.Connection[Any]):
    """The kernel answers for a frozen server, so no option of TCP's notices it, and libpq has no limit for a reply."""

    on_answer: Callable[[], None] = staticmethod(lambda: None)
    must_give_up: Callable[[float], bool] = staticmethod(lambda since: time.monotonic() - since > PROBE_SECONDS)

    def wait(self, gen: PQGen[_Result], *arguments: Any, **keywords: Any) -> _Result:
        """Run an exchange with the server. If it is given up, close the connection, so that the pool drops it."""
        try:
            return super().wait(self._watched(gen), *arguments, **keywords)
        except TimeoutError:
            self.close()
            raise psycopg.OperationalError("the server does not answer") from None

    def _watched(self, exchange: PQGen[_Result]) -> PQGen[_Result]:
        since = time.monotonic()
        try:
            awaited = next(exchange)
            while True:
                ready = yield awaited  # psycopg comes back ten times a second, also when nothing is ready
                if ready & Ready.R:
                    self.on_answer()
                elif not ready and self.must_give_up(since):
                    raise TimeoutError
                awaited = exchange.send(ready)
        except StopIteration as end:
            result: _Result = end.value
            return result


def _engine(url: URL, **pooling: Any) -> Engine:
    return create_engine(url, connect_args=_UNPREPARED, **pooling)


def _refuse_if_closed(connection: psycopg.Connection[Any], *_: object) -> None:
    """Have the pool replace a connection that has ended. Only such a one is readable while idle."""
    readable = select.poll()
    readable.register(connection.fileno(), select.POLLIN)
    if readable.poll(0):
        raise exc.DisconnectionError


def _limit_idling(connection: Connection) -> None:
    """Have a stalled worker lose its row locks. DBOS would set this for the whole session."""
    if connection.get_execution_options().get("isolation_level") != "AUTOCOMMIT":
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '60s'")
