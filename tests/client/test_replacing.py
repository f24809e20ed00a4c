"""Whoever holds a copy of a disproved artifact gives it up, and takes the repair.

Each "repair" here is another model's artifact under the same key, so the outputs tell which files were loaded.
"""

import contextlib
import json
import threading
import types

import pytest

from epcache_client import Client, Problem
from support import models, stock
from support.disproofs import DETAIL, cache_in, disprove, repair
from support.proxy import Proxy
from support.servers import AVX2, epcache, epcache_json, eventually, sha256
from support.sidecars import Sidecar, record

FEED = models.feed()


def compiled(server, path):
    source = models.dense()
    place = ("--data-dir", server.data, "-o", path.with_suffix(""))
    result = epcache_json("compile", models.saved(source, path), "--target", AVX2, *place)
    return types.SimpleNamespace(path=path, result=result, expected=stock.reference(source, FEED))


@pytest.fixture(scope="module")
def fixed(stuck, tmp_path_factory):
    return compiled(stuck, tmp_path_factory.mktemp("fixed") / "fixed.onnx")


@pytest.fixture
def wrong(stuck, tmp_path):
    return compiled(stuck, tmp_path / "m.onnx")


@pytest.fixture
def start(stuck, app, tmp_path):
    """Starts a session, and returns once its helpers have ended."""

    def run(model, **arguments):
        facts = app.session(model, FEED, **{"server": stuck.url, "cache_dir": tmp_path / "cache"} | arguments)
        eventually(lambda: not app.helpers(), "its helpers have ended", pause=0.2)
        return facts

    return run


def age(cache):
    for file in cache.glob("v1/notes/*"):
        file.write_text(file.read_text().replace('"checked_at": ', '"checked_at": -'))


@contextlib.contextmanager
def repairs_fail(server):
    """Ends each waiting job as one that found no repair, for as long as the block lasts."""

    def fail():
        with cache_in(server.data) as cache:
            while not done.wait(0.1):
                for job in cache.jobs.newest(10, "queued", None):
                    with cache.store.database.write() as connection:
                        cache.jobs.finish(connection, job.id, Problem("output_mismatch", "No node is at fault."))

    done, thread = threading.Event(), threading.Thread(target=fail)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def with_self_test(result):
    return digests([*result["files"], result["self_test"]])


def digests(files):
    return [file["sha256"] for file in files]


def test_a_session_of_a_path_runs_on_the_cpu_until_there_is_a_repair(start, stuck, wrong, fixed, tmp_path):
    assert start(wrong.path)["origin"] == "server"
    disprove(stuck.data, wrong.result)
    with contextlib.closing(Proxy(stuck.url)) as proxy, proxy.outage(), repairs_fail(stuck):
        age(tmp_path / "cache")
        offline = start(wrong.path, server=proxy.url)
        assert (offline["origin"], offline["log"]) == ("cache", [])
        assert start(wrong.path, server=proxy.url, refresh=True, strict=True)["origin"] == "cache"

        assert start(wrong.path)["origin"] == "cache"
        assert not list(tmp_path.glob("cache/v1/entries/*"))
        for url, problem in ((proxy.url, "unavailable"), (stuck.url, "output_mismatch")):
            facts = start(wrong.path, server=url)
            assert (facts["origin"], facts["problem"]) == ("cpu", problem)
            stock.assert_close(facts["values"], wrong.expected)
        assert DETAIL in facts["log"][0]
        assert start(wrong.path, cache_dir=tmp_path / "never held it")["origin"] == "cpu"

    repair(stuck.data, wrong.result, fixed.result)
    facts = start(wrong.path)
    assert (facts["origin"], facts["key"], facts["log"]) == ("server", wrong.result["key"], [])
    stock.assert_close(facts["values"], fixed.expected)


def test_a_session_that_asks_first_never_loads_it(start, stuck, wrong, fixed):
    with Client(stuck.url) as client:
        client.push(wrong.path, "asked:1")
    assert [start(model)["origin"] for model in ("asked:1", wrong.path)] == ["server"] * 2
    disprove(stuck.data, wrong.result)
    with repairs_fail(stuck):
        facts = start("asked:1", refresh=True, strict=True)
    assert (facts["raised"], DETAIL in facts["detail"]) == ("disproved", True)
    # The path had the same files.
    assert start(wrong.path, server="")["origin"] == "cpu"

    repair(stuck.data, wrong.result, fixed.result)
    stock.assert_close(start("asked:1", strict=True)["values"], fixed.expected)


def test_a_session_and_a_pull_that_missed_the_disproof_take_the_repair(start, stuck, wrong, fixed, tmp_path):
    pull = ("pull", wrong.path, "--target", AVX2, "-o", tmp_path / "pulled", "--server", stuck.url)
    epcache(*pull)
    start(wrong.path)
    disprove(stuck.data, wrong.result)
    repair(stuck.data, wrong.result, fixed.result)

    facts = start(wrong.path, refresh=True)
    assert (facts["key"], DETAIL in facts["log"][0]) == (wrong.result["key"], True)
    stock.assert_close(facts["values"], fixed.expected)
    assert len(list(tmp_path.glob("cache/v1/entries/*"))) == 1
    assert epcache_json(*pull)["key"] == wrong.result["key"]
    (seen,) = stock.run([stock.Case(tmp_path / "pulled" / "m_ctx.onnx", FEED)])
    stock.assert_close(seen["values"], fixed.expected)


@pytest.mark.parametrize("strict", [False, True])
def test_a_sidecar_gives_it_up_while_the_repair_runs_or_has_failed(stuck, wrong, fixed, tmp_path, strict):
    shared, flags = tmp_path / "shared", ["--strict"] * strict
    arguments = (wrong.path, "--target", AVX2, "-o", shared, "--server", stuck.url, *flags)

    def is_given_up():
        if strict:
            return not (sidecar.is_ready() or (shared / ".ready").exists() or list(shared.rglob("model.onnx")))
        return sidecar.is_ready() and record(shared / "m")["key"] is None

    def refusals():
        return stuck.log.read_text().count('"status": 422')

    with Sidecar(tmp_path / "sidecar", *arguments) as sidecar:
        eventually(sidecar.is_ready, "it is in place")
        disprove(stuck.data, wrong.result)
        eventually(is_given_up, "it is given up while the repair runs")
        assert DETAIL in sidecar.log.read_text()
        with repairs_fail(stuck):
            before = refusals()
            eventually(lambda: refusals() > before + 2, "it has heard of the failure, and asks again")
        assert is_given_up()
        if not strict:
            assert record(shared / "m")["disproved"]
            stock.assert_close(stock.reference(shared / "m" / "model.onnx", FEED), wrong.expected)

        repair(stuck.data, wrong.result, fixed.result)
        eventually(lambda: sidecar.is_ready() and record(shared / "m")["key"], "the repair is in place")
    placed = record(shared / "m")
    assert (digests(placed["files"]), placed["disproved"]) == (with_self_test(fixed.result), False)
    assert sha256((shared / "m" / "model.onnx").read_bytes()) == fixed.result["files"][0]["sha256"]


def test_a_sidecar_that_never_held_it_is_told_to_use_the_cpu(stuck, wrong, tmp_path):
    disprove(stuck.data, wrong.result)
    with repairs_fail(stuck):
        said = epcache("sidecar", "--once", wrong.path, "--target", AVX2, "-o", tmp_path / "shared", server=stuck.url)
    assert ("on the CPU provider" in said.stderr, record(tmp_path / "shared" / "m")["disproved"]) == (True, True)


def test_a_sidecar_with_no_upstream_goes_straight_to_a_repair_that_is_there(stuck, wrong, fixed, tmp_path):
    arguments = ("sidecar", "--once", wrong.path, "--target", AVX2, "-o", tmp_path / "shared", "--data-dir", stuck.data)
    epcache(*arguments)
    # As a release wrote it, which knew no such field.
    placed = record(tmp_path / "shared" / "m")
    del placed["disproved"]
    (tmp_path / "shared" / "m" / "epcache.json").write_text(json.dumps(placed))
    assert "In place" not in epcache(*arguments).stderr

    disprove(stuck.data, wrong.result)
    repair(stuck.data, wrong.result, fixed.result)
    said = epcache(*arguments).stderr
    assert ("It is withdrawn" in said, "Its source" in said) == (True, False)
    assert digests(record(tmp_path / "shared" / "m")["files"]) == with_self_test(fixed.result)
