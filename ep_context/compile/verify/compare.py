"""How far an output is from the reference, as one number that a tolerance can bound."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ep_context.compile.messages import Difference

INCOMPARABLE = 1e30
"""The error of outputs that differ in kind. No tolerance reaches it, and unlike infinity it is JSON."""

_NOISE_FLOOR = 1e-6
_BLOCK = 1 << 18


def difference(actual: Any, expected: Any) -> Difference:
    """For numbers, the RMS of the difference over the RMS of `expected`; for labels, the share that differ."""
    if isinstance(expected, dict):
        if actual.keys() != expected.keys():
            return _incomparable("its keys differ")
        return difference(np.array([actual[key] for key in expected]), np.array(list(expected.values())))
    if isinstance(expected, list):
        if len(actual) != len(expected):
            return _incomparable(f"it has {len(actual)} items instead of {len(expected)}")
        empty: Difference = {"error": 0.0, "description": "it is empty"}
        return max([empty, *map(difference, actual, expected)], key=lambda found: found["error"])
    actual, expected = np.asarray(actual), np.asarray(expected)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        found, wanted = (f"{array.dtype}{list(array.shape)}" for array in (actual, expected))
        return _incomparable(f"it is {found} instead of {wanted}")
    # Narrow integers are quantised numbers; wide ones are indices, where near is as wrong as far.
    if expected.dtype.kind in "bOUS" or (expected.dtype.kind in "iu" and expected.dtype.itemsize > 2):
        share = int(np.count_nonzero(actual != expected)) / max(expected.size, 1)
        return {"error": share, "description": f"a share of {share:.3g} of its values differ"}
    return _numeric_difference(actual, expected)


def has_finite_values(expected: Any) -> bool:
    """An output that is NaN throughout would match any other that is."""
    is_float = isinstance(expected, np.ndarray) and expected.dtype.kind == "f" and expected.size
    return not is_float or bool(np.isfinite(expected).any())


def _numeric_difference(actual: Any, expected: Any) -> Difference:
    squared_error = squared_size = largest = 0.0
    for found, wanted in zip(_blocks(actual), _blocks(expected), strict=True):
        # Attention masks are filled with the lowest float, which would drown every other value.
        ordinary = np.abs(wanted) < 1e30
        special = np.allclose(found[~ordinary], wanted[~ordinary], rtol=1e-2, equal_nan=True)
        if not (special and np.isfinite(found[ordinary]).all()):
            return _incomparable("it has NaN or infinity in other places")
        error = np.abs(found[ordinary] - wanted[ordinary])
        squared_error += float(np.square(error).sum())
        squared_size += float(np.square(wanted[ordinary]).sum())
        largest = max(largest, float(error.max(initial=0)))
    floor = _NOISE_FLOOR**2 * max(expected.size, 1)
    relative = min((squared_error / max(squared_size, floor)) ** 0.5, INCOMPARABLE)
    return {"error": relative, "description": f"its relative error is {relative:.3g} (largest {largest:.3g})"}


def _blocks(array: Any) -> Iterator[Any]:
    flat = array.reshape(-1)
    return (flat[start : start + _BLOCK].astype(np.float64) for start in range(0, flat.size, _BLOCK))


def _incomparable(description: str) -> Difference:
    return {"error": INCOMPARABLE, "description": description}
