"""Read a little of an ONNX file, without onnx and without bringing its tensors into memory, and fix an input of it."""

import contextlib
import mmap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from epcache_base.problems import Problem
from epcache_base.protobuf import LENGTH, VARINT, Data, Record, field, length_prefix, numbers, records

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
_LOCATION_MARK = b"\x0a\x08location"
_NOT_A_MODEL = (ValueError, RecursionError)

BFLOAT16 = 16
# For each element type of onnx.proto that is a plain number, its name and its format in `struct`.
ELEMENT_TYPES = {
    1: ("float", "f"),
    2: ("uint8", "B"),
    3: ("int8", "b"),
    4: ("uint16", "H"),
    5: ("int16", "h"),
    6: ("int32", "i"),
    7: ("int64", "q"),
    9: ("bool", "?"),
    10: ("float16", "e"),
    11: ("double", "d"),
    12: ("uint32", "I"),
    13: ("uint64", "Q"),
    BFLOAT16: ("bfloat16", "f"),
}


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
        for record in (each for span in _spans(data, whole, _GRAPH) for each in records(data, span.start, span.stop)):
            name_field, names = dropped.get(record.number, (0, set()))
            if not (names and record.kind == LENGTH and _text(data, _body(record), name_field) in names):
                graph.append(record)
        outer = [each for each in records(data, 0, len(data)) if each.number not in (_GRAPH, _IR_VERSION)]
        added = b"".join(field(_INITIALIZER, _tensor(each)) for each in constants)
        size = len(added) + sum(each.end - each.start for each in graph)
        head = field(_IR_VERSION, max(version, 4)) + length_prefix(_GRAPH, size)
        return b"".join([head, *_copied(view, graph), added, *_copied(view, outer)])


def _copied(view: memoryview, fields: Sequence[Record]) -> list[memoryview]:
    return [view[each.start : each.end] for each in fields]


def _tensor(constant: Constant) -> bytes:
    described = field(_TENSOR_DIMS, 1) * constant.rank + field(_DATA_TYPE, constant.element_type)
    return described + field(_TENSOR_NAME, constant.name.encode()) + field(_RAW_DATA, constant.data)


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


def _messages(data: Data, kind: str, span: range, mark: bytes) -> Iterator[tuple[str, range]]:
    """Yield a message and those within it that can lead to a tensor, but none whose bytes lack `mark`."""
    if data.find(mark, span.start, span.stop) < 0:
        return
    yield kind, span
    if kind in _FIELDS:
        for record in records(data, span.start, span.stop):
            if record.number in _FIELDS[kind] and record.kind == LENGTH:
                yield from _messages(data, _FIELDS[kind][record.number], _body(record), mark)


def _spans(data: Data, span: range, *path: int) -> Iterator[range]:
    if not path:
        yield span
        return
    for record in records(data, span.start, span.stop):
        if record.number == path[0] and record.kind == LENGTH:
            yield from _spans(data, _body(record), *path[1:])


def _numbers(data: Data, span: range, *path: int) -> list[int]:
    found = (each for message in _spans(data, span, *path[:-1]) for each in records(data, message.start, message.stop))
    return [value for each in found if (each.number, each.kind) == (path[-1], VARINT) for value in numbers(data, each)]


def _body(record: Record) -> range:
    return range(record.body, record.end)


def _text(data: Data, span: range, number: int) -> str:
    return next((data[body.start : body.stop].decode() for body in _spans(data, span, number)), "")


def _entries(data: Data, span: range, number: int) -> dict[str, str]:
    return {_text(data, entry, 1): _text(data, entry, 2) for entry in _spans(data, span, number)}
