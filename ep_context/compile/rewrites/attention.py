"""Attention with a cache, and rotary embedding, in plain operators. They follow ONNX Runtime's CPU kernels."""

import numpy as np
from onnx import TensorProto, numpy_helper

from ep_context.compile.rewrites.replacement import Replacement

_FIRST_OPSET = 13  # from which axes are inputs, and Softmax has one axis
_SPELT_ATTRIBUTES = {
    "do_rotary",
    "kv_num_heads",
    "local_window_size",
    "num_heads",
    "rotary_interleaved",
    "scale",
    "softcap",
}
# ONNX Runtime writes these out, though they change nothing.
_IDLE_ATTRIBUTES = {"causal": 1, "k_quant_type": b"NONE", "v_quant_type": b"NONE", "smooth_softmax": -1}


def rotary_embedding(new: Replacement) -> bool:
    """Spell ONNX's RotaryEmbedding, or Microsoft's, which has the same inputs in another order."""
    x, *rest = new.inputs(4)
    positions, cos, sin = rest if new.node.domain else (rest[2], rest[0], rest[1])
    shape, table = new.shape(x), new.shape(cos)
    if new.opset < _FIRST_OPSET or len(shape) not in (3, 4) or not table or new.attributes.get("is_packed_batching"):
        return False
    width, half, heads = shape[-1], table[-1], new.attributes.get("num_heads")
    if not (isinstance(width, int) and isinstance(half, int)):
        return False
    if positions and len(new.shape(positions)) < 2:  # an offset for the whole batch
        steps = new.add("Range", 0, new.size(x, -2), 1)
        positions = new.add("Add", new.add("Reshape", positions, [1, 1]), steps)
    if positions:
        cos, sin = new.add("Gather", cos, positions), new.add("Gather", sin, positions)
    if len(shape) == 4:
        new.add("Identity", _rotate(new, x, cos, sin, width, half, "interleaved"), output=new.node.output[0])
    else:
        size = width // heads if heads else 2 * half
        rotated = _rotate(new, split_heads(new, x, width // size, size), cos, sin, size, half, "interleaved")
        join_heads(new, rotated, width)
    return True


def group_query_attention(new: Replacement) -> bool:
    """Spell GroupQueryAttention, for a cache that grows or one of a fixed size, and for rows of unequal lengths."""
    query, key, value, past_key, past_value, last, total, cos, sin, given_positions = new.inputs(10)
    attributes, width = new.attributes, (new.shape(query) or [None])[-1]
    heads, kv_heads = attributes["num_heads"], attributes["kv_num_heads"]
    half = (new.shape(cos) or [None])[-1] if attributes.get("do_rotary") else 0
    if not (isinstance(width, int) and isinstance(half, int) and _is_plain(new)):
        return False
    dtype, size = new.dtype(query), width // (heads if key else heads + 2 * kv_heads)
    if key:
        q, k, v = (split_heads(new, x, n, size) for x, n in ((query, heads), (key, kv_heads), (value, kv_heads)))
    else:
        packed = split_heads(new, query, heads + 2 * kv_heads, size)
        q, k = new.slice(packed, 1, 0, heads), new.slice(packed, 1, heads, heads + kv_heads)
        v = new.slice(packed, 1, heads + kv_heads, heads + 2 * kv_heads)

    fresh = new.size(query, 1)
    lengths = new.add("Add", new.add("Reshape", new.add("Cast", last, to=TensorProto.INT64), [-1, 1]), 1)
    cached = new.add("Max", new.add("Sub", lengths, fresh), 0)
    positions = new.add("Add", cached, new.add("Range", 0, fresh, 1))
    if half:
        tables = [new.add("Gather", table, given_positions or positions) for table in (cos, sin)]
        q, k = (_rotate(new, x, tables[0], tables[1], size, half, "rotary_interleaved") for x in (q, k))

    # The present cache is as long as the past one, if that has room.
    length = new.add("Gather", new.add("Reshape", new.add("Cast", total, to=TensorProto.INT64), [1]), 0)
    slots = new.add("Range", 0, new.add("Max", length, new.size(past_key, 2)) if past_key else length, 1)
    rows = _cache_rows(new, k, new.size(past_key, 2) if past_key else 0, slots, cached, kv_heads)
    outputs = new.outputs(3)
    k = _present(new, past_key, k, rows, size, dtype, outputs[1])
    v = _present(new, past_value, v, rows, size, dtype, outputs[2])

    # The queries of one group are rows of one matrix, so that no key or value is repeated.
    q = new.add(
        "Mul", new.add("Reshape", q, [0, kv_heads, -1, size]), dtype.type(attributes.get("scale") or size**-0.5)
    )
    scores = new.add("MatMul", q, new.add("Transpose", k, perm=[0, 1, 3, 2]))
    scores = new.add("Reshape", scores, [0, heads, -1, 0])
    if softcap := attributes.get("softcap"):
        scores = new.add("Mul", new.add("Tanh", new.add("Div", scores, dtype.type(softcap))), dtype.type(softcap))
    behind = new.add("Sub", new.add("Unsqueeze", positions, [1, 3]), slots)
    hidden = new.add("Less", behind, 0)
    if (window := attributes.get("local_window_size", -1)) > 0:
        hidden = new.add("Or", hidden, new.add("Greater", behind, window - 1))
    weights = new.add("Softmax", new.add("Where", hidden, np.finfo(dtype).min, scores), axis=3)
    mixed = new.add("MatMul", new.add("Reshape", weights, [0, kv_heads, -1, 0]), v)
    join_heads(new, new.add("Reshape", mixed, [0, heads, -1, size]), heads * size)
    return True


def _is_plain(new: Replacement) -> bool:
    """Return whether the node uses nothing that the rewrite lacks, such as a bias or a quantised cache."""
    others = {name: value for name, value in new.attributes.items() if name not in _SPELT_ATTRIBUTES}
    others.pop("qk_norm_epsilon", None)  # these act only with inputs that are refused below
    unusual = [name for name, value in others.items() if value not in (0, _IDLE_ATTRIBUTES.get(name))]
    more = any(new.node.input[10:]) or any(new.node.output[3:]) or others.get("causal") == 0
    return new.opset >= _FIRST_OPSET and new.dtype(new.node.input[0]).kind == "f" and not (unusual or more)


def split_heads(new: Replacement, x: str, heads: int, size: int) -> str:
    """Return [batch, step, heads * size] as [batch, head, step, size]."""
    return new.add("Transpose", new.add("Reshape", x, [0, 0, heads, size]), perm=[0, 2, 1, 3])


def join_heads(new: Replacement, x: str, width: int) -> None:
    """Make the node's first output, [batch, step, width], from [batch, head, step, size]."""
    new.add("Reshape", new.add("Transpose", x, perm=[0, 2, 1, 3]), [0, 0, width], output=new.node.output[0])


def _rotate(new: Replacement, x: str, cos: str, sin: str, size: int, half: int, interleaving: str) -> str:
    """Rotate `half` pairs in each head of `x`, [batch, head, step, size], by angles of [batch, step, half]."""
    cos, sin = new.add("Unsqueeze", cos, [1]), new.add("Unsqueeze", sin, [1])
    turned = new.slice(x, 3, 0, 2 * half) if 2 * half < size else x
    # Each value meets its partner by a lookup. Spelt with two halves, a compiler can fuse it and lose it on export.
    places = np.arange(2 * half)
    if new.attributes.get(interleaving):
        partners, angles, is_real = places ^ 1, places // 2, places % 2 == 0
    else:
        partners, angles, is_real = np.roll(places, half), places % half, places < half
    cos, sin = new.add("Gather", cos, angles, axis=3), new.add("Gather", sin, angles, axis=3)
    sin = new.add("Mul", sin, np.where(is_real, -1, 1).astype(new.dtype(new.node.input[0])))
    crossed = new.add("Mul", new.add("Gather", turned, partners, axis=3), sin)
    turned = new.add("Add", new.add("Mul", turned, cos), crossed)
    return new.add("Concat", turned, new.slice(x, 3, 2 * half, size), axis=3) if 2 * half < size else turned


def _cache_rows(new: Replacement, k: str, room: str | int, slots: str, cached: str, kv_heads: int) -> str:
    """Return, for each slot of the present cache, its row in the table that `_present` makes."""
    fresh = new.size(k, 2)
    past_the_cache = new.add("Add", new.add("Min", new.add("Sub", slots, cached), fresh), room)
    within_head = new.add("Where", new.add("Less", slots, cached), slots, past_the_cache)
    head_numbers = new.add("Range", 0, new.add("Mul", new.size(k, 0), kv_heads), 1)
    starts = new.add("Mul", head_numbers, new.add("Add", new.add("Add", fresh, room), 1))
    return new.add("Add", new.add("Reshape", starts, [-1, kv_heads, 1]), new.add("Unsqueeze", within_head, [1]))


def _present(new: Replacement, past: str, fresh: str, rows: str, size: int, dtype: np.dtype, output: str) -> str:
    """Pick the present cache from a table with each head's past rows, its new ones, and zeros for unused slots."""
    one_row = new.add("Concat", new.slice(new.add("Shape", fresh), 0, 0, 2), [1, size], axis=0)
    zeros = new.add("ConstantOfShape", one_row, value=numpy_helper.from_array(np.zeros(1, dtype)))
    table = new.add("Concat", *filter(None, (past, fresh, zeros)), axis=2)
    return new.add("Gather", new.add("Reshape", table, [-1, size]), rows, output=output)
