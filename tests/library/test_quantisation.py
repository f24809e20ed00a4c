"""Quantised constants keep their meaning through the preparation."""

from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
from onnx import TensorProto

from ep_context.compile.graph.constants import weight_names
from ep_context.compile.inputs.generation import InputGenerator
from ep_context.compile.passes.transforms.weights import separate_quantised_constants
from ep_context.compile.verify.units import Units
from support import models
from support.models import constant, node, value


def dequantising(*scales):
    nodes = [node("DequantizeLinear", ["q", scale], [f"c{n}"]) for n, scale in enumerate(scales)]
    nodes.append(node("Sum", ["x", *(each.output[0] for each in nodes)], ["y"]))
    weights = [constant("q", 255, np.uint8), constant("q/1", 0.5, np.float32), constant("small", 0.01, np.float32)]
    return models.model(nodes, weights)


def test_a_constant_gets_a_name_for_each_scale():
    model = dequantising("small", "q/1", "small")
    before = ort.InferenceSession(model.SerializeToString()).run(None, models.feed())
    for _ in range(2):
        separate_quantised_constants(SimpleNamespace(proto=model))
        assert [each.name for each in model.graph.initializer[3:]] == ["q/2"]
        assert [each.input[0] for each in model.graph.node[:3]] == ["q", "q/2", "q"]
    np.testing.assert_array_equal(ort.InferenceSession(model.SerializeToString()).run(None, models.feed()), before)


def test_a_dequantised_weight_is_a_weight():
    model = dequantising("small")
    model.graph.node.append(node("QuantizeLinear", ["y", "small"], ["activation"]))
    assert weight_names(model.graph) == {"q", "q/1", "small", "c0"}


def test_ids_for_a_quantised_table_reach_across_it_and_never_count_from_its_end():
    nodes = [node("DequantizeLinear", ["q", "scale"], ["table"]), node("Gather", ["table", "ids"], ["y"])]
    weights = [constant("q", np.ones((100, 4)), np.uint8), constant("scale", 0.5, np.float32)]
    model = models.model(nodes, weights, [value("ids", (64,), TensorProto.INT64)], [value("y", (64, 4))])
    model.graph.value_info.append(value("table", (100, 4)))
    generator = InputGenerator(model)
    for number in range(len(generator.profiles())):
        ids = generator.generate(number, lambda _: {}, 1).feed["ids"]
        assert (ids.min(), ids.max()) == (0, 99)


def test_a_node_with_a_huge_scale_is_of_another_kind(survey):
    def kind(scale):
        nodes = [
            node("DequantizeLinear", ["x", "scale"], ["scores"]),
            node("Softmax", ["scores"], ["shares"]),
            node("QuantizeLinear", ["shares", "step"], ["y"]),
        ]
        weights = [constant("scale", scale, np.float32), constant("step", 1 / 255, np.float32)]
        units = Units(survey(nodes, weights, [value("x", (1, 8), TensorProto.UINT8)]))
        (unit,) = units.on_data({"shares"})
        return units.kind(unit)

    assert kind(0.01) == kind(3) != kind(5e33)
