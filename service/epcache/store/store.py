"""The index, the blobs, and this machine's scratch space."""

import contextlib
import secrets
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from epcache.config.settings import Settings
from epcache.domain.errors import Outage
from epcache.store.binding import Binding, ForeignStore
from epcache.store.blobs import disk_space
from epcache.store.blobs.blob_store import Blobs, DiskBlobs
from epcache.store.collector import Collector
from epcache.store.index import holds, schema
from epcache.store.index.database import Database, postgres_url, sqlite_url
from epcache.store.index.locks import LEASE_SECONDS, Claims, FileLocks, Heartbeat, Locks
from epcache_base.problems import Problem


def make_data_dir(folder: Path) -> Locks:
    """Create the data folder if need be, and return its locks."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return FileLocks(folder / "locks")


def open_database(settings: Settings) -> Database:
    """Return the index that the settings name, migrated to this release's format."""
    if settings.database_url:
        return Database(postgres_url(settings.database_url.get_secret_value()))
    with make_data_dir(settings.data_dir).hold("migration"):
        return Database(sqlite_url(settings.data_dir / "index.sqlite"))


def open_blobs(settings: Settings, database: Database | None, *, adopt: bool = False) -> Blobs:
    """Return the object store that the settings name, or else the data folder's.

    Raises `invalid_settings` if it is another index's than `database`, unless that is to `adopt` it.
    """
    if not settings.store_url:
        make_data_dir(settings.data_dir)
        return DiskBlobs(settings.data_dir / "blobs")
    from epcache.store.blobs.object_store import ObjectBlobs

    blobs = ObjectBlobs(
        settings.store_url,
        instance_credentials=settings.instance_credentials,
        public_endpoint=settings.public_store_endpoint,
    )
    if database:
        binding = Binding(database, blobs)
        blobs.require_owner = binding.require
        if adopt:
            binding.adopt()
        try:
            binding.require(afresh=True)
        except ForeignStore as foreign:
            raise Problem("invalid_settings", foreign.detail) from None
        except Outage:
            pass  # it is asked again before its first use
    return blobs


class Store:
    def __init__(self, settings: Settings, *, adopt: bool = False) -> None:
        """With `adopt`, the object store becomes this index's, whoever had it."""
        self.local_locks = make_data_dir(settings.data_dir)
        self._scratch = settings.data_dir / "scratch"
        self._scratch.mkdir(exist_ok=True)
        self.database = open_database(settings)
        try:
            self.blobs = open_blobs(settings, self.database, adopt=adopt)
        except BaseException:
            self.database.close()
            raise
        self.heartbeat = Heartbeat(self.database)
        self.locks = Claims(self.database, self.heartbeat) if self.database.is_shared else self.local_locks
        self.collector = Collector(self.database, self.blobs, self.locks)
        self.verified: set[object] = set()
        """What this process has hashed and found right, with the stamps that it had then."""

    @contextlib.contextmanager
    def task(self) -> Iterator[str]:
        """Yield a name under which to hold blobs until the block ends or the process dies."""
        name = secrets.token_hex(12)
        try:
            yield name
        finally:
            if self.heartbeat.drop(name):
                # If this fails, the holds lapse.
                with contextlib.suppress(Outage, OSError):
                    self._end_holds(name, holds.RELEASED)
                    self.collector.collect()

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yield a new folder, whose name also holds blobs as `task` does. `sweep` removes a dead process's."""
        with self.task() as name, self.local_locks.hold(holds.TASK + name):
            (folder := self._scratch / name).mkdir()
            try:
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)
                disk_space.release(folder)

    def hold(self, namespace: str, task: str, digests: Collection[str]) -> None:
        """Keep blobs from deletion until `task` ends. Do this before putting a blob or looking for it."""
        # Twice a worker's lease, since a hold that lapses by mistake loses bytes.
        mine = schema.holds.update().filter_by(owner=holds.TASK + task).where(schema.holds.c.expires_at > 0)
        self.heartbeat.keep(task, lambda each, until: each.execute(mine.values(expires_at=until + LEASE_SECONDS)))
        with self.database.write() as connection:
            holds.hold(connection, namespace, holds.TASK + task, digests, self.database.now() + 2 * LEASE_SECONDS)
        self.collector.wait_for(namespace, digests)

    def sweep(self) -> None:
        """Remove what dead processes left, and uploads that nobody came back for."""
        for folder in self._scratch.iterdir():
            with self.local_locks.attempt(holds.TASK + folder.name) as abandoned:
                if abandoned and folder.exists():
                    shutil.rmtree(folder, ignore_errors=True)
                    self._end_holds(folder.name, self.database.now())
        self.collector.collect()
        self.collector.abort_unfinished()

    def close(self) -> None:
        """Stop the heartbeat and close the index."""
        self.heartbeat.close()
        self.database.close()

    def _end_holds(self, task: str, at: float) -> None:
        with self.database.write() as connection:
            connection.execute(schema.holds.update().filter_by(owner=holds.TASK + task).values(expires_at=at))
