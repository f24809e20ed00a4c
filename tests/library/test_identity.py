"""A source's digests tell a changed graph from changed weights."""

import resource

import onnx
import psutil
import pytest

from ep_context import tensors
from ep_context.compile.passes.source.digests import WeightDigests, identify
from ep_context.compile.passes.source.reader import read_source
from support import models
from support.models import WIDTH, constant, node, weight
from support.servers import sha256

A, B, BIAS = weight("a"), weight("b"), weight("bias", WIDTH)


def renamed(tensor, name):
    copy = onnx.TensorProto()
    copy.CopyFrom(tensor)
    copy.name = name
    return copy


def source(a=A, b=B, bias=BIAS, activation="Relu", shape=(-1, WIDTH), scale=2.0, commit="a", **fields):
    nodes = [
        node("MatMul", ["x", a.name], ["h"]),
        node(activation, ["h"], ["active"]),
        node("Gemm", ["active", b.name, "bias"], ["sum"]),
        node("Constant", [], ["scale"], value=constant("", scale, "float32")),
        node("Mul", ["sum", "scale"], ["scaled"]),
        node("Reshape", ["scaled", "shape"], ["y"]),
    ]
    model = models.model(nodes, [a, b, bias, constant("shape", shape)], **fields)
    model.metadata_props.add(key="commit", value=commit)
    return model


def identity(folder, model, files=None):
    models.saved(model, folder / "model")
    return identify(read_source(folder, "model", files or {}, 1 << 20, 1 << 30)[0], WeightDigests(folder))


@pytest.mark.parametrize(
    ("change", "parts"),
    [
        ({"a": weight("a")}, "weights"),
        ({"bias": weight("bias", WIDTH)}, "weights"),
        ({"scale": 3.0}, "weights"),
        ({"a": renamed(B, "a"), "b": renamed(A, "b")}, "weights"),
        ({"a": renamed(A, "z")}, "graph"),
        ({"activation": "Tanh"}, "graph"),
        ({"shape": (0, WIDTH)}, "graph"),
        ({"activation": "Tanh", "b": weight("b")}, "graph weights"),
        ({"model_version": 7}, "metadata"),
        ({"commit": "b"}, "metadata"),
    ],
)
def test_a_change_shows_in_its_own_digest(tmp_path, change, parts):
    before, after = identity(tmp_path / "before", source()), identity(tmp_path / "after", source(**change))
    assert [name.removesuffix("_digest") for name in before if before[name] != after[name]] == parts.split()


def test_how_a_model_was_saved_changes_none(tmp_path):
    reordered = source()
    reordered.graph.initializer.reverse()
    graph, data = models.split(reordered)
    models.saved(data, tmp_path / "apart" / "data")
    assert identity(tmp_path / "apart", graph, {"weights.bin": "data"}) == identity(tmp_path / "whole", source())


def test_many_weight_files_take_few_descriptors(tmp_path):
    many = onnx.ModelProto()
    for number in range(300):
        (tmp_path / str(number)).write_bytes(bytes([number % 256]) * 4)
        tensors.point_at(many.graph.initializer.add(), str(number), 0, 4)
    digests, limits = WeightDigests(tmp_path), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 100, limits[1]))
    try:
        digests.start(many)
        found = [digests.of_span(str(number), 0, 4) for number in range(300)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert found == [sha256(bytes([number % 256]) * 4) for number in range(300)]
