"""Ranges, fixed inputs, defaults, placeholders and stale sizes, as preparation settles them. No compiler runs."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from ep_context.compile.backends.openers import Piecewise
from ep_context.compile.graph.defaults import default_of, rename_optional_inputs, restore_optional_inputs
from ep_context.compile.inputs.samples import read_samples
from ep_context.signature import shape_of, value_types
from epcache_base.dimensions import is_placeholder
from epcache_base.problems import ModelError, Problem
from epcache_client.local.onnx_file import with_constants
from epcache_client.sessions.source.stated_inputs import constants_for
from support import models, stock
from support.models import WIDTH, constant, model, node, value, weight

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64


def inputs_of(prepared):
    return {each.name: shape_of(each.type) for each in prepared.graph.input}


def scaled(kind=FLOAT, shape=()):
    nodes = [node("Cast", ["by"], ["factor"], to=FLOAT), node("Mul", ["x", "factor"], ["y"])]
    return model(nodes, inputs=[value("by", shape, kind), value("x")])


def on_this_machine(path, fix, ranges):
    return onnx.load_from_string(with_constants(path, constants_for(path, fix, ranges, {}, {})))


@pytest.mark.parametrize(
    ("kind", "shape", "number"),
    [
        (FLOAT, (), -0.1),
        (FLOAT, None, 3),
        (TensorProto.FLOAT16, (1, 1), 0.3),
        (TensorProto.BFLOAT16, (1,), 0.3),
        (TensorProto.BOOL, (1,), 1),
        (INT64, (), -(2**53) - 1),
        (TensorProto.UINT64, (), 2**64 - 1),
    ],
)
def test_a_fixed_input_is_the_same_constant_on_a_server_and_on_a_machine(prepare, tmp_path, kind, shape, number):
    assert list(inputs_of(prepare(scaled(kind, shape), fix={"by": number}))) == ["x"]
    for source in (onnx.load(tmp_path / "source.onnx"), on_this_machine(tmp_path / "upload", {"by": number}, {})):
        held = numpy_helper.to_array(source.graph.initializer[0])
        assert (list(inputs_of(source)), held.shape) == (["x"], shape or ())
        assert held.item() == np.array(number, helper.tensor_dtype_to_np_dtype(kind)).item()


def test_a_reference_takes_the_same_inputs_as_its_model(prepare, tmp_path):
    (tmp_path / "reference").mkdir()
    models.saved(scaled(), tmp_path / "reference" / "float")
    prepare(scaled(), fix={"by": 2}, reference={"model": "float", "files": {}})
    assert list(inputs_of(onnx.load(tmp_path / "reference" / "source.onnx"))) == ["x"]


def test_an_old_model_with_a_fixed_input_still_runs(prepare, tmp_path):
    nodes = [node("MatMul", ["x", "w"], ["m"]), node("Mul", ["m", "by"], ["y"])]
    source = model(nodes, [weight("w")], [value("x"), value("by", ()), value("w", (WIDTH, WIDTH))], opset=8)
    source.ir_version, feed = 3, models.feed()
    assert list(inputs_of(prepare(source, fix={"by": 2}))) == ["x"]
    expected = stock.reference(source, feed | {"by": np.array(2, np.float32)})
    for fixed in (tmp_path / "source.onnx", on_this_machine(tmp_path / "upload", {"by": 2}, {})):
        stock.assert_close(stock.reference(fixed, feed), expected)


@pytest.mark.parametrize(
    ("source", "fixed", "ranges", "code", "words"),
    [
        (scaled(), {"bye": 1}, {}, "unknown_input", "'by', 'x'"),
        (scaled(), {}, {"y": (0, 1)}, "unknown_input", "no input 'y'"),
        (scaled(), {"x": 1}, {}, "invalid_request", "one element"),
        (scaled(shape=["n"]), {"by": 1}, {}, "invalid_request", "sizes as 1"),
        (scaled(INT64), {"by": 0.5}, {}, "invalid_request", "whole numbers"),
        (scaled(INT64), {"by": 2**63}, {}, "invalid_request", "9223372036854775807"),
        (scaled(TensorProto.UINT8), {}, {"by": (0, 256)}, "invalid_request", "0 to 255"),
        (scaled(TensorProto.BOOL), {"by": 2}, {}, "invalid_request", "true or false"),
        (scaled(TensorProto.FLOAT16), {}, {"by": (-1e5, 0)}, "invalid_request", "65504"),
        (scaled(), {"by": 1e-60}, {}, "invalid_request", "magnitudes"),
        (scaled(), {"by": 1e60}, {}, "invalid_request", "magnitudes"),
        (scaled(TensorProto.STRING), {"by": 1}, {}, "invalid_request", "no real numbers"),
    ],
)
def test_what_an_input_cannot_take_is_refused(prepare, tmp_path, source, fixed, ranges, code, words):
    with pytest.raises(ModelError, match=words) as raised:
        prepare(source, fix=fixed, ranges=ranges)
    with pytest.raises(Problem) as locally:
        on_this_machine(tmp_path / "upload", fixed, ranges)
    assert raised.value.code == locally.value.code == code


def branches(name, condition, then_nodes, else_nodes, shape=None):
    bodies = [
        helper.make_graph(nodes, f"{name}{n}", [], [value(nodes[-1].output[0], shape)])
        for n, nodes in enumerate([then_nodes, else_nodes])
    ]
    return node("If", [condition], [name], then_branch=bodies[0], else_branch=bodies[1])


def test_branches_on_a_fixed_input_and_on_shapes_inside_them_are_lifted(prepare):
    nodes = [node("Relu", ["x"], ["h0"])]
    for n in range(4):
        test = [node("Size", [f"h{n}"], [f"size{n}"]), node("Greater", [f"size{n}", "rate"], [f"large{n}"])]
        sides = [node("Neg", [f"h{n}"], [f"a{n}"])], [node("Concat", [f"h{n}", f"h{n}"], [f"b{n}"], axis=0)]
        nodes += [*test, branches(f"h{n + 1}", f"large{n}", *sides)]
    top = [
        node("Equal", ["rate", "usual"], ["is_usual"]),
        branches("y", "is_usual", nodes, [node("Abs", ["x"], ["c"])]),
    ]
    source = model(top, [constant("usual", 200)], [value("x"), value("rate", (), INT64)], [value("y", None)])
    prepared = prepare(source, fix={"rate": 200}, dims={"batch": 2}, static_shapes=True)
    assert [each.op_type for each in prepared.graph.node] == ["Relu", "Concat", "Concat", "Neg", "Neg"]
    assert shape_of(prepared.graph.output[0].type) == [8, WIDTH]


def tempered(default=2.0):
    nodes = [node("MatMul", ["x", "w"], ["m"]), node("Div", ["m", "heat"], ["y"])]
    return model(nodes, [weight("w"), constant("heat", [default], np.float32)], [value("x"), value("heat", [1])])


def listing_all(source, ir_version=10):
    known = {each.name for each in source.graph.input}
    source.graph.input.extend(
        value(t.name, t.dims, t.data_type) for t in source.graph.initializer if t.name not in known
    )
    source.ir_version = ir_version
    return source


def exported():
    nodes = [
        node("Transpose", ["w"], ["turned"]),
        node("MatMul", ["x", "turned"], ["m"]),
        node("Add", ["m", "b"], ["a"]),
        node("BatchNormalization", ["a", "scale", "shift", "mean", "variance"], ["n"]),
        node("Mul", ["n", "val_7"], ["p"]),
        node("Reshape", ["p", "shape"], ["y"]),
    ]
    vectors = [weight(name, WIDTH) for name in ("b", "scale", "shift", "mean", "variance")]
    return model(nodes, [weight("w"), *vectors, constant("val_7", 2, "f4"), constant("shape", [-1, WIDTH])])


def with_state(shape=(1, WIDTH), declared=("batch", WIDTH)):
    nodes = [node("MatMul", ["x", "w"], ["m"]), node("Add", ["m", "state"], ["y"])]
    return model(nodes, [weight("w"), weight("state", *shape)], [value("x"), value("state", declared)])


@pytest.mark.parametrize(
    ("source", "asked", "optional"),
    [
        (tempered(), {}, ["heat"]),
        (listing_all(tempered()), {}, ["heat"]),
        (listing_all(tempered(), ir_version=3), {}, []),
        (tempered(), {"fix": {"heat": 3}}, []),
        (listing_all(exported()), {}, []),
        (listing_all(exported()), {"ranges": {"b": (-9, 9)}}, ["b"]),
        (with_state(), {}, ["state"]),
        (with_state((64, WIDTH)), {}, ["state"]),
    ],
)
def test_a_default_stays_an_input_and_a_weight_does_not(prepare, tmp_path, source, asked, optional):
    graph = prepare(source, **asked).graph
    assert [each.name for each in graph.input] == ["x", *optional]
    assert not {each.name for each in graph.initializer} & set(optional)
    kept = {each.name: each for each in onnx.load(tmp_path / "source.onnx", load_external_data=False).graph.initializer}
    assert [default_of(each) for each in graph.input] == [None, *(kept[name] for name in optional)]
    listed = {each.name for each in source.graph.input} - {"x", *optional, *asked.get("fix", ())}
    assert set(prepare.result["changes"]["inputs_made_constant"]) == listed


def test_the_default_is_in_the_digest_and_a_fixed_value_is_not_in_the_identity(prepare):
    source, results = tempered(), []
    for default, fixed in [(2, {}), (3, {}), (3, {"heat": 3})]:
        source.graph.initializer[1].CopyFrom(constant("heat", [default], np.float32))
        prepare(source, fix=fixed)
        results.append(prepare.result)
    assert len({each["digest"] for each in results}) == 3
    assert results[1]["identity"] == results[2]["identity"]


@pytest.mark.parametrize(
    ("asked", "shape", "has_default"),
    [({"dims": {"batch": 4}}, [1, WIDTH], True), ({"shapes": {"state": [4, WIDTH]}}, [4, WIDTH], False)],
)
def test_a_default_keeps_its_shape_unless_its_input_is_given_another(prepare, asked, shape, has_default):
    state = prepare(with_state(), static_shapes=True, **asked).graph.input[1]
    assert (shape_of(state.type), default_of(state) is not None) == (shape, has_default)


def test_a_result_runs_piece_by_piece_with_and_without_its_default(prepare, tmp_path):
    source = tempered()
    result = prepare(source)
    rename_optional_inputs(result.graph)
    restore_optional_inputs(result.graph)
    run = Piecewise(models.saved(result, tmp_path / "result.onnx"), None, one_at_a_time=False)
    for feed in (models.feed(), models.feed() | {"heat": np.array([0.5], np.float32)}):
        stock.assert_close([run(feed)["y"]], stock.reference(source, feed))


X = np.full((2, WIDTH), 0.1)


@pytest.mark.parametrize(
    ("arrays", "complaint"),
    [
        ({"x": X}, None),
        ({"x": X, "by": np.array(0.3, np.float32)}, None),
        ({"arr_0": X}, None),
        ({"arr_0": np.array(0.3), "arr_1": X}, None),
        ({"x": X, "by": np.array(0.5)}, "'by' is fixed at 0.3"),
        ({"x": X + 1}, "outside its range -1:0.1"),
        ({"x": X * np.nan}, "outside its range"),
    ],
)
def test_samples_must_agree_with_ranges_and_fixed_values(prepare, tmp_path, arrays, complaint):
    prepared = prepare(scaled(), fix={"by": 0.3}, ranges={"x": (-1, 0.1)})
    np.savez(tmp_path / "s.npz", **arrays)
    if complaint:
        with pytest.raises(ModelError, match=complaint):
            read_samples(tmp_path, {"s": "s.npz"}, prepared.graph.input)
    else:
        assert list(read_samples(tmp_path, {"s": "s.npz"}, prepared.graph.input)["s"]) == ["x"]


def test_samples_get_the_default_that_they_leave_out(prepare, tmp_path):
    np.savez(tmp_path / "without.npz", X)
    np.savez(tmp_path / "with.npz", x=X, heat=[5])
    samples = {name: name for name in ("with.npz", "without.npz")}
    feeds = read_samples(tmp_path, samples, prepare(tempered(), samples=samples).graph.input)
    assert [feed["heat"].tolist() for feed in feeds.values()] == [[5], [2]]


def stale(where):
    """Traced at a batch of 7, and then given a free one. Inference cannot follow the Reshape."""
    traced = (7, WIDTH)
    start = [node("Abs", ["x"], ["a"]), node("Shape", ["a"], ["s"]), node("Abs", ["s"], ["t"])]
    hidden = [*start, node("Reshape", ["a", "t"], ["h"])]
    nodes = {
        "output": [node("Relu", ["x"], ["y"])],
        "hidden": [*hidden, node("Relu", ["h"], ["y"])],
        "inner": [
            node("Gelu", ["x"], ["g"], domain="com.microsoft"),
            node("Shape", ["g"], ["s"]),
            node("Expand", ["g", "s"], ["y"]),
        ],
        "branch": [branches("i", "flag", hidden, [node("Neg", ["x"], ["n"])], traced), node("Relu", ["i"], ["y"])],
    }[where]
    inputs = [value("x"), value("flag", (), TensorProto.BOOL)]
    source = model(nodes, [], inputs, [value("y", traced)], ["com.microsoft"])
    source.graph.value_info.extend([value("g", traced)] * (where == "inner"))
    return source


@pytest.mark.parametrize("shapes", [{}, {"x": [2, WIDTH]}])
@pytest.mark.parametrize("where", ["output", "hidden", "inner", "branch"])
def test_a_stale_size_is_freed_and_a_true_one_is_kept(prepare, tmp_path, where, shapes):
    prepared = prepare(stale(where), shapes=shapes)
    assert not any(7 in (shape_of(each) or []) for each in value_types(prepared.graph).values())
    assert shape_of(prepared.graph.output[0].type)[1] == WIDTH
    feed = models.feed() | {"flag": np.array(True)}
    stock.assert_close(stock.reference(prepared, feed), stock.reference(tmp_path / "source.onnx", feed))


@pytest.mark.parametrize("name", ["?", "None", "-1", "unk", "Dynamic", "", " ", "*", "<unknown>", "n", "unk__7", "长"])
def test_which_names_are_placeholders(name):
    assert is_placeholder(name) == (name not in ("n", "unk__7", "长"))


def images(free):
    inputs = [value("x", (free, 3, free, free)), value("other", (free,))]
    nodes = [node("Relu", ["x"], ["y"]), node("Relu", ["other"], ["z"])]
    return model(nodes, [], inputs, [value("y", (free, 3, free, free)), value("z", (free,))])


@pytest.mark.parametrize("free", ["?", "None", "size"])
def test_a_placeholder_ties_no_sizes_together(prepare, free):
    prepared = prepare(images(free), shapes={"x": [1, 3, 48, 192]})
    assert inputs_of(prepared) == {"x": [1, 3, 48, 192], "other": [None]}
    assert shape_of(prepared.graph.output[0].type) == [1, 3, 48, 192]


def test_a_placeholder_is_not_advised_but_can_still_be_given(prepare):
    with pytest.raises(ModelError, match=r"each N: --shape x=Nx3xNxN --shape other=N \("):
        prepare(images("?"), static_shapes=True)
    prepared = prepare(images("?"), dims={"?": 5}, shapes={"x": [1, 3, 4, 6]})
    assert inputs_of(prepared) == {"x": [1, 3, 4, 6], "other": [5]}
