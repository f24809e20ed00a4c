"""`export`, and what opens its folder with no server: `session`, `bundle`, the stock runtime and the C++ example."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import onnxruntime_ep_openvino
import onnxruntime_qnn
import pytest

import epcache_client
from epcache_client import Client, Problem
from epcache_client.vendors.qnn.vendor import Qnn
from support import models, stock
from support.application import Application
from support.folders import Folder, tree
from support.servers import AVX2, epcache, epcache_json, sha256

V73, SSE, FEED = "qnn-htp-v73", "openvino-cpu-sse41", models.feed()
EXAMPLE = Path(__file__).parents[2] / ".tools" / "example" / "open_model"
NO_PLUGINS = "sys.modules['onnxruntime_qnn'] = sys.modules['onnxruntime_ep_openvino'] = None"


def export(server, name, folder, *targets, flags=(), **how):
    named = (each for target in targets for each in ("--target", target))
    return epcache_json("export", name, *named, "-o", folder, "--server", server.url, *flags, **how)


@pytest.fixture(scope="module")
def source():
    """It has a weight for a node on the CPU, and an input that its version fixes."""
    made = models.with_cpu_only_operator()
    made.graph.node[-1].output[0] = "unscaled"
    made.graph.node.append(models.node("Mul", ["unscaled", "scale"], ["y"]))
    made.graph.input.append(models.value("scale", [1]))
    return made


@pytest.fixture(scope="module")
def package(server, source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    path = models.saved(source, folder / "m.onnx")
    flags = ("--dim", "batch=2", "--fix", "scale=3", "--verify", "load", "--publisher", "Acme", "--license", "MIT")
    epcache("model", "push", path, "shipped:1", "--alias", "prod", *flags, "--server", server.url)
    export(server, "shipped:prod", folder / "é out", SSE, AVX2, V73)
    return folder / "é out"


def assert_right(values, source):
    stock.assert_close(values, stock.reference(source, FEED | {"scale": np.float32([3])}), 0.02)


def spoil_self_test(variant):
    """Have it want twice each output, as it would seem to on a device that is wrong."""
    index = json.loads((variant / "model.epcache.json").read_text())
    with zipfile.ZipFile(path := variant / index["self_test"]) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    path.unlink()
    for name in (each for each in entries if "/output_" in each):
        tensor = onnx.TensorProto.FromString(entries[name])
        doubled = 2 * onnx.numpy_helper.to_array(tensor)
        entries[name] = onnx.numpy_helper.from_array(doubled, tensor.name).SerializeToString()
    path.write_bytes(models.zipped(entries))
    index["files"][-1]["sha256"] = sha256(path.read_bytes())
    (variant / "model.epcache.json").write_text(json.dumps(index))


def test_the_stock_runtime_picks_a_variant(package, source):
    case = stock.Case(package, FEED, "model")
    ((on_cpu,), (on_npu,)) = stock.run([case]), stock.run([case], stock.QNN, options={"backend_type": "htp"})
    assert (on_cpu["variant"], on_npu["variant"]) == (AVX2, V73)
    plain = ort.SessionOptions()
    chosen = ort.ModelPackageContext(str(package)).select_component("model", ort.ModelPackageOptions(plain))
    assert chosen.get_selected_variant_name() == "cpu"
    for values in (on_cpu["values"], on_npu["values"], chosen.create_session().run(None, FEED)):
        assert_right(values, source)
    about = json.loads((package / "manifest.json").read_text())
    assert "compatibility_string" not in about["components"]["model"]["variants"][V73]  # QNN's check would crash
    assert (about["package_version"], about["additional_metadata"]["epcache"]["publisher"]) == ("1", "Acme")


def test_session_picks_a_variant_and_writes_nothing_there(package, source, tmp_path):
    before, nowhere = tree(package), {"cache_dir": "/dev/null/cache", "server": "http://127.0.0.1:1"}
    wrong, damaged = (shutil.copytree(package, tmp_path / name) for name in ("wrong", "damaged"))
    spoil_self_test(wrong / AVX2)
    next((damaged / AVX2).glob("*.bin")).write_bytes(b"cut")
    shutil.rmtree(damaged / SSE)
    with Application() as app:
        seen = [app.session(package, FEED, **nowhere), app.session(package, FEED, target=V73, cache_dir=tmp_path)]
        seen += [app.session(each, FEED, cache_dir=tmp_path) for each in (package / AVX2, wrong, damaged)]
        refusals = [
            app.session(wrong, FEED, strict=True, cache_dir=tmp_path),
            app.session(wrong / AVX2, FEED, **nowhere),
        ]
        refusals += [app.session(package, FEED, **how, **nowhere) for how in ({"dims": {"b": 1}}, {"is_bundle": True})]
    assert [(each["origin"], each["target"], each["problem"]) for each in seen] == [
        *(("package", target, None) for target in (AVX2, V73, AVX2)),
        ("cpu", None, "output_mismatch"),
        ("cpu", None, "digest_mismatch"),
    ]
    for facts in seen:
        assert_right(facts["values"], source)
        assert (facts["verified"], facts["version"], facts["imported"]) == ("outputs", "shipped:1", [])
    assert [each["raised"] for each in refusals] == [*["output_mismatch"] * 2, *["invalid_request"] * 2]
    assert tree(package) == before


def test_without_a_device_the_source_runs_and_the_reason_is_given(package, source, tmp_path):
    with Application([]) as app:
        facts = app.session(package, FEED, first=NO_PLUGINS, cache_dir=tmp_path)
    assert (facts["origin"], facts["problem"], len(facts["log"])) == ("cpu", "no_fit", 1)
    assert f"{V73}: {stock.QNN} has no npu device here" in facts["detail"]
    assert_right(facts["values"], source)


def test_the_slim_client_exports_over_an_earlier_export(package, server, tmp_path):
    out = shutil.copytree(package, tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    command = [Path(sys.executable).with_name("epcache-client"), "export", "shipped:1", "--target", V73, "-o", out]
    subprocess.run([*command, "--no-source", "--server", server.url], check=True, capture_output=True)
    assert {path.split("/")[0] for path in tree(out)} == {"manifest.json", "notes.txt", V73}
    with pytest.raises(Problem, match=r"only an emulator.*no source to fall back on"):
        epcache_client.session(out, cache_dir=tmp_path / "cache")
    (out / "manifest.json").write_text((out / "manifest.json").read_text().replace('"variants": [', '"other": ['))
    with pytest.raises(Problem, match="cannot be read as a compiled folder or a package"):
        epcache_client.session(out, cache_dir=tmp_path / "cache")


def test_a_bundles_equal_files_are_stored_once(app, server, tmp_path):
    folder, out, local = Folder(), tmp_path / "out", ("--data-dir", server.data)
    epcache("model", "push", folder.saved(tmp_path / "source"), "shipped-kit:1", "--verify", "load", *local)
    export(server, "shipped-kit", out, AVX2)
    epcache("export", "shipped-kit", "--target", SSE, "--target", AVX2, "-o", out, *local)
    files = tree(out)
    assert len({(out / path).stat().st_ino for path in files}) == len(set(files.values())) < len(files) - 3
    assert tree(out / "cpu") == folder.files
    (seen,) = stock.run([stock.Case(out, FEED, "onnx/decoder")])
    stock.assert_close(seen["values"], stock.reference(folder.sources["onnx/decoder.onnx"], FEED))
    found = [app.session(each, FEED, is_bundle=True, cache_dir=tmp_path) for each in (out, out / AVX2)]
    found.append(app.session(out, FEED, is_bundle=True, target=V73, cache_dir=tmp_path))
    assert [(each["origin"], each["path"], each["verified"]) for each in found] == [
        *[("package", str(out / AVX2), "outputs")] * 2,
        ("cpu", str(out / "cpu"), "outputs"),
    ]


def test_a_folders_source_has_the_inputs_of_its_other_variants(server, source, tmp_path):
    for name in ("a.onnx", "b.onnx"):
        models.saved(source, tmp_path / "source" / name)
    with Client(server.url) as client:
        client.push(tmp_path / "source", "shipped-fixed:1", fix={"a.onnx:scale": 3}, verify="load")
    export(server, "shipped-fixed", tmp_path / "out", f"{AVX2}--default")
    for variant in (AVX2, "cpu"):
        graphs = (
            onnx.load(tmp_path / "out" / variant / name, load_external_data=False).graph
            for name in ("a.onnx", "b.onnx")
        )
        assert [[each.name for each in graph.input] for graph in graphs] == [["x"], ["x", "scale"]]


def test_with_a_server_a_bare_word_is_a_name_whatever_folder_has_it(package, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("unknown").symlink_to(package)
    assert epcache_client.session("unknown", cache_dir=tmp_path, target="absent").epcache.version == "shipped:1"
    with pytest.raises(Problem, match="no model named 'unknown'"):
        epcache_client.session("unknown", server.url, cache_dir=tmp_path, target="absent")


def test_a_model_with_buckets_opens_as_one_session(server, tmp_path):
    source, out = models.dense(), tmp_path / "out"
    with Client(server.url) as client:
        client.push(models.saved(source, tmp_path / "m.onnx"), "shipped-sizes:1", buckets={"batch": [4]}, verify="load")
    refusal = export(server, "shipped-sizes", out, V73, flags=["--no-source"], status=1)
    assert ("comes with its source" in refusal["detail"], out.exists()) == (True, False)
    export(server, "shipped-sizes", out, V73, flags=["--no-share-weights"])
    with Application([]) as app:
        facts = app.session(out, FEED, target=V73, strict=True, cache_dir=tmp_path)
    assert (facts["origin"], facts["provider"]) == ("package", stock.QNN)
    stock.assert_close(facts["values"], stock.reference(source, FEED), 0.02)


def test_a_snapdragon_prefers_its_own_soc_and_then_its_generation():
    built = {"v68": {"htp_arch": "68"}, "v73": {"htp_arch": "73", "soc_model": "43"}, "v85": {"soc_model": "103"}}
    built |= {"v75": {"htp_arch": "75"}, "soc-60": {"htp_arch": "73", "soc_model": "60"}}

    def order(**device):
        distances = {name: Qnn().distance(options, device) for name, options in built.items()}
        return sorted((name for name in built if distances[name] is not None), key=distances.get)

    assert order(isa="v73", soc_model="60") == ["soc-60", "v73"]
    assert order(isa="v81") == ["v75", "v73", "soc-60"]
    assert order(isa="v69") == ["v68"]
    assert order() == list(built)
    assert sorted(built, key=lambda name: Qnn().narrowness(built[name])) == ["v73", "soc-60", "v75", "v85", "v68"]


def example(folder, provider, *flags, status=0):
    if not EXAMPLE.exists():
        pytest.skip("needs the program that `make example` builds")
    plugin = onnxruntime_qnn if provider == stock.QNN else onnxruntime_ep_openvino
    launcher = stock.launcher_for(provider)
    command = [*launcher, EXAMPLE, folder, provider, plugin.get_library_path(), *flags]
    variables = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return [
        line for line in done.stdout.splitlines() if line.startswith(("self-test", "running", "input"))
    ], done.stderr


def test_the_cpp_example(package, tmp_path):
    assert example(package, stock.OPENVINO)[0] == ["self-test passed", f"running on {AVX2}", "input x"]
    assert example(package / V73, stock.QNN, "--emulator")[0] == ["self-test passed", f"running on {V73}", "input x"]
    assert example(package, stock.QNN)[0] == ["running on cpu", "input x"]
    spoil_self_test(shutil.copytree(package, tmp_path / "wrong") / V73)
    shutil.rmtree(tmp_path / "wrong" / SSE)
    printed, errors = example(tmp_path / "wrong", stock.QNN, "--emulator")
    assert (printed[0], f"{V73} is not used: it fails its self-test: y is off by 0." in errors) == (
        "running on cpu",
        True,
    )
    assert "there is no source" in example(tmp_path / "wrong" / V73, stock.QNN, "--emulator", status=1)[1]
