"""What the padding pass finds, what it refuses, and that a session which follows it gives the source's outputs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest
from onnx import TensorProto

from ep_context.compile.inputs.samples import read_samples
from ep_context.compile.messages import PREPARED_MODEL
from ep_context.compile.passes.padding.lengths import slice_for
from epcache_base.problems import ModelError
from epcache_client.sessions.routed_session import RoutedSession
from support.models import constant, model, node, value, weight
from support.padded_models import audio, encoder, text


def bucket(**sizes):
    return {"dims": {"batch": 1} | sizes, "buckets": {dim: [size] for dim, size in sizes.items()}}


def over_length(operator, **attributes):
    nodes = [node(operator, ["x", "axis"], ["y"], **attributes)]
    return model(nodes, [constant("axis", [1])], [value("x", ("batch", "length", 4))], [value("y", None)])


def by_lengths():
    nodes = [node("GRU", ["x", "w", "r", "", "lengths"], ["", "y"], hidden_size=2)]
    inputs = [value("x", ("length", "batch", 4)), value("lengths", ["batch"], TensorProto.INT32)]
    return model(nodes, [weight("w", 1, 6, 4), weight("r", 1, 6, 2)], inputs, [value("y", None)])


def with_cache():
    source = encoder()
    source.graph.input[-1].type.tensor_type.shape.dim[1].dim_param = "length + 0"
    return source


@pytest.mark.parametrize(
    ("source", "pads"),
    [
        (encoder(), {"ids": 0, "mask": 0}),
        (encoder("inverted"), {"ids": 0, "mask": 1}),
        (encoder("additive"), {"ids": 0, "mask": -10_000}),
        (encoder("pad id"), {"ids": 7}),
        (encoder(positions=True), {"ids": 0, "position_ids": 0, "mask": 0}),
        (over_length("ReduceSum"), {"x": 0}),
        (over_length("ReduceMax"), {"x": -10_000}),
        (by_lengths(), {"x": 0, "lengths": None}),
    ],
)
def test_the_padding_that_keeps_the_outputs_is_found(prepare, source, pads):
    prepare(source, **bucket(length=8))
    found = prepare.result["changes"]["padding"]
    assert {name: each["pad"] for name, each in found["inputs"].items()} == pads
    assert [each["length"] for each in found["proven_at"]] == [1, 2, 5, 7]


@pytest.mark.parametrize(
    ("source", "options", "reason"),
    [
        (encoder("none"), bucket(length=8), "No input is a mask.*length=1 padded to length=8"),
        (encoder(pooled="mean"), bucket(length=8), "in spite of its mask.*'pooled' differs"),
        (over_length("ReduceMean"), bucket(length=8), "No input is a mask"),
        (encoder("pad id"), bucket(length=8) | {"ranges": {"ids": [8, 49]}}, "changes the source's outputs"),
        (with_cache(), bucket(length=8), "grows with 'length'"),
        (audio(), bucket(length=4), "does not run at length=4"),
        (audio(node("Flatten", ["frames"], ["y"])), bucket(length=40), "'y' differs"),
        (audio(node("Flatten", ["frames"], ["y"], axis=0)), bucket(length=40, batch=2), "cannot be sliced back"),
        (audio(node("RandomNormalLike", ["frames"], ["y"])), bucket(length=40), "differs from run to run"),
    ],
)
def test_a_model_that_padding_changes_is_refused_with_the_reason(prepare, source, options, reason):
    with pytest.raises(ModelError, match=reason) as raised:
        prepare(source, **options)
    assert raised.value.code == "cannot_pad"


@pytest.mark.parametrize(
    "length_at",
    [lambda n: n, lambda n: 2 * n + 1, lambda n: (n - 400) // 320 + 1, lambda n: -(-n // 8) * 4, lambda n: n // 900],
)
def test_a_few_lengths_give_the_rule_for_all(length_at):
    rule = slice_for(0, "n", length_at, 400, 1500)
    assert [rule.length(n) for n in range(400, 1501)] == [length_at(n) for n in range(400, 1501)]


def test_samples_of_any_length_are_brought_to_the_graphs(prepare, tmp_path):
    for length in (3, 20):
        np.savez(tmp_path / f"{length}.npz", **text(1, length))
    samples = {name: name for name in ("3.npz", "20.npz")}
    prepared = prepare(encoder(), samples=samples, **bucket(length=8))
    masks = {
        name: feed["mask"].tolist() for name, feed in read_samples(tmp_path, samples, prepared.graph.input).items()
    }
    assert masks == {"3.npz": [[1, 1, 1, 0, 0, 0, 0, 0]], "20.npz": [[1] * 8]}


@pytest.fixture
def routed(prepare, tmp_path):
    """Routes to prepared graphs on the CPU provider, which takes only their fixed shapes, and notes what it opens."""

    def of(source, *buckets):
        graphs, opened = [], []
        for sizes in buckets:
            name = "x".join(map(str, sizes.values()))
            prepare(source, tmp_path / name, static_shapes=True, **bucket(**sizes))
            graphs.append(prepare.result["changes"]["padding"] | {"model": name})

        def open_graph(name):
            opened.append(name)
            return {name: ort.InferenceSession(tmp_path / name / PREPARED_MODEL)}

        plain = ort.InferenceSession(source.SerializeToString())
        described = graphs[0]["source"] | {"graphs": graphs}
        return RoutedSession(described, "Npu", open_graph, lambda: opened.append("source") or plain), plain, opened

    return of


def assert_same(session, plain, feed, names=None):
    for found, wanted in zip(session.run(names, feed), plain.run(names, feed), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5, strict=True)


def test_each_input_goes_to_the_smallest_graph_that_takes_it_and_is_never_cut(routed):
    session, plain, opened = routed(
        encoder(), *({"batch": b, "length": n} for b, n in [(1, 4), (1, 8), (3, 4), (3, 8)])
    )
    assert [(each.name, each.type, each.shape) for each in (*session.get_inputs(), *session.get_outputs())] == [
        (each.name, each.type, each.shape) for each in (*plain.get_inputs(), *plain.get_outputs())
    ]
    assert (session.get_providers(), opened) == (["Npu", "CPUExecutionProvider"], [])
    for shape, newly in [((1, 5), ["1x8"]), ((1, 8), []), ((2, 1), ["3x4"]), ((1, 9), ["source"]), ((4, 2), [])]:
        opened.clear()
        assert_same(session, plain, text(*shape))
        assert opened == newly
    assert_same(session, plain, {name: each.tolist() for name, each in text(1, 2).items()}, ["pooled"])
    assert (opened, session.get_modelmeta().graph_name) == (["1x4"], "graph")
    with pytest.raises(ValueError, match="mask"):
        session.run(None, {"ids": text(1, 2)["ids"]})
    with pytest.raises(AttributeError, match="has to pad its inputs"):
        session.io_binding()


def test_threads_open_each_graph_once(routed):
    session, plain, opened = routed(encoder(), {"length": 4}, {"length": 8})
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda length: assert_same(session, plain, text(1, length)), sorted([3, 7, 11] * 8)))
    assert sorted(opened) == ["4", "8", "source"]


def test_sound_is_sliced_to_its_frames_at_every_length(routed):
    doubled = audio(node("Resize", ["frames", "", "by"], ["y"]), constants=[constant("by", [1, 1, 2], "f4")])
    session, plain, opened = routed(doubled, {"length": 64})
    for length in range(11, 65):
        assert_same(session, plain, {"sound": np.random.default_rng(length).standard_normal((1, 1, length), "f4")})
    assert opened == ["64"]
    with pytest.raises(Exception, match="Conv"):  # too short for the source too
        session.run(None, {"sound": np.ones((1, 1, 10), "f4")})
