"""The rewrite of each operator that ONNX Runtime's optimiser fuses computes what the CPU provider's kernel does."""

import numpy as np
import onnx
import pytest
from onnx import helper

from ep_context.compile.rewrites.rules import rewrite_nodes
from support import models, stock

BATCH, STEPS, PAST, HEADS, WIDTH = 2, 5, 3, 4, 32
LOWEST = float(np.finfo(np.float32).min)
RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def fused(operator, arrays, outputs=("y",), opset=18, **attributes):
    """Return a model of one node that is fed `arrays`, of which None is a missing input, and its feed."""
    names = ["" if array is None else f"in{number}" for number, array in enumerate(arrays)]
    feed = {name: array for name, array in zip(names, arrays, strict=True) if name}
    inputs = [models.value(name, a.shape, helper.np_dtype_to_tensor_dtype(a.dtype)) for name, a in feed.items()]
    node = models.node(operator, names, outputs, **{"domain": "com.microsoft", **attributes})
    results = [onnx.ValueInfoProto(name=name) for name in outputs if name]
    return models.model([node], [], inputs, results, ["com.microsoft"], opset), feed


def assert_same_when_rewritten(source, feed, tolerance=1e-4):
    expected, operator = stock.reference(source, feed), source.graph.node[0].op_type
    assert rewrite_nodes(source, {"y"})
    assert not any(node.domain or node.op_type == operator for node in source.graph.node)
    for found, wanted in zip(stock.reference(source, feed), expected, strict=True):
        np.testing.assert_allclose(found, wanted, tolerance, tolerance, strict=True)


def mask_of(kind, keys):
    flags = np.ones((BATCH, keys), np.int32)
    flags[1, :2] = 0  # padded on the left, so that a causal query may see nothing
    return {
        "none": None,
        "lengths": np.array([keys, 2], np.int32),
        "empty row": np.array([0, keys - 1], np.int32),
        "keys": flags,
        "pairs": RANDOM.integers(0, 2, (BATCH, STEPS, keys), np.int32),
    }[kind]


MASKS = ["none", "lengths", "empty row", "keys", "pairs"]
HOW = [
    {},
    {"opset": 11, "scale": 0.3},
    {"mask_filter_value": LOWEST},
    {"unidirectional": 1},
    {"unidirectional": 1, "mask_filter_value": LOWEST},
]


@pytest.mark.parametrize("how", HOW, ids=str)
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("past", [0, PAST])
def test_attention(past, mask, how):
    cache = floats(2, BATCH, HEADS, past, WIDTH // HEADS) if past else None
    projection = [floats(24, 3 * WIDTH) / 5, floats(3 * WIDTH)]
    arrays = [floats(BATCH, STEPS, 24), *projection, mask_of(mask, past + STEPS), cache]
    outputs = ["y", "present"] if past else ["y"]
    # Beside the default filter of -10,000, a hidden score keeps three decimals.
    assert_same_when_rewritten(*fused("Attention", arrays, outputs, num_heads=HEADS, **how), tolerance=2e-3)


def test_attention_with_narrower_values_and_a_bias_on_the_scores():
    arrays = [floats(BATCH, STEPS, 24), floats(24, 80) / 5, floats(80), None, None, floats(1, HEADS, STEPS, STEPS)]
    assert_same_when_rewritten(*fused("Attention", arrays, num_heads=HEADS, qkv_hidden_sizes=[32, 32, 16]))


@pytest.mark.parametrize("how", HOW, ids=str)
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("past", [0, PAST])
def test_multi_head_attention(past, mask, how):
    caches = [floats(BATCH, HEADS, past, WIDTH // HEADS) for _ in range(2 if past else 0)]
    new = [floats(BATCH, STEPS, WIDTH) for _ in range(3)]
    arrays = [*new, floats(3 * WIDTH), mask_of(mask, past + STEPS), floats(BATCH, 1, STEPS, past + STEPS), *caches]
    source = fused("MultiHeadAttention", arrays, ["y", "keys", "values"], num_heads=HEADS, **how)
    assert_same_when_rewritten(*source, tolerance=2e-3)


@pytest.mark.parametrize("steps", [1, STEPS])
@pytest.mark.parametrize("shape", [(BATCH, 7, WIDTH), (BATCH, HEADS, 7, WIDTH // HEADS)])
def test_cross_attention(shape, steps):
    arrays = [floats(BATCH, steps, WIDTH), floats(*shape), floats(*shape), floats(3 * WIDTH)]
    assert_same_when_rewritten(*fused("MultiHeadAttention", arrays, num_heads=HEADS))


X, ROW = floats(BATCH, STEPS, WIDTH) * 3, floats(WIDTH)
IDS = RANDOM.integers(0, 9, (3, BATCH, STEPS), np.int32)
TABLES = [floats(9, WIDTH) for _ in range(3)]
LAYERS = {
    "Gelu": ("Gelu", [X]),
    "BiasGelu": ("BiasGelu", [X, ROW]),
    "FastGelu": ("FastGelu", [X]),
    "FastGelu with a bias": ("FastGelu", [X, ROW]),
    "QuickGelu": ("QuickGelu", [X]),
    "skip": ("SkipLayerNormalization", [X, floats(1, STEPS, WIDTH), ROW]),
    "skip with all": ("SkipLayerNormalization", [X, X**2, ROW, floats(WIDTH), floats(WIDTH)], ["y", "", "", "sum"]),
    "simplified skip": ("SkipSimplifiedLayerNormalization", [X, X**2, ROW, floats(WIDTH)], ["y", "", "", "sum"]),
    "embedding": ("EmbedLayerNormalization", [IDS[0], None, *TABLES[:2], None, ROW, -ROW], ["y", "lengths"]),
    "embedding with all": (
        "EmbedLayerNormalization",
        [*IDS[:2], *TABLES, ROW, -ROW, np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]], np.int32), IDS[2]],
        ["y", "lengths", "sum"],
    ),
}


@pytest.mark.parametrize("opset", [11, 14, 17, 21])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_fused_layer(layer, opset):
    assert_same_when_rewritten(*fused(*LAYERS[layer], opset=opset))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_simplified_normalisation_of_values_whose_squares_overflow_float16(dtype):
    arrays = [(X * 300).astype(dtype), ROW.astype(dtype)]
    assert_same_when_rewritten(*fused("SimplifiedLayerNormalization", arrays, domain=""), tolerance=4e-3)


@pytest.mark.parametrize(
    "flags",
    [[], ["transA"], ["transB"], ["transBatchA"], ["transBatchB", "transB"], ["transBatchA", "transA"]],
    ids=str,
)
def test_fused_matmul(flags):
    arrays = [floats(3, 3, 3, 3), floats(3, 3, 3, 3)]
    assert_same_when_rewritten(*fused("FusedMatMul", arrays, alpha=0.5, **dict.fromkeys(flags, 1)))


def test_what_a_rewrite_lacks_is_left_alone():
    projected = [X, floats(WIDTH, 3 * WIDTH), floats(3 * WIDTH)]
    starts_and_ends = np.array([5, 5, 0, 1], np.int32)
    for source, _ in (
        fused("Attention", [*projected, starts_and_ends], num_heads=HEADS),
        fused("Attention", projected, num_heads=HEADS, do_rotary=1),
        fused("MultiHeadAttention", [floats(BATCH, STEPS, HEADS, 3, 8)], num_heads=HEADS),
        fused("MultiHeadAttention", [X[:, :2], X, X], num_heads=HEADS, unidirectional=1),
        fused("SkipLayerNormalization", [X, X, ROW], ["y", "mean"]),
    ):
        assert not rewrite_nodes(source, {"y"})
