"""The check of a local compile: its inputs, its measure and its tolerance."""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from onnx import TensorProto

from epcache_client.local.onnx_file import summary_of
from epcache_client.sessions.source import reference as output_check
from epcache_client.sessions.source.check import arithmetic_of
from epcache_client.sessions.source.compile import dims_of
from epcache_client.sessions.source.reference import Reference
from epcache_client.vendors import provider_for
from epcache_client.vendors.interface import ProviderChoice
from support import models
from support.models import constant, node, value, weight

INT64 = TensorProto.INT64


def reference_of(source, ranges={}):  # noqa: B006
    options = ort.SessionOptions()
    options.log_severity_level = 4
    session = ort.InferenceSession(source.SerializeToString(), options, providers=["CPUExecutionProvider"])
    reference = Reference(ort.RunOptions, ranges)
    with tempfile.TemporaryDirectory() as folder:
        reference.run(session, summary_of(models.saved(source, Path(folder, "m.onnx"))))
    return reference, session


def test_nan_in_place_of_a_masked_value_is_a_difference():
    def masked(filler):
        nodes = [node("Where", ["kept", "x", "filler"], ["y"])]
        kept = constant("kept", np.arange(models.WIDTH) % 2, bool)
        return models.model(nodes, [kept, constant("filler", filler, np.float32)])

    reference, session = reference_of(masked(-3e38))
    assert reference.difference(session, 1e-3, is_exact=True) is None
    assert "NaN" in reference.difference(reference_of(masked(np.nan))[1], 1e-3, is_exact=True)


def test_large_integers_must_be_exact():
    def counter(narrow):
        nodes = [node("Add", ["x", "one"], ["h"]), node("Cast", ["h"], ["narrow"], to=narrow)]
        values = [value(name, (4,), INT64) for name in "xy"]
        return models.model(
            [*nodes, node("Cast", ["narrow"], ["y"], to=INT64)], [constant("one", 1)], values[:1], values[1:]
        )

    reference, session = reference_of(counter(INT64))
    assert reference.difference(session, 0.1, is_exact=False) is None
    for narrow in (TensorProto.INT32, TensorProto.FLOAT):
        assert "large integers" in reference.difference(reference_of(counter(narrow))[1], 0.1, is_exact=False)


ACCEPTED = {
    "a small table": models.model(
        [node("Gather", ["w", "ids"], ["y"])],
        [weight("w", 3, 4)],
        [value("ids", ("b", "n"), INT64)],
        [value("y", None)],
    ),
    "an image of one size": models.model(
        [node("MatMul", ["x", "w"], ["y"])], [weight("w", 224, 2)], [value("x", ("b", "h", "w"))], [value("y", None)]
    ),
    "positive values only": models.model([node("Log", ["x"], ["y"])]),
    **{
        f"a cache with a mask of {total}": models.model(
            [node("Concat", ["past", "x"], ["all"], axis=1), node("Mul", ["all", "mask"], ["y"])],
            inputs=[value("past", ("b", "past_length")), value("x", ("b", "new")), value("mask", ("b", total))],
            outputs=[value("y", None)],
        )
        for total in ("past_length + 1", "past_length + new", "total_length")
    },
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_inputs_are_found_for(name):
    reference, session = reference_of(ACCEPTED[name])
    assert (reference.gap, len(reference._cases), reference.difference(session, 0, is_exact=True)) == (None, 2, None)


def test_a_fault_that_shows_only_below_zero_is_found():
    reference, _ = reference_of(models.model([node("Abs", ["x"], ["y"])]))
    _, wrong = reference_of(models.model([node("Relu", ["x"], ["y"])]))
    assert "'y' is wrong" in reference.difference(wrong, 0.1, is_exact=False)


def test_a_gap_says_why(monkeypatch):
    text = {key: [value(name, [1], TensorProto.STRING)] for key, name in (("inputs", "x"), ("outputs", "y"))}
    assert "tensor(string)" in reference_of(models.model([node("Identity", ["x"], ["y"])], **text))[0].gap
    never_finite = models.model([node("Div", ["x", "zero"], ["y"])], [constant("zero", 0, np.float32)])
    assert "not compared: 'y'" in reference_of(never_finite)[0].gap

    flag, carried = (lambda name: value(name, [], TensorProto.BOOL)), (lambda name: value(name, None))
    body = models.model(
        [node("Identity", ["go"], ["on"]), node("Neg", ["a"], ["b"])],
        inputs=[value("n", [], INT64), flag("go"), carried("a")],
        outputs=[flag("on"), carried("b")],
    )
    endless = models.model([node("Loop", ["", "yes", "x"], ["y"], body=body.graph)], [constant("yes", True, bool)])
    monkeypatch.setattr(output_check, "_RUN_SECONDS", 0.01)
    assert "it takes over" in reference_of(endless)[0].gap


def test_the_tolerance_follows_the_coarser_arithmetic(tmp_path):
    def arithmetic(source, choice):
        return arithmetic_of(choice, summary_of(models.saved(source, tmp_path / "m.onnx")))

    exact, dense = provider_for("openvino-cpu", None), models.dense()
    assert arithmetic(dense, exact) == arithmetic(dense, ProviderChoice("Acme", "cpu", {})) == "f32"
    coarse = [provider_for(*each) for each in (("openvino-cpu", "bf16"), ("openvino-npu", None), ("qnn-htp-v73", None))]
    assert {arithmetic(dense, each) for each in [*coarse, exact._replace(options={"load_config": "a.json"})]} == {"f16"}
    assert arithmetic(models.model([], [constant("w", [1], np.float16)]), exact) == "f16"
    assert arithmetic(models.model([], inputs=[value("x", kind=TensorProto.FLOAT16)]), exact) == "f16"
    inner = models.model([node("DequantizeLinear", [], [])]).graph
    assert arithmetic(models.model([node("If", [], [], then_branch=inner)]), exact) == "quantised"


def test_shapes_fix_the_named_dimensions_on_which_they_agree(tmp_path):
    source = models.model([], inputs=[value("a", ("batch", "n", None, 3)), value("b", ("batch", "n"))])
    summary = summary_of(models.saved(source, tmp_path / "m.onnx"))
    assert dims_of({"a": [2, 5, 7, 3], "b": [2, 6], "absent": [1]}, summary) == {"batch": 2}
    unnamed = summary._replace(dimension_names={"a": ["?"], "b": ["?"]})
    assert (dims_of({"a": [2]}, unnamed), dims_of({"a": [2], "b": [2]}, unnamed)) == ({}, {"?": 2})


def test_generated_inputs_keep_within_their_range():
    source = models.model([models.node("Sqrt", ["x"], ["y"])])
    reference, _ = reference_of(source, {"x": [100, 400]})
    clipped = [models.node("Clip", ["x", "low", "high"], ["c"]), models.node("Sqrt", ["c"], ["y"])]
    for high, is_same in ((400, True), (300, False)):
        other = models.model(clipped, [models.constant("low", 100, "f4"), models.constant("high", high, "f4")])
        assert (reference.difference(reference_of(other)[1], 1e-6, is_exact=True) is None) == is_same
