"""Read calibration data: check it, hold some of it out, and fit that to the shapes that are compiled."""

import hashlib
import pickle
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from ep_context.compile.inputs.samples import Feed, read_arrays, to_feed
from ep_context.compile.inputs.stated_values import StatedInputs
from ep_context.signature import shape_of
from epcache_base.problems import ModelError

LEAST_INPUTS = 8
_MOST_INPUTS = 10_000
_HELD_OUT_SHARE, _MOST_HELD_OUT = 4, 64
_BATCH_NAMES = ("n", "b", "bs")


class Example(NamedTuple):
    """One set of inputs. It waits in a file, so that only one is in memory."""

    path: Path

    def read(self) -> Feed:
        """Return the inputs."""
        feed: Feed = pickle.loads(self.path.read_bytes())
        return feed


class Calibration(NamedTuple):
    seen: list[Example]
    held_out: list[Example]
    """These set no range and no scale."""


def read_calibration(folder: Path, files: Mapping[str, str], inputs: Sequence[onnx.ValueInfoProto]) -> Calibration:
    """Return the distinct inputs among `files`. Their contents alone decide their order, and which are held out.

    Raises `invalid_calibration` if they are too few or do not fit `inputs`.
    """
    place, stated, digests = folder / "calibration", StatedInputs.read(folder), set[str]()
    place.mkdir(exist_ok=True)
    try:
        for group in _by_set(files):
            for label, arrays in read_arrays(folder, group, inputs, stated).items():
                for row in _rows(arrays, inputs, stated):
                    digests.add(_keep(label, to_feed(label, row, inputs, stated), place))
                    if len(digests) > _MOST_INPUTS:
                        raise ModelError("too_large", f"Calibration takes at most {_MOST_INPUTS:,} inputs. Send fewer.")
    except ModelError as error:
        if error.code != "invalid_samples":
            raise
        raise ModelError("invalid_calibration", error.detail.replace("sample", "calibration", 1)) from None
    if len(digests) < LEAST_INPUTS:
        raise ModelError(
            "invalid_calibration",
            f"The calibration data has too few distinct inputs: {len(digests)}. Give at least {LEAST_INPUTS}, and "
            "better 32 or more, that are like those which the model will get.",
        )
    examples = [Example(place / digest) for digest in sorted(digests)]
    count = min(len(examples) // _HELD_OUT_SHARE, _MOST_HELD_OUT)
    return Calibration(examples[count:], examples[:count])


def fitted(feed: Feed, inputs: Sequence[onnx.ValueInfoProto]) -> Feed:
    """Return the inputs cut, or padded with zeros, to the sizes that `inputs` fix."""
    result = dict(feed)
    for value in inputs:
        array = feed[value.name]
        shape = shape_of(value.type) or array.shape
        sizes = [size if isinstance(size, int) else own for size, own in zip(shape, array.shape, strict=True)]
        if tuple(sizes) != array.shape:
            array = array[tuple(map(slice, sizes))]
            result[value.name] = np.pad(array, [(0, size - own) for size, own in zip(sizes, array.shape, strict=True)])
    return result


def _by_set(files: Mapping[str, str]) -> list[dict[str, str]]:
    groups: dict[str, dict[str, str]] = {}
    for path, digest in sorted(files.items()):
        groups.setdefault(posixpath.dirname(path) if path.endswith(".pb") else path, {})[path] = digest
    return list(groups.values())


def _rows(arrays: Feed, inputs: Sequence[onnx.ValueInfoProto], stated: StatedInputs) -> Iterator[Feed]:
    """Yield each row of a batch as an input of its own, or else the arrays as they are."""
    positions = {name: f"arr_{number}" for number, name in enumerate(stated.required)}
    shapes = {each.name if each.name in arrays else positions.get(each.name): shape_of(each.type) for each in inputs}
    given = {name: shape for name, shape in shapes.items() if name in arrays and shape and arrays[name].ndim}
    counts = {len(arrays[name]) for name in given}
    if len(counts) != 1 or min(counts) < 2 or not all(_starts_with_batch(shape) for shape in given.values()):
        yield arrays
        return
    for row in range(min(counts)):
        yield arrays | {name: arrays[name][row : row + 1] for name in given}


def _starts_with_batch(shape: Sequence[int | str | None]) -> bool:
    first = shape[0]
    if isinstance(first, str):
        return "batch" in first.lower() or first.lower() in _BATCH_NAMES or first.startswith("unk__")
    return first == 1 or (first is None and len(shape) > 1)


def _keep(label: str, feed: Feed, place: Path) -> str:
    """Write the inputs into a file, and return its name, which is a digest of their values."""
    digest = hashlib.sha256()
    for name, array in feed.items():
        # An additive mask may be minus infinity.
        if array.dtype.kind == "f" and (np.isnan(array).any() or np.isposinf(array).any()):
            cause = f"input {name!r} has NaN or infinity, from which no range can be taken"
            raise ModelError("invalid_calibration", f"The calibration inputs {label!r} are unusable: {cause}.")
        digest.update(repr((name, array.shape)).encode())
        digest.update(repr(array.tolist()).encode() if array.dtype.kind == "O" else array.tobytes())
    (place / digest.hexdigest()).write_bytes(pickle.dumps(feed, protocol=5))
    return digest.hexdigest()
