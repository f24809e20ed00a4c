"""Read the user's own sample inputs."""

import io
import math
import posixpath
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.lib import format as npy
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from ep_context.compile.wording import listed
from ep_context.errors import ModelError
from ep_context.signature import describe_type, shape_of

Feed = dict[str, Any]

_TEST_DATA = re.compile(r"input_(\d+)\.pb")
_MAX_UNPACKED_BYTES = 2 << 30
_MAX_HEADER_BYTES = 1 << 14
_UNREADABLE = (ValueError, TypeError, KeyError, EOFError, RuntimeError, DecodeError, zipfile.BadZipFile, zlib.error)


def read_samples(folder: Path, samples: Mapping[str, str], inputs: Sequence[onnx.ValueInfoProto]) -> dict[str, Feed]:
    """Return a set for each `.npz` and each folder of `input_N.pb` files, by its path, checked against `inputs`."""
    sets: dict[str, dict[str, NDArray[Any]]] = {}
    unpacked = 0
    for path, file in sorted(samples.items()):
        try:
            if numbered := _TEST_DATA.fullmatch(posixpath.basename(path)):
                tensor = onnx.TensorProto.FromString((folder / file).read_bytes())
                if tensor.external_data:
                    raise ValueError("its values are external")
                name = tensor.name if any(tensor.name == value.name for value in inputs) else f"arr_{numbered[1]}"
                sets.setdefault(posixpath.dirname(path) or path, {})[name] = numpy_helper.to_array(tensor)
            else:
                with zipfile.ZipFile(folder / file) as packed:
                    unpacked += sum(entry.file_size for entry in packed.infolist())
                    _require_room(path, unpacked)
                    _check_headers(packed)
                with np.lib.npyio.NpzFile(folder / file, allow_pickle=False) as archive:  # type: ignore[arg-type]
                    sets[path] = {name: np.asarray(archive[name]) for name in archive.files}
        except _UNREADABLE as error:
            raise _invalid(path, f"it cannot be read ({error}). Save it with numpy.savez") from None
    return {label: _feed(label, arrays, inputs) for label, arrays in sets.items()}


def _require_room(path: str, unpacked: int) -> None:
    if unpacked > _MAX_UNPACKED_BYTES:
        cause = f"With {path!r}, the sample inputs unpack to {unpacked:,} bytes"
        raise ModelError("too_large", f"{cause}, and the limit is {_MAX_UNPACKED_BYTES:,}. Send fewer samples.")


def _check_headers(archive: zipfile.ZipFile) -> None:
    """Raise ValueError if an array claims more than its entry holds. NumPy would read or allocate all that first."""
    for entry in archive.infolist():
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others inflate without bound
            raise ValueError(f"{entry.filename!r} is not stored or deflated")
        with archive.open(entry) as content:
            start = io.BytesIO(content.read(_MAX_HEADER_BYTES))
        if start.getvalue().startswith(npy.MAGIC_PREFIX):
            read_header = npy.read_array_header_1_0 if npy.read_magic(start)[0] == 1 else npy.read_array_header_2_0
            shape, _, dtype = read_header(start)
            if not dtype.hasobject and (size := math.prod(shape) * max(dtype.itemsize, 1)) > entry.file_size:
                raise ValueError(f"{entry.filename!r} declares {size:,} bytes, and holds {entry.file_size:,}")


def _feed(label: str, arrays: Mapping[str, NDArray[Any]], inputs: Sequence[onnx.ValueInfoProto]) -> Feed:
    feed = {}
    for position, value in enumerate(inputs):
        array = arrays.get(value.name, arrays.get(f"arr_{position}"))
        if array is None:
            raise _invalid(label, f"it has no array for input {value.name!r}, only {listed(arrays) or 'none'}")
        shape = shape_of(value.type)
        fits = shape is None or (
            len(shape) == array.ndim
            and all(size == found for size, found in zip(shape, array.shape, strict=True) if isinstance(size, int))
        )
        if not (value.type.HasField("tensor_type") and fits and _converts(array, _dtype(value))):
            found = f"{array.dtype}{list(array.shape)}"
            raise _invalid(label, f"input {value.name!r} is {describe_type(value.type)}, but its array is {found}")
        feed[value.name] = array.astype(_dtype(value))
    return feed


def _converts(array: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    """Return whether `array` can stand in for `dtype`. NumPy's default types can, if no value is changed."""
    if "O" in (dtype.kind, array.dtype.kind) or array.dtype.kind in "US":
        return dtype.kind == "O" and array.dtype.kind in "OUS"
    if dtype.kind in "biu":
        with np.errstate(invalid="ignore"):
            return bool(np.array_equal(array, array.astype(dtype)))
    return array.dtype.kind in "biuf" or array.dtype == dtype


def _dtype(value: onnx.ValueInfoProto) -> np.dtype[Any]:
    return helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)


def _invalid(label: str, cause: str) -> ModelError:
    return ModelError("invalid_samples", f"The sample inputs {label!r} are unusable: {cause}.")
