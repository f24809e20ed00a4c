"""What is proven, and that no answer claims more."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from support import models, stock
from support.models import WIDTH, model, node, npz, value, weight
from support.servers import refused


def with_samples(source, samples):
    return {"body": None, "files": {"model": ("m.onnx", source.SerializeToString()), "any name": ("in.npz", samples)}}


def test_asking_for_more_runs_only_the_missing_proof(server):
    source = models.dense(2)
    loaded = server.compile(source, verify="load")
    before = server.manifest(loaded)
    assert (before["report"]["proof"]["verified"], before["report"]["proof"]["errors"]) == ("load", {})
    assert server.post(source, wait=False).status_code == 202

    compared = server.compile(source)
    sampled = server.compile(**with_samples(source, npz(**models.feed())))

    after = server.manifest(loaded)
    assert (compared["cache"], sampled["cache"], after["created_at"]) == ("hit", "hit", before["created_at"])
    assert [(proof["verified"], bool(proof["samples"])) for proof in after["proofs"]] == [
        ("load", False),
        ("outputs", False),
        ("outputs", True),
    ]
    proof = compared["report"]["proof"]
    assert 0 < proof["errors"]["y"] < proof["tolerance"] == 1e-3
    assert sampled["report"]["proof"]["samples"]
    assert server.post(source, wait=False).status_code == 200
    refused(server.post(source, tolerance=proof["errors"]["y"] / 2), "output_mismatch", "larger tolerance")
    assert (server.manifest(loaded)["proofs"], server.manifest(loaded)["disproofs"]) == (after["proofs"], [])
    assert server.post(source, wait=False).status_code == 200


@pytest.mark.parametrize(("dims", "partitions"), [([], 2), (["batch=512"], 1)])
def test_noise_is_held_equal_in_the_proof_and_stays_normal_in_the_result(server, tmp_path, dims, partitions):
    nodes = [
        node("MatMul", ["x", "w"], ["h"]),
        node("RandomNormalLike", ["h"], ["noise"]),
        node("Add", ["h", "noise"], ["y"]),
    ]
    source = model(nodes, [weight("w")])
    answer = server.compile(source, dim=dims)
    assert (answer["report"]["proof"]["verified"], answer["report"]["partitions"]) == ("outputs", partitions)
    silence = {"x": np.zeros_like(models.feed(512)["x"])}
    (seen,) = stock.run([stock.Case(server.save(answer, tmp_path / "result"), silence)])
    (noise,) = seen["values"]
    # OpenVINO's own never falls below -1.21.
    assert np.mean(noise < -1.5) == pytest.approx(0.067, abs=0.02)


def test_random_numbers_that_cannot_be_held_are_not_compared(server):
    source = models.unrepeatable()
    proof = server.compile(source)["report"]["proof"]
    assert (proof["asked"], proof["verified"]) == ("outputs", "load")
    assert "random numbers" in proof["reason"]
    assert server.post(source, wait=False).status_code == 200


def test_inputs_that_the_source_rejects_need_samples_which_may_be_test_data(server):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Abs", ["sizes"], ["positive"])]
    nodes.append(node("Reshape", ["h", "positive"], ["y"]))
    inputs = [value("x"), value("sizes", (2,), TensorProto.INT64)]
    source = model(nodes, [weight("w")], inputs, [value("y", (None, None))])
    proof = server.compile(source, dim="batch=2")["report"]["proof"]
    assert proof["verified"] == "load"
    assert "rejects the generated inputs" in proof["reason"]

    arrays = [models.feed()["x"], np.array([WIDTH, 2])]
    data = {
        f"zoo/test_data_set_0/input_{n}.pb": numpy_helper.from_array(a).SerializeToString()
        for n, a in enumerate(arrays)
    }
    answer = server.compile(models.tar({"zoo/m.onnx": source.SerializeToString(), **data}), dim="batch=2")
    assert (answer["cache"], answer["report"]["proof"]["verified"]) == ("hit", "outputs")


@pytest.mark.parametrize(
    ("samples", "named"),
    [(npz(z=np.ones(3)), "'x'"), (npz(x=np.ones((2, 3))), "[2, 3]"), (npz(x=np.array([{}])), "numpy.savez")],
    ids=["name", "shape", "pickle"],
)
def test_unusable_samples(server, samples, named):
    refused(server.post(**with_samples(models.dense(), samples)), "invalid_samples", "in.npz", named)


def test_the_report_has_time_and_memory_by_phase(server):
    report = server.compile(models.dense())["report"]
    assert [phase["name"] for phase in report["phases"]] == ["prepare", "screen", "compile", "prove"]
    assert all(phase["seconds"] > 0 and phase["peak_heap_bytes"] > 1 << 20 for phase in report["phases"])
    assert min(report["startup"].values()) > 0


def test_latency_is_given_for_this_machines_own_cpu_on_the_inputs_of_the_proof(server):
    source, own = models.dense(), {"target": "openvino-cpu"}
    loaded = server.compile(source, verify="load", **own)["report"]
    assert (loaded["latency"], loaded["no_latency"]) == (None, None)

    report = server.compile(**with_samples(source, npz(**models.feed(5))), **own)["report"]
    latency = report["latency"]
    assert (report["no_latency"], latency["by"], latency["cpu_prepacked"]) == (None, report["proof"]["by"], True)
    assert latency["case"] == report["proof"]["cases"][0]
    assert "float[5,48]" in latency["case"]["inputs"]["x"]
    assert min(latency["artifact_seconds"], latency["cpu_provider_seconds"]) > 0
    assert latency["runs"] >= 3

    imitated = server.compile(source, target="openvino-cpu-avx")["report"]
    assert (imitated["latency"], "imitates" in imitated["no_latency"]) == (None, True)
