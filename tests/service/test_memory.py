"""The one-blob rule and the memory budget, at a size that CI can afford."""

import shutil

import numpy as np
import pytest

from benchmarks import heap, synthetic
from support import models, stock
from support.servers import Server, refused

MIB = 1 << 20
NOT_FORKED = ["env"]  # so that all of the server's memory is its own


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("measured"), launcher=NOT_FORKED) as running:
        yield running


@pytest.mark.parametrize("storage", ["inline", "constant", "float_data"])
def test_one_blob_from_upload_to_embedded_download(start_server, tmp_path, storage):
    size = 128 * MIB
    source, server = synthetic.write_model(tmp_path / "source", size, storage), start_server(launcher=NOT_FORKED)
    with heap.watch(server.process.pid) as peaks:
        answer = server.compile(source, embed=True)
        server.save(answer, tmp_path / "result")
    assert answer["report"]["proof"]["verified"] == "outputs"
    # The lower bound shows that the sampler sees the compiler; a second copy would pass the upper one.
    assert size < peaks.tree - peaks.idle_tree < size + 90 * MIB
    assert peaks.root - peaks.idle < 32 * MIB
    assert answer["report"]["phases"][0]["peak_heap_bytes"] < size


def test_a_model_larger_than_its_budget(server, tmp_path):
    budget, upload = 340 * MIB, synthetic.write_model(tmp_path / "source", 352 * MIB, "external")
    with heap.watch(server.process.pid) as peaks:
        answer = server.compile(upload, memory_budget=budget)
        result = server.save(answer, tmp_path / "result")
    assert peaks.tree < budget
    assert answer["report"]["partitions"] > 1
    assert (answer["report"]["proof"]["verified"], answer["report"]["proof"]["by"]) == ("outputs", "openvino")
    feed = {"x": np.ones((1, synthetic.WIDTH), np.float32)}
    stock.assert_runs_like(upload.with_name("model.onnx"), feed, result)
    shutil.rmtree(tmp_path)


def test_a_budget_that_no_cut_can_meet(server, tmp_path):
    one_large_node = synthetic.write_model(tmp_path, 16 * MIB)
    refused(server.post(one_large_node, memory_budget="266MiB"), "budget_too_small", "MatMul", "16 MiB")
    large_values = {"dim": "batch=2000000", "memory_budget": "400MiB"}
    refused(server.post(models.dense(), **large_values), "budget_too_small", "400 MiB", "shapes smaller")
