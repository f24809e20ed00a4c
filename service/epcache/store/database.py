"""Open the index, and bring it up to this release's format."""

import contextlib
import errno
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, create_engine
from sqlalchemy.exc import OperationalError

from epcache.problems import Problem

_BUSY_SECONDS = 60


class Database:
    def __init__(self, file: Path) -> None:
        url = URL.create("sqlite", database=str(file))
        self._engine = create_engine(url, connect_args={"timeout": _BUSY_SECONDS, "isolation_level": None})
        with self.read() as connection:
            connection.exec_driver_sql("PRAGMA journal_mode=WAL")
        config = Config()
        config.set_main_option("script_location", "epcache.store:migrations")
        try:
            with self.write() as config.attributes["connection"]:
                command.upgrade(config, "head")
        except CommandError as error:
            self.close()
            raise Problem("newer_store", f"A newer epcache wrote {file} ({error}). Upgrade this one.") from None

    def read(self) -> Connection:
        return self._engine.connect()

    @contextlib.contextmanager
    def write(self) -> Iterator[Connection]:
        """A transaction that excludes every other writer from its start."""
        try:
            with self._engine.begin() as connection:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
                yield connection
        except OperationalError as error:
            if getattr(error.orig, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
                raise OSError(errno.ENOSPC, "the index cannot grow") from error
            raise

    def close(self) -> None:
        self._engine.dispose()
