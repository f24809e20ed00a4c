"""Which machines a rollout moves, when it halts, and what a report may hold."""

import re
from pathlib import Path

import pytest

from epcache.domain.machine_kinds import request_of
from epcache.domain.rollouts import RolloutTerms, is_moved
from epcache_client.local import machine_reports
from epcache_client.local.cache import LocalCache
from epcache_client.protocol.fleet import MachineReport
from epcache_client.sessions import outbox
from epcache_client.sessions.request import ModelRequest

IDS = [f"{number:032x}" for number in range(4000)]
DEVICE = {"provider": "P", "device": "npu", "details": {"DEVICE_UUID": "u", "CACHE_DIR": "/home/ann", "DRIVER": "7"}}
MACHINE = {"onnxruntime": "1", "providers": {"P": "2"}, "devices": [DEVICE]}


def moved(percent, candidate="2"):
    return {each for each in IDS if is_moved(each, "m", candidate, percent)}


def test_raising_the_share_only_adds_machines():
    assert set() == moved(0) < moved(10) < moved(50) < moved(99)
    assert [round(len(moved(percent)) / len(IDS), 1) for percent in (10, 50)] == [0.1, 0.5]
    assert len(moved(10) & moved(10, "3")) < len(moved(10)) / 5
    assert not is_moved(None, "m", "2", 99)


@pytest.mark.parametrize(
    ("machines", "failures", "halts"), [(4, 4, False), (5, 1, False), (5, 2, True), (11, 2, False)]
)
def test_a_rollout_halts_past_its_threshold(machines, failures, halts):
    terms = RolloutTerms(percent=10, max_failures=0.2, min_machines=5, started_at=0)
    assert terms.must_halt(machines, failures) is halts


def test_a_report_names_no_path_and_no_single_device():
    paths = {"backend_path": "x.so", "a": "/home/ann", "b": '{"CACHE_DIR": "~/c"}', "c": "C:\\Users", "d": "D:/ann"}
    about = machine_reports.anonymous(MACHINE, {"options": paths | {"vtcm_mb": "8"}})
    assert about["machine"]["devices"][0]["details"] == {"DRIVER": "7"}
    assert about["options"] == {"options": {"vtcm_mb": "8"}}


def test_a_report_cannot_ask_for_a_compile():
    options = {"force": True, "model": "other", "dims": {"n": 1}}
    request = request_of(MachineReport(id=IDS[0], model="m", origin="cpu", options=options))
    assert request == {"dims": {"n": 1}}


def test_the_manual_lists_every_field_of_a_report():
    manual = Path(__file__).parents[2].joinpath("docs/guides/releases.md").read_text()
    rows = manual.partition("## Reports")[2].partition("\n## ")[0]
    listed = {name for cell in re.findall(r"(?m)^\| (`.*?) \|", rows) for name in re.findall(r"`(\w+)`", cell)}
    assert listed == set(MachineReport.model_fields)


@pytest.mark.parametrize(
    ("setting", "reports"), [("", True), ("On", True), ("off", False), ("0", False), ("of", False)]
)
def test_one_setting_turns_reports_off(tmp_path, monkeypatch, setting, reports):
    monkeypatch.setenv("EPCACHE_REPORTS", setting)
    cache = LocalCache(tmp_path, 1)
    assert bool(cache.machine_id()) is reports
    assert cache.machine_id() == LocalCache(tmp_path, 1).machine_id()


def test_a_report_is_sent_when_it_changes_and_not_too_often(tmp_path, monkeypatch):
    box = outbox.Outbox(LocalCache(tmp_path, 1), ModelRequest("m", False, "server", "", None, {}))

    def put_at(seconds, origin):
        monkeypatch.setattr(outbox.time, "time", lambda: seconds)
        return box.put({"origin": origin, "load_seconds": seconds})

    assert [put_at(0, "cache"), put_at(10, "cache"), put_at(70, "cache")] == [True, False, True]
    box.mark_sent(box.waiting())
    assert (put_at(200, "cache"), box.waiting()) == (False, None)
    assert put_at(day := 86400, "cache")
    assert sum(put_at(day + n, str(n)) for n in range(1, 30)) == 9
    assert box.waiting()["origin"] == "29"
