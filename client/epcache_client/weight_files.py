"""Find the weight files that a model names, without onnx and without reading its tensors into memory."""

import mmap
from collections.abc import Iterator
from pathlib import Path

from epcache_client.paths import relative_path
from epcache_client.problems import Problem

# For each message of onnx.proto that can lead to a tensor, the kind of message in each such field.
_FIELDS: dict[str, dict[int, str]] = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_EXTERNAL_DATA, _DATA_LOCATION, _EXTERNAL = 13, 14, 1
_FIXED_SIZES = {1: 8, 5: 4}
_MARK = b"\x0a\x08location"


def weight_files(model: Path) -> dict[str, Path]:
    """Return a model's weight files, by the path that it has for each. Raises `missing_weights` and `unsafe_path`.

    A file that is no model has none, and the server says what is wrong with it.
    """
    try:
        with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            locations = set(_locations(data, "model", 0, len(data)))
    except (ValueError, IndexError, KeyError, RecursionError):
        return {}
    return {relative_path(location): _beside(model, location) for location in sorted(locations)}


def _beside(model: Path, location: str) -> Path:
    """Find a weight file. A link may lead only where ONNX Runtime lets it, or any file could be uploaded."""
    for path in (model.parent / relative_path(location), model.parent / location):
        if path.is_file():
            if not any(map(path.resolve().is_relative_to, (model.parent.resolve(), model.resolve().parent))):
                detail = f"The path {location!r} is a link that leaves the model's folder. Copy the file in."
                raise Problem("unsafe_path", detail)
            return path
    raise Problem("missing_weights", f"The model keeps weights in {location!r}, which is not beside {model}.")


def _locations(data: mmap.mmap, kind: str, start: int, end: int) -> Iterator[str]:
    if data.find(_MARK, start, end) < 0:
        return
    if kind != "tensor":
        for number, body in _fields(data, start, end):
            if number in _FIELDS[kind] and isinstance(body, range):
                yield from _locations(data, _FIELDS[kind][number], body.start, body.stop)
        return
    fields = [each for each in _fields(data, start, end) if each[0] in (_EXTERNAL_DATA, _DATA_LOCATION)]
    if (_DATA_LOCATION, _EXTERNAL) not in fields:
        return
    for _, entry in fields:
        if isinstance(entry, range):
            pair = {
                n: data[b.start : b.stop] for n, b in _fields(data, entry.start, entry.stop) if isinstance(b, range)
            }
            if pair.get(1) == b"location":
                yield pair[2].decode()


def _fields(data: mmap.mmap, position: int, end: int) -> Iterator[tuple[int, int | range]]:
    """Yield each field's number, and its value or the range of its bytes."""
    while position < end:
        tag, position = _varint(data, position)
        if tag & 7 not in (0, 2):
            position += _FIXED_SIZES[tag & 7]
            continue
        value, position = _varint(data, position)
        if tag & 7 == 0:
            yield tag >> 3, value
            continue
        if position + value > end:
            raise ValueError("a field runs past its message")
        yield tag >> 3, range(position, position + value)
        position += value


def _varint(data: mmap.mmap, start: int) -> tuple[int, int]:
    value = 0
    for n in range(10):
        value |= (data[start + n] & 0x7F) << 7 * n
        if data[start + n] < 0x80:
            return value, start + n + 1
    raise ValueError("a number is longer than 64 bits")
