"""Protobuf's wire format: just enough to find where each field lies without decoding it."""

import functools
import mmap
import re
from collections.abc import Iterator
from typing import NamedTuple

VARINT, FIXED64, LENGTH, GROUP_START, GROUP_END, FIXED32 = range(6)

_SCALAR_PATTERNS = {VARINT: rb"[\x80-\xff]{0,9}+[\x00-\x7f]", FIXED64: rb".{8}", FIXED32: rb".{4}"}
_MAX_RUN = 1 << 16

Data = bytes | mmap.mmap


class WireError(ValueError):
    """The bytes are not a protobuf message."""


class OverrunError(WireError):
    """A field runs past the end of what holds it."""


class Record(NamedTuple):
    """One length-delimited field, one group, or a bounded run of scalars that share a tag."""

    number: int
    kind: int
    start: int
    body: int
    end: int


def records(data: Data, start: int, end: int) -> Iterator[Record]:
    """Yield the fields of the message in `data[start:end]`."""
    while start < end:
        record = _record_at(data, start, end)
        if record.kind == GROUP_END:
            raise WireError(f"a group ends at byte {start} that never began")
        if record.kind == GROUP_START:
            record = record._replace(end=_group_end(data, record.end, end))
        yield record
        start = record.end


def numbers(data: Data, record: Record) -> Iterator[int]:
    """Yield each value in a record of varints."""
    position = record.start
    while position < record.end:
        _, position = _decode_varint(data, position, record.end)
        value, position = _decode_varint(data, position, record.end)
        yield value


def field(number: int, value: int | bytes) -> bytes:
    """Return a whole field: a varint, or bytes with their length."""
    if isinstance(value, int):
        return _encode_varint(number << 3 | VARINT) + _encode_varint(value)
    return length_prefix(number, len(value)) + value


def length_prefix(number: int, size: int) -> bytes:
    """Return the tag and length that stand before `size` bytes of field `number`."""
    return _encode_varint(number << 3 | LENGTH) + _encode_varint(size)


def _record_at(data: Data, start: int, end: int) -> Record:
    tag, body = _decode_varint(data, start, end)
    number, kind = tag >> 3, tag & 7
    if not 0 < number < 1 << 29 or kind > FIXED32:
        raise WireError(f"byte {start} does not start a field")
    if kind == LENGTH:
        size, body = _decode_varint(data, body, end)
        if body + size > end:
            raise OverrunError(f"the field at byte {start:,} needs {body + size - end:,} more bytes")
        return Record(number, kind, start, body, body + size)
    if kind in (GROUP_START, GROUP_END):
        return Record(number, kind, start, body, body)
    fixed_size = 8 if kind == FIXED64 else 4
    stop = _decode_varint(data, body, end)[1] if kind == VARINT else body + fixed_size
    if stop > end:
        raise OverrunError(f"the number at byte {start:,} is incomplete")
    # Unpacked repeated fields run to millions of values; the regex engine skips them at C speed.
    prefix = data[start:body]
    if data[stop : stop + len(prefix)] == prefix:
        run = _run_of(prefix, kind).match(data, stop, end)
        stop = run.end() if run else stop
    return Record(number, kind, start, body, stop)


def _group_end(data: Data, position: int, end: int) -> int:
    depth = 1
    while depth:
        record = _record_at(data, position, end)
        if record.kind == GROUP_START:
            depth += 1
        elif record.kind == GROUP_END:
            depth -= 1
        position = record.end
    return position


@functools.lru_cache(maxsize=64)
def _run_of(tag: bytes, kind: int) -> re.Pattern[bytes]:
    return re.compile(b"(?:%b%b){1,%d}" % (re.escape(tag), _SCALAR_PATTERNS[kind], _MAX_RUN), re.DOTALL)


def _decode_varint(data: Data, start: int, end: int) -> tuple[int, int]:
    value = 0
    for position in range(start, start + 10):
        if position >= end:
            raise OverrunError(f"the number at byte {start:,} is incomplete")
        byte = data[position]
        value |= (byte & 0x7F) << 7 * (position - start)
        if byte < 0x80:
            return value, position + 1
    raise WireError(f"the number at byte {start:,} is longer than 64 bits")


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
