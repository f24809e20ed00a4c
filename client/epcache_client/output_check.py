"""Compare a compiled model's outputs with the source's, on generated inputs.

This is the one module that uses NumPy, which comes with ONNX Runtime. A server's proof does more: it reads each
input's role from the graph, and tries each kind of node alone.
"""

import functools
import itertools
import math
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from epcache_client.problems import listing

_RUN_SECONDS = 60
_NOISE_FLOOR = 1e-6
_LARGEST_EXACT, _LARGEST_HALF = 1e30, 5e4
"""Beyond these, a value stands for "no limit" or does not fit, and is not compared."""
_NUMPY_TYPES = {"float": "float32", "double": "float64"}


class _Attempt(NamedTuple):
    batch: int
    size: int
    """Of the other free dimensions."""
    index_limit: int
    is_signed: bool


# Of each list, the first that the source accepts is a case. Images need large sizes, and decoders a single step.
_ATTEMPTS = (
    [_Attempt(1, size, limit, False) for size, limit in itertools.product((16, 1, 3, 64, 224), (100, 2))],
    [_Attempt(batch, size, limit, True) for batch, size, limit in itertools.product((2, 1), (9, 1, 32, 224), (100, 2))],
)
_PAST_STEPS = 4


class _Case(NamedTuple):
    feed: dict[str, Any]
    outputs: dict[str, Any]


class Reference:
    """What the source computes. The inputs are seeded, so a model always gets the same ones."""

    def __init__(self, run_options: Callable[[], Any], ranges: Mapping[str, Sequence[float]] = {}) -> None:
        self._run_options = run_options
        self._ranges = ranges
        self._cases: list[_Case] = []
        self.gap: str | None = None
        """What cannot be compared, and why."""

    def run(self, session: Any, *, may_be_random: bool) -> None:
        """Keep the outputs of the source's session, but none that are random or say nothing."""
        errors: list[str] = []
        options = self._run_options()
        # A generated input may be a loop's limit.
        timer = threading.Timer(_RUN_SECONDS, setattr, (options, "terminate", True))
        timer.start()
        try:
            for attempts in _ATTEMPTS:
                feeds = (functools.partial(_feed, session, attempt, self._ranges) for attempt in attempts)
                self._cases += itertools.islice(_accepted(session, feeds, options, errors, may_be_random), 1)
        finally:
            timer.cancel()
            timer.join()
        compared = {name for case in self._cases for name in case.outputs}
        if not self._cases:
            cause = f"it takes over {_RUN_SECONDS} s" if options.terminate else errors[0].rstrip(". \n")
            self.gap = f"no output was compared, since the source does not run on generated inputs: {cause}"
        elif left_out := [each.name for each in session.get_outputs() if each.name not in compared]:
            self.gap = f"outputs that are random, empty or not finite were not compared: {listing(left_out)}"

    def difference(self, session: Any, tolerance: float, *, is_exact: bool) -> str | None:
        """Describe the first output of `session` that is off by more than `tolerance`; None if there is none."""
        for case in self._cases:
            found = _outputs(session, case.feed, self._run_options())
            for name, expected in case.outputs.items():
                error = error_of(found[name], expected, _LARGEST_EXACT if is_exact else _LARGEST_HALF)
                if error == math.inf:
                    return f"{name!r} has another shape or type, or is not finite"
                if error > tolerance:
                    return f"{name!r} has an error of {error:.3g}, and the tolerance is {tolerance:g}"
        return None


def error_of(found: Any, expected: Any, largest: float = _LARGEST_EXACT) -> float:
    """Return the RMS of the difference over that of `expected`; for labels and indices, the share that differ."""
    if isinstance(expected, dict):
        if found.keys() != expected.keys():
            return math.inf
        found, expected = (np.array([each[key] for key in expected]) for each in (found, expected))
    if isinstance(expected, list):
        if len(found) != len(expected):
            return math.inf
        return max((error_of(*pair, largest) for pair in zip(found, expected, strict=True)), default=0.0)
    found, expected = np.asarray(found), np.asarray(expected)
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return math.inf
    is_quantised = expected.dtype.kind in "iu" and expected.dtype.itemsize <= 2
    if expected.dtype.kind != "f" and not is_quantised:
        return int(np.count_nonzero(found != expected)) / max(int(expected.size), 1)
    expected = expected.astype(np.float64)
    ordinary = np.abs(expected) < largest
    if not ordinary.any():  # there is nothing for large values to drown
        ordinary = np.isfinite(expected)
    found, expected = found[ordinary].astype(np.float64), expected[ordinary]
    if not np.isfinite(found).all():
        return math.inf
    floor = _NOISE_FLOOR * math.sqrt(max(expected.size, 1))
    return float(np.linalg.norm(found - expected)) / max(float(np.linalg.norm(expected)), floor)


def _accepted(
    session: Any, feeds: Iterable[Callable[[], dict[str, Any]]], options: Any, errors: list[str], may_be_random: bool
) -> Iterator[_Case]:
    """Yield a case for each feed that the source runs, and add to `errors` for the others."""
    for make_feed in feeds:
        try:
            feed = make_feed()
            outputs = _outputs(session, feed, options)
            again = _outputs(session, feed, options) if may_be_random else None
        except Exception as error:
            errors.append(str(error))
            continue
        telling = {name: value for name, value in outputs.items() if _says_something(value)}
        yield _Case(
            feed, {name: value for name, value in telling.items() if not (again and error_of(again[name], value))}
        )


def _outputs(session: Any, feed: dict[str, Any], options: Any) -> dict[str, Any]:
    session.disable_fallback()
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(names, feed, options), strict=True))


def _says_something(value: Any) -> bool:
    if not isinstance(value, np.ndarray):
        return bool(value)
    return bool(np.isfinite(value).any() if value.dtype.kind == "f" else value.size)


def _feed(session: Any, attempt: _Attempt, ranges: Mapping[str, Sequence[float]]) -> dict[str, Any]:
    """Return a value for each input that must be fed, or has a range."""
    random, feed = np.random.default_rng(0), {}
    for each in (
        *session.get_inputs(),
        *(each for each in session.get_overridable_initializers() if each.name in ranges),
    ):
        values = _generated(each, attempt, random)
        feed[each.name] = _within(values, ranges[each.name], attempt, random) if each.name in ranges else values
    return feed


def _within(values: Any, ends: Sequence[float], attempt: _Attempt, random: np.random.Generator) -> Any:
    """Return the plain case's values if they are in the range, and otherwise values from all of it."""
    low, high = ends
    if not attempt.is_signed and ((values >= low) & (values <= high)).all():
        return values
    if values.dtype.kind == "f":
        share = random.random(values.shape)
        return np.array(np.clip(low * (1 - share) + high * share, low, high), values.dtype)
    return np.array(random.integers(low, high, values.shape, values.dtype, endpoint=True))  # type: ignore[call-overload]


def _generated(declared: Any, attempt: _Attempt, random: np.random.Generator) -> Any:
    """Return values for an input, whose role is guessed from its name."""
    found = re.fullmatch(r"tensor\((bool|double|float|float16|u?int(?:8|16|32|64))\)", declared.type)
    if not found:
        raise TypeError(f"none can be made of the type {declared.type}")
    dtype, name = np.dtype(_NUMPY_TYPES.get(found[1], found[1])), declared.name.lower()
    shape = [
        _size(size, attempt, is_first=axis == 0 and len(declared.shape) > 1) for axis, size in enumerate(declared.shape)
    ]
    values: Any
    if "mask" in name:
        values = np.ones(shape)
    elif dtype.kind == "f":
        values = random.standard_normal(shape) if attempt.is_signed else random.uniform(0.1, 1, shape)
    elif dtype.kind == "b":
        values = random.random(shape) < 0.5 if math.prod(shape) > 1 else np.full(shape, attempt.is_signed)
    elif "position" in name and shape:
        values = np.broadcast_to(np.arange(shape[-1]), shape)
    elif "type" in name or "segment" in name:
        values = np.zeros(shape)
    elif "len" in name:
        values = np.full(shape, attempt.size if attempt.index_limit > 2 else 1)
    else:
        values = random.integers(1, attempt.index_limit, shape)  # never 0, which may be a divisor
    return np.array(values, dtype, order="C")


def _size(declared: int | str | None, attempt: _Attempt, *, is_first: bool) -> int:
    if isinstance(declared, int):
        return declared
    name = (declared or "").strip().lower()
    if "+" in name:
        return sum(
            int(term) if term.strip().isdecimal() else _size(term, attempt, is_first=False) for term in name.split("+")
        )
    if "past" in name:
        return _PAST_STEPS
    if "total" in name:
        return _PAST_STEPS + attempt.size
    return attempt.batch if is_first or "batch" in name else attempt.size
