"""`session` in a real application, which is never worse off than without it."""

import contextlib
import http.server
import os
import re
import shutil
import socket
import threading
import time
import types
from pathlib import Path

import numpy as np
import pytest

from epcache_client import Client
from support import models, stock
from support.application import Application
from support.calibration import WIDE
from support.infrastructure import free_ports
from support.proxy import Proxy
from support.servers import AVX2, eventually, ok

FEED = models.feed()
WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


@pytest.fixture(scope="module")
def later():
    """Another process, which only starts from caches that it has not seen before."""
    with Application() as running:
        yield running


@pytest.fixture(scope="module")
def other():
    with Application() as running:
        yield running


@pytest.fixture(scope="module")
def known(server, tmp_path_factory):
    """A model with a weight file, which the server has compiled."""
    folder, source = tmp_path_factory.mktemp("known"), models.dense(width=512)
    graph, data = models.split(source, "sub/w.bin")
    models.saved(data, folder / "sub" / "w.bin")
    path, feed = models.saved(graph, folder / "m.onnx"), models.feed(width=512)
    with Client(server.url) as client:
        result = client.compile(path, target=AVX2)
        client.push(path, "known:1", aliases=["prod"])
    return types.SimpleNamespace(path=path, feed=feed, result=result, expected=stock.reference(source, feed))


@pytest.fixture(scope="module")
def fetched(app, known, server, tmp_path_factory):
    """A cache that has the known model's artifact, to copy."""
    cache = tmp_path_factory.mktemp("fetched")
    assert app.session(known.path, known.feed, server=server.url, cache_dir=cache)["origin"] == "server"
    return cache


@pytest.fixture
def start(app, known, server, tmp_path):
    def run(origin, model=known.path, application=app, **arguments):
        facts = application.session(model, known.feed, **{"server": server.url, "cache_dir": tmp_path} | arguments)
        assert facts.get("origin", facts.get("raised")) == origin, facts
        if "origin" in facts:
            stock.assert_close(facts["values"], known.expected)
            assert (facts["provider"] == stock.OPENVINO) == (origin != "cpu")
        return facts

    return run


@pytest.fixture
def nobody():
    return f"http://127.0.0.1:{free_ports(1)[0]}"


def blob_in(cache):
    (blob,) = cache.glob("v1/entries/*/*.bin")
    return blob


def test_many_processes_share_one_upload_and_one_download_and_then_need_nothing(
    app, other, later, server, tmp_path, nobody
):
    source = models.dense()
    path, arguments = models.saved(source, tmp_path / "m.onnx"), {"dims": {"batch": 2}, "cache_dir": tmp_path / "c"}
    for each in (app, other):
        each.ask(path, FEED, server=server.url, strict=True, **arguments)
    first, second = app.facts(), other.facts()
    assert (first["key"], first["target"], first["log"]) == (second["key"], AVX2, [])
    log = server.log.read_text()
    assert log.count(f"GET /v1/artifacts/{first['key']}/separate/") == 3  # the model, its blob and its self-test
    assert (
        log.count(f"PUT /v1/uploads/{ok(server.http.get('/v1/jobs'))['jobs'][0]['order']['builds'][0]['model']}") == 1
    )

    for record in tmp_path.glob("c/v1/notes/*"):  # however long that took, the server was asked just now
        record.write_text(re.sub(r'(?<="checked_at": )[\d.]+', str(time.time()), record.read_text()))
    warm = later.session(path, FEED, server=nobody, **arguments)
    assert (warm["origin"], warm["imported"], warm["log"]) == ("cache", [], [])
    assert [each for each in warm["opened"] if re.search(r"socket|\.onnx|\.bin|output_check", each)] == []
    stock.assert_close(warm["values"], stock.reference(source, FEED))


def test_a_changed_source_is_never_answered_from_the_cache(start, known, fetched, tmp_path):
    weights = models.saved((known.path.parent / "sub/w.bin").read_bytes(), tmp_path / "copy/sub/w.bin")
    copy = models.saved(known.path.read_bytes(), tmp_path / "copy/m.onnx")
    shutil.copytree(fetched, tmp_path, dirs_exist_ok=True)
    start("cache", copy, server="")
    before = weights.stat()
    weights.write_bytes(bytes(before.st_size))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    start("invalid_request", copy, server="", strict=True)


def test_a_server_that_is_down_or_refuses(start, nobody):
    down = start("source", server=nobody, owned=True)
    assert (down["problem"], len(down["log"]), nobody in down["log"][0]) == ("unavailable", 1, True)
    assert start("cache", server=nobody, owned=True)["log"] == []
    assert start("cache", token="epc_wrong")["problem"] == "unauthorized"
    start("unavailable", server=nobody, strict=True)
    start("not_found", "absent.onnx")


def test_with_no_server_the_second_start_is_from_the_cache(start, later):
    first = start("source", server="", owned=True)
    second = start("cache", application=later, server="")
    assert later.helpers() == []
    assert [(each["problem"], each["log"], each["key"]) for each in (first, second)] == [(None, [], None)] * 2
    assert second["imported"] == []
    assert [each for each in second["opened"] if any(word in each for word in (".onnx", ".bin", "output_check"))] == []


def test_the_servers_artifact_replaces_a_local_one_without_a_wait(start, app, server, known):
    with contextlib.closing(Proxy(server.url)) as proxy:
        with proxy.outage():
            start("source", server=proxy.url)
        assert start("cache", server=proxy.url)["key"] is None
        eventually(lambda: not app.helpers(), "the helper has fetched it")
        assert start("cache", server=proxy.url)["key"] == known.result.key


def test_a_folder_of_weights_is_in_the_key_and_no_artifact_looks_there(start, app, server, known, tmp_path):
    weights = (known.path.parent / "sub/w.bin").read_bytes()
    alone = models.saved(known.path.read_bytes(), tmp_path / "alone/m.onnx")
    folder = models.saved(weights, tmp_path / "weights/sub/w.bin").parents[1]
    entries = {"entries": {WEIGHTS_FOLDER: str(folder)}}
    start("source", alone, server="", **entries)
    start("cache", alone, server="", **entries)
    assert start("server", alone, **entries)["key"] == known.result.key
    assert start("server", "known:1", **entries)["key"] == known.result.key

    # Other weights, while the model has the first ones beside it.
    (folder / "sub/w.bin").write_bytes((-np.frombuffer(weights, np.float32)).tobytes())
    for model, url, origin in ((known.path, "", "source"), ("known:1", server.url, "cache")):
        facts = app.session(model, known.feed, server=url, cache_dir=tmp_path, **entries)
        assert facts["origin"] == origin
        stock.assert_close(facts["values"], [-known.expected[0]])


def test_what_the_provider_gets_wrong_runs_on_the_cpu(app, tmp_path):
    source = models.small_variances()
    source.graph.initializer[0].CopyFrom(models.constant("bias", [-30] * models.WIDTH, np.float32))
    path = models.saved(source, tmp_path / "m.onnx")
    facts = app.session(path, FEED, cache_dir=tmp_path)
    assert (facts["origin"], facts["problem"], list(tmp_path.glob("v1/entries/*"))) == ("cpu", "output_mismatch", [])
    stock.assert_close(facts["values"], stock.reference(source, FEED))


def test_the_real_check_has_a_local_result_compiled_again(start, tmp_path):
    start("source", server="")
    for record in tmp_path.glob("v1/notes/*"):
        record.write_text(record.read_text().replace("isa=Intel AVX2", "isa=Intel SSE4.1"))
    start("source", server="")
    start("cache", server="")


def test_a_silent_server_is_not_waited_for_twice(start, other):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        sooner = "import epcache_client.sessions.server_copies as c; c._SILENCE_SECONDS = 0.1"
        facts = start("source", application=other, server=url, timeout=None, first=sooner)
        assert "has not answered" in facts["log"][0]
        assert start("cache", server=url, timeout=None)["problem"] == "slow_server"
        assert "slow a moment ago" in start("cpu", server=url, timeout=None, cpu="Tanh")["log"][0]
        start("slow_server", "known:1", server=url, timeout=0.2)


def test_a_download_resumes_and_a_wrong_one_is_repeated(start, server, known, tmp_path):
    with contextlib.closing(Proxy(server.url)) as proxy:
        proxy.faults = {"down": (600_000, "cut")}
        start("server", server=proxy.url, strict=True)
        assert (proxy.faults, proxy.passed["down"] < 1.2 * known.result.files[1].size) == ({}, True)
        proxy.faults = {"down": (proxy.passed["down"] + 600_000, "flip")}
        start("server", server=proxy.url, strict=True, cache_dir=tmp_path / "other")
        assert proxy.faults == {}


@pytest.mark.parametrize("damage", ["changed", "changed in secret", "cut", "gone", "notes"])
def test_a_damaged_local_copy(start, fetched, tmp_path, damage):
    shutil.copytree(fetched, tmp_path, dirs_exist_ok=True)
    start("cache", server="", strict=True)
    blob = blob_in(tmp_path)
    content, before = blob.read_bytes(), blob.stat()
    blob.unlink()  # the application may still have it mapped
    if damage != "gone":
        blob.write_bytes({"cut": content[:1000], "notes": content}.get(damage, bytes(len(content))))
    if damage == "changed in secret":
        os.utime(blob, ns=(before.st_atime_ns, before.st_mtime_ns))
    for record in tmp_path.glob("v1/notes/*") if damage == "notes" else []:
        record.write_bytes(b'{"entry": 1, "files": ')
    start("invalid_request", server="", strict=True)
    start("server")
    start("cache", server="", strict=True)
    assert blob.read_bytes() == content


def test_a_blob_that_takes_its_process_down_is_left_alone(start, known, server, tmp_path):
    with Application() as doomed:
        assert doomed.session(known.path, known.feed, server=server.url, cache_dir=tmp_path, crash=True) is None
    assert start("source")["problem"] == "load_failed"
    start("cache", strict=True)


def test_the_providers_own_check_turns_down_another_instruction_set(start, tmp_path):
    assert "own check" in start("source", target="openvino-cpu-sse41", verify="load")["log"][0]
    assert len(list(tmp_path.glob("v1/entries/*"))) == 1  # what was compiled here


def test_a_refusal_holds_for_a_helper_that_cannot_ask_the_provider(start, app, tmp_path):
    arguments = {"target": "openvino-cpu-sse41", "verify": "load", "wait": False}
    for _ in range(2):  # the first helper downloads it unchecked, and the second is told of the refusal
        start("source", **arguments)
        eventually(lambda: not app.helpers(), "the helper has ended")
    assert "in the background failed" in start("source", **arguments)["log"][0]


def test_any_option_of_a_build_reaches_its_artifact(start, later, known, server, tmp_path):
    with Client(server.url) as client:
        budgeted = client.compile(known.path, target=AVX2, memory_budget=4 << 30)
    assert start("server", memory_budget="4GiB", cpu=None)["key"] == budgeted.key != known.result.key
    cached = start("cache", application=later, memory_budget="4GiB", cpu=None)
    assert (cached["key"], cached["imported"]) == (budgeted.key, [])
    assert start("cache", memory_budget=4 << 30)["key"] == budgeted.key
    start("invalid_request", memory_budget="much")
    for unknown in ({"memory_buget": 1}, {"memory_buget": None}, {"toolchain": "default"}, {"embed": True}):
        assert next(iter(unknown)) in start("TypeError", server="", **unknown)["detail"]


def test_the_cache_is_bounded_and_need_not_work(start, known, tmp_path):
    room = sum(file.size for file in (*known.result.files, known.result.self_test)) + 10_000
    assert start("source", max_cache_bytes=1000)["problem"] == "too_large"
    start("server", max_cache_bytes=room)
    start("source", "known:1", target="qnn-htp-v0", max_cache_bytes=room)
    assert [path.name for path in tmp_path.glob("v1/entries/*/**/*.bin")] == ["w.bin"]
    assert start("source", cache_dir=known.path / "inside")["problem"] == "local_cache_failed"
    assert start("source", cache_dir=known.path / "inside", wait=False)["problem"] == "local_cache_failed"


def test_without_waiting_the_next_start_has_it(app, server, tmp_path):
    source = models.dense()
    path, arguments = models.saved(source, tmp_path / "m.onnx"), {"server": server.url, "cache_dir": tmp_path}
    with Application() as brief:
        first = brief.session(path, FEED, wait=False, verify="load", **arguments)
    assert (first["origin"], first["problem"], first["log"]) == ("source", "not_waited_for", [])
    eventually(lambda: not brief.helpers(), "its helper has ended")
    assert server.finished(ok(server.http.get("/v1/jobs"))["jobs"][0])["result"]["report"]["proof"]["asked"] == "load"
    assert app.session(path, FEED, wait=False, verify="load", **arguments)["origin"] == "cache"


def test_a_name_needs_no_source_and_an_alias_moves(start, known, server, tmp_path, nobody):
    with Client(server.url) as client, contextlib.closing(Proxy(server.url)) as proxy:
        assert start("server", "known:prod", server=proxy.url)["version"] == "known:1"
        client.push(known.path, "known:2", aliases=["prod"])
        with proxy.outage():
            assert start("cache", "known:prod", server=proxy.url, refresh=True)["version"] == "known:1"
        assert start("cache", "known:prod", server=proxy.url)["version"] == "known:1"
        for record in tmp_path.glob("v1/notes/*"):
            record.write_text(record.read_text().replace('"checked_at": ', '"checked_at": -'))
        assert start("cache", "known:prod", server=proxy.url, owned=True)["version"] == "known:1"
        eventually(lambda: start("cache", "known:prod", server=proxy.url)["version"] == "known:2", "it moves")
        client.point("known:prod", "1")
        assert start("cache", "known:prod", server=proxy.url, refresh=True)["version"] == "known:1"
    start("unavailable", "known:prod", server=nobody)
    start("not_found", "known:7")


def test_a_fallback_never_goes_back_to_an_older_version(start, known, server, tmp_path):
    with Client(server.url) as client:
        client.push(known.path, "moving:1")
        assert start("source", "moving", wait=False)["version"] == "moving:1"
        client.push(known.path, "moving:2")
    eventually(
        lambda: any('"key"' in record.read_text() for record in tmp_path.glob("v1/notes/[0-9a-f]*")), "it is fetched"
    )
    assert start("cache", "moving", refresh=True)["version"] == "moving:2"
    own_fault = start("source", "moving", entries={"session.load_model_format": ["ORT"]})
    assert (own_fault["version"], "without `configure`" in own_fault["log"][0]) == ("moving:2", True)
    start("cache", "moving")
    assert start("source", "moving", max_cache_bytes=10, cache_dir=known.path / "inside")["version"] == "moving:2"


def test_a_full_queue_is_not_waited_for(start):
    class Busy(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(429)
            self.send_header("Content-Type", "application/problem+json")
            self.end_headers()
            self.wfile.write(b'{"code": "queue_full", "detail": "Busy."}')

    asked = []
    with http.server.HTTPServer(("127.0.0.1", 0), Busy) as busy:
        threading.Thread(target=busy.serve_forever).start()
        facts = start("source", server=f"http://127.0.0.1:{busy.server_port}")
        busy.shutdown()
    assert (facts["problem"], len(asked)) == ("queue_full", 1)


def test_with_no_device_it_runs_on_the_cpu(start, nobody):
    with Application(stock.emulator("EPYC") if stock.IS_INTEL else []) as amd:
        assert "device" in start("cpu", application=amd)["log"][0]
        assert start("cpu", "known:1", amd)["version"] == "known:1"
        start("target_unavailable", application=amd, strict=True)


def test_a_start_copies_from_the_source_and_from_the_cache(app, server, tmp_path):
    path, feed = models.saved(models.dense(layers=5, width=512), tmp_path / "m.onnx"), models.feed(width=512)
    with Client(server.url) as client:
        client.push(path, "copied:1", verify="load")
    with contextlib.closing(Proxy(server.url)) as proxy:
        arguments = {"server": proxy.url, "cache_dir": tmp_path / "cache", "strict": True, "verify": "load"}
        first = app.session(path, feed, **arguments)
        second = app.session("copied", feed, dims={"batch": 2}, **arguments)
    assert (first["origin"], second["origin"], first["key"] == second["key"]) == ("server", "server", False)
    stock.assert_close(second["values"], first["values"])
    assert proxy.passed["down"] < path.stat().st_size / 5


def test_only_a_server_quantises_and_the_data_counts_as_the_models_files(app, server, quantised, tmp_path):
    feed, data = models.feed(width=WIDE), shutil.copy(quantised.archive, tmp_path)

    def start(model=quantised.model, **changes):
        asked = {"server": server.url, "quantize": "w8a16", "calibration": data, "cache_dir": tmp_path / "cache"}
        return app.session(model, feed, **asked | changes)

    alone = start(server=None)
    assert (alone["key"], "this is the float source" in alone["detail"]) == (None, True)
    first, second = start(), start()
    assert (first["origin"], second["origin"], second["key"]) == ("server", "cache", quantised.result.key)
    assert "data.zip" not in str(second["opened"])
    folder = start(quantised.model.parent, is_bundle=True, calibration=quantised.place)
    assert (folder["origin"], Path(folder["path"], "data").exists()) == ("server", False)
    assert start(calibration=None)["raised"] == "invalid_request"
    Path(data).unlink()
    assert start()["raised"] == "not_found"
