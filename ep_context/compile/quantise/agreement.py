"""How well a model's outputs agree with the float model's, over several inputs."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ep_context.compile.backends.interface import Values
from ep_context.compile.messages import Agreement
from epcache_base.differences import INCOMPARABLE
from epcache_base.error_measure import Comparison, difference, size_of

Sizes = dict[str, list[float]]

_MASKED = 3e4
"""A score beyond this stands for "never", and has another value in float16."""
_LEAST_SPREAD = 0.02


def usual_sizes(outputs: Iterable[Values]) -> Sizes:
    """Return each output's RMS over all inputs. One on which it is near zero must not make a small error look large."""
    squares: dict[str, list[list[float]]] = {}
    for values in outputs:
        for name, value in values.items():
            squares.setdefault(name, []).append([(size_of(each) or 0) ** 2 for each in _views(value)])
    sizes = {name: np.sqrt([np.mean(view) for view in zip(*each, strict=False)]) for name, each in squares.items()}
    return {name: np.maximum(each, _LEAST_SPREAD * each[0]).tolist() for name, each in sizes.items()}


def _views(value: Any) -> list[Any]:
    """Return a value and, if it may be rows of scores, those less their means.

    An answer depends on their differences alone, and a large offset would hide an error in those.
    """
    if not (isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.ndim in (2, 3) and value.size):
        return [value]
    scores = np.where(np.abs(value.astype(np.float32)) < _MASKED, value, 0).astype(np.float32)
    return [value, scores - scores.mean(-1, keepdims=True)]


def agreements(pairs: Iterable[tuple[Values, Values]], sizes: Sizes) -> dict[str, Agreement]:
    """Return the figures for each value that the float model gave. A pair is what was found, and what it gave."""
    rows: dict[str, list[tuple[float, float | None, float | None]]] = {}
    for found, wanted in pairs:
        for name in wanted:
            views = zip(_views(found[name]), _views(wanted[name]), sizes[name], strict=False)
            error = max(difference(a, b, Comparison(is_half=True, floor=size))["error"] for a, b, size in views)
            is_alike = error < INCOMPARABLE and isinstance(wanted[name], np.ndarray) and wanted[name].size
            figures = _cosine_and_top(found[name], wanted[name]) if is_alike else (None, None)
            rows.setdefault(name, []).append((error, *figures))
    return {
        name: {
            "error": min(math.sqrt(np.mean([row[0] ** 2 for row in each])), INCOMPARABLE),
            "cosine": _mean([row[1] for row in each]),
            "top_agreement": _mean([row[2] for row in each]),
        }
        for name, each in rows.items()
    }


def worst_error(found: Mapping[str, Agreement]) -> float:
    """Return the largest error of any value."""
    return max((each["error"] for each in found.values()), default=0)


def _cosine_and_top(found: Any, wanted: Any) -> tuple[float | None, float | None]:
    """Return the cosine, and the share of places at which the top answer is the same. Labels are answers already."""
    if wanted.dtype.kind != "f":
        return None, float(np.mean(found == wanted))
    is_ordinary = np.abs(wanted.astype(np.float32)) < _MASKED
    ours, theirs = (np.where(is_ordinary, each, 0).astype(np.float64).ravel() for each in (found, wanted))
    lengths = float(np.linalg.norm(ours) * np.linalg.norm(theirs))
    has_answers = wanted.ndim and wanted.shape[-1] > 1
    top = float(np.mean(found.argmax(-1) == wanted.argmax(-1))) if has_answers else None
    return float(ours @ theirs) / lengths if lengths else None, top


def _mean(figures: list[float | None]) -> float | None:
    known = [each for each in figures if each is not None]
    return float(np.mean(known)) if known else None
