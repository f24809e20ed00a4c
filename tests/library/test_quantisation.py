"""Quantised constants keep their meaning through the preparation."""

import numpy as np
import onnxruntime as ort

from ep_context.compile.quantisation import separate_quantised_constants, weight_names
from support import models
from support.models import constant, node


def dequantising(*scales):
    nodes = [node("DequantizeLinear", ["q", scale], [f"c{n}"]) for n, scale in enumerate(scales)]
    nodes.append(node("Sum", ["x", *(each.output[0] for each in nodes)], ["y"]))
    weights = [constant("q", 255, np.uint8), constant("q/1", 0.5, np.float32), constant("small", 0.01, np.float32)]
    return models.model(nodes, weights)


def test_a_constant_gets_a_name_for_each_scale():
    model = dequantising("small", "q/1", "small")
    before = ort.InferenceSession(model.SerializeToString()).run(None, models.feed())
    assert separate_quantised_constants(model.graph) == 1
    assert [each.input[0] for each in model.graph.node[:3]] == ["q", "q/2", "q"]
    np.testing.assert_array_equal(ort.InferenceSession(model.SerializeToString()).run(None, models.feed()), before)
    assert separate_quantised_constants(model.graph) == 0


def test_a_dequantised_weight_is_a_weight():
    model = dequantising("small")
    model.graph.node.append(node("QuantizeLinear", ["y", "small"], ["activation"]))
    assert weight_names(model.graph) == {"q", "q/1", "small", "c0"}
