"""ONNX's operator tests that the CPU provider passes, each beside a branch that always compiles."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

SIDE_INPUT, SIDE_OUTPUT = "conformance_in", "conformance_out"

Arrays = dict[str, Any]


class OperatorTest(NamedTuple):
    name: str
    model: onnx.ModelProto
    feed: Arrays
    expected: list[Any]
    """The CPU provider's outputs, which agree with the test's own."""

    def expected_in_float16(self) -> list[Any] | None:
        """Return the CPU provider's outputs for the inputs as float16 holds them."""
        with np.errstate(over="ignore"):
            floats = {
                name: a.astype(np.float16).astype(a.dtype) for name, a in self.feed.items() if a.dtype.kind == "f"
            }
        return _run_on_cpu(self.model, self.feed | floats)


def operator_tests() -> Iterator[OperatorTest]:
    """Yield, by name, the tests whose inputs and outputs are tensors that NumPy can hold."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some divide by zero on purpose
        found = collect_testcases(None)
    for case in sorted(found, key=lambda each: each.name):
        # An expanded test has the operator's definition in its place, which other tests cover.
        if case.model is None or not case.data_sets or "_expanded" in case.name:
            continue
        inputs, outputs = ([_array(value) for value in values] for values in case.data_sets[0])
        if not all(isinstance(each, np.ndarray) and each.dtype.kind in "biufO" for each in (*inputs, *outputs)):
            continue
        model = _with_side_branch(case.model)
        feed = {value.name: array for value, array in zip(case.model.graph.input, inputs, strict=False)}
        feed[SIDE_INPUT] = np.linspace(-1, 1, 8, dtype=np.float32)[None]
        expected = _run_on_cpu(model, feed)
        if expected and all(_passes(*pair, case.rtol, case.atol) for pair in zip(expected, outputs, strict=False)):
            yield OperatorTest(case.name, model, feed, expected)


def _array(value: Any) -> Any:
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _with_side_branch(test: onnx.ModelProto) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.CopyFrom(test)
    if all(opset.domain for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", 17))
    model.graph.node.append(helper.make_node("Relu", [SIDE_INPUT], [SIDE_OUTPUT]))
    model.graph.input.append(helper.make_tensor_value_info(SIDE_INPUT, TensorProto.FLOAT, [1, 8]))
    model.graph.output.append(helper.make_tensor_value_info(SIDE_OUTPUT, TensorProto.FLOAT, [1, 8]))
    return model


def _run_on_cpu(model: onnx.ModelProto, feed: Arrays) -> list[Any] | None:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    try:
        session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0)
        return list(session.run(None, feed))
    except Exception:  # the bindings' exceptions share no other base class
        return None


def _passes(found: Any, wanted: Any, rtol: float, atol: float) -> bool:
    if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
        return False
    if wanted.dtype.kind == "f":
        return bool(np.allclose(found, wanted, rtol, atol, equal_nan=True))
    return bool(np.array_equal(found, wanted))
