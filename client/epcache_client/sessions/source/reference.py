"""Compare a compiled model's outputs with the source's, on generated inputs.

The measure is the server's. Its proof does more: it reads each input's role from the graph, and tries each kind of node
alone.
"""

import functools
import itertools
import math
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from epcache_base.error_measure import Comparison, difference
from epcache_base.problems import listing
from epcache_client.local.onnx_file import Summary

_RUN_SECONDS = 60
_RANDOM_PREFIXES = ("Random", "Bernoulli", "Multinomial", "Dropout")
_ROLE_WORDS = ("mask", "position", "type", "segment", "len")
_INTEGER_ARITHMETIC = {"Add", "CumSum", "Div", "Equal", "Greater", "Less", "Mod", "Mul", "Neg", "ReduceSum", "Sub"}
_LARGE = {"int32": 2**26, "uint32": 2**26, "int64": 2**40, "uint64": 2**40}
"""Past what a float, or 32 bits, can count."""
_LEAST_EXACT = 2**11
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
    is_large: bool = False


class Reference:
    """What the source computes. The inputs are seeded, so a model always gets the same ones."""

    def __init__(self, run_options: Callable[[], Any], ranges: Mapping[str, Sequence[float]] = {}) -> None:
        self._run_options = run_options
        self._ranges = ranges
        self._cases: list[_Case] = []
        self.gap: str | None = None
        """What cannot be compared, and why."""

    @property
    def has_outputs(self) -> bool:
        return any(case.outputs for case in self._cases)

    def run(self, session: Any, summary: Summary) -> None:
        """Keep the outputs of the source's session, but none that are random or say nothing."""
        errors: list[str] = []
        options = self._run_options()
        may_be_random = any(each.startswith(_RANDOM_PREFIXES) for each in summary.operators)
        # A generated input may be a loop's limit.
        timer = threading.Timer(_RUN_SECONDS, setattr, (options, "terminate", True))
        timer.start()
        try:
            for attempts in _ATTEMPTS:
                feeds = (functools.partial(_feed, session, attempt, self._ranges) for attempt in attempts)
                self._cases += itertools.islice(_accepted(session, feeds, options, errors, may_be_random), 1)
            if self._cases and (large := self._large_integers(self._cases[-1], summary)):
                feeds_of_large = [lambda: self._cases[-1].feed | large]
                accepted = _accepted(session, feeds_of_large, options, errors, may_be_random)
                self._cases += [case._replace(is_large=True) for case in accepted]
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
                counts = case.is_large and _is_wide_integer(expected) and np.abs(expected).max() > _LEAST_EXACT
                off = difference(found[name], expected, Comparison(True, not is_exact, each_value=bool(counts)))
                if off["error"] > tolerance:
                    where = " on large integers" if case.is_large else ""
                    return f"{name!r} is wrong{where}: {off['description']}, and the tolerance is {tolerance:g}"
        return None

    def _large_integers(self, case: _Case, summary: Summary) -> dict[str, Any]:
        """Return values such as timestamps for the integers that the model may compute with, or hand on."""
        random, large = np.random.default_rng(0), {}
        returns_integers = any(map(_is_wide_integer, case.outputs.values()))
        for name, values in case.feed.items():
            readers, start = summary.readers.get(name, set()), _LARGE.get(values.dtype.name)
            is_data = name not in self._ranges and not any(word in name.lower() for word in _ROLE_WORDS)
            if start and is_data and (readers & _INTEGER_ARITHMETIC or (returns_integers and readers - {"Cast"})):
                large[name] = np.array(random.integers(start, start + 1000, values.shape), values.dtype)
        return large


def _is_wide_integer(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.name in _LARGE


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
        noisy = [name for name in telling if again and difference(again[name], telling[name])["error"]]
        yield _Case(feed, {name: value for name, value in telling.items() if name not in noisy})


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
