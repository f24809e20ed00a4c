"""These install packages, from the index that uv is configured with."""

import subprocess
import sys

import pytest
import uv

from epcache.steps.toolchains import Toolchains
from epcache_base.problems import Problem
from support import models, stock
from support.servers import epcache, epcache_json, ok, refused, sha256

V73 = "qnn-htp-v73"


def test_an_older_plugin_beside_the_current_one(server, tmp_path):
    place = ("--data-dir", server.data)
    added = epcache_json("toolchain", "add", "old", "onnxruntime-ep-openvino==1.7.0", "onnxruntime-qnn==2.4.0", *place)
    assert (added["packages"]["onnxruntime-ep-openvino"], added["packages"]["openvino"]) == ("1.7.0", "2026.3.0")
    assert [each["name"] for each in epcache_json("toolchain", "list", *place)["toolchains"]] == ["default", "old"]
    assert ok(server.http.get("/v1/targets"))["toolchains"] == ["default", "old"]
    source = models.with_cpu_only_operator()

    new, old = server.compile(source), server.compile(source, toolchain="old")

    assert (old["cache"], old["report"]["proof"]["verified"]) == ("miss", "outputs")
    assert old["key"] != new["key"]
    assert [server.manifest(each)["fingerprint"]["plugin"] for each in (old, new)] == ["1.7.0", "1.8.1"]
    forms = (
        server.save(old, tmp_path / "old"),
        server.save(server.compile(source, toolchain="old", embed=True), tmp_path / "one"),
    )
    stock.assert_runs_like(source, models.feed(), *forms, python=added["python"])
    stock.assert_runs_like(source, models.feed(), server.save(new, tmp_path / "new"))

    # QNN's rule: a blob runs in its own SDK and in newer ones, and so in a newer ONNX Runtime too.
    source = models.dense(batch=2)
    new, old = (server.compile(source, target=V73, verify="load", toolchain=each) for each in ("default", "old"))
    assert old["report"]["versions"] == {"onnxruntime": "1.30.0", "plugin": "2.4.0", "sdk": "2.48.40"}
    how = {"provider": stock.QNN, "options": old["provider_options"]}
    stock.assert_runs_like(source, models.feed(), server.save(old, tmp_path / "old-qnn"), tolerance=0.05, **how)
    too_new = stock.Case(server.save(new, tmp_path / "new-qnn"), models.feed())
    assert "context" in stock.attempt([too_new], python=added["python"], **how)
    device = {"provider": stock.QNN, "device": "npu", "soc_model": "43"}
    for answer in (new, old):
        described = [device | {"details": {"compatibility": answer["compatibility"]}}]
        machine = {"onnxruntime": "1.31.1", "providers": {stock.QNN: "0.1.0"}, "devices": described}
        request = {"model": sha256(source.SerializeToString()), "machine": machine, "verify": "load"}
        assert ok(server.http.post("/v1/resolve", json=request))["key"] == answer["key"]

    assert "exists" in epcache("toolchain", "add", "old", "numpy", *place, status=1).stderr

    epcache("toolchain", "remove", "old", *place)
    refused(server.post(source, toolchain="old"), "unknown_toolchain")
    assert not list((server.data / "toolchains").iterdir())


def test_an_artifact_runs_in_an_older_runtime(server, tmp_path, monkeypatch):
    oldest = "1.24.4"  # of the first series that both plugins load in
    install = ["pip", "install", "--quiet", "--python", sys.executable, "--no-deps", "--target", tmp_path / "site"]
    subprocess.run([uv.find_uv_bin(), *install, f"onnxruntime=={oldest}"], check=True)
    source = models.with_cpu_only_operator(batch=2)
    answers = {stock.OPENVINO: server.compile(source), stock.QNN: server.compile(source, target=V73, verify="load")}
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    for provider, answer in answers.items():
        how = {"provider": provider, "options": answer["provider_options"], "tolerance": 0.05}
        (seen,) = stock.assert_runs_like(source, models.feed(), server.save(answer, tmp_path / provider), **how)
        assert seen["onnxruntime"] == oldest


def test_a_toolchain_that_cannot_be_made_leaves_nothing(tmp_path):
    place = ("--data-dir", tmp_path)
    assert "0.0.404" in epcache("toolchain", "add", "bad", "onnxruntime-ep-openvino==0.0.404", *place, status=1).stderr
    toolchains = Toolchains(tmp_path)
    for said, mistake in {
        "not a name": lambda: toolchains.add("../up", ["numpy"]),
        "no toolchain": lambda: toolchains.remove(".."),
        "own environment": lambda: toolchains.remove("default"),
        "Name the packages": lambda: toolchains.add("empty", []),
        "only other platform is windows-amd64": lambda: toolchains.add("arm", [], "windows-arm64"),
    }.items():
        with pytest.raises(Problem, match=said):
            mistake()
    assert not list(tmp_path.glob("toolchains/*"))
