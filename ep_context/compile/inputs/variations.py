"""Vary the values of inputs that a model has accepted, towards what real data has and noise lacks."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ep_context.compile.inputs.hints import Hint
from ep_context.compile.inputs.roles import DATA, Role
from ep_context.compile.inputs.samples import Feed
from ep_context.compile.inputs.values import Array

LATE = 3001
"""Past 2,048, float16 holds only every other whole number."""
_LEAST_SIGNAL = 16
_LEAST_VOCABULARY, _FIRST_ROWS = 1000, 10
_QUIET = 0.01
_SPEECH_LEVEL = 8192
"""In the steps of 16-bit samples."""


class _Input(NamedTuple):
    array: Array
    role: Role
    hint: Hint
    table: int | None
    """How many rows it can look up."""
    random: np.random.Generator

    @property
    def is_data(self) -> bool:
        return self.role.name == DATA and self.hint.default is None

    @property
    def is_signal(self) -> bool:
        return self.is_data and self.array.dtype.kind == "f" and self.array.size >= _LEAST_SIGNAL

    @property
    def is_wide_integer(self) -> bool:
        return self.is_data and self.array.dtype.kind in "iu" and self.array.dtype.itemsize > 1


class Variation(NamedTuple):
    description: str
    change: Callable[[_Input], Array | None]
    is_guess: bool = False
    """Nothing in the graph says that the model is meant for such values."""


def vary(
    variation: Variation, feed: Feed, roles: Mapping[str, Role], hints: Mapping[str, Hint], tables: Mapping[str, int]
) -> Feed | None:
    """Return `feed` with other values of the same shapes; None if the variation suits none of its inputs."""
    random, changed = np.random.default_rng((*VARIATIONS, LARGE_INTEGERS).index(variation)), {}
    for name, array in feed.items():
        if isinstance(array, np.ndarray) and array.size and array.dtype.kind in "iuf":
            values = variation.change(_Input(array, roles[name], hints[name], tables.get(name), random))
            if values is not None:
                with np.errstate(over="ignore", invalid="ignore"):
                    changed[name] = hints[name].limit(np.array(np.broadcast_to(values, array.shape), array.dtype))
    return feed | changed if any(not np.array_equal(changed[name], feed[name]) for name in changed) else None


def _patches(each: _Input) -> Array:
    """Return values around 0 that are alike near each other, with edges, as in pictures and sounds."""
    shape, total = each.array.shape, np.zeros(each.array.shape, np.float32)
    for width in (1, 4, 16, 64):
        layer = each.random.standard_normal([-(-size // width) if size > 4 else size for size in shape], np.float32)
        for axis, size in enumerate(shape):
            layer = layer.take(np.arange(size) // (width if size > 4 else 1), axis)
        total += layer * (0.2 if width == 1 else 0.5)
    return total.astype(np.float16)


def _pixels(each: _Input) -> Array:
    return np.clip(np.rint(128 + 96 * _patches(each).astype(np.float32)), 0, 255)


def _smooth(each: _Input) -> Array | None:
    if each.is_data and each.array.dtype == np.uint8 and each.array.size >= _LEAST_SIGNAL:
        return _pixels(each)
    return each.hint.fit(_patches(each)) if each.is_signal else None


def _fading(each: _Input) -> Array | None:
    if not (each.is_signal or (each.is_data and each.array.dtype == np.int16 and each.array.ndim)):
        return None
    shape = each.array.shape
    axis = len(shape) - 1 - int(np.argmax(shape[::-1]))
    place = np.linspace(0, 1, shape[axis]).reshape([-1] + [1] * (len(shape) - axis - 1))
    unit = each.random.standard_normal(shape) / 3 * np.select([place < 0.4, place < 0.7], [1, _QUIET], 0)
    return each.hint.fit(unit.astype(np.float16)) if each.is_signal else np.clip(unit, -1, 1) * 32767


def _loud(each: _Input) -> Array | None:
    is_sound = each.is_signal and each.hint.becomes_level and sum(size > 2 for size in each.array.shape) == 1
    if not is_sound or each.hint.stated or each.hint.scale != 1:
        return None
    return np.asarray(np.clip(_patches(each).astype(np.float32) * _SPEECH_LEVEL, -32752, 32752), np.float16)


def _silence(each: _Input) -> Array | None:
    return np.zeros(()) if each.is_data and each.array.size >= _LEAST_SIGNAL else None


def _bytes(each: _Input) -> Array | None:
    if not (each.is_data and each.array.dtype.kind in "iu"):
        return None
    low = -128 if each.array.dtype == np.int8 else 0
    return _with_ends(each.random.integers(low, low + 256, each.array.shape), low, low + 255)


def _compared(each: _Input) -> Array | None:
    """Return the constants, and for integers their neighbours too. Any role but plain data has its own values."""
    if not (each.is_data and each.hint.compared):
        return None
    values = each.random.choice(each.hint.compared, each.array.shape)
    if each.array.dtype.kind == "f":
        values = values.astype(np.float32).clip(-6e4, 6e4).astype(np.float16)
        return np.where(each.random.random(values.shape) < 0.5, values, each.array)
    return np.asarray(values + each.random.choice([0, 0, 0, -1, 1], values.shape) * (values.size > 1))


def _late(each: _Input) -> Array | None:
    if each.role.name == "position":
        last = each.table - 1 if each.table else each.hint.stated[1] if each.hint.stated else None
        last = last if each.array.dtype.itemsize > 1 else min(last or 127, 127)
        return each.array + int(LATE if last is None else max(last - int(each.array.max()), 0))
    return _large(each) if each.hint.becomes_angle else None


def _first_rows(each: _Input) -> Array | None:
    """Return low ids. A vocabulary starts with its special and commonest tokens, on which values peak."""
    is_id = each.role.name == "index" and not each.role.uses[0].offset
    if not is_id or (each.table or 0) < _LEAST_VOCABULARY:
        return None
    rows = each.random.integers(0, _FIRST_ROWS, each.array.shape)
    return np.where(each.random.random(rows.shape) < 0.75, rows, each.array)


def _large(each: _Input) -> Array | None:
    if not (each.is_wide_integer and each.hint.becomes_float):
        return None
    return each.random.integers(LATE, 2 * LATE, each.array.shape)


def _huge(each: _Input) -> Array | None:
    if not (each.is_wide_integer and each.array.dtype.itemsize >= 4):
        return None
    start = 2**40 if each.array.dtype.itemsize == 8 else 2**26
    return each.random.integers(start, start + 1000, each.array.shape)


def _raw_pixels(each: _Input) -> Array | None:
    shape = each.array.shape
    is_picture = (len(shape) > 3 or 3 in shape) and len(shape) > 2 and min(shape[-3:]) <= 4 < 8 <= sorted(shape[-3:])[1]
    return _pixels(each) if each.is_signal and is_picture and each.hint.scale == 1 and not each.hint.stated else None


def _whole_range(each: _Input) -> Array | None:
    if each.hint.stated is None or each.role.name not in (DATA, "index", "positive", "count"):
        return None
    low, high = each.hint.stated
    if each.array.dtype.kind == "f":
        return _with_ends(each.random.uniform(low, high, each.array.shape), low, high)
    values = each.random.integers(int(low), int(high), each.array.shape, each.array.dtype, endpoint=True)
    return _with_ends(values, low, high)


def _other_than_default(each: _Input) -> Array | None:
    if each.hint.default is None or each.array.dtype.kind != "f":
        return None
    return np.where(each.array == 0, 0.5, each.array * 0.75)


def _with_ends(values: Array, low: float, high: float) -> Array:
    values = np.array(values)
    values.reshape(-1)[0] = low
    values.reshape(-1)[-1] = high
    return values


VARIATIONS = (
    Variation("smooth values", _smooth),
    Variation("values that fade into silence", _fading),
    Variation("silence", _silence),
    Variation("sound in the range of 16 bits", _loud),
    Variation("the whole range of a byte", _bytes),
    Variation("the constants that inputs are compared with", _compared),
    Variation("the first ids of a vocabulary", _first_rows),
    Variation("late positions", _late),
    Variation("the whole of the stated ranges", _whole_range),
    Variation("other values than the defaults", _other_than_default),
    Variation("pixels from 0 to 255", _raw_pixels, is_guess=True),
    Variation("whole numbers in the thousands", lambda each: None if _late(each) is not None else _large(each), True),
)
LARGE_INTEGERS = Variation("large integers", _huge)
"""For outputs that no float reaches."""
