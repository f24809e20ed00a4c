"""How a server describes a file, so that a client without a chunker can find its bytes in other files.

An anchor is the 16 bytes that begin at a marker, which is a byte value that is neither common nor absent in the file.
Markers move with the content, and are found at the speed of a search for one byte.
"""

import hashlib
import re
import struct
from collections.abc import Iterable, Sequence
from typing import Annotated, NamedTuple

from pydantic import Field

from epcache_client.protocol.spec import OpenModel, StrictModel

ANCHOR_BYTES = 16
NO_ANCHOR = bytes(ANCHOR_BYTES)
NO_DIGEST = bytes(16)
MAX_CHUNK_BYTES = 16 << 20
MAX_RANGES = 1024
WINDOW_BYTES = 1024
"""So much of a file usually holds a few anchors."""

_INDEX_MAGIC, _SAMPLE_MAGIC = b"EPCINDX1", b"EPCSMPL1"
_CHUNK = struct.Struct("<II16s16s")
_NUMBER = struct.Struct("<I")
_SAMPLED_ANCHOR = struct.Struct("<B16s")
_Offset = Annotated[int, Field(ge=0)]


class Chunk(NamedTuple):
    size: int
    anchor_offset: int
    anchor: bytes
    """The chunk's first, or `NO_ANCHOR`."""
    digest: bytes
    """Or `NO_DIGEST`, for bytes that are always fetched."""


class Sample(NamedTuple):
    """The anchors in a few stretches of a file.

    If another file holds one of the stretches, then one of its windows at every `stride` bytes lies inside that.
    """

    stride: int
    stretches: dict[bytes, int]
    """By anchor, the number of the stretch that it is in."""


class RangeRequest(StrictModel):
    ranges: list[tuple[_Offset, _Offset]] = Field(min_length=1, max_length=MAX_RANGES)
    """Each is a start and an end, which is left out. They ascend, and do not overlap."""


class StoreAddress(OpenModel):
    url: str
    """A presigned address of the whole file, which takes `Range`."""


def chunk_digest(data: bytes | memoryview) -> bytes:
    """Return the first half of the SHA-256. It only picks chunks, and the whole file's digest is checked."""
    return hashlib.sha256(data).digest()[: len(NO_DIGEST)]


def anchor_pattern(marker: int) -> re.Pattern[bytes]:
    """Return the pattern of the anchors that begin with `marker`."""
    return re.compile(rb"\x%02x.{%d}" % (marker, ANCHOR_BYTES - 1), re.DOTALL)


def encode_index(chunks: Iterable[Chunk]) -> bytes:
    """Return a file's chunks, in order, as they are stored and sent."""
    return _INDEX_MAGIC + b"".join(_CHUNK.pack(*chunk) for chunk in chunks)


def decode_index(data: bytes, size: int) -> Sequence[Chunk]:
    """Return the chunks of a file of `size` bytes. Raises ValueError if `data` is no index of such a file."""
    chunks = list(map(Chunk._make, _CHUNK.iter_unpack(_records(data, _INDEX_MAGIC, 0, _CHUNK))))
    if sum(chunk.size for chunk in chunks) != size or not all(0 < chunk.size <= MAX_CHUNK_BYTES for chunk in chunks):
        raise ValueError("the chunks do not add up to the file")
    return chunks


def encode_sample(sample: Sample) -> bytes:
    """Return a sample as it is sent."""
    anchors = b"".join(_SAMPLED_ANCHOR.pack(stretch, anchor) for anchor, stretch in sample.stretches.items())
    return _SAMPLE_MAGIC + _NUMBER.pack(sample.stride) + anchors


def decode_sample(data: bytes) -> Sample:
    """Return the sample in `data`. Raises ValueError if it is none."""
    records = _records(data, _SAMPLE_MAGIC, _NUMBER.size, _SAMPLED_ANCHOR)
    (stride,) = _NUMBER.unpack_from(data, len(_SAMPLE_MAGIC))
    if stride < WINDOW_BYTES:
        raise ValueError("the stride is shorter than a window")
    return Sample(stride, {anchor: stretch for stretch, anchor in _SAMPLED_ANCHOR.iter_unpack(records)})


def _records(data: bytes, magic: bytes, header_size: int, record: struct.Struct) -> bytes:
    start = len(magic) + header_size
    if not data.startswith(magic) or len(data) < start or (len(data) - start) % record.size:
        raise ValueError("the description is cut short, or of an unknown format")
    return data[start:]
