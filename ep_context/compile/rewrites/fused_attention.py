"""The attention that ONNX Runtime's optimiser fuses, in plain operators. They follow its CPU kernels."""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from ep_context.compile.rewrites.attention import join_heads, split_heads
from ep_context.compile.rewrites.fused_layers import FIRST_OPSET
from ep_context.compile.rewrites.replacement import Replacement

_DEFAULT_FILTER = -10000.0
_LOWEST_SCORE = -30000.0
"""Stands for any lower score. A target that computes in float16 would make that infinite, and a hidden row NaN."""


class _Heads(NamedTuple):
    """Queries, keys and values as [batch, head, step, size]."""

    q: str
    k: str
    v: str
    query_width: int
    value_width: int


def packed_attention(new: Replacement) -> bool:
    """Spell Microsoft's Attention, which has its own projection and one cache for keys and values."""
    x, weights, bias, mask, past, score_bias, shared_length = new.inputs(7)
    attributes, total = new.attributes, (new.shape(weights) or [None])[-1]
    unusual = shared_length or attributes.get("do_rotary") or attributes.get("past_present_share_buffer")
    if unusual or not (isinstance(total, int) and _can_spell(new, mask)):
        return False
    heads, widths = attributes["num_heads"], attributes.get("qkv_hidden_sizes") or [total // 3] * 3
    packed = new.add("MatMul", x, weights)
    packed = new.add("Add", packed, bias) if bias else packed
    q, k, v = (
        split_heads(new, new.slice(packed, 2, sum(widths[:n]), sum(widths[: n + 1])), heads, widths[n] // heads)
        for n in range(3)
    )
    if past:
        k, v = (new.add("Concat", new.add("Gather", past, n), fresh, axis=2) for n, fresh in enumerate((k, v)))
    if present := new.outputs(2)[1]:
        shape = new.add("Concat", [1], new.add("Shape", k), axis=0)
        new.add("Concat", new.add("Reshape", k, shape), new.add("Reshape", v, shape), axis=0, output=present)
    _attend(new, _Heads(q, k, v, widths[0], widths[2]), mask, score_bias)
    return True


def multi_head_attention(new: Replacement) -> bool:
    """Spell MultiHeadAttention, for keys and values that are new or, as in cross-attention, already split."""
    query, key, value, bias, mask, score_bias, past_key, past_value = new.inputs(8)
    heads, shapes = new.attributes["num_heads"], [new.shape(name) for name in (query, key, value)]
    ranks = [len(shape) for shape in shapes]
    if ranks not in ([3, 3, 3], [3, 4, 4]) or any(new.node.input[8:]) or any(new.node.output[3:]):
        return False
    width, last, is_split = shapes[0][-1], shapes[2][-1], ranks[1] == 4
    if not (isinstance(width, int) and isinstance(last, int) and _can_spell(new, mask)):
        return False
    may_be_crossed = is_split or shapes[0][1] is None or shapes[0][1] != shapes[1][1]
    uses_cache = past_key or any(new.node.output[1:])
    if (is_split and uses_cache) or (may_be_crossed and new.attributes.get("unidirectional")):
        return False
    value_width = last * heads if is_split else last

    def split(x: str, start: int, size: int) -> str:
        x = new.add("Add", x, new.slice(bias, 0, start, start + size)) if bias else x
        return split_heads(new, x, heads, size // heads)

    q = split(query, 0, width)
    k, v = (key, value) if is_split else (split(key, width, width), split(value, 2 * width, value_width))
    if past_key:
        k, v = new.add("Concat", past_key, k, axis=2), new.add("Concat", past_value, v, axis=2)
    for made, present in zip((k, v), new.outputs(3)[1:], strict=True):
        if present:
            new.add("Identity", made, output=present)
    _attend(new, _Heads(q, k, v, width, value_width), mask, score_bias)
    return True


def _can_spell(new: Replacement, mask: str) -> bool:
    """Return whether the mask, if there is one, has a length for each row, or a flag for each key."""
    shape, batch = new.shape(mask), new.shape(new.node.input[0])[:1]
    is_longer = any(isinstance(size, int) and size != rows for size, rows in zip(shape, batch, strict=False))
    return new.opset >= FIRST_OPSET and (not mask or len(shape) in (2, 3) or (len(shape) == 1 and not is_longer))


def _attend(new: Replacement, heads: _Heads, mask: str, score_bias: str) -> None:
    attributes, number = new.attributes, new.dtype(new.node.input[0]).type
    scale = attributes.get("scale") or (heads.query_width // attributes["num_heads"]) ** -0.5
    scores = new.add("MatMul", new.add("Mul", heads.q, number(scale)), new.add("Transpose", heads.k, perm=[0, 1, 3, 2]))
    scores = new.add("Add", scores, score_bias) if score_bias else scores
    keys = new.size(heads.k, 2)
    if mask:
        hiding = attributes.get("mask_filter_value", _DEFAULT_FILTER)
        # Adding a huge number leaves nothing of the score.
        hidden = number(_LOWEST_SCORE) if hiding < _LOWEST_SCORE else new.add("Add", scores, number(hiding))
        scores = new.add("Where", _shown_keys(new, mask, keys), scores, hidden)
    if attributes.get("unidirectional"):
        own = new.add("Reshape", new.add("Range", new.add("Sub", keys, new.size(heads.q, 2)), keys, 1), [-1, 1])
        scores = new.add("Where", new.add("Less", own, new.add("Range", 0, keys, 1)), number(_LOWEST_SCORE), scores)
    join_heads(new, new.add("MatMul", new.add("Softmax", scores, axis=3), heads.v), heads.value_width)


def _shown_keys(new: Replacement, mask: str, keys: str) -> str:
    """Return which keys the mask shows, in a shape that broadcasts to the scores."""
    rank = len(new.shape(mask))
    if rank == 1:
        places = new.add("Cast", new.add("Range", 0, keys, 1), to=TensorProto.INT32)
        return new.add("Less", places, new.add("Reshape", mask, [-1, 1, 1, 1]))
    if rank == 2:
        flags = new.add("Reshape", mask, [0, 1, 1, -1])
    else:
        flags = new.add("Transpose", new.add("Reshape", mask, [0, 0, 1, -1]), perm=[0, 2, 1, 3])
    return new.add("Greater", flags, np.int32(0))
