"""A rewrite computes what its node does, by the CPU provider's kernels."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from ep_context.compile.rewrites.norm_fusion import fuse_rms_norms
from ep_context.compile.rewrites.rules import rewrite_nodes
from support import models, stock
from support.models import model, node, value, weight


def assert_same_when_rewritten(source, feed):
    rewritten = onnx.ModelProto.FromString(source.SerializeToString())
    (operator,) = (each.op_type for each in source.graph.node if each.output[0] == "y")
    assert rewrite_nodes(rewritten, {"y"})
    assert operator not in {each.op_type for each in rewritten.graph.node}
    stock.assert_close(stock.reference(rewritten, feed), stock.reference(source, feed), 1e-5)


@pytest.mark.parametrize(
    "attributes", [{}, {"do_rotary": 0}, {"rotary_interleaved": 1}, {"local_window_size": 3}, {"softcap": 0.5}], ids=str
)
@pytest.mark.parametrize(("past", "new", "lengths"), [(0, 6, [6]), (4, 3, [7]), (6, 1, [7, 3])])
def test_attention(attributes, past, new, lengths):
    assert_same_when_rewritten(models.attention(**attributes), models.attention_feed(past, new, lengths))


def test_attention_with_something_that_the_rewrite_lacks_is_left_alone():
    assert not rewrite_nodes(models.attention(smooth_softmax=1), {"y"})


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(("shape", "half"), [((2, 3, 5, 16), 8), ((2, 5, 48), 8), ((2, 3, 5, 16), 4)])
def test_rotary_embedding(interleaved, shape, half):
    how = {"interleaved": interleaved, "rotary_embedding_dim": 2 * half, "num_heads": 3}
    nodes = [node("RotaryEmbedding", ["x", "cos", "sin", "at"], ["y"], **how)]
    inputs, tables = (
        [value("x", shape), value("at", (2, 5), TensorProto.INT64)],
        [weight(n, 20, half) for n in ("cos", "sin")],
    )
    source = model(nodes, tables, inputs, [value("y", shape)], opset=23)
    assert_same_when_rewritten(source, {"x": models.array(*shape), "at": np.arange(3, 13).reshape(2, 5)})


@pytest.mark.parametrize(("operator", "attributes"), [("Erf", {}), ("Gelu", {}), ("Gelu", {"approximate": "tanh"})])
def test_gelu_and_its_erf(operator, attributes):
    source = model([node(operator, ["x"], ["y"], **attributes)], opset=20)
    feed = {"x": np.linspace(-12, 12, 20 * models.WIDTH, dtype=np.float32).reshape(20, -1)}
    expected = stock.reference(source, feed)
    assert rewrite_nodes(source, {"y"})
    assert {each.op_type for each in source.graph.node}.isdisjoint(["Erf", "Gelu"])
    np.testing.assert_allclose(stock.reference(source, feed), expected, atol=1e-4)


def test_an_operator_that_onnx_defines_by_others():
    assert_same_when_rewritten(model([node("Mish", ["x"], ["y"])]), models.feed())
    assert not rewrite_nodes(model([node("Abs", ["x"], ["y"])]), {"y"})


@pytest.mark.parametrize("x", [models.array(2, 48), -abs(models.array(2, 48)), np.zeros((2, 48), np.float32)])
def test_dynamic_quantisation(x):
    outputs = [value("y", kind=TensorProto.UINT8), value("scale", []), value("zero", [], TensorProto.UINT8)]
    source = model([node("DynamicQuantizeLinear", ["x"], ["y", "scale", "zero"])], outputs=outputs)
    expected = stock.reference(source, {"x": x})
    assert rewrite_nodes(source, {"y"})
    for found, wanted in zip(stock.reference(source, {"x": x}), expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


def rms_norm(ending="Div", exponent=2, axis=-1, outputs=("y",)):
    endings = {
        "Div": [models.node("Div", ["x", "root"], ["y"])],
        "inverse": [models.node("Div", ["one", "root"], ["inverse"]), models.node("Mul", ["x", "inverse"], ["y"])],
        "Reciprocal": [models.node("Reciprocal", ["root"], ["inverse"]), models.node("Mul", ["inverse", "x"], ["y"])],
        "upside down": [models.node("Div", ["root", "x"], ["y"])],
    }
    nodes = [
        models.node("Pow", ["x", "exponent"], ["square"]),
        models.node("ReduceMean", ["square", "axes"], ["mean"]),
        models.node("Add", ["epsilon", "mean"], ["sum"]),
        models.node("Sqrt", ["sum"], ["root"]),
        *endings[ending],
    ]
    numbers = {"exponent": exponent, "epsilon": 0.25, "one": 1}
    constants = [models.constant("axes", [axis]), *(models.constant(*pair, np.float32) for pair in numbers.items())]
    return models.model(nodes, constants, outputs=[models.value(name, None) for name in outputs])


@pytest.mark.parametrize(
    ("source", "on_cpu", "is_fused"),
    [
        *((rms_norm(ending), (), True) for ending in ("Div", "inverse", "Reciprocal")),
        (rms_norm(axis=1), (), True),
        (rms_norm(), ["mean"], False),
        (rms_norm("upside down"), (), False),
        (rms_norm(exponent=4), (), False),
        (rms_norm(axis=0), (), False),
        (rms_norm(outputs=("y", "mean")), (), False),
    ],
)
def test_only_a_whole_rms_norm_is_fused(source, on_cpu, is_fused):
    fused = fuse_rms_norms(source, on_cpu)
    assert ([node.op_type for node in fused.graph.node] == ["SimplifiedLayerNormalization"]) == is_fused
    stock.assert_close(stock.reference(fused, models.feed()), stock.reference(source, models.feed()))
