"""The inputs that a proof runs on: the user's own, or seeded generated ones."""

import posixpath
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from ep_context.errors import ModelError
from ep_context.signature import describe_type, shape_of

Feed = dict[str, NDArray[Any]]

_TEST_DATA = re.compile(r"input_(\d+)\.pb")


def generate_inputs(inputs: Sequence[onnx.ValueInfoProto]) -> list[Feed]:
    """Two sets, or none if some input is not a tensor of known rank.

    The first is as harmless as can be: positive floats, integers of 1, booleans true, a batch of 1. The
    second has both signs, integers of 0 and 1, single booleans false, and other free sizes.
    """
    shapes = [shape_of(value.type) for value in inputs]
    if any(shape is None for shape in shapes):
        return []
    feeds = []
    for harmless, (batch, other) in ((True, (1, 32)), (False, (2, 16))):
        random = np.random.default_rng(int(harmless))
        named: dict[object, int] = {}
        feed = {}
        for value, shape in zip(inputs, shapes, strict=True):
            sizes = [
                size
                if isinstance(size, int)
                else named.setdefault(size or (value.name, axis), other if axis else batch)
                for axis, size in enumerate(shape or [])
            ]
            feed[value.name] = _generate(random, _dtype(value), sizes, harmless)
        feeds.append(feed)
    return feeds


def _generate(random: np.random.Generator, dtype: np.dtype[Any], sizes: list[int], harmless: bool) -> NDArray[Any]:
    if dtype.kind not in "biuO":
        floats = random.uniform(0.1, 1, sizes) if harmless else random.standard_normal(sizes)
        return np.asarray(floats).astype(dtype)
    # Bytes are pixels or quantised values; wider integers are indices, masks and lengths.
    values = np.asarray(random.integers(0, 128 if dtype.kind in "iu" and dtype.itemsize == 1 else 2, sizes))
    if harmless and (dtype.itemsize > 1 or dtype.kind == "b"):
        values[...] = 1
    elif values.ndim and values.size:
        values[..., 0] = 1  # a mask that hides a whole row has no defined result
    if dtype.kind == "b" and values.size == 1:
        values[...] = harmless
    return values.astype(str).astype(dtype) if dtype.kind == "O" else values.astype(dtype)


def read_samples(folder: Path, samples: Mapping[str, str], inputs: Sequence[onnx.ValueInfoProto]) -> list[Feed]:
    """One set for each `.npz`, and one for each folder of `input_N.pb` files, checked against `inputs`."""
    sets: dict[str, dict[str, NDArray[Any]]] = {}
    for path, file in sorted(samples.items()):
        try:
            if numbered := _TEST_DATA.fullmatch(posixpath.basename(path)):
                tensor = onnx.TensorProto.FromString((folder / file).read_bytes())
                if tensor.external_data:
                    raise ValueError("its values are external")
                name = tensor.name if any(tensor.name == value.name for value in inputs) else f"arr_{numbered[1]}"
                sets.setdefault(posixpath.dirname(path) or path, {})[name] = numpy_helper.to_array(tensor)
            else:
                with np.lib.npyio.NpzFile(folder / file, allow_pickle=False) as archive:  # type: ignore[arg-type]
                    sets[path] = {name: np.asarray(archive[name]) for name in archive.files}
        except (ValueError, TypeError, KeyError, EOFError, DecodeError, zipfile.BadZipFile) as error:
            raise _invalid(path, f"it cannot be read ({error}). Save it with numpy.savez") from None
    return [_feed(label, arrays, inputs) for label, arrays in sets.items()]


def _feed(label: str, arrays: Mapping[str, NDArray[Any]], inputs: Sequence[onnx.ValueInfoProto]) -> Feed:
    feed = {}
    for position, value in enumerate(inputs):
        array = arrays.get(value.name, arrays.get(f"arr_{position}"))
        if array is None:
            raise _invalid(label, f"it has no array for input {value.name!r}, only {sorted(arrays)}")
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
    """NumPy's default types stand in for a model's narrower ones, as long as no value is changed by it."""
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
