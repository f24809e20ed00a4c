"""Values for an input that its role makes plausible. They are guesses: the source has the last word."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ep_context import attributes
from ep_context.compile.inputs.roles import Role, Use

Array = NDArray[Any]
ShapeOf = Callable[[str], list[int | None]]

_TABLES = {"input_ids": 2, "segment_ids": 4, "position_ids": 3}
"""Which input of `EmbedLayerNormalization` each kind of id looks up."""


@dataclass
class Slot:
    """One input of a model, in one case."""

    role: Role
    dtype: np.dtype[Any]
    shape: list[int]
    random: np.random.Generator
    node_seed: int
    """Equal for all inputs of a case, so that those of one node can agree with each other."""
    shape_of: ShapeOf
    is_weight: Callable[[str], bool]
    past: int
    new: int
    is_plain: bool
    """Positive numbers and no padding, which the fewest models reject."""
    flag: bool

    @property
    def use(self) -> Use:
        return self.role.uses[0]

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def input_shape(self, position: int = 0) -> list[int]:
        """Return the shape of another input of the node that reads this one, with 2 for an unknown size."""
        return [2 if size is None else size for size in self.shape_of(self.use.node.input[position])]


def data(slot: Slot) -> Array:
    """Return values for an input that has no special role."""
    if slot.dtype.kind == "O":
        return np.asarray(slot.random.integers(0, 3, slot.shape)).astype(str)
    if slot.dtype.kind == "b":
        if slot.count == 1:
            return flag(slot)
        return mask(slot) if slot.is_plain else slot.random.random(slot.shape) < 0.7
    if slot.dtype.kind in "iu":
        # Bytes are pixels or quantised values. Large integers are tried on each node alone.
        return slot.random.integers(1, np.iinfo(slot.dtype).max if slot.dtype.itemsize == 1 else 10, slot.shape)
    return positive(slot) if slot.is_plain else _as_half(slot.random.standard_normal(slot.shape))


def positive(slot: Slot) -> Array:
    """Return small values above zero."""
    return _as_half(slot.random.uniform(0.1, 1, slot.shape)) if slot.dtype.kind == "f" else count(slot)


def flag(slot: Slot) -> Array:
    """Return the state that the case gives this flag."""
    return np.full(slot.shape, slot.flag)


def count(slot: Slot) -> Array:
    """Return small counts. The offset of a `Trilu` may be negative too."""
    is_offset = bool(slot.role.uses) and slot.use.node.op_type == "Trilu"
    return slot.random.integers(-3 if is_offset else 1, 5, slot.shape)


def zero_point(slot: Slot) -> Array:
    """Return zero points: in the lower half of a narrow integer's range, and otherwise zeros."""
    return data(slot) // 2 if slot.dtype.kind in "iu" and slot.dtype.itemsize <= 2 else np.zeros(slot.shape)


def mask(slot: Slot) -> Array:
    """Return a mask that pads the end of the last row. With a row for each query, the first query sees nothing."""
    values = np.ones(slot.shape)
    if not slot.is_plain and values.ndim and values.size:
        width = slot.shape[-1]
        values.reshape(-1, width)[-1, width - width // 3 :] = 0
        # With two axes, the rows are more often those of a batch, and nobody sends a text that is all padding.
        if slot.shape[2:] and slot.shape[-2] > 1:
            values.reshape(-1, width)[0] = 0
    return values


def position(slot: Slot) -> Array:
    """Return successive positions that follow the cached steps and stay within their table."""
    limit = smallest_table(slot.role, slot.shape_of)
    width = slot.shape[-1] if slot.shape else 1
    room = 0 if slot.is_plain or slot.past or limit is None else max(limit - width - 2, 0)
    start = slot.past + slot.random.integers(0, room + 1)
    return np.broadcast_to((start + np.arange(width)) % (limit or math.inf), slot.shape or [1]).reshape(slot.shape)


def length(slot: Slot) -> Array:
    """Return sequence lengths that agree with the case's sizes."""
    formal, longest = slot.use.formal if slot.role.uses else "", slot.past + slot.new
    known = {"seqlens_k": longest - 1, "total_sequence_length": longest, "past_sequence_length": slot.past}
    if formal in known:
        return np.full(slot.shape, known[formal])
    if formal == "sequence_lens":
        node = slot.use.node
        longest = slot.input_shape()[attributes.integer(node, "time_axis", attributes.integer(node, "layout", 0))]
    elif formal == "nonpad_kv_seqlen":
        longest = slot.input_shape(1)[-2]
    values = np.asarray(slot.random.integers(longest if slot.is_plain else 1, longest + 1, slot.shape))
    if values.size > 1:
        values.reshape(-1)[0] = longest
    return values


def index(slot: Slot) -> Array:
    """Return indices that reach across the table, to its first and its last row."""
    node = slot.use.node
    if node.op_type in ("GatherND", "ScatterND") and slot.shape:
        sizes = slot.input_shape()[attributes.integer(node, "batch_dims", 0) :][: slot.shape[-1]]
        rows = _distinct(slot, math.prod(sizes), math.prod(slot.shape[:-1]))
        return np.stack(np.unravel_index(rows, sizes), axis=-1).reshape(slot.shape)
    limit = smallest_table(slot.role, slot.shape_of) or 2
    if node.op_type in ("Scatter", "ScatterElements"):
        axis = attributes.integer(node, "axis", 0)
        values = np.apply_along_axis(lambda row: _distinct(slot, limit, row.size), axis, np.empty(slot.shape))
    elif node.op_type in ("MaxUnpool", "TensorScatter"):
        return _distinct(slot, limit, slot.count).reshape(slot.shape)
    else:
        values = np.asarray(slot.random.integers(0, limit, slot.shape))
        if values.size > 2:
            values.reshape(-1)[[0, -1]] = 0, limit - 1
    if slot.use.offset:
        return np.asarray(values - slot.use.offset)
    # Nobody counts a vocabulary from its end.
    may_be_negative = slot.use.formal == "indices" and not slot.is_weight(node.input[0]) and slot.dtype.kind != "u"
    if may_be_negative and not slot.is_plain:
        return np.where(slot.random.random(slot.shape) < 0.5, values - limit, values)
    return values


def boxes(slot: Slot) -> Array:
    """Return corners within the image, in its pixels."""
    node, extent = slot.use.node, 8.0
    if slot.use.formal == "rois":
        scale = attributes.find(node, "spatial_scale")
        extent = min(slot.input_shape()[2:], default=8) / (scale.f if scale and scale.f else 1)
    corners = np.sort(slot.random.uniform(0, extent, [*slot.shape[:-1], 2, 2]), axis=-2).reshape(*slot.shape[:-1], 4)
    # MaxRoiPool has the image's number first.
    return _as_half(np.concatenate([np.zeros([*slot.shape[:-1], slot.shape[-1] - 4]), corners], axis=-1))


def smallest_table(role: Role, shape_of: ShapeOf) -> int | None:
    """Return the fewest rows among the tables that an input looks up, if their sizes are known."""
    limits = (_index_limit(use, shape_of) for use in role.uses)
    return min(filter(None, limits), default=None)


def _index_limit(use: Use, shape_of: ShapeOf) -> int | None:
    node = use.node
    if use.role not in ("index", "position"):
        return None
    table, axis = node.input[0], attributes.integer(node, "gather_axis", attributes.integer(node, "axis", 0))
    if node.op_type == "EmbedLayerNormalization":
        table, axis = node.input[_TABLES[use.formal]], 0
    elif node.op_type.endswith("RotaryEmbedding"):
        table, axis = node.input[2], 0
    elif node.op_type == "OneHot":
        table, axis = node.output[0], attributes.integer(node, "axis", -1)
    elif node.op_type == "MaxUnpool":
        return math.prod(size or 1 for size in shape_of(node.output[0]))
    elif use.formal in ("target", "labels"):
        axis = 1
    elif use.formal not in ("indices", "batch_indices"):
        return None
    shape = shape_of(table)
    return shape[axis] if -len(shape) <= axis < len(shape) else None


def _distinct(slot: Slot, limit: int, number: int) -> Array:
    """Return indices that differ, unless the node reduces. Which of two writes to one place wins is undefined."""
    may_repeat = attributes.text(slot.use.node, "reduction") not in ("", "none")
    return slot.random.choice(limit, number, replace=may_repeat or number > limit)


def _as_half(values: Any) -> Array:
    """Round to float16, so that a target that computes in it starts from the same numbers."""
    return np.asarray(values).astype(np.float16)
