"""Nothing runs on QNN's emulator before its outputs were compared, on the server or on the machine."""

import io
import json
import stat
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from epcache_client.local.cache import LocalCache
from epcache_client.sessions.entry_points import open_cache
from epcache_client.sessions.records import Moment
from support import disproofs, models, sidecars, stock
from support.application import Application
from support.models import constant, model, node, value
from support.servers import epcache, ok, refused

pytest.importorskip("onnxruntime_qnn", reason="needs the qnn extra")
QNN, CPU = "qnn-htp-v73", "CPUExecutionProvider"
FEED, TIMES = models.feed(), {"x": np.array([1_700_000_000_123, 1_700_000_000_456])}


@pytest.fixture(scope="module")
def app():
    with Application([]) as running:
        yield running


def oscillator():
    """Its angles are too large for float16."""
    nodes = [node("MatMul", ["x", "rates"], ["angle"]), node("Sin", ["angle"], ["y"])]
    rates = constant("rates", 500 * models.array(models.WIDTH, models.WIDTH), np.float32)
    return model(nodes, [rates], *([value(name, (2, models.WIDTH))] for name in "xy"))


def with_noise(source):
    source.graph.node[-1].output[0] = "clean"
    source.graph.node.extend([node("RandomNormalLike", ["clean"], ["noise"]), node("Add", ["clean", "noise"], ["y"])])
    return source


def later_time():
    step = constant("step", int(models.array(1)[0] * 1000) % 997 + 1)
    return model([node("Add", ["x", "step"], ["y"])], [step], *([value(n, (2,), TensorProto.INT64)] for n in "xy"))


def state(facts):
    return facts["origin"], facts["provider"], facts["problem"], facts["verified"]


def self_test_of(server, answer):
    return zipfile.ZipFile(io.BytesIO(server.http.get(answer["self_test"]["url"]).content))


def test_another_language_finds_onnx_test_data_and_none_of_the_samples(server):
    source, secret = models.dense(batch=2), models.feed()
    files = {"model": ("m.onnx", source.SerializeToString()), "in": ("in.npz", models.npz(**secret))}

    def pairs(**query):
        archive = self_test_of(server, server.compile(None, files=files, **query))
        for folder, described in json.loads(archive.read("self_test.json"))["data_sets"].items():
            tensors = (onnx.load_tensor_from_string(archive.read(f"{folder}/{n}_0.pb")) for n in ("input", "output"))
            x, y = map(numpy_helper.to_array, tensors)
            np.testing.assert_allclose([y], stock.reference(source, {"x": x}), atol=1e-6)
            assert described["outputs"]["y"]["tolerance"] == 1e-3
            yield np.array_equal(x, secret["x"])

    assert set(pairs()) == {False}
    assert list(pairs(self_test_samples=True)) == [True]


@pytest.mark.parametrize("change", [lambda source: source, with_noise], ids=["plain", "noisy"])
@pytest.mark.parametrize("is_sound", [True, False])
def test_a_result_that_only_loaded_is_tested_once(server, app, tmp_path, change, is_sound):
    source = change(models.dense(batch=2, activation="Relu") if is_sound else oscillator())
    path = models.saved(source, tmp_path / "m.onnx")
    place = {"server": server.url, "target": QNN, "verify": "load", "cache_dir": tmp_path / "cache"}
    first, second = (app.session(path, FEED, **place) for _ in range(2))
    if is_sound:
        assert [state(first), state(second)] == [(each, stock.QNN, None, "outputs") for each in ("server", "cache")]
    else:
        assert state(first) == state(second) == ("cpu", CPU, "output_mismatch", "outputs")
        assert "fails its self-test" in second["detail"]
    assert [any("self-test" in file for file in each["opened"]) for each in (first, second)] == [True, False]


@pytest.mark.parametrize("through", ["nothing", "a result that only loaded"])
def test_timestamps_stay_exact(server, app, tmp_path, through):
    source = later_time()
    place = {"target": QNN, "cache_dir": tmp_path / "cache"}
    place |= {} if through == "nothing" else {"server": server.url, "verify": "load"}
    for _ in range(2):
        facts = app.session(models.saved(source, tmp_path / "m.onnx"), TIMES, **place)
        assert (facts["origin"], facts["problem"]) == ("cpu", "output_mismatch")
        assert np.array_equal(facts["values"], stock.reference(source, TIMES))


def test_a_provider_that_writes_no_context_is_checked_once(app, tmp_path):
    cannot_write = "import onnxruntime as o; sys.compiler = o.ModelCompiler; o.ModelCompiler = None"
    place = {"target": QNN, "cache_dir": tmp_path / "cache"}
    sound = models.saved(models.dense(batch=2, activation="Relu"), tmp_path / "sound.onnx")
    wrong = models.saved(oscillator(), tmp_path / "wrong.onnx")
    seen = [app.session(sound, FEED, first=cannot_write, **place), app.session(wrong, FEED, **place)]
    no_check = "import epcache_client.sessions.source.check as s; sys.check = s.SourceCheck; s.SourceCheck = None"
    seen += [app.session(sound, FEED, first=no_check, **place), app.session(wrong, FEED, **place)]
    restore = "import onnxruntime as o, epcache_client.sessions.source.check as s\n"
    app.session(sound, FEED, first=f"{restore}o.ModelCompiler, s.SourceCheck = sys.compiler, sys.check", **place)
    expected = [("source", stock.QNN, "not_compiled", "outputs"), ("cpu", CPU, "output_mismatch", "outputs")]
    assert list(map(state, seen)) == expected * 2


def test_a_fallback_keeps_its_problem_and_its_run_time_options_stay_out_of_the_key(server, app, tmp_path):
    path = models.saved(models.dense(batch=2, activation="Relu"), tmp_path / "m.onnx")
    place = {"server": server.url, "target": QNN, "cache_dir": tmp_path / "cache"}
    fallen = [app.session(path, FEED, options={"enable_htp_fp16_precision": "1"}, **place) for _ in range(2)]
    assert [state(each) for each in fallen] == [
        (o, stock.QNN, "option_not_allowed", "outputs") for o in ("source", "cache")
    ]

    modes = ({}, {"htp_performance_mode": "burst"}, {"htp_performance_mode": "power_saver"})
    seen = [app.session(path, FEED, options=each, **place) for each in modes]
    assert [(each["origin"], each["key"]) for each in seen] == [
        (o, seen[0]["key"]) for o in ("server", "cache", "cache")
    ]
    plain, saving = (server.compile(path, target=QNN, option=each) for each in ([], ["htp_performance_mode=balanced"]))
    assert [(each["key"], each["provider_options"]["htp_performance_mode"]) for each in (plain, saving)] == [
        (seen[0]["key"], mode) for mode in ("burst", "balanced")
    ]
    refused(server.post(path, target=QNN, option="profiling_file_path=x"), "option_not_allowed")


def test_what_nobody_can_compare_needs_the_versions_consent(server, app, tmp_path):
    source = models.unrepeatable()
    path, fixed = models.saved(source, tmp_path / "m.onnx"), ["--dim", "batch=2"]
    epcache("model", "push", path, "unrepeatable:1", *fixed, server=server.url)
    epcache("model", "push", path, "unrepeatable:2", *fixed, "--allow-unproven", server=server.url)
    wanted = {"model": "unrepeatable:1", "target": QNN, "allow_unproven": True}
    for _ in ("the job", "the hit"):
        refused(server.http.post("/v1/resolve", json=wanted), "unproven", "allow_unproven")
    assert ok(server.http.post("/v1/resolve", json=wanted | {"model": "unrepeatable:2"}))["self_test"] is None

    place = {"server": server.url, "target": QNN, "dims": {"batch": 2}, "cache_dir": tmp_path / "cache"}
    for unaccepted in ("unrepeatable:1", path):
        assert state(app.session(unaccepted, FEED, **place)) == ("cpu", CPU, "unproven", "outputs")
        epcache("sidecar", unaccepted, "--once", "-o", tmp_path / "out", "--target", QNN, *fixed, server=server.url)
    assert [sidecars.record(tmp_path / "out" / name)["disproved"] for name in ("unrepeatable", "m")] == [True, True]
    assert state(app.session("unrepeatable:2", FEED, **place)) == ("server", stock.QNN, "unproven", "load")


@pytest.mark.parametrize("is_sound", [True, False])
def test_a_bundle_and_a_sidecar_test_before_use(server, app, tmp_path, is_sound):
    folder, out = tmp_path / "folder", tmp_path / "out"
    folder.mkdir()
    path = models.saved(models.dense(batch=2, activation="Relu") if is_sound else oscillator(), folder / "m.onnx")
    place = {"server": server.url, "target": QNN, "verify": "load", "cache_dir": tmp_path / "cache"}
    facts = app.session(folder, FEED, is_bundle=True, **place)
    assert (facts["origin"], facts["problem"]) == (("server", None) if is_sound else ("cpu", "output_mismatch"))

    epcache("sidecar", path, folder, "--once", "-o", out, "--target", QNN, "--verify", "load", server=server.url)
    for record in (sidecars.record(out / name) for name in ("m", "folder")):
        if is_sound:
            assert (bool(record["key"]), record["verified"]) == (True, "outputs")
        else:
            assert (record["key"], record["disproved"], "self-test" in record["problem"]) == (None, True, True)


@pytest.mark.parametrize("is_named", [False, True])
def test_what_the_server_has_found_keeps_the_source_on_the_cpu(server, app, tmp_path, is_named):
    source, out = later_time(), tmp_path / "out"
    model = models.saved(source, tmp_path / "times.onnx")
    if is_named:
        epcache("model", "push", model, "times:1", server=server.url)
        model = "times:1"
    for _ in range(2):
        facts = app.session(model, TIMES, server=server.url, target=QNN, cache_dir=tmp_path / "cache")
        assert state(facts) == ("cpu", CPU, "nothing_compiled", "outputs")
        assert np.array_equal(facts["values"], stock.reference(source, TIMES))
    offline = {"server": "", "target": QNN, "tolerance": 1e6, "cache_dir": tmp_path / "cache"}
    if not is_named:
        assert "known against it" in app.session(model, TIMES, **offline)["detail"]
    epcache("sidecar", model, "--once", "-o", out, "--target", QNN, server=server.url)
    assert sidecars.record(out / "times")["disproved"]


def test_a_reinstated_copy_is_used_again(server, app, tmp_path):
    path = models.saved(models.dense(batch=2, activation="Relu"), tmp_path / "m.onnx")
    place = {"server": server.url, "target": QNN, "cache_dir": tmp_path / "cache"}
    first = app.session(path, FEED, **place)
    (listed,) = ok(server.http.get("/v1/artifacts", params={"search": f"m.onnx {first['key']}"}))["artifacts"]
    assert listed["title"] == "m.onnx"
    (entry,) = tmp_path.glob("cache/v1/entries/*")
    disproofs.disprove(server.data, first)
    LocalCache(tmp_path / "cache", 1 << 30).withdraw(entry.name, disproofs.DETAIL, server.url)
    ok(server.http.post(f"/v1/artifacts/{first['key']}/reinstate"))
    assert [app.session(path, FEED, **place)["origin"] for _ in range(2)] == ["server", "cache"]
    assert list(tmp_path.glob("cache/v1/entries/*")) == [entry]


def test_a_withdrawal_outlasts_any_number_of_notes(tmp_path, monkeypatch):
    monkeypatch.setattr("epcache_client.local.cache._MAX_RECORDS", 2)
    monkeypatch.setattr("epcache_client.local.cache._withdrawn", known := {})
    cache = LocalCache(tmp_path, 1 << 20)
    cache.withdraw("entry", "It is wrong.", "https://one")
    known.clear()
    for number in range(9):
        cache.write(number, Moment(number))
    cache.add_new(lambda _: None, None)
    assert (cache.why_withdrawn("entry"), len(list(tmp_path.glob("v1/notes/*"))) <= 3) == ("It is wrong.", True)
    cache.reinstate("entry", "https://another")
    assert cache.why_withdrawn("entry")


def test_the_cache_is_private_unless_its_folder_was_made_for_sharing(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name in ("epcache-client", "shared"):
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(0o755)
    folders = (open_cache(each, 1).folder for each in (None, tmp_path / "new", tmp_path / "shared"))
    assert [stat.S_IMODE(each.stat().st_mode) for each in folders] == [0o700, 0o700, 0o755]
