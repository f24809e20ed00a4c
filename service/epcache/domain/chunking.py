"""Describe a file for delta downloads: by a sample, which is cheap, and by its content-defined chunks."""

import io
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from pyfastcdc import FastCDC

from epcache.domain.downloads import StoredPiece
from epcache_client.protocol.chunks import (
    MAX_CHUNK_BYTES,
    NO_ANCHOR,
    NO_DIGEST,
    WINDOW_BYTES,
    Chunk,
    Sample,
    anchor_pattern,
    chunk_digest,
)

_STRETCHES = 10
_STRIDE_FACTOR = 14
"""A stride is so many times the root of the size, which balances what the server reads against what a client does."""
_MARKER_SPACING = 256
_COUNTED_BYTES = 512
"""Of each stretch, to choose a marker."""
_MIN_AVERAGE_BYTES = 16 << 10
_MAX_CHUNKS = 1 << 15
"""Roughly. A larger file has larger chunks, which bounds its index at about 1 MiB."""


def stretches_of(size: int) -> list[range]:
    """Return the parts of a file that its sample is taken from. They are evenly spread."""
    length = _stride(size) + WINDOW_BYTES
    starts = (max(size - length, 0) * (2 * n + 1) // (2 * _STRETCHES) for n in range(_STRETCHES))
    return [range(start, min(start + length, size)) for start in starts]


def sample_of(size: int, stretches: Sequence[bytes]) -> Sample:
    """Return the sample of a file of `size` bytes, given the contents of its `stretches_of`."""
    pattern, limit = anchor_pattern(marker_for(stretches)), 2 * _stride(size) // _MARKER_SPACING
    anchors = {anchor: n for n, stretch in enumerate(stretches) for anchor in pattern.findall(stretch)[:limit]}
    return Sample(_stride(size), anchors)


def marker_for(stretches: Sequence[bytes]) -> int:
    """Return the byte value that is about as frequent as a marker should be. Quantised weights lack many values."""
    counts = Counter(b"".join(stretch[:_COUNTED_BYTES] for stretch in stretches))
    ideal = counts.total() / _MARKER_SPACING
    return min(counts, key=lambda value: (abs(math.log(counts[value] / ideal)), value), default=0)


def chunks_in(content: Iterable[bytes], size: int, marker: int) -> Iterator[Chunk]:
    """Cut a stream of `size` bytes into chunks, in bounded memory."""
    average = min(max(1 << (size // _MAX_CHUNKS).bit_length(), _MIN_AVERAGE_BYTES), MAX_CHUNK_BYTES // 4)
    pattern = anchor_pattern(marker)
    for cut in FastCDC(average).cut_stream(_Stream(content)):
        found = pattern.search(cut.data)
        anchor = (found.start(), bytes(found[0])) if found else (0, NO_ANCHOR)
        yield Chunk(cut.length, *anchor, chunk_digest(cut.data))


def splice_chunks(file: StoredPiece, indexes: Mapping[str, Sequence[Chunk]]) -> Iterator[Chunk]:
    """Yield a file's chunks, given those of its blobs. What a span cuts through is left to be fetched."""
    for digest, position, size in file.spans:
        end, chunks = position + size, indexes.get(digest, [])
        for chunk, start in zip(chunks, itertools.accumulate((each.size for each in chunks), initial=0), strict=False):
            if start + chunk.size > end:
                break
            if start >= position:
                yield from _unknown(start - position)
                yield chunk
                position = start + chunk.size
        yield from _unknown(end - position)


def _unknown(size: int) -> Iterator[Chunk]:
    for start in range(0, size, MAX_CHUNK_BYTES):
        yield Chunk(min(size - start, MAX_CHUNK_BYTES), 0, NO_ANCHOR, NO_DIGEST)


def _stride(size: int) -> int:
    return max(_STRIDE_FACTOR * math.isqrt(size), WINDOW_BYTES)


class _Stream:
    """The pieces of a stream as the file that the chunker wants."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces = iter(pieces)
        self._current = io.BytesIO()

    def readinto(self, b: memoryview) -> int:
        if count := self._current.readinto(b):
            return count
        self._current = io.BytesIO(next(self._pieces, b""))
        return self._current.readinto(b)
