"""Intel's NPUs, by the plugin's compiler for Windows, under Wine. Nothing here can run the results."""

import json
import shutil

import onnx
import psutil
import pytest

from ep_context.compile.backends.openvino.container import read_container
from ep_context.compile.hosts import wine
from epcache.steps.toolchains import Toolchains
from epcache_base.problems import Problem
from support import exact_models, models, stock
from support.servers import Server, epcache, epcache_json, eventually, gone, ok, refused, sha256

LUNAR_LAKE = "openvino-npu-4000"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its name has what a Windows path cannot."""
    folder = tmp_path_factory.mktemp("wine") / "é: d"
    epcache("toolchain", "add", "npu", "--platform", "windows-amd64", "--data-dir", folder / "data")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder) as running:
        yield running


def under_wine(root):
    return [
        each for each in psutil.Process(root).children(recursive=True) if "wine" in each.name() or ".exe" in each.name()
    ]


def test_the_targets_are_listed_with_their_processors(server):
    listed = {
        each["name"]: each for each in ok(server.http.get("/v1/targets"))["targets"] if each["toolchain"] == "npu"
    }
    assert list(listed) == [f"openvino-npu-{platform}" for platform in (4000, 5010, 5020, 6010)]
    assert all(each["hardware"].startswith("Intel") for each in listed.values())
    assert listed[LUNAR_LAKE]["fingerprint"]["openvino"] == "2026.4.1"
    assert "Core Ultra 200V" in epcache("targets", "--server", server.url).stdout


def test_a_real_npu_gets_a_blob_for_its_platform(server, tmp_path):
    source = models.with_cpu_only_operator(batch=2)
    answer = server.compile(source, target="openvino-npu-5010")
    report = answer["report"]
    assert (report["partitions"], report["nodes_on_cpu"], report["proof"]["verified"]) == (2, 1, "none")
    assert (answer["platform"], server.manifest(answer)["toolchain"]) == ("windows-amd64", "npu")

    model = server.save(answer, tmp_path / "result")
    blobs = read_container(model.with_name(answer["files"][1]["name"]))
    nodes = onnx.load(model).graph.node
    assert sorted(blobs) == sorted(a.s.decode() for node in nodes for a in node.attribute if a.name == "partition_name")
    assert all(blob.read().startswith(b"\x7fELF") and b"npu=5010" in blob.read() for blob in blobs.values())
    assert json.loads(answer["provider_options"]["load_config"]) == {"NPU": {"INFERENCE_PRECISION_HINT": "f16"}}
    assert under_wine(server.process.pid) == []

    details = {"DEVICE_ARCHITECTURE": "5010", "DEVICE_LUID": "1", "compatibility": answer["compatibility"]}
    device = {"provider": stock.OPENVINO, "device": "npu", "device_id": "b03e", "details": details}
    machine = {"onnxruntime": "1.32.1", "platform": "windows-amd64", "providers": {stock.OPENVINO: "1.8.1"}}
    request = {"model": sha256(source.SerializeToString()), "machine": machine | {"devices": [device]}}
    assert ok(server.http.post("/v1/resolve", json=request))["key"] == answer["key"]
    refused(server.post(source, target="openvino-npu-5010", require="load"), "unproven", "no device")
    refused(server.post(models.dense(), target=LUNAR_LAKE), "dynamic_shape")


def test_a_chat_model_becomes_a_pipeline_that_is_not_called_proven(server, tmp_path):
    source = models.saved(exact_models.decoder(), tmp_path / "llm" / "model.onnx").parent
    (source / "genai_config.json").write_text(json.dumps({"model": {"decoder": {"filename": "model.onnx"}}}))
    bundle = epcache_json("compile", source, "--target", LUNAR_LAKE, "-o", tmp_path / "out", "--server", server.url)
    reports = [bundle["models"][f"model.{graph}.onnx"]["report"] for graph in ("prompt", "step")]
    assert [(each["partitions"], each["proof"]["verified"]) for each in reports] == [(2, "none")] * 2
    assert (len(reports[0]["conversation"]["on_cpu"]), reports[0]["conversation"]["compiled"]) == (7, [])
    (stages,) = json.loads((tmp_path / "out" / "genai_config.json").read_text())["model"]["decoder"]["pipeline"]
    compiled = [name for name, each in stages.items() if each["session_options"]["provider_options"]]
    assert compiled == ["prompt", "step"]


def test_the_limit_on_memory_counts_the_compiler_under_wine(folder, tmp_path):
    model = models.saved(models.dense(batch=1), tmp_path / "m.onnx")
    options = ("--target", LUNAR_LAKE, "-o", tmp_path, "--data-dir", folder / "data")
    problem = epcache_json("compile", model, *options, compile_memory="200MiB", status=1)
    assert (problem["code"], problem["step"]) == ("out_of_memory", "compile")


def test_a_compiler_that_hangs_ends_with_its_job(server):
    job = server.submit(models.dense(batch=1), target=LUNAR_LAKE)
    step = server.child("compile")
    compiler = eventually(lambda: [each for each in step.children() if each.name() == "python.exe"], "Wine starts")[0]
    compiler.suspend()
    family = step.children(recursive=True)
    ok(server.http.post(f"{job['url']}/cancel"))
    eventually(lambda: all(map(gone, family)) and not under_wine(server.process.pid), "Wine's processes end")


def test_what_is_missing_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(wine, "_DEBIAN_FOLDER", str(tmp_path))
    with pytest.raises(Problem, match=r"Wine is not installed.*wine64.*micromamba"):
        Toolchains(tmp_path).add("npu", [], "windows-amd64")
    assert not list(tmp_path.glob("toolchains/*"))
