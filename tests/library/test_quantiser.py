"""The quantise step alone. The CPU provider judges each result on inputs that the step never saw."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, numpy_helper

from ep_context import ModelError
from ep_context.compile.graph.cutter import Cutter
from ep_context.compile.inputs.calibration import fitted, read_calibration
from ep_context.compile.messages import QUANTISED_MODEL
from ep_context.compile.quantise import step
from ep_context.compile.quantise.agreement import agreements, usual_sizes
from ep_context.compile.rewrites.repairs import float_nodes
from epcache.domain.preparations import preparation_of
from support import models, stock
from support.calibration import encoder, sentence
from support.catalogs import plan
from support.models import WIDTH, constant, model, node, value, weight

LOWEST = np.finfo(np.float32).min


def normal(*shape, dtype=np.float32):
    return lambda random: {"x": random.standard_normal(shape).astype(dtype)}


def drawn(make, count, seed=0):
    random = np.random.default_rng(seed)
    return [make(random) for _ in range(count)]


def files_of(feeds, folder):
    return {f"{n}.npz": models.saved(models.npz(**feed), folder / f"set{n}").name for n, feed in enumerate(feeds)}


def outputs(source, feed):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(source, options).run(None, feed)


@pytest.fixture
def quantise(tmp_path):
    def run(source, make, max_error=0.05, **options):
        models.saved(source, tmp_path / "upload")
        request = preparation_of(plan().build) | {"folder": str(tmp_path), "model": "upload", "static_shapes": False}
        request |= {"max_graph_bytes": 1 << 26, "max_tensor_bytes": 1 << 34, "max_error": max_error}
        request |= {"calibration": files_of(drawn(make, 16), tmp_path), "aim": 0.7 * max_error}
        request["options"] |= {"quantize": "w8a16", **options}
        run.path = tmp_path / QUANTISED_MODEL
        return step.run(request)

    return run


def assert_keeps_answers(quantise, source, make, tolerance=0.05):
    onnx.checker.check_model(quantise.path)
    feeds = drawn(make, 4, seed=1)
    found, wanted = (
        [np.concatenate([run(feed)[0].ravel() for feed in feeds])]
        for run in (lambda feed: outputs(quantise.path, feed), lambda feed: stock.reference(source, feed))
    )
    stock.assert_close(found, wanted, tolerance)


def convolutions():
    nodes = [node("Conv", ["x", "k", "b"], ["c"], pads=[1] * 4), node("Relu", ["c"], ["r"])]
    nodes += [node("Conv", ["r", "depthwise"], ["d"], group=16), node("BatchNormalization", ["d", *"smmv"], ["n"])]
    nodes += [node("Clip", ["n", "zero", "six"], ["l"]), node("ConvTranspose", ["l", "up"], ["u"], strides=[2, 2])]
    nodes += [node("MaxPool", ["u"], ["p"], kernel_shape=[2, 2]), node("GlobalAveragePool", ["p"], ["g"])]
    nodes += [node("Flatten", ["g"], ["f"]), node("Gemm", ["f", "w", "c2"], ["y"], transB=1)]
    weights = [weight("k", 16, 3, 3, 3), weight("depthwise", 16, 1, 3, 3), weight("up", 16, 8, 2, 2)]
    weights += [weight("w", 10, 8), weight("c2", 10), *(weight(name, 16) for name in "bsm")]
    weights += [constant("v", [0.01] * 16, "f4"), constant("zero", 0, "f4"), constant("six", 6, "f4")]
    return model(nodes, weights, [value("x", ("batch", 3, 8, 8))], [value("y", ("batch", 10))], opset=11)


def dead_channel():
    """A bias of that size does not fit 32 bits at the scale of such weights."""
    weights = [
        constant("w", models.array(WIDTH, WIDTH) * (np.arange(WIDTH) > 0), "f4"),
        constant("b", [3] * WIDTH, "f4"),
    ]
    return model([node("Gemm", ["x", "w", "b"], ["y"])], weights)


def halves():
    ends = [[value(name, kind=TensorProto.FLOAT16)] for name in "xy"]
    nodes = [node("MatMul", ["x", "w"], ["m"]), node("Tanh", ["m"], ["y"])]
    return model(nodes, [constant("w", models.array(WIDTH, WIDTH), np.float16)], *ends)


def shared_layer():
    nodes = []
    for before, after in ("xh", "hy"):
        nodes += [node("MatMul", [before, "w"], [f"m{after}"]), node("Add", [f"m{after}", "b"], [after])]
    return model(nodes, [weight("w"), weight("b", WIDTH)])


def with_a_default():
    nodes = [node("MatMul", ["x", "w"], ["m"]), node("Div", ["m", "heat"], ["y"])]
    return model(nodes, [weight("w"), constant("heat", [2], "f4")], [value("x"), value("heat", [1])])


def additive_mask():
    nodes = [node("MatMul", ["x", "w"], ["m"]), node("Add", ["m", "bias"], ["s"]), node("Softmax", ["s"], ["y"])]
    return model(nodes, [weight("w")], [value("x"), value("bias")])


def masked_rows(random):
    return normal(2, WIDTH)(random) | {"bias": np.where(random.random((2, WIDTH)) < 0.3, -np.inf, 0).astype("f4")}


KINDS = {
    convolutions: normal(1, 3, 8, 8),
    dead_channel: normal(1, WIDTH),
    halves: normal(1, WIDTH, dtype=np.float16),
    shared_layer: normal(1, WIDTH),
    with_a_default: normal(1, WIDTH),
    additive_mask: masked_rows,
    encoder: sentence,
}


@pytest.mark.parametrize("scheme", ["w8a16", "w8a8"])
@pytest.mark.parametrize("kind", KINDS, ids=lambda each: each.__name__)
def test_it_keeps_the_answers_with_no_value_in_float(quantise, kind, scheme):
    source = kind()
    done = quantise(source, KINDS[kind], quantize=scheme)
    assert_keeps_answers(quantise, source, KINDS[kind], 0.05 if scheme == "w8a16" else 0.1)
    assert (done["calibration_inputs"] + done["held_out_inputs"], done["activation_bits"]["float"]) in (
        (16, 0),
        (32, 0),
    )
    assert done["weight_bits"]["8"] > 0.5
    assert 0 < max(each["error"] for each in done["on_cpu"].values()) <= 0.035


@pytest.mark.parametrize("lowest", [-1e4, LOWEST, -np.inf])
def test_a_mask_works_though_no_calibration_input_is_padded(quantise, lowest):
    source = encoder(lowest)
    done = quantise(source, lambda random: sentence(random, padded=False))
    assert done["raised"] == []
    assert_keeps_answers(quantise, source, sentence)
    constants = map(numpy_helper.to_array, onnx.load(quantise.path).graph.initializer)
    assert min(each.min() for each in constants if each.dtype == np.float32) > -1000


def with_an_outlier(size):
    """One channel of `big` is huge, and a Mul takes that back."""
    gains = np.ones(WIDTH)
    gains[0] = size
    nodes = [
        node("MatMul", ["x", "w0"], ["a"]),
        node("Tanh", ["a"], ["b"]),
        node("MatMul", ["b", "w1"], ["big"], "loud"),
    ]
    nodes += [node("Slice", ["big", "one", "end", "one"], ["rest"]), node("MatMul", ["rest", "w2"], ["h2"])]
    nodes += [node("MatMul", [f"h{n}", f"w{n + 1}"], [f"h{n + 1}" if n < 5 else "y"]) for n in range(2, 6)]
    weights = [weight("w0"), constant("w1", models.array(WIDTH, WIDTH) * gains, "f4"), weight("w2", WIDTH - 1, WIDTH)]
    return model(
        nodes, [*weights, *(weight(f"w{n}") for n in range(3, 7)), constant("one", [1]), constant("end", [99])]
    )


@pytest.mark.parametrize(("scheme", "size", "width"), [("w8a8", 200, "16"), ("w8a16", 1e5, "float")])
def test_the_harmful_value_is_raised_and_named(quantise, scheme, size, width):
    source = with_an_outlier(size)
    done = quantise(source, normal(1, WIDTH), 0.1, quantize=scheme)
    first = done["raised"][0]
    assert (first["node"], first["kind"], first["to"]) == ("loud", "activation", width)
    assert done["activation_bits"][scheme.partition("a")[2]] > 0.5
    assert_keeps_answers(quantise, source, normal(1, WIDTH), 0.15)


def test_a_budget_that_cannot_be_met_is_refused_with_the_best(quantise):
    with pytest.raises(ModelError, match=r"within 1e-07\. The best that it reached is \d") as raised:
        quantise(models.dense(3), normal(1, WIDTH), 1e-7)
    assert raised.value.code == "max_error_exceeded"


def test_what_follows_a_choice_stays_float_and_the_scores_are_judged(quantise):
    nodes = [node("MatMul", ["x", "w"], ["scores"]), node("TopK", ["scores", "k"], ["best", "places"])]
    source = model(
        [*nodes, node("Sigmoid", ["best"], ["y"])], [weight("w"), constant("k", [3])], None, [value("y", None)]
    )
    done = quantise(source, normal(1, WIDTH))
    assert (done["judged"], done["float_operators"]) == (["scores"], {"TopK": 1, "Sigmoid": 1})


def test_nodes_that_are_kept_on_the_cpu_stay_float(quantise):
    done = quantise(models.dense(), normal(1, WIDTH), cpu=["Tanh"])
    quantised = onnx.shape_inference.infer_shapes(onnx.load(quantise.path))
    assert done["cpu"] == float_nodes(quantised) == ["y"]


def test_a_quantised_model_is_refused(quantise, tmp_path):
    quantise(models.dense(), normal(1, WIDTH))
    with pytest.raises(ModelError, match="quantised already"):
        quantise(onnx.load(quantise.path), normal(1, WIDTH))


def test_an_offset_does_not_hide_an_error_in_scores():
    wanted = {"y": np.array([[-100, -101, -99]], np.float32)}
    found = {"y": np.array([[-99, -101, -100]], np.float32)}
    assert agreements([(found, wanted)], usual_sizes([wanted]))["y"] == pytest.approx(
        {"error": 0.408, "cosine": 1, "top_agreement": 0}, abs=0.001
    )


ROW = np.ones((1, WIDTH), np.float32)


@pytest.mark.parametrize(
    ("last", "named"),
    [
        ({"x": ROW}, "too few distinct inputs: 7. Give at least 8"),
        ({"input": ROW}, "'7.npz' are unusable: it has no array for input 'x', only 'input'"),
        ({"x": ROW.astype(str)}, r"input 'x' is float\[batch,48\], but its array is <U"),
        ({"x": ROW[:, :5]}, r"its array is float32\[1, 5\]"),
        ({"x": ROW * np.nan}, "'7.npz' are unusable: input 'x' has NaN"),
    ],
)
def test_bad_calibration_data_is_named(tmp_path, last, named):
    files = files_of([*({"x": ROW * n} for n in range(7)), last], tmp_path)
    with pytest.raises(ModelError, match=named) as raised:
        read_calibration(tmp_path, files, [value("x")])
    assert (raised.value.code, "sample" in raised.value.detail) == ("invalid_calibration", False)


@pytest.mark.parametrize("first", ["batch_size", 1])
def test_one_file_with_a_batch_is_the_same_as_a_file_for_each_row(tmp_path, first):
    rows, inputs = models.array(12, WIDTH), [value("x", (first, WIDTH))]
    apart = read_calibration(tmp_path, files_of([{"x": row[None]} for row in rows[::-1]], tmp_path), inputs)
    assert read_calibration(tmp_path, files_of([{"x": rows.astype(float)}], tmp_path), inputs) == apart
    assert (len(apart.seen), len(apart.held_out)) == (9, 3)


def test_held_out_inputs_are_fitted_to_fixed_sizes():
    feed = fitted({"x": np.ones((1, 5))}, [value("x", (2, 3))])
    assert feed["x"].tolist() == [[1, 1, 1], [0, 0, 0]]


def test_a_cut_around_a_node_on_the_cpu_parts_no_node_from_its_conversions(quantise, prepare, tmp_path):
    quantise(encoder(), sentence)
    cutter = Cutter(prepare(onnx.load(quantise.path), tmp_path / "fixed", dims={"batch": 1, "length": 8}))
    runs = [run.nodes for run in cutter.runs((), {cutter.maker["penalty"]}, None) if not run.on_cpu]
    crossing = {cutter.nodes[cutter.maker[name]].op_type for name in cutter.boundary(runs[1])[0]}
    assert (len(runs), crossing) == (2, {"QuantizeLinear", "Where"})


def test_a_guard_against_nan_goes_since_integers_have_none(quantise):
    nodes = [node("MatMul", ["x", "w"], ["scores"]), node("Softmax", ["scores"], ["p"]), node("IsNaN", ["p"], ["lost"])]
    nodes += [node("Where", ["lost", "zero", "p"], ["safe"]), node("MatMul", ["safe", "v"], ["y"])]
    source = model(nodes, [weight("w"), weight("v"), constant("zero", 0, np.float32)])
    quantise(source, make := normal(2, WIDTH))
    assert {"IsNaN", "Where"}.isdisjoint(each.op_type for each in onnx.load(quantise.path).graph.node)
    assert_keeps_answers(quantise, source, make)
