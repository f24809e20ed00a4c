"""The model of rounding, and the tolerance that follows from it."""

import numpy as np
import pytest
from onnx import shape_inference

from ep_context.compile.inputs.capture import open_on_cpu
from ep_context.compile.verify import tolerances
from ep_context.compile.verify.rounding import add_rounding
from support.models import constant, model, node, value


@pytest.fixture
def rounded(tmp_path):
    def run(nodes, constants, x, precision="f16", only=None, opset=18):
        source = shape_inference.infer_shapes(
            model(nodes, constants, [value("x", [None])], [value("y", [None])], opset=opset)
        )
        add_rounding(source, only or {each.output[0] for each in nodes}, precision)
        return open_on_cpu(source, tmp_path)({"x": np.array(x, np.float32)})["y"].tolist()

    return run


@pytest.mark.parametrize("opset", [9, 18])
@pytest.mark.parametrize(
    ("precision", "x", "expected"),
    [
        ("f16", [2047, 2049, 1e-9, 1e6, -np.inf], [2047, 2048, 0, 65504, -65504]),
        ("bf16", [255, 257.5, 2.0**-40, 2.0**20, -np.inf], [255, 258, 2.0**-40, 2.0**20, -np.inf]),
        ("f32", [1e6 + 1, 1 + 2.0**-23], [1e6 + 1, 1]),
    ],
)
def test_a_value_is_held_as_the_target_holds_it(rounded, precision, x, expected, opset):
    assert rounded([node("Identity", ["x"], ["y"])], [], x, precision, opset=opset) == expected


@pytest.mark.parametrize(("only", "expected"), [({"up"}, 0), ({"y"}, 0), ({"other"}, 0.25)])
def test_a_value_is_rounded_if_its_maker_or_its_reader_is_compiled(rounded, only, expected):
    nodes = [node("Add", ["x", "far"], ["up"]), node("Sub", ["up", "far"], ["y"])]
    assert rounded(nodes, [constant("far", 4096, np.float32)], [0.25], only=only) == [expected]


def test_a_constant_is_rounded_but_an_argument_is_not(rounded):
    assert rounded([node("Max", ["x", "least"], ["y"])], [constant("least", 1e-10, np.float32)], [0]) == [0]
    resize = [node("Resize", ["x", "", "scale"], ["y"])]
    assert len(rounded(resize, [constant("scale", [1.0002], np.float32)], [1] * 10_000)) == 10_002


@pytest.mark.parametrize(("kind", "moves"), [(np.uint8, True), (np.uint16, False)])
def test_only_a_quantiser_of_8_bits_is_moved_off_its_ties(rounded, kind, moves):
    nodes = [
        node("QuantizeLinear", ["x", "step", "zero"], ["q"]),
        node("DequantizeLinear", ["q", "step", "zero"], ["y"]),
    ]
    x = np.linspace(0, 250, 999, dtype=np.float32)
    found = rounded(nodes, [constant("step", 1, np.float32), constant("zero", 0, kind)], x, "f32", {"none"}, 21)
    assert np.abs(found - np.rint(x)).max() == moves


@pytest.mark.parametrize(
    ("floor", "expected", "own", "ceiling", "allowed"),
    [
        (1e-3, 0, 1e-7, 0.04, 1e-3),
        (0.02, 1e-6, 0, 0.04, 0.02),
        (0.02, 0.003, 0, 0.04, 0.03),
        (0.02, 0.5, 0, 0.04, 0.04),
        (0.02, 0.5, 0, 0.1, 0.1),
        (1e-3, 0, 5e-4, 0.04, 5e-3),
        (0.02, 0, 0.1, 0.04, 0.3),
        (1e-3, 0, 0.5, 0.04, 0.8),
    ],
)
def test_the_tolerance(floor, expected, own, ceiling, allowed):
    assert tolerances.tolerance(floor, expected, own, ceiling) == pytest.approx(allowed)
