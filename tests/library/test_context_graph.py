"""Moves, and the two ways to a proto."""

import copy
import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from ep_context import ContextGraph, ContextNode, ModelError, MovedError, Payload, read_graph
from support import models

# Around the lengths at which a varint grows, and at which a value becomes a payload.
SIZES = [0, 1, 127, 128, 4095, 4096, 4097, 16383, 16384, 70_000]


@pytest.fixture
def payload(tmp_path):
    return Payload(models.saved(b"..blob..", tmp_path / "file"), 2, 4)


def test_a_payload_has_one_owner(payload):
    with pytest.raises(TypeError, match="one owner"):
        copy.copy(payload)
    owner = payload.move()
    assert (owner.read(), payload.moved) == (b"blob", True)
    for use in (payload.read, payload.chunks, payload.move, lambda: payload.size):
        with pytest.raises(MovedError):
            use()


def test_a_file_that_shrinks_is_an_error_and_the_output_is_kept(payload, tmp_path):
    graph, file = ContextGraph(models.dense()), payload.path
    graph.add_node(ContextNode("n", [], ["out"], {"ep_cache_context": payload}))
    output = models.saved(b"earlier", tmp_path / "out.onnx")
    file.write_bytes(b"..b")
    with pytest.raises(ModelError, match="cut short"):
        graph.into_stream().write_to(output)
    assert output.read_bytes() == b"earlier"
    assert sorted(tmp_path.iterdir()) == [file, output]


def test_adding_a_node_moves_its_attributes(payload):
    node = ContextNode("n", ["x"], ["out"], {"ep_cache_context": payload})
    graph = ContextGraph(models.dense())
    graph.add_node(node)
    assert payload.moved
    with pytest.raises(MovedError):
        graph.add_node(node)
    with pytest.raises(MovedError):
        _ = node.attributes


def test_to_proto_copies_and_into_stream_consumes(payload):
    graph = ContextGraph(models.dense())
    graph.add_node(ContextNode("n", ["x"], ["out"], {"ep_cache_context": payload}))
    proto = graph.to_proto()
    assert proto.graph.node[-1].attribute[0].s == b"blob"
    assert graph.to_proto() == proto
    assert b"".join(graph.into_stream()) == proto.SerializeToString()
    for use in (graph.to_proto, graph.into_stream, lambda: graph.skeleton):
        with pytest.raises(MovedError):
            use()


def test_copying_a_node_cannot_duplicate_its_payload(payload):
    graph = ContextGraph(models.dense())
    graph.add_node(ContextNode("n", ["x"], ["out"], {"ep_cache_context": payload}))
    graph.skeleton.graph.node.append(graph.skeleton.graph.node[-1])
    with pytest.raises(MovedError, match="one owner"):
        graph.into_stream()


def with_unknown_field(message, rng):
    if rng.random() < 0.3:
        field = onnx.TensorProto(raw_data=rng.randbytes(rng.choice(SIZES))).SerializeToString()
        message.MergeFromString(rng.choice([b"\xc2\x3e" + field[1:], b"\xc8\x3e\x07"]))  # fields 1000 and 1001
    return message


def random_tensor(rng):
    values = np.frombuffer(rng.randbytes(rng.choice(SIZES)), np.uint8)
    kind = rng.choice([None, TensorProto.FLOAT, TensorProto.INT64, TensorProto.DOUBLE, TensorProto.INT8])
    if kind is None:
        return with_unknown_field(numpy_helper.from_array(values, "raw"), rng)
    return with_unknown_field(helper.make_tensor("typed", kind, [values.size], values.astype(np.int8)), rng)


def random_graph(rng, depth=0):
    nodes = []
    for _ in range(rng.randrange(5)):
        attributes = {"text": rng.randbytes(rng.choice(SIZES)), "value": random_tensor(rng)}
        if depth < 2 and rng.random() < 0.4:
            attributes |= {"body": random_graph(rng, depth + 1), "cases": [random_graph(rng, depth + 1)]}
        nodes.append(with_unknown_field(helper.make_node("Op", ["a"], ["b"], **attributes), rng))
    weights = [random_tensor(rng) for _ in range(rng.randrange(3))]
    return with_unknown_field(helper.make_graph(nodes, "graph", [], [], weights), rng)


def random_model(rng):
    function = helper.make_function("own", "F", [], [], random_graph(rng, 1).node, [])
    opsets = [helper.make_opsetid("com.microsoft", 1)]
    return with_unknown_field(helper.make_model(random_graph(rng), functions=[function], opset_imports=opsets), rng)


def graphs_of(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in [attribute.g] * attribute.HasField("g") + list(attribute.graphs):
                yield from graphs_of(inner)


@pytest.mark.parametrize("seed", range(40))
def test_the_stream_parses_to_what_onnx_builds(tmp_path, seed):
    rng = random.Random(seed)
    expected = random_model(rng)
    graph = read_graph(models.saved(expected, tmp_path / "model.onnx"))
    pool = rng.randbytes(100_000)
    file = models.saved(pool, tmp_path / "pool")
    places = list(zip(graphs_of(graph.skeleton.graph), graphs_of(expected.graph), strict=True))
    for number in range(rng.choice([1, 5, 300])):
        offset, size = rng.randrange(1000), rng.choice(SIZES)
        ours, theirs = rng.choice(places)
        names, small = (["in"], [f"out{number}"]), {"embed_mode": 1, "source": "EP", "scale": 0.5}
        graph.add_node(ContextNode("n", *names, {"ep_cache_context": Payload(file, offset, size), **small}), ours)
        blob = pool[offset : offset + size]
        theirs.node.append(
            helper.make_node("EPContext", *names, "n", domain="com.microsoft", ep_cache_context=blob, **small)
        )

    assert graph.to_proto() == expected
    stream = graph.into_stream()
    streamed = b"".join(stream)
    assert onnx.ModelProto.FromString(streamed) == expected
    assert stream.size == len(streamed) == expected.ByteSize()


@pytest.mark.parametrize("seed", range(10))
def test_the_reader_leaves_every_large_value_on_disk(tmp_path, seed):
    skeleton = read_graph(models.saved(random_model(random.Random(seed)), tmp_path / "model.onnx")).skeleton
    for graph in [*graphs_of(skeleton.graph), *graphs_of(skeleton.functions[0])]:
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        for tensor in [*getattr(graph, "initializer", []), *(attribute.t for attribute in attributes)]:
            tensor.DiscardUnknownFields()
            assert tensor.ByteSize() < 4200
        assert all(len(attribute.s) <= 4096 for attribute in attributes)


def test_a_damaged_file_is_read_as_onnx_reads_it_or_refused(tmp_path):
    rng, whole, refusals = random.Random(0), models.with_cpu_only_operator().SerializeToString(), 0
    for _ in range(300):
        damaged = bytearray(whole[: rng.choice([len(whole), rng.randrange(1, len(whole))])])
        damaged[rng.randrange(min(len(damaged), 150))] = rng.randrange(256)
        try:
            found = read_graph(models.saved(bytes(damaged), tmp_path / "model.onnx")).to_proto()
        except ModelError as error:
            assert error.code == "invalid_model"
            refusals += 1
        else:
            assert found.SerializeToString() == onnx.ModelProto.FromString(bytes(damaged)).SerializeToString()
    assert 0 < refusals < 300
