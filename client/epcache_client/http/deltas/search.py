"""Find a file's chunks in its seeds.

A seed needs no index of its own, so the server need not know it. An anchor says where a chunk would lie, its digest
confirms that, and its neighbours are then tried on both sides.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import BinaryIO, NamedTuple

from epcache_client.http.deltas.seeds import Seed
from epcache_client.protocol.chunks import ANCHOR_BYTES, NO_ANCHOR, NO_DIGEST, Chunk, anchor_pattern, chunk_digest

_BLOCK_BYTES = 128 << 10
_MAX_MARKERS = 4
"""Each blob inside an embedded model has its own, and each costs a pass over what does not match."""
_MAX_TRIES = 4
"""For each chunk, since repetitive data has an anchor in many places."""
# A seed is read only if it is at most so many times the size of what is still missing.
_RELATED_FACTOR, _UNRELATED_FACTOR = 32, 4


class Segment(NamedTuple):
    """A part of the file, which is copied from `offset` in `seed`, or fetched if that is None."""

    start: int
    end: int
    seed: Seed | None = None
    offset: int = 0


def plan_segments(chunks: Sequence[Chunk], seeds: Iterable[tuple[Seed, int]], done: int) -> list[Segment]:
    """Return the segments that make up the file from the offset `done` on. `seeds` are as `rank_seeds` gives them."""
    search = _Search(chunks, done)
    for seed, shared_stretches in seeds:
        if seed.size <= search.missing_bytes * (_RELATED_FACTOR if shared_stretches else _UNRELATED_FACTOR):
            with contextlib.suppress(OSError), seed.path.open("rb", buffering=0) as file:
                search.scan(seed, file)
    return search.segments()


class _Search:
    def __init__(self, chunks: Sequence[Chunk], done: int) -> None:
        self._chunks, self._done = chunks, done
        self._starts = [0, *itertools.accumulate(chunk.size for chunk in chunks)]
        self._missing = {n for n, end in enumerate(self._starts[1:]) if end > done and chunks[n].digest != NO_DIGEST}
        self._found: dict[int, tuple[Seed, int]] = {}

    @property
    def missing_bytes(self) -> int:
        return sum(self._chunks[number].size for number in self._missing)

    def scan(self, seed: Seed, file: BinaryIO) -> None:
        """Note the missing chunks that `seed` has."""
        by_anchor: dict[bytes, list[int]] = {}
        for number in sorted(self._missing):
            if (anchor := self._chunks[number].anchor) != NO_ANCHOR:
                by_anchor.setdefault(anchor, []).append(number)
        markers = Counter(anchor[0] for anchor in by_anchor).most_common(_MAX_MARKERS)
        patterns, tries = [anchor_pattern(marker) for marker, _ in markers], Counter[bytes]()
        position = 0
        while position < seed.size and self._missing and by_anchor:
            file.seek(position)
            block, following = file.read(_BLOCK_BYTES + ANCHOR_BYTES), position + _BLOCK_BYTES
            anchors = {anchor for pattern in patterns for anchor in by_anchor.keys() & pattern.findall(block)}
            for within, anchor in sorted((block.find(anchor), anchor) for anchor in anchors):
                missing = (number for number in by_anchor[anchor] if number in self._missing)
                for number in itertools.islice(missing, _MAX_TRIES):
                    offset = position + within - self._chunks[number].anchor_offset
                    following = max(following, self._take_run(seed, file, number, offset))
                tries[anchor] += 1
                if tries[anchor] == _MAX_TRIES:
                    del by_anchor[anchor]
            position = following

    def segments(self) -> list[Segment]:
        """Return the file's segments. Neighbouring chunks that come from one place are one segment."""
        segments: list[Segment] = []
        for number, (start, end) in enumerate(itertools.pairwise(self._starts)):
            if end <= self._done:
                continue
            seed, offset = self._found.get(number, (None, start))
            last = segments[-1] if segments else None
            if last and last.seed is seed and last.offset - last.start == offset - start:
                segments[-1] = last._replace(end=end)
            else:
                skipped = max(self._done - start, 0)
                segments.append(Segment(start + skipped, end, seed, offset + skipped))
        return segments

    def _take_run(self, seed: Seed, file: BinaryIO, number: int, offset: int) -> int:
        """Take a chunk at `offset`, and the neighbours that lie beside it. Returns where they end; 0 if it is wrong."""
        shift, after, before = offset - self._starts[number], number, number - 1
        while self._take(seed, file, after, shift):
            after += 1
        if after == number:
            return 0
        while self._take(seed, file, before, shift):
            before -= 1
        return self._starts[after] + shift

    def _take(self, seed: Seed, file: BinaryIO, number: int, shift: int) -> bool:
        if number not in self._missing or (offset := self._starts[number] + shift) < 0:
            return False
        file.seek(offset)
        if chunk_digest(file.read(self._chunks[number].size)) != self._chunks[number].digest:
            return False
        self._missing.remove(number)
        self._found[number] = (seed, offset)
        return True
