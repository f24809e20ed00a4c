"""Describing a file, and finding its bytes in others, with no server."""

import itertools

import numpy as np
import pytest

from epcache.domain.chunking import chunks_in, marker_for, sample_of, splice_chunks, stretches_of
from epcache.domain.downloads import StoredPiece
from epcache_client.http.deltas.ranges import joined
from epcache_client.http.deltas.search import plan_segments
from epcache_client.http.deltas.seeds import choose_seeds, rank_seeds
from epcache_client.protocol import chunks as wire
from support import models
from support.relatives import edited, noise

KIB, MIB = 1 << 10, 1 << 20
SIZE = 2 * MIB


def normal(seed):
    return np.random.default_rng(seed).standard_normal(SIZE, np.float32)


WEIGHTS = {
    "float32": lambda seed: normal(seed)[: SIZE // 4].tobytes(),
    "bfloat16 as float32": lambda seed: (normal(seed)[: SIZE // 4].view(np.uint32) & 0xFFFF0000).tobytes(),
    "uint8 in a narrow band": lambda seed: (normal(seed) * 6 + 120).astype(np.uint8).tobytes(),
}
# How a seed comes from the file, and how much of the file it may leave to be fetched.
RELATIVES = {
    "the same": (lambda data: data, 0),
    "shifted": (lambda data: b"abc" + data, 0),
    "edited": (lambda data: edited(data, 3), 0.08),
    "reordered": (lambda data: data[SIZE // 2 :] + data[: SIZE // 2], 0.03),
    "half": (lambda data: data[SIZE // 4 : -SIZE // 4], 0.55),
}


def stretches(data):
    return [data[part.start : part.stop] for part in stretches_of(len(data))]


def index(data, piece=100_001):
    pieces = (data[start : start + piece] for start in range(0, len(data), piece))
    return list(chunks_in(pieces, len(data), marker_for(stretches(data))))


def ranked(data, folder):
    sample = wire.decode_sample(wire.encode_sample(sample_of(len(data), stretches(data))))
    return rank_seeds(choose_seeds([[folder]], len(data)), sample)


def fetched_share(data, folder, chunks=None, done=0):
    """Puts the file together by its plan."""
    chunks = wire.decode_index(wire.encode_index(chunks or index(data)), len(data))
    segments = plan_segments(chunks, ranked(data, folder), done)
    parts = [
        seed.path.read_bytes()[offset : offset + end - start] if seed else data[start:end]
        for start, end, seed, offset in segments
    ]
    assert b"".join(parts) == data[done:]
    assert all(before.seed or after.seed for before, after in itertools.pairwise(segments))
    return sum(each.end - each.start for each in segments if not each.seed) / len(data)


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize("relation", RELATIVES)
def test_a_relative_gives_what_it_has(kind, relation, tmp_path):
    data, (derive, most) = WEIGHTS[kind](0), RELATIVES[relation]
    models.saved(derive(data), tmp_path / "seed")
    assert fetched_share(data, tmp_path) <= most


@pytest.mark.parametrize("kind", WEIGHTS)
def test_other_weights_with_the_same_text_are_not_worth_an_index(kind, tmp_path):
    text = noise(150 * KIB)
    models.saved(text + WEIGHTS[kind](1), tmp_path / "seed")
    assert ranked(text + WEIGHTS[kind](0), tmp_path) == []


def test_many_weight_files_together_give_the_file_though_the_sample_misses_most(tmp_path):
    shards = [noise(256 * KIB) for _ in range(24)]
    for number, shard in enumerate(shards):
        models.saved(shard, tmp_path / "weights" / str(number))
    assert fetched_share(b"".join(shards), tmp_path) < 0.2


def test_zeros_and_weights_that_come_twice_are_found(tmp_path):
    tied, last = noise(MIB), noise(MIB)
    models.saved(tied + bytes(MIB) + last, tmp_path / "seed")
    assert fetched_share(tied + bytes(MIB) + last + tied, tmp_path) < 0.03


@pytest.mark.parametrize("done", [1, MIB + 7, SIZE - 1])
def test_a_plan_begins_where_a_download_was_cut_off(done, tmp_path):
    data = noise(SIZE)
    models.saved(edited(data, 3), tmp_path / "seed")
    assert fetched_share(data, tmp_path, done=done) < 0.08


def test_an_embedded_model_is_described_by_its_blobs(tmp_path):
    blobs = {"frame": noise(KIB), "one": noise(SIZE), "other": WEIGHTS["uint8 in a narrow band"](0)}
    spans = [("frame", 0, 9), ("one", 0, SIZE), ("frame", 9, 50), ("other", 12345, MIB), ("frame", 59, 1)]
    file, data = StoredPiece(spans, ""), b"".join(blobs[name][start : start + size] for name, start, size in spans)
    for name in ("one", "other"):
        models.saved(blobs[name], tmp_path / name)
    chunks = list(splice_chunks(file, {name: index(blobs[name]) for name in ("one", "other")}))
    assert fetched_share(data, tmp_path, chunks) < 0.03
    part = range(SIZE, SIZE + 100)
    assert b"".join(blobs[name][at : at + size] for name, at, size in file.spans_of(part)) == data[SIZE : SIZE + 100]


def test_chunks_do_not_depend_on_how_the_blob_is_read_and_grow_with_the_file():
    data = noise(SIZE)
    assert index(data) == index(data, 4096) == index(data, SIZE)
    assert len(list(chunks_in([data], 8 << 30, 0))) < len(index(data)) / 8


def test_seeds_are_the_nearest_in_size_of_each_group(tmp_path):
    sizes = {"near": 1010, "sub/nearer": 1001, "far": 1500, "huge": 3001, "tiny": 1, ".unfinished.partial": 1000}
    for name, size in (sizes | {"../source": 2900}).items():
        models.saved(bytes(size * KIB), tmp_path / "out" / name)
    (tmp_path / "out" / "again").hardlink_to(tmp_path / "source")
    (tmp_path / "out" / "loop").symlink_to(tmp_path / "out")
    groups = [[tmp_path / "source", tmp_path / "absent"], [tmp_path / "out"], [tmp_path / "source"]]
    assert [each.path.name for each in choose_seeds(groups, 1000 * KIB)] == ["source", "nearer", "near"]


@pytest.mark.parametrize(
    ("limit", "expected"),
    [(9, [(0, 3), (200, 201), (900, 901), (1000, 1001)]), (2, [(0, 201), (900, 1001)]), (1, [(0, 1001)])],
)
def test_an_object_store_gets_few_ranges(limit, expected):
    ranges = [range(start * KIB, (start + 1) * KIB) for start in (0, 2, 200, 900, 1000)]
    assert [(each.start // KIB, each.stop // KIB) for each in joined(ranges, limit)] == expected


ONE_CHUNK = wire.encode_index([wire.Chunk(5, 0, wire.NO_ANCHOR, wire.NO_DIGEST)])


@pytest.mark.parametrize(
    "data", [b"", b"<html>", ONE_CHUNK[:-1], ONE_CHUNK + ONE_CHUNK[8:], b"EPCINDX2" + ONE_CHUNK[8:]]
)
def test_what_is_no_index_or_sample_is_refused(data):
    assert len(wire.decode_index(ONE_CHUNK, 5)) == 1
    for decode in (lambda: wire.decode_index(data, 5), lambda: wire.decode_sample(data)):
        with pytest.raises(ValueError, match=r"cut short|add up"):
            decode()
