"""Read a little of an ONNX file, without onnx and without bringing its tensors into memory, and fix an input of it."""

import contextlib
import mmap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from epcache_base.problems import Problem

# For each message of onnx.proto that can lead to a tensor, the kind of message in each such field.
_FIELDS: dict[str, dict[int, str]] = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
# Field numbers, of which a tuple is a path through nested messages.
_EXTERNAL_DATA, _DATA_LOCATION, _EXTERNAL = 13, 14, 1
_NODE_INPUT, _OP_TYPE, _DATA_TYPE, _METADATA, _NAME, _DIM_PARAM = 1, 4, 2, 14, 1, 2
_INPUTS, _DIMS, _ELEM_TYPE = (7, 11), (2, 1, 2, 1), (2, 1, 1)
_IR_VERSION, _GRAPH, _INITIALIZER, _INPUT, _DIM_VALUE, _TENSOR_DIMS, _TENSOR_NAME, _RAW_DATA = 1, 7, 5, 11, 1, 1, 8, 9
_Bytes = mmap.mmap | bytes
_FIXED_SIZES = {1: 8, 5: 4}
_LOCATION_MARK = b"\x0a\x08location"
_NOT_A_MODEL = (ValueError, IndexError, KeyError, RecursionError)


class Summary(NamedTuple):
    operators: set[str]
    element_types: set[int]
    """Of the weights and the inputs."""
    dimension_names: dict[str, list[str]]
    """For each input, the name of each axis; empty for one that has none."""
    metadata: dict[str, str]
    readers: dict[str, set[str]]
    """For each input, the operators that read it."""

    @property
    def is_compiled(self) -> bool:
        return "EPContext" in self.operators


class Input(NamedTuple):
    element_type: int
    """0 for what is not a tensor."""
    shape: list[int | str]
    """A size, or else a name, which may be empty."""


class Constant(NamedTuple):
    """A tensor of one element."""

    name: str
    element_type: int
    rank: int
    data: bytes


class Tensor(NamedTuple):
    name: str
    element_type: int
    shape: list[int]
    data: bytes


def tensor_in(data: bytes) -> Tensor:
    """Return a `TensorProto` whose values are raw data."""
    whole = range(len(data))
    raw = b"".join(data[span.start : span.stop] for span in _spans(data, whole, _RAW_DATA))
    (element_type,) = _numbers(data, whole, _DATA_TYPE)
    return Tensor(_text(data, whole, _TENSOR_NAME), element_type, _numbers(data, whole, _TENSOR_DIMS), raw)


def external_locations(model: Path) -> set[str]:
    """Return the paths under which a model names its weight files. A file that is no model has none."""
    with contextlib.suppress(*_NOT_A_MODEL), _mapped(model) as data:
        messages = _messages(data, "model", range(len(data)), _LOCATION_MARK)
        tensors = (span for kind, span in messages if kind == "tensor")
        external = (span for span in tensors if _EXTERNAL in _numbers(data, span, _DATA_LOCATION))
        entries = (_entries(data, span, _EXTERNAL_DATA) for span in external)
        return {each["location"] for each in entries if "location" in each}
    return set()


def summary_of(model: Path) -> Summary:
    """Return what is in a model, its subgraphs and its functions; of a damaged one, as much as can be read."""
    found = Summary(set(), set(), {}, {}, {})
    with contextlib.suppress(*_NOT_A_MODEL), _mapped(model) as data:
        whole = range(len(data))
        found.readers.update((_text(data, value, _NAME), set()) for value in _spans(data, whole, *_INPUTS))
        for kind, span in _messages(data, "model", whole, b""):
            if kind == "node":
                found.operators.add(operator := _text(data, span, _OP_TYPE))
                for read in _spans(data, span, _NODE_INPUT):
                    found.readers.get(data[read.start : read.stop].decode(), set()).add(operator)
            elif kind == "tensor":
                found.element_types.update(_numbers(data, span, _DATA_TYPE))
        for value in _spans(data, whole, *_INPUTS):
            found.element_types.update(_numbers(data, value, *_ELEM_TYPE))
            names = [_text(data, axis, _DIM_PARAM) for axis in _spans(data, value, *_DIMS)]
            found.dimension_names[_text(data, value, _NAME)] = names
        found.metadata.update(_entries(data, whole, _METADATA))
    return found


def inputs_of(model: Path) -> dict[str, Input]:
    """Return a model's inputs, with those that have an initializer. Raises `invalid_model`."""
    inputs = {}
    with _as_model(model) as data:
        for value in _spans(data, range(len(data)), *_INPUTS):
            axes = _spans(data, value, *_DIMS)
            shape = [next(iter(_numbers(data, axis, _DIM_VALUE)), _text(data, axis, _DIM_PARAM)) for axis in axes]
            inputs[_text(data, value, _NAME)] = Input((*_numbers(data, value, *_ELEM_TYPE), 0)[0], shape)
    return inputs


def with_constants(model: Path, constants: Sequence[Constant]) -> bytes:
    """Return a model's bytes with each constant in place of the input of its name. Raises `invalid_model`."""
    with _as_model(model) as data, memoryview(data) as view:
        whole, fixed = range(len(data)), {each.name for each in constants}
        version, not_fed = max(_numbers(data, whole, _IR_VERSION), default=0), set(fixed)
        if version < 4:  # until then, every initializer had to be an input, and none could be fed
            not_fed.update(_text(data, span, _TENSOR_NAME) for span in _spans(data, whole, _GRAPH, _INITIALIZER))
        dropped = {_INPUT: (_NAME, not_fed), _INITIALIZER: (_TENSOR_NAME, fixed)}
        graph = []
        for number, body in (field for span in _spans(data, whole, _GRAPH) for field in _fields(data, span)):
            name_field, names = dropped.get(number, (0, set()))
            if not (names and isinstance(body, range) and _text(data, body, name_field) in names):
                graph.append((number, body))
        outer = [field for field in _fields(data, whole) if field[0] not in (_GRAPH, _IR_VERSION)]
        added = b"".join(_field(_INITIALIZER, _tensor(each)) for each in constants)
        size = len(added) + sum(map(len, _copied(view, graph)))
        head = _field(_IR_VERSION, max(version, 4)) + _header(_GRAPH, size)
        return b"".join([head, *_copied(view, graph), added, *_copied(view, outer)])


def _tensor(constant: Constant) -> bytes:
    described = _field(_TENSOR_DIMS, 1) * constant.rank + _field(_DATA_TYPE, constant.element_type)
    return described + _field(_TENSOR_NAME, constant.name.encode()) + _field(_RAW_DATA, constant.data)


def _copied(view: memoryview, fields: Sequence[tuple[int, int | range]]) -> Iterator[bytes | memoryview]:
    for number, body in fields:
        if isinstance(body, range):
            yield from (_header(number, len(body)), view[body.start : body.stop])
        else:
            yield _field(number, body)


def _field(number: int, value: int | bytes) -> bytes:
    return _encoded(number << 3) + _encoded(value) if isinstance(value, int) else _header(number, len(value)) + value


def _header(number: int, size: int) -> bytes:
    return _encoded(number << 3 | 2) + _encoded(size)


def _encoded(value: int) -> bytes:
    shifts = range(0, value.bit_length() or 1, 7)
    return bytes(value >> shift & 0x7F | (0x80 if value >> shift + 7 else 0) for shift in shifts)


@contextlib.contextmanager
def _as_model(model: Path) -> Iterator[mmap.mmap]:
    try:
        with _mapped(model) as data:
            yield data
    except _NOT_A_MODEL as error:
        raise Problem("invalid_model", f"{model.name} is not an ONNX model, or is cut short: {error}.") from None


@contextlib.contextmanager
def _mapped(model: Path) -> Iterator[mmap.mmap]:
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield data


def _messages(data: _Bytes, kind: str, span: range, mark: bytes) -> Iterator[tuple[str, range]]:
    """Yield a message and those within it that can lead to a tensor, but none whose bytes lack `mark`."""
    if data.find(mark, span.start, span.stop) < 0:
        return
    yield kind, span
    if kind in _FIELDS:
        for number, body in _fields(data, span):
            if number in _FIELDS[kind] and isinstance(body, range):
                yield from _messages(data, _FIELDS[kind][number], body, mark)


def _spans(data: _Bytes, span: range, *path: int) -> Iterator[range]:
    if not path:
        yield span
        return
    for number, body in _fields(data, span):
        if number == path[0] and isinstance(body, range):
            yield from _spans(data, body, *path[1:])


def _numbers(data: _Bytes, span: range, *path: int) -> list[int]:
    fields = (field for message in _spans(data, span, *path[:-1]) for field in _fields(data, message))
    return [value for number, value in fields if number == path[-1] and isinstance(value, int)]


def _text(data: _Bytes, span: range, number: int) -> str:
    return next((data[body.start : body.stop].decode() for body in _spans(data, span, number)), "")


def _entries(data: _Bytes, span: range, number: int) -> dict[str, str]:
    return {_text(data, entry, 1): _text(data, entry, 2) for entry in _spans(data, span, number)}


def _fields(data: _Bytes, span: range) -> Iterator[tuple[int, int | range]]:
    """Yield each field's number, and its value or the range of its bytes."""
    position, end = span.start, span.stop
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


def _varint(data: _Bytes, start: int) -> tuple[int, int]:
    value = 0
    for n in range(10):
        value |= (data[start + n] & 0x7F) << 7 * n
        if data[start + n] < 0x80:
            return value, start + n + 1
    raise ValueError("a number is longer than 64 bits")
