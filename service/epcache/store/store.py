"""One data folder: its index, its blobs and its scratch space."""

import contextlib
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from sqlalchemy import select

from epcache.store import holds, schema
from epcache.store.blobs import Blobs, DiskBlobs
from epcache.store.database import Database
from epcache.store.locks import Locks

DEFAULT_NAMESPACE = "default"
_SCRATCH = "scratch:"


def make_data_dir(folder: Path) -> Locks:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return Locks(folder / "locks")


class Store:
    def __init__(self, folder: Path) -> None:
        self.locks = make_data_dir(folder)
        with self.locks.hold("migration"):
            self.database = Database(folder / "index.sqlite")
        self.blobs: Blobs = DiskBlobs(folder / "blobs")
        self._scratch = folder / "scratch"
        self._scratch.mkdir(exist_ok=True)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder for one task. It is removed afterwards or, if the process dies, by the next `sweep`."""
        folder = self._scratch / secrets.token_hex(12)
        with self.locks.hold(_SCRATCH + folder.name):
            folder.mkdir()
            try:
                yield folder
            finally:
                self._clear(folder.name)

    def hold_for_now(self, namespace: str, scratch: Path, digests: Iterable[str]) -> None:
        """Keep blobs for as long as `scratch` lives."""
        with self.database.write() as connection:
            holds.hold(connection, namespace, _SCRATCH + scratch.name, digests)

    def put(self, namespace: str, scratch: Path, files: Mapping[str, Path]) -> None:
        """Move `files`, by digest, into the store. They go with `scratch` unless something else holds them."""
        self.hold_for_now(namespace, scratch, files)
        for digest, file in files.items():
            self.blobs.put(namespace, digest, file)

    def put_upload(self, namespace: str, scratch: Path, digest: str, file: Path) -> None:
        """Store a file that a build will name later."""
        self.put(namespace, scratch, {digest: file})
        with self.database.write() as connection:
            holds.hold(connection, namespace, holds.UPLOAD, [digest], expires=True)

    def collect(self) -> None:
        holds.collect(self.database, self.blobs)

    def sweep(self) -> None:
        """Remove what dead processes left, and uploads that nobody came back for."""
        owner = schema.holds.c.owner
        with self.database.read() as connection:
            owners = connection.scalars(select(owner).where(owner.between(_SCRATCH, _SCRATCH + "~"))).all()
        names = {path.name for path in self._scratch.iterdir()} | {each.removeprefix(_SCRATCH) for each in owners}
        for name in names:
            with self.locks.attempt(_SCRATCH + name) as abandoned:
                if abandoned:
                    self._clear(name)
        self.collect()

    def close(self) -> None:
        self.database.close()

    def _clear(self, name: str) -> None:
        shutil.rmtree(self._scratch / name, ignore_errors=True)
        owned = schema.holds.c.owner == _SCRATCH + name
        with self.database.read() as connection:
            if not connection.scalar(select(schema.holds.c.digest).where(owned).limit(1)):
                return
        with self.database.write() as connection:
            holds.expire(connection, owned)
        self.collect()
