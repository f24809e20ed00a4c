"""How far an output is from the reference, as one number that a tolerance can bound."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from epcache_base.differences import INCOMPARABLE, Difference

_NOISE_FLOOR = 1e-6
_BLOCK = 1 << 18
_LIMITLESS = 1e30
"""Attention masks are filled with the lowest float, which would drown every other value."""
_LARGEST_HALF = float(np.finfo(np.float16).max)
NOT_FINITE = "it has NaN or infinity in other places"
CHANNEL_ALLOWANCE = 4
"""How many times the whole output's tolerance a single channel may be off."""
_LEAST_CHANNEL_VALUES = 8
_DROWNING_SIZE, _DROWNED_SHARE = 10, 0.02
"""In an output with at least that RMS, a channel below this share of it hardly counts. In a smaller output, a channel
that is so small is more often a feature that lies near zero by chance, with as much noise as the others."""
_CHANNEL_FLOOR = 0.05
"""A channel counts as no smaller than this."""


class Comparison(NamedTuple):
    """How an output is compared with the reference."""

    is_generated: bool = False
    """No user would send inputs that make NaN or pass the target's range, so those places are not compared."""
    is_half: bool = False
    """The target computes in float16."""
    each_value: bool = False
    """The worst value counts, and integers are exact. That suits one node, where no errors have added up."""
    is_quantised: bool = False
    """With `each_value`: integers are rounded results, which may be one step off."""
    floor: float = 0
    """The output counts as no smaller than this, so that nobody's rounding looks large beside next to nothing."""
    parts: tuple[int, tuple[int, ...]] | None = None
    """An axis, and the sizes of the values that were joined along it. Each is a channel, however small."""


_WHOLE_MODEL = Comparison()


def difference(actual: Any, expected: Any, comparison: Comparison = _WHOLE_MODEL) -> Difference:
    """Return how far `actual` is from `expected`.

    For numbers, that is the RMS of the difference over the RMS of `expected`, or a part of the worst channel's if that
    is more. For labels, it is the share that differ.
    """
    if isinstance(expected, dict):
        if actual.keys() != expected.keys():
            return _incomparable("its keys differ")
        return difference(np.array([actual[key] for key in expected]), np.array(list(expected.values())), comparison)
    if isinstance(expected, list):
        if len(actual) != len(expected):
            return _incomparable(f"it has {len(actual)} items instead of {len(expected)}")
        empty: Difference = {"error": 0.0, "description": "it is empty"}
        items = (difference(found, wanted, comparison) for found, wanted in zip(actual, expected, strict=True))
        return max([empty, *items], key=lambda found: found["error"])
    actual, expected = np.asarray(actual), np.asarray(expected)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        found, wanted = (f"{array.dtype}{list(array.shape)}" for array in (actual, expected))
        return _incomparable(f"it is {found} instead of {wanted}")
    # Narrow integers are quantised numbers; wide ones are indices, where near is as wrong as far.
    are_numbers = comparison.is_quantised if comparison.each_value else expected.dtype.itemsize <= 2
    if expected.dtype.kind in "bOUS" or (expected.dtype.kind in "iu" and not are_numbers):
        return _label_difference(actual, expected, comparison)
    return _numeric_difference(actual, expected, comparison)


def has_finite_values(expected: Any) -> bool:
    """Return False for floats with no finite value, which would match any others that have none."""
    is_float = isinstance(expected, np.ndarray) and expected.dtype.kind == "f" and expected.size
    return not is_float or bool(np.isfinite(expected).any())


def size_of(output: Any) -> float | None:
    """Return the RMS of a tensor's ordinary numbers; None if it is no tensor of numbers."""
    if not (isinstance(output, np.ndarray) and output.dtype.kind in "biuf"):
        return None
    total = sum(float(np.square(block[np.abs(block) < _LIMITLESS]).sum()) for block in _blocks(output))
    return float((total / max(output.size, 1)) ** 0.5)


def _label_difference(actual: Any, expected: Any, comparison: Comparison) -> Difference:
    differs = np.asarray(actual != expected)
    if comparison.is_generated and expected.dtype.kind == "i" and expected.dtype.itemsize >= 4:
        differs = differs & (expected != np.iinfo(expected.dtype).min)  # what a cast makes of infinity is undefined
    share = int(np.count_nonzero(differs)) / max(expected.size, 1)
    if share and comparison.each_value:
        return _incomparable(f"it has {actual[differs].flat[0]} for {expected[differs].flat[0]}")
    return {"error": share, "description": f"a share of {share:.3g} of its values differ"}


def _numeric_difference(actual: Any, expected: Any, comparison: Comparison) -> Difference:
    squared_error = squared_size = largest = 0.0
    for found, wanted in zip(_blocks(actual), _blocks(expected), strict=True):
        ordinary = _is_ordinary(wanted, comparison)
        if not (np.isfinite(found[ordinary]).all() and _agree_beyond(found[~ordinary], wanted[~ordinary], comparison)):
            return _incomparable(NOT_FINITE)
        error = np.abs(found[ordinary] - wanted[ordinary])
        squared_error += float(np.square(error).sum())
        squared_size += float(np.square(wanted[ordinary]).sum())
        largest = max(largest, float(error.max(initial=0)))
    size = max((squared_size / max(expected.size, 1)) ** 0.5, _NOISE_FLOOR, comparison.floor)
    if comparison.each_value:
        return _worst_value(actual, expected, comparison, size)
    relative = min((squared_error / max(expected.size, 1)) ** 0.5 / size, INCOMPARABLE)
    whole: Difference = {
        "error": relative,
        "description": f"its relative error is {relative:.3g} (largest {largest:.3g})",
    }
    may_drown = relative and expected.ndim and size >= _DROWNING_SIZE
    channels = _channel_differences(actual, expected, comparison, _DROWNED_SHARE * size) if may_drown else ()
    return max([whole, *channels], key=lambda found: found["error"])


def _channel_differences(actual: Any, expected: Any, comparison: Comparison, drowned: float) -> Iterator[Difference]:
    """Yield the worst small slice along each axis. One RMS would let boxes of 640 drown scores that are all ruined."""
    sums = {axis: np.zeros((3, length)) for axis, length in enumerate(expected.shape) if length > 1}
    along = int(np.argmax(expected.shape))
    step = max(_BLOCK * expected.shape[along] // expected.size, 1)
    for start in range(0, expected.shape[along], step):
        block = (*[slice(None)] * along, slice(start, start + step))
        wanted = expected[block].astype(np.float64)
        ordinary = _is_ordinary(wanted, comparison)
        wanted = np.where(ordinary, wanted, 0)
        terms = np.square(np.where(ordinary, actual[block], 0) - wanted), np.square(wanted), wanted != 0
        for axis, totals in sums.items():
            others = tuple(each for each in range(expected.ndim) if each != axis)
            totals[:, block[-1] if axis == along else slice(None)] += [term.sum(others) for term in terms]
    for axis, totals in sums.items():
        count = expected.size // expected.shape[axis]
        if count >= _LEAST_CHANNEL_VALUES:
            yield _worst_channel(totals, count, drowned, f"at index {{}} of axis {axis}")
        elif comparison.parts and comparison.parts[0] == axis and sum(comparison.parts[1]) == expected.shape[axis]:
            lengths = np.array(comparison.parts[1])
            joined = np.add.reduceat(totals, np.cumsum(lengths) - lengths, axis=1)
            yield _worst_channel(joined, count * lengths, drowned, f"in part {{}} along axis {axis}")


def _worst_channel(totals: Any, count: Any, drowned: float, place: str) -> Difference:
    """Return the worst of the channels whose RMS is below `drowned`."""
    squared_error, squared_size, filled = totals / count
    errors = np.sqrt(squared_error) / np.maximum(np.sqrt(squared_size), _CHANNEL_FLOOR)
    # What is mostly zero, as after a Relu, has no size of its own.
    errors[(filled < 0.5) | (squared_size >= drowned**2)] = 0
    worst = int(errors.argmax())
    description = f"its relative error {place.format(worst)} is {errors[worst]:.3g}"
    return {"error": min(float(errors[worst]) / CHANNEL_ALLOWANCE, INCOMPARABLE), "description": description}


def _worst_value(actual: Any, expected: Any, comparison: Comparison, size: float) -> Difference:
    """Return the worst error, relative to its value plus `size`, so that neither a large nor a tiny one misleads."""
    worst: Difference = {"error": 0.0, "description": "it is equal"}
    step = 1 if expected.dtype.kind in "iu" else 0  # a rounded result may be one off
    for found, wanted in zip(_blocks(actual), _blocks(expected), strict=True):
        ordinary = _is_ordinary(wanted, comparison)
        errors = (np.abs(found[ordinary] - wanted[ordinary]) - step) / (np.abs(wanted[ordinary]) + size)
        if errors.max(initial=0) > worst["error"]:
            place = errors.argmax()
            description = f"it has {found[ordinary][place]:.6g} for {wanted[ordinary][place]:.6g}"
            worst = {"error": min(float(errors[place]), INCOMPARABLE), "description": description}
    return worst


def _is_ordinary(wanted: Any, comparison: Comparison) -> Any:
    return np.abs(wanted) < (0.9 * _LARGEST_HALF if comparison.is_half and comparison.is_generated else _LIMITLESS)


def _agree_beyond(found: Any, wanted: Any, comparison: Comparison) -> bool:
    """Return whether the values that stand for "no limit", or are NaN, do so in both."""
    agree = np.isclose(found, wanted, rtol=1e-2, equal_nan=True)
    if comparison.is_half:
        agree |= (np.sign(found) == np.sign(wanted)) & (np.abs(found) > _LARGEST_HALF / 2)
    if comparison.is_generated:
        agree |= comparison.is_half | (np.isnan(wanted) if comparison.each_value else ~np.isfinite(wanted))
    return bool(agree.all())


def _blocks(array: Any) -> Iterator[Any]:
    flat = array.reshape(-1)
    return (flat[start : start + _BLOCK].astype(np.float64) for start in range(0, flat.size, _BLOCK))


def _incomparable(description: str) -> Difference:
    return {"error": INCOMPARABLE, "description": description}
