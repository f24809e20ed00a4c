"""The one-blob rule and the memory budget, at a size that CI can afford."""

import re
import shutil

import numpy as np
import onnx
import pytest

from benchmarks import heap, synthetic
from support import expanding, models, stock
from support.servers import AVX2, Server, epcache, ok, refused, sha256

MIB = 1 << 20
NOT_FORKED = ["env"]  # so that all of the server's memory is its own


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("measured"), launcher=NOT_FORKED) as running:
        yield running


@pytest.fixture(scope="module")
def small_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("small"), worker_memory="176MiB") as running:
        yield running


# These come first: a budget ends the server's launchers, whose new start would count as growth.
@pytest.mark.parametrize(("seed", "storage"), [(1, "inline"), (2, "constant"), (3, "float_data")])
def test_one_blob_from_upload_to_embedded_download(server, tmp_path, seed, storage):
    size = 128 * MIB
    source = synthetic.write_model(tmp_path / "source", size, storage, seed)
    with heap.watch(server.process.pid) as peaks:
        answer = server.compile(source, embed=True)
        server.save(answer, tmp_path / "result")
    assert (answer["cache"], answer["report"]["proof"]["verified"]) == ("miss", "outputs")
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


def test_a_budget_on_qnn(server, tmp_path):
    pytest.importorskip("onnxruntime_qnn", reason="needs the qnn extra")
    budget, source = 368 * MIB, synthetic.write_model(tmp_path / "source", 96 * MIB)
    with heap.watch(server.process.pid) as peaks:
        answer = server.compile(source, target="qnn-htp-v73", memory_budget=budget, embed=True)
    report = answer["report"]
    assert peaks.tree < budget
    assert (report["partitions"], report["proof"]["verified"], report["cut_to_fit"]) == (3, "outputs", None)
    assert "all partitions at once" in report["proof"]["left_out"][0]
    feed, how = {"x": np.ones((1, synthetic.WIDTH), np.float32)}, {"options": answer["provider_options"]}
    result = server.save(answer, tmp_path / "result")
    stock.assert_runs_like(source, feed, result, provider=stock.QNN, tolerance=0.05, **how)


def test_a_group_is_cut_and_still_shares_its_weights(server, tmp_path):
    pytest.importorskip("onnxruntime_qnn", reason="needs the qnn extra")
    size = 96 * MIB
    source = synthetic.write_model(tmp_path, size, seed=4)
    free = onnx.load(source)
    for each in (*free.graph.input, *free.graph.output):
        each.type.tensor_type.shape.dim[0].dim_param = "batch"
    data = free.SerializeToString()
    ok(server.http.put(f"/v1/uploads/{sha256(data)}", content=data), 201)
    build = {"model": sha256(data), "target": "qnn-htp-v73", "memory_budget": 420 * MIB, "verify": "load"}
    order = {"builds": [build | {"dims": {"batch": n}} for n in (1, 8)], "share_weights": True}
    results = ok(server.http.post("/v1/matrix", json=order))["results"]
    first, second = ({each["sha256"]: each["size"] for each in result["files"][1:]} for result in results)
    assert first == second
    assert len(first) > 1
    assert size / 2 < sum(first.values()) < 1.1 * size / 2


def test_a_model_is_cut_to_fit_its_worker_and_is_a_hit_for_all(small_server, tmp_path):
    source = synthetic.write_model(tmp_path / "source", 144 * MIB)
    answer = small_server.compile(source, verify="load")
    assert answer["report"]["cut_to_fit"].startswith("The build would need more than 176 MiB (worker_memory)")

    stronger = small_server.compile(source)
    report = stronger["report"]
    assert (stronger["key"], report["partitions"], report["proof"]["verified"]) == (answer["key"], 3, "outputs")
    assert "all partitions at once" in report["proof"]["left_out"][0]

    # The command has the whole machine's memory.
    printed = epcache("compile", source, "--target", AVX2, "-o", tmp_path, "--data-dir", small_server.data).stdout
    assert re.search(r"(?s)\(hit\).*cut to fit +The build would need", printed)
    stock.assert_runs_like(source, {"x": np.ones((1, synthetic.WIDTH), np.float32)}, tmp_path / "model_ctx.onnx")


def test_a_model_is_cut_once_its_compile_has_run_out_of_memory(small_server, tmp_path):
    source = expanding.repeated_weights(10, 4)  # no estimate sees that its 40 MiB become 160
    job = small_server.finished(small_server.submit(source, verify="load"))
    reason, log = job["result"]["report"]["cut_to_fit"], small_server.http.get(f"{job['url']}/log").text
    assert reason.startswith("The build needed more than 176 MiB (worker_memory)")
    assert f"step ran out of memory.\n{reason}" in log
    stock.assert_runs_like(source, models.feed(1, 1024), small_server.save(job["result"], tmp_path / "result"))
    refused(small_server.post(expanding.repeated_weights(1, 60), verify="load"), "out_of_memory", "176 MiB")


def test_a_budget_that_no_cut_can_meet(server, tmp_path):
    one_large_node = synthetic.write_model(tmp_path, 16 * MIB)
    refused(server.post(one_large_node, memory_budget="266MiB"), "budget_too_small", "MatMul", "16 MiB")
    large_values = {"dim": "batch=2000000", "memory_budget": "400MiB"}
    refused(server.post(models.dense(), **large_values), "budget_too_small", "400 MiB", "shapes smaller")
