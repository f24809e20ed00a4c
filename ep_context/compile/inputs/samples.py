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

from ep_context.compile.graph.defaults import default_of
from ep_context.compile.graph.names import listed
from ep_context.compile.inputs.padding import Padding
from ep_context.compile.inputs.stated_values import StatedInputs
from ep_context.signature import describe_type, shape_of
from epcache_base.problems import ModelError

Feed = dict[str, Any]

_TEST_DATA = re.compile(r"input_(\d+)\.pb")
_MAX_UNPACKED_BYTES = 2 << 30
_MAX_HEADER_BYTES = 1 << 14
_UNREADABLE = (ValueError, TypeError, KeyError, EOFError, RuntimeError, DecodeError, zipfile.BadZipFile, zlib.error)


def read_samples(folder: Path, samples: Mapping[str, str], inputs: Sequence[onnx.ValueInfoProto]) -> dict[str, Feed]:
    """Return a set for each `.npz` and each folder of `input_N.pb` files, by its path, checked against `inputs`.

    A set may leave out an input that has a default, which it then gets, and one that was fixed, which it never has.
    """
    stated = StatedInputs.read(folder)
    sets = read_arrays(folder, samples, inputs, stated)
    padding = Padding.read(folder)
    return {label: to_feed(label, arrays, inputs, stated, padding) for label, arrays in sets.items()}


def read_arrays(
    folder: Path, samples: Mapping[str, str], inputs: Sequence[onnx.ValueInfoProto], stated: StatedInputs
) -> dict[str, Feed]:
    """Return each set's arrays as they were saved."""
    known = {*stated.fixed, *(value.name for value in inputs)}
    sets: dict[str, dict[str, NDArray[Any]]] = {}
    unpacked = 0
    for path, file in sorted(samples.items()):
        try:
            if numbered := _TEST_DATA.fullmatch(posixpath.basename(path)):
                tensor = onnx.TensorProto.FromString((folder / file).read_bytes())
                if tensor.external_data:
                    raise ValueError("its values are external")
                name = tensor.name if tensor.name in known else f"arr_{numbered[1]}"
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
    return sets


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


def to_feed(
    label: str,
    arrays: Mapping[str, NDArray[Any]],
    inputs: Sequence[onnx.ValueInfoProto],
    stated: StatedInputs,
    padding: Padding | None = None,
) -> Feed:
    """Return the arrays under their inputs' names and in their types. Raises `invalid_samples`."""
    order = list(dict.fromkeys([*stated.required, *(value.name for value in inputs)]))
    # Arrays without names are numbered as the source's inputs are or, if they are too few for that, as the result's.
    if len(arrays) < len(stated.required) and f"arr_{len(stated.required) - 1}" not in arrays:
        order = [name for name in order if name not in stated.fixed]
    given = {name: arrays[f"arr_{n}"] for n, name in enumerate(order) if f"arr_{n}" in arrays} | dict(arrays)
    for name in sorted(stated.fixed.keys() & given.keys()):
        if not _is_only(given[name], stated.fixed[name]):
            found = given[name].item() if given[name].size == 1 else f"{given[name].size} values"
            raise _invalid(label, f"input {name!r} is fixed at {stated.fixed[name]} (fix), but it has {found!r}")
    feed = {}
    for value in inputs:
        array = given.get(value.name)
        if array is None and (default := default_of(value)) is not None:
            array = numpy_helper.to_array(default)
        if array is None:
            raise _invalid(label, f"it has no array for input {value.name!r}, only {listed(arrays) or 'none'}")
        shape = shape_of(value.type)
        if padding and _converts(array, _dtype(value)):  # a bucket's graph takes samples of any length
            array = padding.fitted(value.name, array)
        fits = shape is None or (
            len(shape) == array.ndim
            and all(size == found for size, found in zip(shape, array.shape, strict=True) if isinstance(size, int))
        )
        if not (value.type.HasField("tensor_type") and fits and _converts(array, _dtype(value))):
            found = f"{array.dtype}{list(array.shape)}"
            raise _invalid(label, f"input {value.name!r} is {describe_type(value.type)}, but its array is {found}")
        feed[value.name] = _converted(label, value, array)
        if value.name in stated.ranges:
            _require_within(label, value.name, feed[value.name], *stated.ranges[value.name])
    return feed


def _converted(label: str, value: onnx.ValueInfoProto, array: NDArray[Any]) -> NDArray[Any]:
    """Return the array in the input's type. Only a mask, which is far below zero, may overflow that."""
    with np.errstate(over="ignore"):
        converted = array.astype(_dtype(value))
    if converted.dtype.kind == "f" and (lost := array[np.isposinf(converted) & np.isfinite(array)]).size:
        raise _invalid(label, f"input {value.name!r} is {converted.dtype}, which cannot hold the value {lost[0]:.3g}")
    return converted


def _is_only(array: NDArray[Any], number: float) -> bool:
    """Return whether the array is that number alone, as nearly as its own type holds it."""
    if array.size != 1 or array.dtype.kind in "OUS":
        return False
    with np.errstate(over="ignore"):
        return bool(array.item() == number or (array.dtype.kind == "f" and array == np.array(number, array.dtype)))


def _require_within(label: str, name: str, array: NDArray[Any], low: float, high: float) -> None:
    # In the input's own type, where 0.1 is a little more than 0.1, and large integers are exact.
    outside = array[~((array >= np.array(low).astype(array.dtype)) & (array <= np.array(high).astype(array.dtype)))]
    if outside.size:
        raise _invalid(label, f"input {name!r} has the value {outside[0]!s}, outside its range {low}:{high} (range)")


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
