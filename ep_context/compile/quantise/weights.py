"""Quantise weights one block at a time, into a file that the graphs point at."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import quant_utils

from ep_context import tensors
from ep_context.reader import LARGE_BYTES

Array = NDArray[Any]
SIGNED = {8: TensorProto.INT8, 16: TensorProto.INT16}
UNSIGNED = {8: TensorProto.UINT8, 16: TensorProto.UINT16}

_FILE = "integers.data"
_BLOCK = 1 << 20
_ALIGNMENT = 64
_LEAST_RANGE = 1e-6


class Encoding(NamedTuple):
    """What integers stand for: `scale` times their distance from `zero`."""

    scale: Array
    zero: Array
    axis: int | None = None


class Integers(NamedTuple):
    tensor: TensorProto
    encoding: Encoding


def encoding_for(low: float, high: float, element: int, *, symmetric: bool = False) -> Encoding:
    """Return one scale and zero point for a range."""
    ends = np.array(low, np.float32), np.array(high, np.float32)
    limits = quant_utils.get_qmin_qmax_for_qType(element)
    zero, scale = quant_utils.compute_scale_zp(*ends, *limits, symmetric, _LEAST_RANGE)
    return Encoding(scale, zero)


class Weights:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written: dict[object, TensorProto] = {}
        self._peaks: dict[tuple[str, int | None], Array] = {}
        (folder / _FILE).write_bytes(b"")

    def values(self, tensor: TensorProto) -> Array:
        """Return a constant's numbers. Those of a large one are mapped, and not read."""
        if not tensors.is_external(tensor):
            return numpy_helper.to_array(tensor)
        span = tensors.external_payload(tensor, self._folder.joinpath)
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        return np.asarray(np.memmap(span.path, dtype, "r", span.offset, tuple(tensor.dims)))

    def peaks(self, tensor: TensorProto, axis: int | None) -> Array:
        """Return the largest magnitude of each channel, or of all."""
        if (tensor.name, axis) not in self._peaks:
            values = self.values(tensor)
            others = tuple(each for each in range(values.ndim) if each != axis)
            self._peaks[tensor.name, axis] = np.maximum(values.max(others), -values.min(others))
        return self._peaks[tensor.name, axis]

    def by_channel(self, tensor: TensorProto, axis: int | None, bits: int, least_scale: Array) -> Integers:
        """Return a layer's weights as symmetric integers. No channel's scale is below its `least_scale`."""
        largest = 2 ** (bits - 1) - 1
        scale = np.maximum(np.maximum(self.peaks(tensor, axis), _LEAST_RANGE) / largest, least_scale)
        dtype = helper.tensor_dtype_to_np_dtype(SIGNED[bits])
        encoding = Encoding(np.asarray(scale, np.float32), np.zeros(np.shape(scale), dtype), axis)
        return Integers(self.quantised(tensor.name, self.values(tensor), encoding), encoding)

    def quantised(self, name: str, values: Array, encoding: Encoding) -> TensorProto:
        """Return the integers for `values`, which are written once for each name and encoding."""
        key = name, encoding.axis, encoding.scale.tobytes(), encoding.zero.tobytes(), encoding.zero.dtype
        if key not in self._written:
            element = helper.np_dtype_to_tensor_dtype(encoding.zero.dtype)
            blocks = (
                quant_utils.quantize_nparray(element, block, scale, encoding.zero.flat[0])
                for block, scale in _blocks(values, encoding)
            )
            self._written[key] = self._store(TensorProto(data_type=element, dims=values.shape), blocks)
        return self._written[key]

    def mean_error(self, weight: TensorProto, integers: Integers, means: Array, groups: int) -> Array:
        """Return what rounding the weights takes from each output channel, given the mean of each input channel."""
        axis, scale = integers.encoding.axis or 0, integers.encoding.scale

        def response(values: Array) -> Array:
            rows = np.moveaxis(values, axis, 0)
            means_by_row = means.reshape(groups, -1)
            found = []
            for start in range(0, len(rows), step := max(_BLOCK // rows[0].size, 1)):
                block = rows[start : start + step].astype(np.float32)
                block = block.reshape(len(block), means_by_row.shape[1], -1).sum(2)
                own = means_by_row[np.arange(start, start + len(block)) // (len(rows) // groups)]
                found.append((block * own).sum(1, dtype=np.float64))
            return np.concatenate(found)

        error: Array = response(self.values(weight)) - scale * response(self.values(integers.tensor))
        return error.astype(np.float32)

    def _store(self, tensor: TensorProto, blocks: Iterable[Array]) -> TensorProto:
        """Give the tensor these values, and a name from them."""
        digest = hashlib.sha256(repr((tensor.data_type, list(tensor.dims))).encode())
        if (size := tensors.byte_size(tensor)) <= LARGE_BYTES:
            tensors.hold_inline(tensor, b"".join(block.tobytes() for block in blocks))
            digest.update(tensor.raw_data)
        else:
            with (self._folder / _FILE).open("ab") as file:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                tensors.point_at(tensor, _FILE, file.tell(), size)
                for content in (block.tobytes() for block in blocks):
                    file.write(content)
                    digest.update(content)
        tensor.name = f"epcache.integers/{digest.hexdigest()[:32]}"
        return tensor


def _blocks(values: Array, encoding: Encoding) -> Iterator[tuple[Array, Array]]:
    """Yield the values in parts along their first axis, each with scales that broadcast over it."""
    values = np.atleast_1d(values)
    scale = encoding.scale.reshape([-1 if each == encoding.axis else 1 for each in range(values.ndim)])
    step = max(_BLOCK * len(values) // max(values.size, 1), 1)
    for start in range(0, len(values), step):
        yield values[start : start + step], scale[start : start + step] if encoding.axis == 0 else scale
