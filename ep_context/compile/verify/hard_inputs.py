"""Values on which a kernel that is nearly right goes wrong."""

import math
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from ep_context import attributes
from ep_context.compile.graph.shapes import FLOATS
from ep_context.compile.inputs.hints import Interval
from ep_context.walk import operator_name

STYLES = 3
USUAL = 4
"""Most hard floats are no larger."""
_FAR_VALUES = 48
_FIRST_INEXACT = 1 << 26
_WHOLE_ATTENTION = ("com.microsoft.Attention", "com.microsoft.MultiHeadAttention")
"""Their inputs are normalised. On larger ones, the softmax magnifies float16's rounding until it looks like a fault."""


class Reach(NamedTuple):
    """What an input of a node can get in its model."""

    bounds: Interval
    """By the graph."""
    far: Interval | None = None
    """By runs of the source, if that goes beyond the usual hard values."""


def hard_values(
    random: np.random.Generator,
    dtype: np.dtype[Any],
    shape: list[int],
    style: int,
    node: onnx.NodeProto,
    bounds: Interval,
) -> NDArray[Any]:
    """Return data in one of the styles and within `bounds`, for an input of `node`."""
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < (0.5, 0.9, 0.1)[style])
    if dtype.kind == "f":
        values = np.asarray(_floats(random, shape, style)) / (4 if operator_name(node) in _WHOLE_ATTENTION else 1)
        values = _within(random, values, *bounds)
        infinities = [end for end in bounds if math.isinf(end)]
        if node.op_type in ("IsInf", "IsNaN") or (
            node.op_type == "Cast" and attributes.integer(node, "to", 0) in FLOATS
        ):
            values = np.where(random.random(shape) < 0.5, random.choice([np.nan, *infinities], shape), values)
        elif dtype == np.float64 and style == 1 and -np.inf in infinities:  # narrowing makes a number of it
            values = np.where(random.random(shape) < 0.2, -np.inf, values)
        return _as_half(values).astype(dtype)
    integers, (low, high) = np.asarray(_integers(random, dtype, shape, style)), map(int, bounds)
    if style == 0 and high < _FIRST_INEXACT:  # neighbours at the top of what it can be
        integers = high - np.abs(integers) % 6 if dtype.itemsize > 2 else integers
    others = random.integers(low, high, shape, dtype, endpoint=True)
    integers = np.where((integers >= low) & (integers <= high), integers.astype(dtype), others)
    if node.op_type in ("Div", "Mod"):
        integers = np.where((integers == 0) | (integers == -1), 3, integers)  # either can end the CPU's process
    return integers.astype(dtype)


def far_values(random: np.random.Generator, shape: tuple[int, ...], far: Interval) -> list[NDArray[Any]]:
    """Return enough tensors to hold values of every magnitude within `far`, on both sides of zero."""
    low, high = far
    sizes = np.geomspace(low if low > 0 else 0.01, max(-low, high, 0.02), _FAR_VALUES // 2)
    ladder = random.permutation(np.clip(np.concatenate([sizes, -sizes if low < 0 else sizes]), low, high))
    count = max(math.prod(shape), 1)
    return [_as_half(np.resize(np.roll(ladder, -start), shape)) for start in range(0, _FAR_VALUES, count)]


def _within(random: np.random.Generator, values: NDArray[Any], low: float, high: float) -> NDArray[Any]:
    """Replace the values outside an interval: by any in it if it is short, or else by ones near its nearer end."""
    if high - low <= 2 * USUAL:
        others = random.uniform(low, high, values.shape)
    else:
        others = np.clip(np.where(values < low, low + np.abs(values), high - np.abs(values)), low, high)
    return np.where((values >= low) & (values <= high), values, others)


def _as_half(values: NDArray[Any]) -> NDArray[Any]:
    """Round what fits to float16, so that a target that computes in it starts from the same numbers."""
    with np.errstate(over="ignore"):
        half = values.astype(np.float16)
    return np.where(np.isinf(half), values, half)


def attention_mask(random: np.random.Generator, dtype: np.dtype[Any], shape: list[int], style: int) -> NDArray[Any]:
    """Return what may be attended to, as booleans or as a bias. In one style, the first query sees nothing at all."""
    visible = np.asarray(random.random(shape) < 0.8)
    if shape:
        visible[..., 0] = True
        if style == 1:
            visible.reshape(-1, shape[-1] or 1)[:1] = False
    return visible if dtype.kind == "b" else np.where(visible, random.random(shape), -np.inf).astype(dtype)


def _floats(random: np.random.Generator, shape: list[int], style: int) -> Any:
    if style == 0:
        return 2 * random.standard_normal(shape, np.float32)
    # Halves give ties, zeros and the cases of rounding. Positive values reach what is undefined for others.
    return random.integers(-6, 7, shape) / 2 if style == 1 else random.uniform(0.05, 1.5, shape)


def _integers(random: np.random.Generator, dtype: np.dtype[Any], shape: list[int], style: int) -> Any:
    limits = np.iinfo(dtype)
    near = random.integers(0 if dtype.kind == "u" else -5, 6, shape)
    if style == 1:
        return near
    if dtype.itemsize <= 2:
        return random.integers(limits.min, limits.max, shape, endpoint=True)
    # Neighbours that float32 cannot tell apart; and for 64 bits, such as do not fit into 32.
    return near + (1 << 40 if style == 2 and dtype.itemsize == 8 else _FIRST_INEXACT + 7)
