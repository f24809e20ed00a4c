"""The rules of a local compile, with a stand-in provider and no process. test_session.py has the real ones."""

import concurrent.futures
import contextlib
import gc
import shutil
import threading
import time
import weakref

import numpy as np
import onnxruntime as ort
import pytest
from onnx import numpy_helper

import epcache_client
from epcache_client import Problem
from epcache_client.local.cache import LocalCache
from epcache_client.local.onnx_file import Summary
from epcache_client.sessions import entry_points, loader
from epcache_client.sessions.helper import process as helper_process
from epcache_client.sessions.runtime import PREFERS_RECOMPILATION, UNSUPPORTED
from epcache_client.sessions.source import build as local_build
from support import models, stock
from support.models import node, weight
from support.stand_in_provider import StandIn

FEED = models.feed()
SERVER = "http://never.asked.invalid"


@pytest.fixture
def provider(monkeypatch):
    stand_in = StandIn()
    monkeypatch.setattr(loader, "Runtime", lambda *_: stand_in)
    return stand_in


@pytest.fixture
def path(tmp_path):
    return models.saved(models.dense(), tmp_path / "m.onnx")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def start(provider, path, cache, caplog):
    """Returns a start's origin and the code of its problem, if any. Its outputs must be the source's."""

    def run(model=path, within=1e-6, **arguments):
        caplog.clear()
        entry_points._logged.clear()
        session = epcache_client.session(model, **{"cache_dir": cache} | arguments)
        if within:
            stock.assert_close(session.run(None, FEED), stock.reference(model, FEED), within)
        return " ".join([session.epcache.origin, *([session.epcache.problem.code] if session.epcache.problem else [])])

    return run


@pytest.fixture
def later(monkeypatch):
    def skip(seconds):
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() + seconds)

    return skip


@pytest.fixture
def fetches(provider, monkeypatch):
    """Whether each fetch was waited for. Those that were fail with the code in `answer`."""

    class Fetches(list):
        answer = "unavailable"

    def fetch(*_):
        seen.append("awaited")
        raise Problem(seen.answer, "No.")

    seen = Fetches()
    monkeypatch.setattr(provider, "describe", lambda _: {})
    monkeypatch.setattr(helper_process, "fetch", fetch)
    monkeypatch.setattr(helper_process, "fetch_in_background", lambda _: seen.append("background"))
    return seen


def entries(cache):
    return list(cache.glob("v1/entries/*"))


def off_by(factor):
    def translate(source):
        for tensor in source.graph.initializer:
            tensor.raw_data = (numpy_helper.to_array(tensor) * np.float32(factor)).tobytes()
        return source

    return translate


def fail(_):
    raise RuntimeError("no context here")


def test_it_compiles_once_and_says_nothing(start, provider, path, cache, tmp_path, caplog):
    assert (start(), caplog.text) == ("source", "")
    copy = shutil.copy(path, tmp_path / "copy.onnx")
    moved = shutil.copytree(cache, tmp_path / "moved")
    assert [start(), start(wait=False), start(refresh=True), start(copy), start(cache_dir=moved)] == ["cache"] * 5
    assert (provider.compiles, provider.source_opens, caplog.text) == (1, 0, "")


def test_all_that_changes_the_result_or_the_verdict_is_in_the_key(start, provider, path):
    changes = [
        {},
        {"dims": {"batch": 2}},
        {"shapes": {"x": [2, models.WIDTH]}},
        {"options": {"turbo": "1"}},
        {"tolerance": 0.5},
        {"verify": "load"},
        {"configure": lambda options: options.add_free_dimension_override_by_name("batch", 2)},
        {"configure": lambda options: options.add_session_config_entry("ep.acme.turbo", "1")},
        {"configure": lambda o: setattr(o, "graph_optimization_level", ort.GraphOptimizationLevel.ORT_DISABLE_ALL)},
    ]
    assert [(start(**each), start(**each)) for each in changes] == [("source", "cache")] * len(changes)
    assert start(configure=lambda o: o.add_session_config_entry("session.intra_op.allow_spinning", "0")) == "cache"
    provider._devices[0].ep_metadata["driver"] = "2"
    assert start() == "source"
    models.saved(models.dense(), path)
    assert start() == "source"


def test_a_warm_start_calls_configure_once(start):
    calls = []
    start()
    assert (start(configure=calls.append), len(calls), isinstance(calls[0], ort.SessionOptions)) == ("cache", 1, True)


def test_a_configure_that_raises(start):
    with pytest.raises(RuntimeError, match="no context"):
        start(configure=fail)
    with pytest.raises(Problem, match="`configure` fails"):
        start(configure=fail, strict=True)


def test_a_model_that_is_compiled_already_is_opened_as_it_is(start, provider, path, cache, monkeypatch, caplog):
    monkeypatch.setattr(Summary, "is_compiled", True)  # of a model that the CPU provider can run
    assert ([start(), start()], provider.compiles, entries(cache), caplog.text) == (["source"] * 2, 0, [], "")


def test_weights_in_memory_are_never_cached(start, provider, cache, caplog):
    value = ort.OrtValue.ortvalue_from_numpy(models.array(models.WIDTH, models.WIDTH))
    start()
    assert start(configure=lambda options: options.add_initializer("w0", value), within=None) == "source"
    assert (provider.compiles, len(entries(cache)), "add_initializer" in caplog.text) == (1, 1, True)


def test_a_wrong_result_is_neither_used_nor_kept_nor_compiled_again(start, provider, cache, caplog, later):
    provider.translate = off_by(2)
    assert (start(), entries(cache)) == ("cpu output_mismatch", [])
    later(10**8)
    assert (start(), provider.compiles, provider.source_opens) == ("cpu output_mismatch", 1, 0)
    assert "'y' is wrong" in caplog.text
    assert [start(tolerance=5, within=5), start(verify="load", within=5)] == ["source"] * 2


@pytest.mark.parametrize(("kind", "outcome"), [("npu", "source"), ("cpu", "cpu output_mismatch")])
def test_the_tolerance_suits_the_device(start, provider, kind, outcome):
    provider._devices[0].device.type.name, provider.translate = kind, off_by(1.01)
    assert start(within=0.1) == outcome


def test_what_was_not_compared_is_said_and_the_rest_is_compared(start, provider, tmp_path, caplog):
    nodes = [node("MatMul", ["x", "w"], ["y"]), node("RandomUniformLike", ["y"], ["noise"])]
    source = models.model(nodes, [weight("w")], outputs=[models.value("y"), models.value("noise")])
    noisy = {"model": models.saved(source, tmp_path / "noisy.onnx"), "within": None}
    assert (start(**noisy), "not compared: 'noise'" in caplog.text) == ("source unproven", True)
    assert (start(**noisy), caplog.text) == ("cache unproven", "")
    provider.translate = off_by(2)
    assert start(**noisy, dims={"batch": 2}) == "cpu output_mismatch"


def test_a_provider_that_compiles_nothing_is_remembered(start, provider, cache, caplog, later):
    provider.translate = lambda _: None
    assert (start(), "`dims` for batch" in caplog.text) == ("source nothing_compiled", True)
    later(10**8)
    assert (start(), provider.compiles, entries(cache), caplog.text) == ("source nothing_compiled", 1, [], "")


@pytest.mark.parametrize(
    ("translate", "failing", "outcome"),
    [
        (fail, set(), "source not_compiled"),
        (fail, {0}, "cpu compile_failed"),
        (off_by(1), {1, 2}, "source load_failed"),
    ],
)
def test_a_failure_is_tried_again_ever_more_rarely(start, provider, cache, later, translate, failing, outcome):
    provider.translate, provider.failing = translate, failing
    compiles = []
    for pause in (0, 0, 601, 601):
        later(pause)
        assert start() == outcome
        compiles.append(provider.compiles)
    assert (compiles, entries(cache), provider.source_opens) == ([1, 1, 2, 2], [], 2 if 0 in failing else 4)
    provider.translate, provider.failing = off_by(1), set()
    later(3600)
    assert [start(), start()] == ["source", "cache"]


@pytest.mark.parametrize("rating", [UNSUPPORTED, PREFERS_RECOMPILATION])
def test_the_providers_check_has_it_compiled_again_but_not_for_ever(start, provider, cache, rating):
    start()
    provider.ratings = {1: rating}
    assert [start(), start()] == ["source", "cache"]
    provider.ratings = dict.fromkeys(range(9), rating)
    assert ([start(), start(), start()], len(entries(cache))) == (["source", "cache", "cache"], 1)


def test_a_damaged_copy_is_compiled_again_and_one_that_stops_loading_once(start, provider, cache):
    start()
    (entries(cache)[0] / "model_ctx.bin").write_bytes(b"damaged")
    assert start() == "source"
    provider.failing = {2}
    assert [start(), start()] == ["source", "cache"]
    provider.failing = {3}
    assert ([start(), start()], provider.compiles, entries(cache)) == (["source load_failed"] * 2, 3, [])


def test_compiles_that_take_their_process_down_lead_to_the_cpu(start, provider, cache, tmp_path, later):
    def die(_):
        shutil.copytree(cache, tmp_path / "as left", dirs_exist_ok=True)
        raise KeyboardInterrupt

    def crash():
        with pytest.raises(KeyboardInterrupt):
            start()
        shutil.rmtree(cache)
        (tmp_path / "as left").rename(cache)

    provider.translate = die
    for _ in range(3):  # an interrupt is no crash
        with pytest.raises(KeyboardInterrupt):
            start()
    shutil.rmtree(tmp_path / "as left")
    crash()
    crash()
    assert [start(), start()] == ["cpu compiler_crashed"] * 2
    later(601)
    provider.translate = off_by(1)
    assert (start(), len(entries(cache))) == ("source", 1)


def test_of_starts_at_the_same_time_one_compiles(start, provider, monkeypatch):
    together, lock = threading.Barrier(3, timeout=240), LocalCache.lock

    def all_have_missed(cache, name, *seconds):
        if name.startswith("compile:"):
            together.wait()
        return lock(cache, name, *seconds)

    monkeypatch.setattr(LocalCache, "lock", all_have_missed)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        origins = sorted(pool.map(lambda _: start(), range(3)))
    assert (origins, provider.compiles) == (["cache", "cache", "source"], 1)


def test_a_model_that_changes_during_the_compile_is_not_kept(start, provider, path, cache):
    original = path.read_bytes()
    provider.translate = lambda _: models.saved(other := models.dense(), path) and other
    assert (start(), entries(cache)) == ("source invalid_model", [])
    provider.translate = off_by(1)
    path.write_bytes(original)
    assert start() == "source"


def test_the_cache_keeps_its_bound(start, provider, path, cache):
    assert [start(max_cache_bytes=1000), start(max_cache_bytes=1000)] == ["source too_large"] * 2
    assert (provider.compiles, entries(cache)) == (1, [])
    room = {"max_cache_bytes": path.stat().st_size + 1000}
    assert [start(**room), start(**room, dims={"batch": 2}), start(**room)] == ["source"] * 3
    assert len(entries(cache)) == 1


def test_a_result_never_takes_the_room_of_its_own_source(tmp_path):
    cache = LocalCache(tmp_path, 250)
    source, other = (cache.add_new(lambda folder: (folder / "a").write_bytes(bytes(100)), None) for _ in range(2))
    with pytest.raises(Problem, match="max_cache_bytes"):
        cache.add_new(lambda folder: (folder / "a").write_bytes(bytes(200)), keep=source)
    cache.add_new(lambda folder: (folder / "a").write_bytes(bytes(100)), keep=source)
    assert (cache.is_whole(source), cache.is_whole(other)) == (True, False)


def test_a_read_only_cache_is_used_and_nothing_is_compiled_for_it(start, provider, path, monkeypatch):
    assert start(cache_dir=path / "inside") == "source local_cache_failed"
    start()
    monkeypatch.setattr(LocalCache, "write", lambda *_: False)  # permissions would not stop root
    provider.ratings = {1: PREFERS_RECOMPILATION}
    assert [start(), start(dims={"batch": 2})] == ["cache", "source local_cache_failed"]
    provider.ratings = {1: UNSUPPORTED}
    assert (start(), provider.compiles) == ("source local_cache_failed", 1)


def test_safeguards_and_strict_take_no_local_result(start, provider):
    start()
    assert [start(cpu="Tanh"), start(require="outputs")] == ["cpu invalid_request"] * 2
    with pytest.raises(Problem, match="No server"):
        start(strict=True)
    assert provider.compiles == 1


def test_a_server_that_has_failed_is_asked_in_the_background(start, fetches, later, caplog):
    start()
    assert (start(server=SERVER), fetches) == ("cache unavailable", ["awaited"])
    assert ([start(server=SERVER), start(server=SERVER)], caplog.text) == (["cache unavailable"] * 2, "")
    later(61)
    start(server=SERVER)
    assert fetches == ["awaited", "background", "background"]
    fetches.clear()
    with pytest.raises(Problem):
        start(server=SERVER, strict=True)
    for reason_to_wait in ({"refresh": True}, {"token": "new"}, {"dims": {"batch": 2}}):
        start(server=SERVER, **reason_to_wait)
    assert fetches == ["awaited"] * 4


def test_a_servers_mismatch_outweighs_the_local_check_and_outlasts_an_outage(start, fetches):
    start()
    fetches.answer = "output_mismatch"
    assert start(server=SERVER) == "cpu output_mismatch"
    fetches.answer = "unavailable"
    assert [start(server=SERVER), start()] == ["cpu unavailable", "cpu invalid_request"]


def test_without_waiting_it_compiles_only_once_the_server_has_failed(start, provider, fetches):
    assert [start(server=SERVER, wait=False) for _ in range(2)] == ["source not_waited_for"] * 2
    with pytest.raises(Problem):
        start(server=SERVER, strict=True)
    assert provider.compiles == 0
    assert [start(server=SERVER, wait=False) for _ in range(2)] == ["source not_waited_for", "cache unavailable"]


@pytest.mark.parametrize("translate", [off_by(1), off_by(2), fail, lambda _: None])
def test_no_outcome_leaves_the_session_to_the_collector(provider, path, cache, translate):
    def use():
        owner = []
        owner.append(epcache_client.session(path, cache_dir=cache, configure=lambda _: owner))
        return weakref.ref(owner[0])

    provider.translate = translate
    with contextlib.ExitStack() as stack:
        gc.disable()
        stack.callback(gc.enable)
        assert [use()(), use()()] == [None, None]


def test_a_compile_that_holds_its_lock_for_too_long_is_not_waited_for(start, provider, monkeypatch):
    monkeypatch.setattr(local_build, "_LOCK_SECONDS", 0)
    meanwhile = []
    provider.translate = lambda source: meanwhile.append(start()) or source
    assert (start(), meanwhile) == ("source", ["source local_cache_failed"])
