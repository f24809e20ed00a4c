"""Reports, the fleet that they show, and moving an alias for it, on SQLite and on PostgreSQL."""

import json
from itertools import islice

from epcache.store.namespace import machines
from support import models
from support.disproofs import cache_in
from support.fleets import bearer, build, failure_of, ids, laptop, push, report
from support.servers import AVX2, eventually, ok, refused

ONE, TWO, THREE = (digit * 32 for digit in "123")


def fleet_of(store, name):
    return ok(store.http.get("/v1/fleet", params={"model": name}))


def released(store, name):
    ok(push(store.http, f"{name}:1", models.dense(), aliases=["prod"]))
    result = build(store.http, f"{name}:1")
    return result, laptop(store.http, result)


def test_the_fleet_shows_who_runs_what_and_who_has_nothing(store):
    http, (result, machine) = store.http, released(store, "seen")
    newer = machine | {"providers": dict.fromkeys(machine["providers"], "99.0")}
    report(http, store.device, ONE, "seen:prod", machine, origin="source", problem="unavailable", version="seen:1")
    for each, seconds in ((ONE, 1), (TWO, 2)):
        own = machine | {"devices": [machine["devices"][0] | {"details": {"DEVICE_LUID": each}}]}
        report(http, store.device, each, "seen:prod", own, result, self_test="passed", load_seconds=seconds, later=1)
    report(http, store.device, THREE, "seen:prod", newer, origin="cpu", problem="no_fit", version="seen:1")
    report(http, store.device, ONE, "unheard-of", machine)

    found = fleet_of(store, "seen")
    shown = ("machines", "version", "origin", "problem", "self_tests_passed", "load_seconds")
    rows = [tuple(row[name] for name in shown) for row in found["rows"]]
    assert rows == [(2, "seen:1", "cache", None, 2, 1.5), (1, "seen:1", "cpu", "no_fit", 0, None)]
    (gap,) = found["gaps"]
    assert (found["machines"], gap["machines"], gap["hardware"]) == (3, 1, "OpenVINO CPU avx2")
    assert "epcache toolchain add NAME onnxruntime-ep-openvino==99.0" in gap["detail"]
    assert "unheard-of" not in http.get("/v1/fleet").text
    assert ok(http.get(result["manifest"]))["self_tests_passed"] == 2
    assert 'epcache_machines{model="seen",origin="cache",version="1"} 2.0' in http.get("/metrics").text
    printed = store.run("fleet", "seen").stdout
    assert all(each in printed for each in ("no_fit", "OpenVINO 99.0", "Without an artifact", "toolchain add"))

    refused(http.get("/v1/fleet", params={"model": "unheard-of"}), "not_found")
    body = {"id": ONE, "model": "seen:prod", "origin": "cpu"}
    refused(http.post("/v1/reports", json=body | {"problem": "/home/ann"}), "invalid_request", "problem")
    refused(http.post("/v1/reports", json=body | {"options": {"cpu": "x" * 40_000}}), "too_large")
    for odd in (float("nan"), "\ud800"):
        refused(http.post("/v1/reports", content=json.dumps(body | {"options": {"cpu": odd}})), "invalid_request")
    refused(http.post("/v1/reports", json=body, headers=bearer("wrong")), "unauthorized")
    other = store.token("admin", "--namespace", "other")
    assert ok(http.get("/v1/fleet", headers=bearer(other)))["rows"] == []


def test_an_alias_does_not_move_to_what_its_machines_cannot_get(store):
    http, (result, machine) = store.http, released(store, "move")
    report(http, store.admin, ONE, "move:prod", machine, result, options={"dims": {"batch": 7}})  # it can compile
    report(http, store.device, TWO, "move:prod", machine, result)
    report(http, store.device, THREE, "move:prod", machine | {"devices": []}, origin="cpu", problem="no_fit")

    problem = refused(push(http, "move:2", models.dense(), aliases=["prod"]), "not_built", "move:2 is stored")
    assert [(each["machines"], each["hardware"]) for each in problem["gaps"]] == [(1, "OpenVINO CPU avx2")]
    assert (
        "1 with OpenVINO CPU avx2" in store.run("model", "alias", "move:prod", "2", "--percent", "5", status=1).stderr
    )
    assert ok(http.get("/v1/models/move:prod"))["version"] == "1"
    again = {"model": ok(http.get("/v1/models/move:1"))["source"]["model"], "verify": "load", "device_source": True}
    refused(http.put("/v1/models/move:1", json=again | {"dims": {"batch": 4}}), "version_exists", "same options")
    ok(http.put("/v1/models/move:1", json=again))
    store.run("model", "alias", "move:prod", "2", "--force")
    assert [(each["version"], each["state"]) for each in fleet_of(store, "move")["gaps"]].count(
        ("move:2", "not_built")
    ) == 2
    store.run("model", "alias", "move:prod", "1")

    said = store.run("model", "build", "move:2", status=1)
    assert (said.stdout.count(f"built: {AVX2}"), "1 of 3 kinds" in said.stderr) == (2, True)
    store.run("model", "alias", "move:prod", "2")
    http.delete("/v1/models/move:prod")
    moves = json.loads(store.run("model", "history", "move:prod", "--json").stdout)["moves"]
    steps = [(each["previous"], each["version"], each["forced"]) for each in reversed(moves)]
    assert steps == [(None, "1", False), ("1", "2", True), ("2", "1", False), ("1", "2", False), ("2", None, False)]
    assert {each["by"]["token"] for each in moves} == {store.admin.split("_")[1]}


def test_a_model_can_be_built_for_its_fleet_by_itself(store):
    http, (result, machine) = store.http, released(store, "auto")
    report(http, store.device, ONE, "auto:prod", machine, result)
    store.run("model", "set", "auto", "--build-for-fleet")
    ok(push(http, "auto:2", models.dense()))
    eventually(lambda: http.put("/v1/aliases/auto:prod", json={"version": "2"}).is_success, "it is built")
    report(http, store.device, TWO, "auto:prod", machine, origin="none", options={"dims": {"batch": 3}})
    eventually(lambda: not fleet_of(store, "auto")["gaps"], "the new kind is built for")


def test_a_rollout_moves_a_share_and_goes_back_when_it_fails(store):
    http, (old, machine) = store.http, released(store, "roll")
    ok(push(http, "roll:2", models.dense()))
    new = build(http, "roll:2")
    refused(http.put("/v1/aliases/roll:beta", json={"version": "2", "percent": 5}), "invalid_request", "percentage")
    assert "30% of prod" in store.run("model", "alias", "roll:prod", "2", "--percent", "30").stdout
    moved, stays = list(islice(ids("roll", "2", 30, moved=True), 6)), next(ids("roll", "2", 30, moved=False))

    def gets(machine_id):
        headers = bearer(store.device, machine_id)
        answer = ok(http.post("/v1/resolve", json={"model": "roll:prod", "machine": machine}, headers=headers))
        assert answer["version"] == "roll:" + ok(http.get("/v1/models/roll:prod", headers=headers))["version"]
        assert http.get(answer["files"][0]["url"], headers=headers).is_success
        return answer["key"]

    assert [gets(each) for each in (moved[0], stays, None, moved[1])] == [
        new["key"],
        old["key"],
        old["key"],
        new["key"],
    ]
    refused(http.delete("/v1/models/roll:2"), "pinned", "prod")
    for each in moved[:2] * 2:
        report(http, store.device, each, "roll:prod", machine, **failure_of(new))
    report(http, store.device, stays, "roll:prod", machine, old)
    for each in moved[2:4]:
        report(http, store.device, each, "roll:prod", machine, new)
    (rollout,) = fleet_of(store, "roll")["rollouts"]
    assert (rollout["percent"], rollout["machines"], rollout["failures"]) == (30, 4, 2)

    report(http, store.device, moved[4], "roll:prod", machine, new)
    assert (fleet_of(store, "roll")["rollouts"], gets(moved[0])) == ([], old["key"])
    last = ok(http.get("/v1/aliases/roll:prod"))["moves"][0]
    assert (last["previous"], last["version"], last["by"]) == ("2", "1", None)
    assert "failed on 2 of the 5" in last["reason"]
    eventually(lambda: len(store.events("roll")) == 2, "the callbacks come")
    assert [each["type"] for each in store.events("roll")] == ["device.failed", "rollout.halted"]
    manifest = ok(http.get(new["manifest"]))
    assert (manifest["disproved"], manifest["self_tests_failed"]) == (False, 2)

    # The failures of an earlier rollout do not count against the next.
    ok(http.put("/v1/aliases/roll:prod", json={"version": "2", "percent": 30, "min_machines": 50}))
    report(http, store.device, moved[5], "roll:prod", machine, new)
    store.run("model", "alias", "roll:prod", "2", "--percent", "40")
    (rollout,) = fleet_of(store, "roll")["rollouts"]
    assert (rollout["machines"], rollout["percent"], rollout["min_machines"]) == (1, 40, 50)
    ok(http.put("/v1/aliases/roll:prod", json={"version": "2"}))
    assert gets(None) == new["key"]


def test_reports_expire(on_sqlite):
    store = on_sqlite
    result, machine = released(store, "old")
    for each in (ONE, TWO, THREE):
        report(store.http, store.device, each, "old:prod", machine, result)
    with cache_in(store.server.data) as cache:
        for before, most, left in ((0, 2, 2), (cache.store.database.now(), 9, 0)):
            with cache.store.database.write() as connection:
                machines.expire(connection, before, most)
            assert (fleet_of(store, "old")["machines"], len(cache.machines.kinds("old"))) == (left, min(left, 1))
