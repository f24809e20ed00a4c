"""Names, and what a machine is given for its fingerprint."""

import contextlib
from importlib import metadata

import pytest

from epcache.app.local_client import LocalClient
from epcache.config.settings import load_settings
from epcache_client import Client, Problem, ResolveRequest
from epcache_client.vendors import provider_for
from support import models, stock
from support.servers import AVX2, epcache, epcache_json, ok, refused, sha256

CPU = {"provider": stock.OPENVINO, "device": "cpu", "isa": "avx2"}
NPU = {"provider": stock.QNN, "device": "npu", "isa": "v73"}


def machine(*devices, **fields):
    providers = {
        stock.OPENVINO: metadata.version("onnxruntime-ep-openvino"),
        stock.QNN: metadata.version("onnxruntime-qnn"),
    }
    return {"onnxruntime": metadata.version("onnxruntime"), "providers": providers, "devices": devices} | fields


def resolve(server, model, described, wait=True, **fields):
    return server.http.post("/v1/resolve", params={"wait": wait}, json={"model": model, "machine": described} | fields)


def test_the_best_that_can_be_built_or_the_reason(server, tmp_path):
    source = models.dense()
    digest = sha256(source.SerializeToString())
    assert refused(resolve(server, digest, machine(CPU)), "missing_uploads")["missing"] == [digest]
    epcache(
        "model", "push", models.saved(source, tmp_path / "m.onnx"), "team/best:1", "--verify", "load", server=server.url
    )

    job = ok(resolve(server, "team/best", machine(CPU, NPU), wait=False), 202)
    assert (job["order"]["builds"][0]["target"], job["version"]) == ("qnn-htp-v73", "team/best:1")
    answer = ok(resolve(server, "team/best", machine(CPU, NPU)))  # QNN needs fixed shapes
    assert (answer["target"], answer["cache"], answer["report"]["proof"]["asked"]) == (AVX2, "miss", "load")
    stock.assert_runs_like(source, models.feed(), server.save(answer, tmp_path / "result"))
    jobs = ok(server.http.get("/v1/jobs"))
    assert ok(resolve(server, "team/best:1", machine(NPU, CPU), wait=False))["key"] == answer["key"]
    laptop = ok(resolve(server, digest, machine(CPU, onnxruntime="1.32.1", platform="windows-amd64"), verify="load"))
    assert (laptop["cache"], laptop["report"]["versions"]["onnxruntime"]) == ("hit", metadata.version("onnxruntime"))
    refused(resolve(server, "team/best", machine(NPU)), "dynamic_shape")
    assert ok(server.http.get("/v1/jobs")) == jobs

    for described, fields, named in [
        (machine(CPU, providers={stock.OPENVINO: "1.7.0"}), {"target": AVX2}, "NAME onnxruntime-ep-openvino==1.7.0"),
        (machine(CPU, platform="windows-arm64"), {}, "windows-arm64"),
        (machine(CPU | {"isa": "neon"}), {}, "neon"),
        (machine(CPU | {"isa": None}), {}, "unknown"),
        (machine(CPU), {"refused": [AVX2]}, "own check"),
        (machine(), {}, "No provider has a device"),
    ]:
        refused(resolve(server, "team/best", described, **fields), "no_fit", named)
    refused(resolve(server, "team/best", None), "invalid_request", "machine")
    refused(resolve(server, "team/best", machine(CPU), target="nothing"), "unknown_target")
    refused(resolve(server, "team/best:2", machine(CPU)), "not_found", "'latest'", "'1'")

    pulled = epcache_json("pull", "team/best", "--target", AVX2, "-o", tmp_path / "pulled", "--data-dir", server.data)
    assert (pulled["key"], pulled["version"]) == (answer["key"], "team/best:1")
    assert sha256((tmp_path / "pulled" / "best_ctx.onnx").read_bytes()) == answer["files"][0]["sha256"]


def test_a_snapdragon_laptop_gets_its_own_soc_and_the_options_of_windows(server):
    data = models.dense(batch=1).SerializeToString()
    ok(server.http.put(f"/v1/uploads/{sha256(data)}", content=data), 201)
    laptop = machine(NPU, platform="windows-arm64", providers={stock.QNN: "0.1.0"})
    with Client(server.url) as client:
        request = ResolveRequest(model=sha256(data), machine=laptop, verify="load")
        answers = [client.resolve(request), client.resolve(request)]
    assert [(each.target, each.cache) for each in answers] == [("qnn-soc-60", "miss"), ("qnn-soc-60", "hit")]
    assert [each.provider_options["backend_path"] for each in answers] == ["QnnHtp.dll"] * 2
    on_linux = ok(resolve(server, sha256(data), machine(NPU | {"soc_model": "60"}), verify="load"))
    assert (on_linux["key"], on_linux["provider_options"]["backend_path"]) == (answers[0].key, "libQnnHtp.so")
    # A command or a sidecar with no server follows the same rules.
    with contextlib.closing(LocalClient(load_settings(None, data_dir=server.data), print)) as local:
        assert local.resolve(request, {}).model_dump() == answers[1].model_dump()


def test_a_result_that_fits_but_is_unproven_is_not_called_a_misfit(server, tmp_path):
    source = models.unrepeatable()
    epcache("model", "push", models.saved(source, tmp_path / "m.onnx"), "random:1", server=server.url)
    refused(resolve(server, "random", machine(CPU, NPU), require="outputs"), "unproven", AVX2)


def test_the_client_knows_the_built_in_targets_as_the_server_does(server):
    targets = [each for each in ok(server.http.get("/v1/targets"))["targets"] if each["name"] != "qnn-soc-N"]
    assert len(targets) > 7
    for each in targets:
        known = provider_for(each["name"], None)
        assert (known.provider, known.device) == (each["provider"], each["device"])
        hardware = {key: value for key, value in each["fingerprint"].items() if key in ("soc_model", "htp_arch")}
        assert known.options == (hardware or stock.F32)


def test_versions_never_change_and_aliases_do(server, tmp_path):
    graph, data = models.split(models.dense(), "a b/é.bin")
    models.saved(data, tmp_path / "a b" / "é.bin")
    first, second = models.saved(graph, tmp_path / "1.onnx"), models.saved(models.dense(), tmp_path / "2.onnx")
    with Client(server.url) as client:
        client.push(first, "names:10", aliases=["prod"], dims={"batch": 1})
        assert client.push(second, "names:9").aliases == ["latest"]
        assert client.push(first, "names:10", dims={"batch": 4}).defaults.dims == {"batch": 4}
        for code, mistake in [
            ("version_exists", lambda: client.push(second, "names:10")),
            ("version_exists", lambda: client.push(second, "names:prod")),
            ("version_exists", lambda: client.point("names:9", "10")),
            ("invalid_request", lambda: client.push(second, "names")),
            ("invalid_request", lambda: client.model("../jobs")),
            ("invalid_request", lambda: client.delete_model("names:latest")),
            ("not_found", lambda: client.point("names:prod", "11")),
            ("pinned", lambda: client.delete_model("names:10")),
        ]:
            with pytest.raises(Problem) as raised:
                mistake()
            assert raised.value.code == code
        client.save(client.model("names:prod"), tmp_path / "back")
        assert (tmp_path / "back" / "a b" / "é.bin").read_bytes() == data
        refused(server.http.get(f"/v1/sources/{sha256(data)}?model=names:9"), "not_found")

        assert "names:9, latest, prod" in epcache("model", "alias", "names:prod", "9", server=server.url).stdout
        client.delete_model("names:10")
        assert not server.blob(sha256(data)).exists()
        assert [(each.version, each.aliases) for each in client.models("names")] == [("9", ["latest", "prod"])]
    assert "names:9" in epcache("model", "list", "--data-dir", server.data).stdout


def test_a_weight_file_cannot_take_the_models_name(server):
    graph, weights = models.split(models.dense(), "model.onnx")
    model, data = (ok(server.http.post("/v1/uploads", content=each), 201)["sha256"] for each in (graph, weights))
    refused(
        server.http.put("/v1/models/clash:1", json={"model": model, "files": {"model.onnx": data}}), "invalid_weights"
    )
    refused(server.http.get("/v1/models/clash:1"), "not_found")
