"""Values on which a kernel that is nearly right goes wrong."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from ep_context import attributes
from ep_context.compile.shapes import FLOATS
from ep_context.walk import operator_name

STYLES = 3
_WHOLE_ATTENTION = ("com.microsoft.Attention", "com.microsoft.MultiHeadAttention")
"""Their inputs are normalised. On larger ones, the softmax magnifies float16's rounding until it looks like a fault."""


def hard_values(
    random: np.random.Generator, dtype: np.dtype[Any], shape: list[int], style: int, node: onnx.NodeProto
) -> NDArray[Any]:
    """Return data in one of the styles, for an input of `node`."""
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < (0.5, 0.9, 0.1)[style])
    if dtype.kind == "f":
        values = np.asarray(_floats(random, shape, style))
        if node.op_type in ("IsInf", "IsNaN") or (
            node.op_type == "Cast" and attributes.integer(node, "to", 0) in FLOATS
        ):
            values = np.where(random.random(shape) < 0.5, random.choice([np.nan, np.inf, -np.inf], shape), values)
        elif dtype == np.float64 and style == 1:  # narrowing makes a number of it
            values = np.where(random.random(shape) < 0.2, -np.inf, values)
        elif operator_name(node) in _WHOLE_ATTENTION:
            values = values / 4
        # Through float16, so that a target that computes in it starts from the same numbers.
        return values.astype(np.float16).astype(dtype)
    integers = np.asarray(_integers(random, dtype, shape, style))
    if node.op_type in ("Div", "Mod"):
        integers = np.where((integers == 0) | (integers == -1), 3, integers)  # either can end the CPU's process
    return integers.astype(dtype)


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
    return near + (1 << 40 if style == 2 and dtype.itemsize == 8 else (1 << 26) + 7)
