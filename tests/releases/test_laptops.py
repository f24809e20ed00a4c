"""Real applications and a real sidecar in a rollout, on QNN's emulator. Each cache folder is one machine."""

from itertools import islice

import httpx
import pytest

from support import models
from support.application import Application
from support.fleets import bearer, ids, push
from support.servers import epcache, eventually, ok, refused
from support.sidecars import record

pytest.importorskip("onnxruntime_qnn", reason="needs the qnn extra")
QNN, FEED = "qnn-htp-v73", models.feed()
SERVER_COPIES, OUTBOX = (f"sys.modules['epcache_client.sessions.{name}']" for name in ("server_copies", "outbox"))
BAD_DRIVER = """
import onnxruntime as ort
def run(session, *arguments, plain=ort.InferenceSession.run):
    is_wrong = session.get_providers()[0] != "CPUExecutionProvider"
    return [each + is_wrong for each in plain(session, *arguments)]
ort.InferenceSession.run = run
"""


def publish(store, reference, **fields):
    ok(push(store.http, reference, models.dense(batch=2), verify="outputs", **fields))
    return ok(store.http.post("/v1/resolve", json={"model": reference, "target": QNN}))


def rows_of(store, name):
    rows = ok(store.http.get("/v1/fleet", params={"model": name}))["rows"]
    return {(each["version"], each["origin"], each["problem"]): each["machines"] for each in rows}


def test_a_rollout_that_fails_on_some_laptops_goes_back_though_the_server_is_killed(on_its_own, tmp_path):
    store = on_its_own
    first = publish(store, "app:1", aliases=["prod"])
    own_ids = [*islice(ids("app", "2", 50, moved=True), 3), next(ids("app", "2", 50, moved=False))]
    for number, each in enumerate(own_ids):
        (folder := tmp_path / str(number) / "v1").mkdir(parents=True)
        (folder / ".machine-id").write_text(each)
    with Application([]) as sound, Application([]) as faulty:

        def start(app, number, token=store.device, **more):
            asked = {"server": store.url, "token": token, "target": QNN, "cache_dir": tmp_path / str(number)}
            facts = app.session("app:prod", FEED, **asked, **more)
            eventually(lambda: not app.helpers(), "its helpers end")
            return facts.get("version"), facts.get("origin"), facts.get("problem", facts.get("raised"))

        assert {start(app, n) for n, app in enumerate((faulty, faulty, sound, sound))} == {("app:1", "server", None)}
        assert rows_of(store, "app") == {("app:1", "server", None): 4}
        publish(store, "app:2")
        store.run("model", "alias", "app:prod", "2", "--percent", "50", "--min-machines", "3")
        assert start(sound, 2, refresh=True) == ("app:2", "cache", None)
        assert start(sound, 3, refresh=True)[0] == "app:1"
        # With no source to fall back on, it keeps to the version that worked.
        failed = ("app:1", "cache", "output_mismatch")
        assert start(faulty, 0, refresh=True, first=BAD_DRIVER) == failed

        # This one has fetched the new version in the background, and tries it while the server is down.
        assert start(faulty, 1, first=f"{SERVER_COPIES}._RECHECK_SECONDS = 0") == ("app:1", "cache", None)
        store.server.process.kill()
        store.server.process.wait()
        assert start(faulty, 1) == failed
        assert start(sound, 2, token=store.token("device")) == ("app:2", "cache", None)
        store.start(httpx.URL(store.url).port)
        assert ok(store.http.get("/v1/fleet?model=app"))["rollouts"][0]["failures"] == 1

        assert start(faulty, 1, first=f"{OUTBOX}._RETRY_SECONDS = 0") == failed
        assert "failed on 2 of the 3" in ok(store.http.get("/v1/aliases/app:prod"))["moves"][0]["reason"]
        downloads = store.server.log.read_text().count(first["key"])
        assert start(sound, 2, refresh=True)[0] == "app:1"
        assert store.server.log.read_text().count(first["key"]) == downloads
        assert start(sound, 2, token=store.token("device", "--namespace", "other"))[1] is None


def test_a_sidecar_and_a_bundle_report_unless_that_is_turned_off(on_sqlite, tmp_path):
    store = on_sqlite
    models.saved(models.dense(batch=2), tmp_path / "kit" / "m.onnx")
    store.run("model", "push", tmp_path / "kit", "side:1", "--alias", "prod", "--device-source")

    def sidecar(name, **settings):
        flags = ["--once", "--target", QNN, "-o", tmp_path / name, "--server", store.url]
        epcache("sidecar", "side:prod", *flags, token=store.device, **settings)
        return record(tmp_path / name / "side")

    assert sidecar("quiet", reports="off")["key"] is None
    assert (rows_of(store, "side"), (tmp_path / "quiet" / ".machine-id").exists()) == ({}, False)
    assert "is not built for this machine" in sidecar("pod")["problem"]
    assert rows_of(store, "side") == {("side:1", "source", "not_built"): 1}
    store.run("model", "build", "side:1")
    assert sidecar("pod")["self_tested"]
    with Application([]) as app:
        asked = {"server": store.url, "token": store.device, "target": QNN, "cache_dir": tmp_path / "cache"}
        assert app.session("side:prod", FEED, is_bundle=True, **asked)["origin"] == "server"
        eventually(lambda: not app.helpers(), "its helper ends")
    found = ok(store.http.get("/v1/fleet?model=side"))
    assert {(each["origin"], each["self_tests_passed"]) for each in found["rows"]} == {("server", 0)}
    assert (found["machines"], str(tmp_path) in str(found)) == (2, False)


def test_buckets_need_the_source_and_are_reported_as_they_are_used(on_sqlite, tmp_path):
    store, fields = on_sqlite, {"buckets": {"batch": [2, 4]}, "verify": "outputs", "aliases": ["prod"]}
    ok(push(store.http, "sizes:1", source := models.dense(), **fields))
    bundle = ok(store.http.post("/v1/resolve", json={"model": "sizes:1", "target": QNN, "share_weights": False}))
    (original,) = (each["url"] for each in bundle["files"] if each["name"] == "model.onnx")
    refused(store.http.get(original, headers=bearer(store.device)), "forbidden")
    with Application([]) as app:

        def start(machine, **more):
            asked = {"server": store.url, "token": store.device, "target": QNN, "cache_dir": tmp_path / machine}
            facts = app.session("sizes:prod", FEED, **asked, **more)
            eventually(lambda: not app.helpers(), "its helpers end")
            return facts

        assert "--device-source" in start("sound")["detail"]
        ok(push(store.http, "sizes:1", source, device_source=True, **fields))
        assert start("sound")["origin"] == "server"
        start("faulty", first=BAD_DRIVER)
    rows = ok(store.http.get("/v1/fleet?model=sizes"))["rows"]
    assert {(each["problem"], each["failed_version"]) for each in rows} == {
        (None, None),
        ("output_mismatch", "sizes:1"),
    }
