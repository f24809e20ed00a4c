"""Open the index, on SQLite or PostgreSQL, and bring it up to this release's format."""

import contextlib
import errno
import functools
import logging
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sqlalchemy import (
    URL,
    Connection,
    Engine,
    Table,
    TextClause,
    bindparam,
    create_engine,
    exc,
    func,
    inspect,
    make_url,
    select,
    text,
)

from epcache.domain.errors import Outage
from epcache.store.index import revision
from epcache.store.index.schema import FORMAT, OLDEST_READER, store_format, workers
from epcache_base.problems import Problem

_BUSY_SECONDS = 60
_LONGEST_LEASE_SECONDS = 60
_LEASE_POLL_SECONDS = 0.25
# One lock for all writers, as SQLite has, so that one line of reasoning holds on both. Writes are few and short.
_BEGIN_POSTGRES = (
    "SELECT set_config('idle_in_transaction_session_timeout', '10s', true), pg_advisory_xact_lock(28552596524132453),"
    " extract(epoch FROM clock_timestamp())"
)
_SET_ALEMBIC_VERSION = text("UPDATE alembic_version SET version_num = :format")
_POSTGRES_TIMEOUTS = {"connect_timeout": "5", "tcp_user_timeout": "10000", "keepalives_idle": "5"}

logger = logging.getLogger("epcache")


class IndexFullError(OSError):
    """The database's disk is full."""


def sqlite_url(file: Path) -> URL:
    """Return the address of an index in `file`."""
    return URL.create("sqlite", database=str(file))


def postgres_url(address: str) -> URL:
    """Return the `database_url` setting with the driver and time limits. Raises `invalid_settings`."""
    with contextlib.suppress(exc.ArgumentError, ValueError):
        if (url := make_url(address)).get_backend_name() in ("postgres", "postgresql") and url.database:
            if "@" in f"{url.host}{url.database}":
                raise Problem("invalid_settings", "In the database_url, write an @ in the password as %40.")
            return url.set(drivername="postgresql+psycopg", query=_POSTGRES_TIMEOUTS | dict(url.query))
    raise Problem("invalid_settings", "The database_url is postgresql://USER:PASSWORD@HOST:PORT/DATABASE.")


class Database:
    def __init__(self, url: URL) -> None:
        self.is_shared = url.get_backend_name() != "sqlite"
        self._postgres = None
        if self.is_shared:
            from epcache.store.index.postgres import (
                Postgres,  # here, so that a command on SQLite does not import psycopg
            )

            self._postgres = Postgres(url)
        self.engine = self._postgres.engine if self._postgres else _sqlite_engine(url)
        self._reading_engine = self._postgres.reading_engine if self._postgres else self.engine
        self.queue_engine = self._postgres.queue_engine if self._postgres else None
        """For a worker's DBOS. On SQLite, that makes its own."""
        self._clock_offset = 0.0
        self._direct: sqlite3.Connection | None = None
        self._reading_directly = threading.Lock()
        # A new process cannot know whether an outage has just ended.
        self._failed_at = time.monotonic() if self.is_shared else float("-inf")
        try:
            self._migrate()
            revision.follow_changes(self.engine)
            if self.is_shared:
                with self.write():  # sets the clock
                    pass
            else:
                self._direct = sqlite3.connect(str(url.database), 0, isolation_level=None, check_same_thread=False)
        except exc.ProgrammingError as error:
            self.close()
            cause = str(error.orig).partition("\n")[0]
            raise Problem("invalid_settings", f"The database cannot be used: {cause}.") from None
        except BaseException:
            self.close()
            raise

    def now(self) -> float:
        """Return the database's time, on which machines with different clocks agree."""
        return time.time() + self._clock_offset

    def steady_for(self, seconds: float) -> bool:
        """Return whether the last outage is that long ago. Until then, a lease may have lapsed by nobody's fault."""
        return time.monotonic() - self._failed_at > seconds

    @contextlib.contextmanager
    def read(self) -> Iterator[Connection]:
        """Yield a connection for reading."""
        with self.reaching(), self._reading_engine.connect() as connection:
            yield connection

    def row(self, query: str, **values: object) -> Sequence[Any] | None:
        """Return the first row of a query. It is for a hit, where SQLAlchemy would take ten times SQLite's time."""
        if self._direct:
            # After an error, the way below says what it means.
            with self._reading_directly, contextlib.suppress(sqlite3.Error):
                return next(iter(self._direct.execute(query, values).fetchall()), None)
        with self.read() as connection:
            return connection.execute(text(query), values).first()

    def revision(self) -> float:
        """Return a number that differs after each change that can alter a hit."""
        row = self.row(revision.QUERY)
        return float(row[0]) if row else 0

    def write(self, *, durable: bool = True) -> contextlib.AbstractContextManager[Connection]:
        """Return a transaction that excludes every other writer from its start.

        One that is not `durable` does not wait for SQLite's disk, and a power cut may lose it.
        """
        return self._write(self.engine, durable=durable)

    @contextlib.contextmanager
    def _write(self, engine: Engine, *, durable: bool) -> Iterator[Connection]:
        with self.reaching(), engine.begin() as connection:
            if self.is_shared:
                self._clock_offset = float(connection.exec_driver_sql(_BEGIN_POSTGRES).one()[2]) - time.time()
            else:
                connection.exec_driver_sql("PRAGMA synchronous=FULL" if durable else "PRAGMA synchronous=NORMAL")
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def close(self) -> None:
        """Close every connection."""
        if self._direct:
            with self._reading_directly:
                self._direct.close()
        if self._postgres:
            self._postgres.close()
        else:
            self.engine.dispose()

    def _migrate(self) -> None:
        """Bring the index up to `FORMAT`. Raises `invalid_settings` while a worker runs that could not use it then."""
        with self.read() as connection:
            if not self.is_shared:
                connection.exec_driver_sql("PRAGMA journal_mode=WAL")
            if _stored_format(connection) >= FORMAT:
                return
        engine = self._postgres.migration_engine if self._postgres else self.engine
        first_lease = None
        while True:
            with self._write(engine, durable=True) as connection:
                if (stored := _stored_format(connection)) >= FORMAT:  # another process was quicker
                    return
                lease = _last_lease(connection, self.now()) if 0 < stored < OLDEST_READER else None
                if lease is None:
                    _upgrade(connection, stored)
                    return
            # Only a renewal tells a live worker from one that has just been killed.
            if lease > (first_lease := first_lease or lease):
                raise Problem(
                    "invalid_settings",
                    f"An earlier epcache is at work on the index, and could not use store format {FORMAT}. Stop all "
                    "its servers and workers, and start this one again. Their jobs are kept.",
                )
            time.sleep(_LEASE_POLL_SECONDS)

    @contextlib.contextmanager
    def reaching(self) -> Iterator[None]:
        """Raise a failure of the database in the block as `Outage`, or as `IndexFullError` if its disk is full."""
        try:
            yield
        except (exc.OperationalError, exc.InterfaceError, exc.InternalError, exc.TimeoutError) as error:
            self._failed_at = time.monotonic()
            cause = getattr(error, "orig", error)
            if (
                getattr(cause, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
                or getattr(cause, "sqlstate", "") == "53100"
            ):
                raise IndexFullError(errno.ENOSPC, "the index cannot grow") from None
            logger.warning("The database failed: %s", str(cause).partition("\n")[0])
            raise Outage("The database") from None
        except exc.DatabaseError as error:
            if getattr(error.orig, "sqlite_errorcode", None) not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise
            raise Problem("unavailable", "index.sqlite is damaged. Restore it, or use a new data folder.") from None


def upsert(connection: Connection, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
    """Insert whole rows, each in place of any that has its primary key."""
    connection.execute(_upsert_of(table), rows)


@functools.cache
def _upsert_of(table: Table) -> TextClause:
    """Return it as text, which both databases take. SQLAlchemy would compile its own form anew for each call."""
    names, key = table.columns.keys(), table.primary_key.columns.keys()
    changes = ", ".join(f"{name} = excluded.{name}" for name in names if name not in key)
    values = ", ".join(f":{name}" for name in names)
    statement = f"INSERT INTO {table.name} ({', '.join(names)}) VALUES ({values})"
    typed = (bindparam(column.name, type_=column.type) for column in table.columns)
    return text(f"{statement} ON CONFLICT ({', '.join(key)}) DO UPDATE SET {changes}").bindparams(*typed)


def _stored_format(connection: Connection) -> int:
    """Return 0 for an empty database. Raises `newer_store` for a later format that this release cannot work on."""
    tables = inspect(connection).get_table_names()
    if "alembic_version" not in tables:
        return 0
    oldest_reader = int(connection.scalar(text("SELECT version_num FROM alembic_version")) or 0)
    if oldest_reader > FORMAT:
        detail = f"A newer epcache wrote the index, which now needs store format {oldest_reader}. Upgrade this one."
        raise Problem("newer_store", detail)
    return int(connection.execute(store_format.select()).scalar_one()) if "store_format" in tables else oldest_reader


def _last_lease(connection: Connection, now: float) -> float | None:
    """Return when the last worker's lease lapses; None if all have. A distant one is from a clock that was wrong."""
    in_force = workers.c.expires_at.between(now, now + _LONGEST_LEASE_SECONDS)
    lease: float | None = connection.scalar(select(func.max(workers.c.expires_at)).where(in_force))
    return lease


def _upgrade(connection: Connection, stored: int) -> None:
    # Here, since most starts need no migration, and every command would pay for the import.
    from alembic import command
    from alembic.config import Config

    config = Config()
    config.set_main_option("script_location", "epcache.store.index:migrations")
    config.attributes.update(connection=connection, stored_format=stored)
    if stored:
        connection.execute(_SET_ALEMBIC_VERSION, {"format": str(stored)})
    command.upgrade(config, str(FORMAT))
    connection.execute(_SET_ALEMBIC_VERSION, {"format": str(OLDEST_READER)})
    connection.execute(store_format.delete())
    connection.execute(store_format.insert(), {"format": FORMAT})


def _sqlite_engine(url: URL) -> Engine:
    return create_engine(url, max_overflow=-1, connect_args={"timeout": _BUSY_SECONDS, "isolation_level": None})
