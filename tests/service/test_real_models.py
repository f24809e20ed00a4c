import pytest

from support import models, stock
from support.servers import ok, sha256


def test_minilm(server, tmp_path):
    answer = server.compile(models.minilm())
    assert (answer["report"]["partitions"], answer["report"]["nodes_on_cpu"]) == (1, 0)
    assert answer["report"]["proof"]["verified"] == "outputs"
    stock.assert_runs_like(models.minilm(), models.tokens(12), server.save(answer, tmp_path / "result"))


def test_quantised_minilm(server, tmp_path):
    source = models.minilm("model_quantized.onnx")
    answer = server.compile(source, dim=["batch_size=1", "sequence_length=12"], allow_cpu=False)
    proof = answer["report"]["proof"]
    assert proof["verified"] == "outputs"
    assert proof["errors"]["last_hidden_state"] <= proof["tolerance"] == proof["tolerances"]["last_hidden_state"]
    stock.assert_runs_like(source, models.tokens(12), server.save(answer, tmp_path / "result"), tolerance=0.3)


def test_minilm_for_qnn_alone_and_in_two_lengths_of_about_the_same_size(server, tmp_path):
    pytest.importorskip("onnxruntime_qnn", reason="needs the qnn extra")
    data = models.minilm().read_bytes()
    ok(server.http.put(f"/v1/uploads/{sha256(data)}", content=data), 201)
    common = {"model": sha256(data), "target": "qnn-htp-v73", "allow_cpu": False, "verify": "load"}
    builds = [common | {"dims": {"batch_size": 1, "sequence_length": length}} for length in (16, 32)]

    alone = ok(server.http.post("/v1/builds", json=builds[1]))
    short, long = ok(server.http.post("/v1/matrix", json={"builds": builds, "share_weights": True}))["results"]

    assert [answer["report"]["partitions"] for answer in (alone, short, long)] == [1, 1, 1]
    assert short["files"][1]["sha256"] == long["files"][1]["sha256"]
    assert long["files"][1]["size"] < 1.1 * alone["files"][1]["size"]
    how = {"provider": stock.QNN, "options": alone["provider_options"], "tolerance": 0.1}
    stock.assert_runs_like(models.minilm(), models.tokens(32), server.save(alone, tmp_path / "result"), **how)
