"""The chunk indexes of stored blobs. Each is in its blob's row, so it goes with the blob, whichever release deletes."""

import contextlib
from collections.abc import Sequence

from sqlalchemy import select, update

from epcache.store.index.database import Database
from epcache.store.index.schema import blobs
from epcache_client.protocol.chunks import Chunk, decode_index, encode_index


class ChunkIndexes:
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
