"""The wire-level reader: a model's graph, with its large tensors and blobs left where they lie."""

import itertools
import mmap
import os
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from ep_context.formats import HEAD_BYTES, other_format
from ep_context.graph import ContextGraph
from ep_context.payload import Payload, TypedPayload, opened
from ep_context.stream import MAX_MODEL_BYTES
from epcache_base import protobuf
from epcache_base.problems import ModelError

LARGE_BYTES = 4096
"""Values longer than this become payloads. Shapes, axes and scales, which inference reads, are shorter."""

MAX_DEPTH = 100  # protobuf's own limit; a subgraph takes three levels

_TENSOR = onnx.TensorProto
_DATA_FIELDS = {
    _TENSOR.DESCRIPTOR.fields_by_name[f"{kind}_data"].number
    for kind in ("raw", "float", "double", "int32", "int64", "uint64")
}


def read_graph(path: str | os.PathLike[str], *, max_graph_bytes: int = MAX_MODEL_BYTES) -> ContextGraph:
    """Read the model at `path` without loading any tensor or string attribute longer than 4 KiB.

    Those become payloads wherever they sit: initializers, subgraphs, functions, `Constant` nodes and
    typed data fields. External data is not touched. `max_graph_bytes` bounds what is left, which is
    all that is held in memory. Raises `ModelError` if the file is not a whole ONNX model.
    """
    path = Path(path)
    # So that the payloads are of the very file that is scanned.
    with opened(Payload(path)) as file:
        size = os.fstat(file.fileno()).st_size
        _check_head_and_size(file.read(HEAD_BYTES), size)
        graph = ContextGraph(onnx.ModelProto())
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                scanner = _Scanner(path, data, graph, max_graph_bytes)
                graph.skeleton.ParseFromString(scanner.message(onnx.ModelProto.DESCRIPTOR, 0, size, 0))
            except (protobuf.WireError, DecodeError) as error:
                # Nearly every writer starts with ir_version, which tells a cut model from another file.
                if isinstance(error, protobuf.OverrunError) and data[0] == 0x08:
                    raise _invalid(f"The model is cut short: {error}. Copy or download it again.") from None
                raise _invalid(f"The file is not an ONNX model, or is damaged: {error}.") from None
    if not graph.skeleton.HasField("graph"):
        raise _invalid("The file holds no graph: it is not an ONNX model, or it is cut short.")
    return graph


def _check_head_and_size(head: bytes, size: int) -> None:
    if not size:
        raise _invalid("The model file is empty.")
    if description := other_format(head):
        raise _invalid(f"The file is not an ONNX model: it is {description}.")
    if size > MAX_MODEL_BYTES:
        raise ModelError(
            "too_large",
            f"The model file has {size:,} bytes, and protobuf allows {MAX_MODEL_BYTES:,}. "
            "Save its weights as external data.",
        )


def _invalid(detail: str) -> ModelError:
    return ModelError("invalid_model", detail)


class _Scanner:
    """Rewrites a message with placeholders. Only fields long enough to hold a payload are entered."""

    def __init__(self, path: Path, data: mmap.mmap, graph: ContextGraph, limit: int) -> None:
        self._path = path
        self._data = data
        self._graph = graph
        self._limit = limit
        self._kept = 0

    def message(self, descriptor: Any, start: int, end: int, depth: int) -> bytes:
        if depth > MAX_DEPTH:
            raise _invalid(f"The model nests messages more than {MAX_DEPTH} deep, which protobuf refuses.")
        if descriptor is _TENSOR.DESCRIPTOR:
            return self._tensor(start, end)
        rewritten = bytearray()
        for record in protobuf.records(self._data, start, end):
            large = record.kind == protobuf.LENGTH and record.end - record.body > LARGE_BYTES
            field = descriptor.fields_by_number.get(record.number) if large else None
            if field is not None and field.message_type is not None:
                rewritten += _field(record.number, self.message(field.message_type, record.body, record.end, depth + 1))
            elif field is not None and field.full_name == "onnx.AttributeProto.s":
                rewritten += _field(record.number, self._placeholder_for(Payload, record.body, record.end))
            else:
                rewritten += self._keep(record.start, record.end)
        return bytes(rewritten)

    def _tensor(self, start: int, end: int) -> bytes:
        values = (record for record in protobuf.records(self._data, start, end) if record.number in _DATA_FIELDS)
        first = last = next(values, None)
        if first is None or last is None:
            return self._keep(start, end)
        is_raw = first.number == _TENSOR.RAW_DATA_FIELD_NUMBER
        for before, last in itertools.pairwise(itertools.chain([first], values)):
            if is_raw or (last.number, last.start) != (before.number, before.end):
                # Values spread over several fields are legal, but no exporter writes them.
                return self._keep(start, end)
        if last.end - first.body <= LARGE_BYTES or (is_raw and first.kind != protobuf.LENGTH):
            return self._keep(start, end)
        if is_raw:
            placeholder = self._placeholder_for(Payload, first.body, last.end)
        else:
            placeholder = self._placeholder_for(TypedPayload, first.start, last.end)
        data = _field(_TENSOR.RAW_DATA_FIELD_NUMBER, placeholder)
        return self._keep(start, first.start) + data + self._keep(last.end, end)

    def _placeholder_for(self, kind: type[Payload], start: int, end: int) -> bytes:
        return self._graph.attach(kind(self._path, start, end - start))

    def _keep(self, start: int, end: int) -> bytes:
        self._kept += end - start
        if self._kept > self._limit:
            raise ModelError(
                "too_large",
                f"Apart from its large tensors, the graph takes more than the limit of {self._limit:,} bytes "
                "(max_graph_size). Raise the limit, or keep large values in tensors.",
            )
        return self._data[start:end]


def _field(number: int, body: bytes) -> bytes:
    return protobuf.length_prefix(number, len(body)) + body
