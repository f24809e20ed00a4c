"""Where a tensor's values lie, and how to get them as raw bytes in bounded memory."""

import math
import mmap
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper

from ep_context.payload import CHUNK_BYTES, Payload, TypedPayload, opened
from epcache_base import protobuf
from epcache_base.problems import ModelError

TYPED_FIELDS = ("float_data", "double_data", "int32_data", "int64_data", "uint64_data")

_FLOAT_FIELDS = (TensorProto.FLOAT_DATA_FIELD_NUMBER, TensorProto.DOUBLE_DATA_FIELD_NUMBER)
_NARROW_BITS = {"INT2": 2, "INT4": 4, "FLOAT4": 4, "FLOAT6": 6}

FindFile = Callable[[str], Path | None]
"""Turns an external-data location into a file, or None if there is none."""


def byte_size(tensor: TensorProto) -> int:
    """Return how many bytes of raw data the tensor's type and shape call for. Raises `ModelError` for bad ones."""
    if tensor.data_type not in helper.get_all_tensor_dtypes() or any(size < 0 for size in tensor.dims):
        raise ModelError("invalid_model", f"Tensor {tensor.name!r} has an unknown type or a negative size.")
    kind = TensorProto.DataType.Name(tensor.data_type)
    bits = next((bits for name, bits in _NARROW_BITS.items() if name in kind), 8 * _item_size(tensor))
    return (math.prod(tensor.dims) * bits + 7) // 8


def is_external(tensor: TensorProto) -> bool:
    """Return whether the tensor's values lie in another file."""
    return tensor.data_location == TensorProto.EXTERNAL


def location_of(tensor: TensorProto) -> str:
    """Return the path that an external tensor names. Raises `ModelError` if it has none."""
    location = _external_entries(tensor).get("location")
    if not location or not isinstance(location, str):
        raise ModelError("invalid_model", f"Tensor {tensor.name!r} is external but has no readable location.")
    return location


def external_payload(tensor: TensorProto, find_file: FindFile) -> Payload:
    """Return the span that an external tensor points at.

    Raises `ModelError`: `missing_weights` if there is no such file, and `invalid_weights` if the span does not fit the
    tensor's shape or the file.
    """
    location, entries, size = location_of(tensor), _external_entries(tensor), byte_size(tensor)
    path = find_file(location)
    if path is None:
        raise ModelError(
            "missing_weights",
            f"The model keeps tensor {tensor.name!r} in the file {location!r}, which is missing. Put it beside "
            "the model; over HTTP, send both as a tar, a zip or multipart form data.",
        )
    try:
        offset, length = int(entries.get("offset") or 0), int(entries.get("length") or size)
        # ONNX Runtime reads a length of 0 as "not given".
        if length in (0, size):
            return Payload(path, offset, size)
        cause = f"its length is given as {length:,}"
    except ValueError:
        with path.open("rb") as file:
            pointer = file.read(23) == b"version https://git-lfs"
        cause = "the file is a Git LFS pointer" if pointer else f"the file has {path.stat().st_size:,} bytes"
    raise ModelError(
        "invalid_weights",
        f"Tensor {tensor.name!r} needs {size:,} bytes at offset {entries.get('offset') or 0} of {location!r}, "
        f"but {cause}. Use the whole weight file that was saved with this model.",
    )


def point_at(tensor: TensorProto, location: str, offset: int, size: int) -> None:
    """Make `tensor` external. The length is always written, since some providers fail without it."""
    _clear_values(tensor)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", str(offset)), ("length", str(size))):
        tensor.external_data.add(key=key, value=value)


def hold_inline(tensor: TensorProto, raw: bytes) -> None:
    """Make `raw` the tensor's values, wherever they were before."""
    _clear_values(tensor)
    tensor.raw_data = raw


def raw_values(tensor: TensorProto, payload: Payload | None) -> Payload | Iterator[bytes]:
    """Return an inline tensor's values as raw little-endian bytes: in place where they lie so, else converted."""
    if payload is None:
        return iter([tensor.raw_data or _typed_to_raw(tensor, _item_size(tensor))])
    if not isinstance(payload, TypedPayload):
        return payload
    with opened(payload) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        end = payload.offset + payload.size
        first = next(protobuf.records(data, payload.offset, end))
        if first.number in _FLOAT_FIELDS and first.kind == protobuf.LENGTH and first.end == end:
            return Payload(payload.path, first.body, end - first.body)
    return _convert(payload, tensor.name, _item_size(tensor))


def _convert(payload: TypedPayload, name: str, item_size: int) -> Iterator[bytes]:
    with opened(payload) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for record in protobuf.records(data, payload.offset, payload.offset + payload.size):
            for piece in _whole_values(data, record):
                try:
                    yield _typed_to_raw(TensorProto.FromString(piece), item_size)
                except DecodeError:
                    raise ModelError("invalid_model", f"The values of tensor {name!r} are damaged.") from None


def _whole_values(data: mmap.mmap, record: protobuf.Record) -> Iterator[bytes]:
    """Cut a typed field into short fields that protobuf can decode one at a time."""
    if record.kind != protobuf.LENGTH:
        yield data[record.start : record.end]
        return
    start = record.body
    while start < record.end:
        end = min(start + CHUNK_BYTES // 4, record.end)
        if record.number not in _FLOAT_FIELDS:
            stop = min(end + 10, record.end)
            while end < stop and data[end - 1] & 0x80:
                end += 1
        yield protobuf.length_prefix(record.number, end - start) + data[start:end]
        start = end


def _typed_to_raw(tensor: TensorProto, item_size: int) -> bytes:
    if tensor.float_data:
        return np.array(tensor.float_data, "<f4").tobytes()
    if tensor.double_data:
        return np.array(tensor.double_data, "<f8").tobytes()
    # Narrow types, float16 among them, keep their bit pattern in the low bytes of each integer.
    if tensor.uint64_data:
        return np.array(tensor.uint64_data, "<u8").astype(f"<u{min(item_size, 8)}").tobytes()
    return np.array(tensor.int64_data or tensor.int32_data, "<i8").astype(f"<u{min(item_size, 8)}").tobytes()


def _item_size(tensor: TensorProto) -> int:
    return helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _external_entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _clear_values(tensor: TensorProto) -> None:
    for field in (*TYPED_FIELDS, "raw_data", "external_data", "data_location"):
        tensor.ClearField(field)
