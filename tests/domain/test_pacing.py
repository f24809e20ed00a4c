"""How large the chunks of a blob are, for a quick reader and a slow one."""

import itertools
from types import SimpleNamespace

from ep_context.payload import CHUNK_BYTES
from epcache.store.blobs import blob_store
from epcache.store.blobs.blob_store import MIN_CHUNK_BYTES, DiskBlobs, paced


def test_chunks_start_small_grow_for_a_quick_reader_and_shrink_for_a_slow_one(tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(blob_store, "time", clock)
    blobs = DiskBlobs(tmp_path / "blobs")
    (tmp_path / "new").write_bytes(bytes(24 << 20))
    blobs.put("default", "a" * 64, tmp_path / "new")
    reader = blobs.open("default", "a" * 64)
    sizes = map(len, reader.chunks(0, reader.stat.size))

    quick = list(itertools.islice(sizes, 30))
    clock.monotonic = itertools.count(1).__next__
    slow = list(itertools.islice(sizes, 6))
    reader.close()

    assert (quick[0], max(quick), quick[-1], slow[-1]) == (MIN_CHUNK_BYTES, CHUNK_BYTES, CHUNK_BYTES, MIN_CHUNK_BYTES)


def test_a_streams_pieces_are_joined_whole_and_in_order():
    pieces = [bytes([number]) * 10_000 for number in range(100)]
    chunks = list(paced(pieces))
    assert b"".join(chunks) == b"".join(pieces)
    assert len(chunks[0]) == 70_000
