"""Make files' samples and indexes when a client first asks, so that no compile waits for them."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from epcache.domain.chunking import chunks_in, marker_for, sample_of, splice_chunks, stretches_of
from epcache.domain.downloads import StoredPiece
from epcache.store.namespace.cache import Cache, damaged
from epcache.store.namespace.reader import RangeReader, open_ranges
from epcache.store.namespace.stored_files import ChunkIndexes
from epcache_base.problems import Problem
from epcache_client.protocol.chunks import Chunk, encode_index, encode_sample

_THREADS = 2
_KEPT_BYTES = 16 << 20
_MIN_INDEXED_BYTES = 64 << 10
"""A blob of which a file has less is not worth an index."""

_Key = tuple[str, str, str]
"""The kind of description, the namespace, and the file's digest."""


class Describer:
    """Requests for one description share its work, and wait without a thread. Recent ones are kept in memory.

    The caller must have found the file in the namespace, since one that is kept may outlive it.
    """

    def __init__(self, stopping: threading.Event) -> None:
        self._stopping = stopping
        # Apart, so that nothing quick waits behind the indexing of a large file.
        self._quick = ThreadPoolExecutor(4 * _THREADS, "describing")
        self._indexing = ThreadPoolExecutor(_THREADS, "indexing")
        self._lock = threading.Lock()
        self._running: dict[tuple[ThreadPoolExecutor, _Key], Future[bytes | None]] = {}
        self._kept: OrderedDict[_Key, bytes] = OrderedDict()

    def sample(self, cache: Cache, file: StoredPiece) -> Future[bytes | None]:
        """Return the file's encoded sample, for which only a few stretches are read."""
        return self._shared(self._quick, ("sample", cache.namespace, file.sha256), lambda: _sample(cache, file))

    def stored_index(self, cache: Cache, file: StoredPiece) -> Future[bytes | None]:
        """Return the file's encoded index, or None if a blob of it has yet to be indexed."""

        def load() -> bytes | None:
            indexes = ChunkIndexes(cache.store.database, cache.namespace)
            found = {digest: chunks for digest in _indexed_blobs(file) if (chunks := indexes.get(digest))}
            return encode_index(splice_chunks(file, found)) if len(found) == len(_indexed_blobs(file)) else None

        return self._shared(self._quick, ("index", cache.namespace, file.sha256), load)

    def new_index(self, cache: Cache, file: StoredPiece) -> Future[bytes | None]:
        """Index the file's blobs that need it, and return its encoded index."""

        def make() -> bytes:
            found = {digest: self._index_blob(cache, digest) for digest in _indexed_blobs(file)}
            return encode_index(splice_chunks(file, found))

        return self._shared(self._indexing, ("index", cache.namespace, file.sha256), make)

    def _shared(self, pool: ThreadPoolExecutor, key: _Key, work: Callable[[], bytes | None]) -> Future[bytes | None]:
        def run() -> bytes | None:
            try:
                return self._keep(key, work())
            finally:
                with self._lock:
                    del self._running[pool, key]

        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
                done: Future[bytes | None] = Future()
                done.set_result(self._kept[key])
                return done
            if (pool, key) not in self._running:
                self._running[pool, key] = pool.submit(run)
            return self._running[pool, key]

    def _keep(self, key: _Key, description: bytes | None) -> bytes | None:
        if description:
            with self._lock:
                self._kept[key] = description
                while sum(map(len, self._kept.values())) > _KEPT_BYTES:
                    self._kept.popitem(last=False)
        return description

    def _index_blob(self, cache: Cache, digest: str) -> Sequence[Chunk]:
        """Return a blob's chunks. Of the processes of a fleet, one reads the blob and the others wait for its row."""
        store, indexes = cache.store, ChunkIndexes(cache.store.database, cache.namespace)
        with store.locks.hold(f"chunks:{cache.namespace}:{digest}", self._end_if_stopping):
            if known := indexes.get(digest):
                return known
            stat = store.blobs.stat(cache.namespace, digest)
            if not stat or cache.files.find_damage(digest):
                raise damaged("a stored file is gone or has changed")
            with open_ranges(cache, StoredPiece([(digest, 0, stat.size)], digest)) as read:
                marker = marker_for(_read_stretches(cache, read, stat.size))
                chunks = list(chunks_in(self._until_stopping(read(range(stat.size))), stat.size, marker))
            indexes.put(digest, stat.stamp, chunks)
            return chunks

    def _until_stopping(self, content: Iterator[bytes]) -> Iterator[bytes]:
        for data in content:
            self._end_if_stopping()
            yield data

    def _end_if_stopping(self) -> None:
        if self._stopping.is_set():
            raise Problem("unavailable", "The server is stopping, and makes no index. Download the file whole.")


def _indexed_blobs(file: StoredPiece) -> set[str]:
    return {digest for digest, _, size in file.spans if size >= _MIN_INDEXED_BYTES}


def _sample(cache: Cache, file: StoredPiece) -> bytes:
    with open_ranges(cache, file) as read:
        return encode_sample(sample_of(len(file), _read_stretches(cache, read, len(file))))


def _read_stretches(cache: Cache, read: RangeReader, size: int) -> list[bytes]:
    parts = stretches_of(size)
    if cache.store.blobs.is_local:
        return [b"".join(read(part)) for part in parts]
    with ThreadPoolExecutor(len(parts)) as pool:  # at once, since each is a round trip to the object store
        return list(pool.map(lambda part: b"".join(read(part)), parts))
