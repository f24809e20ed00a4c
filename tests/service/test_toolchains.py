"""These install packages, from the index that uv is configured with."""

import subprocess
import sys
from pathlib import Path

import pytest
import uv

from epcache.steps import installer
from epcache.steps.toolchains import Toolchains
from epcache_base.problems import Problem
from support import models, stock
from support.application import Application
from support.servers import AVX2, epcache, epcache_json, ok, refused, sha256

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


# The oldest of Windows ML's two series, in which only OpenVINO's plugin loads, and the last of the other.
@pytest.mark.parametrize(("version", "targets"), [("1.23.2", [AVX2]), ("1.24.4", [AVX2, V73])])
def test_an_older_runtime_is_identified_and_runs_its_artifact(server, tmp_path, version, targets):
    install = ["pip", "install", "--quiet", "--python", sys.executable, "--no-deps", "--target", tmp_path / "site"]
    subprocess.run([uv.find_uv_bin(), *install, f"onnxruntime=={version}"], check=True)
    path = models.saved(source := models.with_cpu_only_operator(batch=2), tmp_path / "m.onnx")
    place = {"server": server.url, "cache_dir": tmp_path / "cache", "verify": "load", "strict": True}
    is_old = f"import onnxruntime; assert onnxruntime.__version__ == {version!r}"
    with Application(PYTHONPATH=str(tmp_path / "site")) as app:
        for target in targets:  # the CPU is chosen by its description
            facts = app.session(path, models.feed(), target=target if target == V73 else None, first=is_old, **place)
            assert (facts["origin"], facts["target"], facts["verified"], facts["log"]) == (
                "server",
                target,
                "outputs",
                [],
            )
            stock.assert_close(facts["values"], stock.reference(source, models.feed()), 0.05)


def test_a_plugin_that_the_runtime_cannot_load_is_refused(tmp_path):
    with pytest.raises(Problem, match=r"1\.7\.0 does not load in ONNX Runtime 1\.32\.0: the last that it works in"):
        installer._require_loadable(Path(sys.executable), {"onnxruntime-ep-openvino": "1.7.0", "onnxruntime": "1.32.0"})
    # This one's own metadata lets it be installed beside a runtime that it then refuses.
    with pytest.raises(Problem, match=r"does not load in ONNX Runtime 1\.22\.1") as raised:
        Toolchains(tmp_path).add("bad", ["onnxruntime-ep-openvino==1.8.1", "onnxruntime==1.22.1"])
    assert (raised.value.code, list(tmp_path.glob("toolchains/*"))) == ("install_failed", [])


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
