"""The blobs of one namespace: whether each still is what its digest says, and what its row knows of its content."""

import contextlib
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from pathlib import Path

from sqlalchemy import delete, insert, select, update

from epcache.domain.bundle_layout import Outline
from epcache.domain.errors import Outage
from epcache.store.blobs.blob_store import Stat
from epcache.store.index import holds, revision
from epcache.store.index.database import Database
from epcache.store.index.schema import blobs
from epcache.store.store import Store
from epcache_base.files import sha256_of_chunks, write_chunks
from epcache_client.protocol.chunks import Chunk, decode_index, encode_index

_MISSING, _CHANGED = "is missing", "no longer has its digest"
_MAX_REMEMBERED = 50_000


class StoredFiles:
    def __init__(self, store: Store, namespace: str) -> None:
        self._store = store
        self._namespace = namespace
        self.found_intact: dict[str, Stat] = {}
        """The blobs in which `find_damage` found none, as they were then."""

    @property
    def are_linked(self) -> bool:
        """Whether `fetch` takes no room on the disk."""
        return self._store.blobs.is_local

    def put(self, task: str, files: Mapping[str, Path], *, replace: bool = False) -> None:
        """Take `files` over, by digest. They go when `task` ends, unless something else holds them by then."""
        self._store.hold(self._namespace, task, list(files))
        for digest, file in files.items():
            if not replace and self.find_damage(digest) is None:
                continue
            try:
                if file.exists():  # or an earlier try has taken it over
                    self._store.blobs.put(self._namespace, digest, file)
            except Outage:
                self._store.collector.may_have_unfinished = True
                raise
            stat = self._store.blobs.stat(self._namespace, digest)
            if stat is None:
                raise Outage("A blob that was just stored")
            row = {"namespace": self._namespace, "digest": digest}
            with self._store.database.write() as connection:
                connection.execute(delete(blobs).filter_by(**row))
                connection.execute(insert(blobs), {**row, **stat._asdict()})
            self.remember((digest, stat))

    def put_upload(self, task: str, digest: str, file: Path, owner: str = holds.UPLOAD) -> None:
        """Store a file that a build will name later."""
        self.put(task, {digest: file})
        self.hold_for(owner, digest, holds.UPLOAD_SECONDS)

    def release_uploads(self, digests: Iterable[str], owner: str = holds.UPLOAD) -> None:
        """End the holds that keep these uploads for a later build."""
        with self._store.database.write() as connection:
            holds.release(connection, self._namespace, owner, digests)

    def hold_for(self, owner: str, digest: str, seconds: float) -> None:
        """Hold a blob for at least `seconds` from now."""
        with self._store.database.write() as connection:
            holds.prolong(connection, self._namespace, owner, [digest], self._store.database.now() + seconds)

    def size(self, digest: str) -> int | None:
        """Return the blob's size according to the index, or None if it is not there."""
        recorded = self._recorded(digest)
        return recorded[0] if recorded else None

    def find_damage(self, digest: str, *, rehash: bool = False, mark: bool = True) -> str | None:
        """Return what is wrong with the blob, or None. It is hashed with `rehash`, or if its stamp has changed.

        With `mark`, a blob found wrong counts as wrong until it is put again.
        """
        recorded = self._recorded(digest)
        if recorded is None:
            return _MISSING
        damage = self._compare(digest, *recorded, rehash=rehash, mark=mark)
        if damage and mark and not self.remembers(announced := ("damaged", digest, recorded)):
            with contextlib.suppress(OSError), self._store.database.write(durable=False) as connection:
                revision.advance(connection)  # so that no server repeats a hit on it
            self.remember(announced)
        return damage

    def _compare(self, digest: str, size: int, stamp: str | None, *, rehash: bool, mark: bool) -> str | None:
        stat = self._store.blobs.stat(self._namespace, digest)
        if stat is None:
            return _MISSING
        if stat.size != size:
            return f"has {stat.size:,} bytes instead of {size:,}"
        if stamp is None:
            return _CHANGED
        if stat.stamp == stamp and not rehash:
            self.found_intact[digest] = stat
            return None
        try:
            with contextlib.closing(self._store.blobs.open(self._namespace, digest)) as reader:
                intact = sha256_of_chunks(reader.chunks(0, size)) == digest
        except (FileNotFoundError, EOFError):
            return _MISSING
        if mark and not (intact and stat.stamp == stamp):
            with self._store.database.write() as connection:
                # Unless it has been put again meanwhile.
                row = blobs.update().filter_by(namespace=self._namespace, digest=digest, stamp=stamp)
                connection.execute(row.values(stamp=stat.stamp if intact else None))
        if intact:
            self.found_intact[digest] = stat
            self.remember((digest, stat))
        return None if intact else _CHANGED

    def fetch(self, digest: str, file: Path) -> bool:
        """Make a held blob readable as the new `file`, which must not be changed. False if it is missing or wrong."""
        try:
            with contextlib.closing(self._store.blobs.open(self._namespace, digest)) as reader:
                if self._store.blobs.link(self._namespace, digest, file):
                    return self.find_damage(digest, rehash=not self.remembers((digest, reader.stat))) is None
                if write_chunks(file, reader.chunks(0, reader.stat.size)) == digest:
                    return True
        except FileNotFoundError:
            return False
        self.find_damage(digest, rehash=True)
        return False

    def remember(self, verified: Hashable) -> None:
        """Record that this process has verified something, so that it need not hash it again."""
        if len(self._store.verified) > _MAX_REMEMBERED:
            self._store.verified.clear()
        self._store.verified.add((self._namespace, verified))

    def remembers(self, verified: Hashable) -> bool:
        """Return whether this process has verified it."""
        return (self._namespace, verified) in self._store.verified

    def _recorded(self, digest: str) -> tuple[int, str | None] | None:
        query = "SELECT size, stamp FROM blobs WHERE namespace = :namespace AND digest = :digest"
        row = self._store.database.row(query, namespace=self._namespace, digest=digest)
        return (row[0], row[1]) if row else None


class ChunkIndexes:
    """Each is in its blob's row, and so goes with the blob."""

    def __init__(self, database: Database, namespace: str) -> None:
        self._database = database
        self._namespace = namespace

    def get(self, digest: str) -> Sequence[Chunk] | None:
        """Return a blob's chunks; None if it has no index, or one that cannot be read."""
        query = select(blobs.c.size, blobs.c.chunks).filter_by(namespace=self._namespace, digest=digest)
        with self._database.read() as connection:
            row = connection.execute(query).first()
        with contextlib.suppress(ValueError):
            return decode_index(row.chunks, row.size) if row and row.chunks else None
        return None

    def put(self, digest: str, stamp: str, chunks: Sequence[Chunk]) -> None:
        """Store the chunks of a blob that was read when it had `stamp`, unless it has been written since."""
        row = update(blobs).filter_by(namespace=self._namespace, digest=digest, stamp=stamp)
        index = encode_index(chunks)
        # It can be made again, so neither a full disk nor a power cut matters.
        with contextlib.suppress(OSError), self._database.write(durable=False) as connection:
            connection.execute(row.values(chunks=index))


class Outlines:
    """The outlines of stored models. Each lasts as long as its model's blob, so that a hit reads no model."""

    def __init__(self, database: Database, namespace: str) -> None:
        self._database = database
        self._namespace = namespace

    def get(self, digests: Collection[str]) -> dict[str, Outline]:
        """Return those that are known, by the model's digest."""
        query = select(blobs.c.digest, blobs.c.outline).filter_by(namespace=self._namespace)
        with self._database.read() as connection:
            rows = connection.execute(query.where(blobs.c.digest.in_(digests), blobs.c.outline.is_not(None)))
            return {digest: Outline.model_validate_json(outline) for digest, outline in rows}

    def put(self, outlines: Mapping[str, Outline]) -> None:
        """Store outlines by their models' digests."""
        with self._database.write() as connection:
            for digest, outline in outlines.items():
                row = update(blobs).filter_by(namespace=self._namespace, digest=digest)
                connection.execute(row.values(outline=outline.model_dump_json()))
