"""A payload whose file has changed raises, and never gives other bytes."""

import os

import numpy as np
import onnx
import psutil
import pytest
from onnx import TensorProto, helper

from ep_context import ContextGraph, ContextNode, ModelError, Payload, read_graph, tensors
from ep_context.compile.backends import vendor_for
from ep_context.fast_files import discard_start
from ep_context.forms import write_separate
from ep_context.payload import CHUNK_BYTES
from support import models

changed = pytest.raises(ModelError, match="replaced, rewritten")


def replace(path):
    models.saved(path.read_bytes()[::-1], path.with_suffix(".new")).replace(path)


def rewrite(path):
    path.write_bytes(path.read_bytes()[::-1])


def rewrite_and_keep_the_date(path):
    before = path.stat()
    rewrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


every_change = pytest.mark.parametrize("change", [replace, rewrite, rewrite_and_keep_the_date])


def test_a_stream_that_replaced_its_source_is_not_written_again(tmp_path):
    source = models.saved(original := models.dense(2), tmp_path / "model.onnx")
    graph = read_graph(source)
    graph.skeleton.doc_string = "moves every weight"
    stream = graph.into_stream()
    stream.write_to(source)
    with changed:
        stream.write_to(tmp_path / "other.onnx")
    assert list(tmp_path.iterdir()) == [source]
    assert onnx.load(source).graph == original.graph


@every_change
def test_no_reader_gets_the_new_bytes(tmp_path, change):
    values = {TensorProto.FLOAT: np.arange(5000.0), TensorProto.INT64: np.arange(5000)}
    typed = [helper.make_tensor(str(kind), kind, [5000], each.tolist()) for kind, each in values.items()]
    path = models.saved(models.model([], typed), tmp_path / "model.onnx")
    graph, whole = read_graph(path), Payload(path)
    linked = ContextGraph(models.model([]))
    linked.add_node(ContextNode("n", ["x"], ["y"], {"embed_mode": 1, "ep_cache_context": Payload(path)}))
    floats, integers = ((each, graph.detach(each.raw_data)) for each in graph.skeleton.graph.initializer)
    in_place, converted = tensors.raw_values(*floats), tensors.raw_values(*integers)

    change(path)
    for read in (
        whole.read,
        in_place.read,
        lambda: list(converted),
        lambda: tensors.raw_values(*floats),
        lambda: write_separate(
            linked, tmp_path / "out.onnx", lambda _: None, vendor_for, link=True, known={path: "a" * 64}
        ),
    ):
        with changed:
            read()
    assert list(tmp_path.iterdir()) == [path]


def test_a_write_in_the_middle_of_a_read_is_seen(tmp_path):
    path = models.saved(bytes(3 * CHUNK_BYTES), tmp_path / "blob")
    os.utime(path, (0, 0))
    chunks = Payload(path).chunks()
    next(chunks)
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), b"other", CHUNK_BYTES)
    with changed:
        next(chunks)


def test_a_link_a_chmod_and_a_hole_behind_the_reader_are_no_change(tmp_path):
    path = models.saved(content := os.urandom(3 * CHUNK_BYTES), tmp_path / "blob")
    os.utime(path, (0, 0))
    open_before = psutil.Process().num_fds()
    payloads = [Payload(path, offset) for offset in range(100)]
    assert psutil.Process().num_fds() == open_before
    (tmp_path / "link").hardlink_to(path)
    path.chmod(0o600)
    chunks = payloads[0].chunks()
    first = next(chunks)
    with path.open("r+b") as file:
        discard_start(file.fileno(), CHUNK_BYTES)
    assert b"".join([first, *chunks]) == content
