"""What a `device` token can have, and what machines' requests count as."""

import re

import pytest

from epcache.store.retention.eviction import evict
from support import models
from support.disproofs import cache_in, disprove
from support.fleets import bearer, build, laptop, push
from support.servers import AVX2, ok, refused, sha256


@pytest.fixture
def store(on_sqlite):
    return on_sqlite


def addresses(result):
    return [*(each["url"] for each in result["files"]), result["tar"]]


def chunks_of(file):
    return {"url": f"/v1/chunks/{file['sha256']}/ranges", "params": {"url": file["url"]}, "json": {"ranges": [[0, 1]]}}


def test_a_device_gets_only_what_an_alias_points_to(store):
    http, device = store.http, {"headers": bearer(store.device)}
    released, secret = (
        ok(push(http, f"gate:{n}", models.dense(), aliases=tags)) for n, tags in ((1, ["prod"]), (2, []))
    )
    one, two = build(http, "gate:1"), build(http, "gate:2")

    def resolve(model, **more):
        return http.post("/v1/resolve", json={"model": model, "target": AVX2, **more}, **device)

    assert ok(resolve("gate:prod"))["key"] == ok(resolve("gate:1"))["key"] == one["key"]
    assert [http.get(url, **device).status_code for url in addresses(one)] == [200] * 3
    assert http.post(**chunks_of(one["files"][1]), **device).status_code == 200
    for model in ("gate:2", "gate", "gate:latest", "gate:9", "nothing:prod", secret["source"]["model"]):
        refused(resolve(model), "forbidden", "an alias")
    refused(resolve("gate:prod", dims={"batch": 3}), "not_built", "gate:1 is not built for this machine")
    refused(resolve("gate:prod", force=True), "not_built")
    for url in (*addresses(two), secret["files"][0]["url"], f"{one['manifest']}/quantised/m.onnx", "/v1/models/gate:2"):
        refused(http.get(url, **device), "forbidden")
    for file in (two["files"][1], secret["files"][0], released["files"][0]):
        refused(http.post(**chunks_of(file), **device), "forbidden")

    assert ok(http.get("/v1/models/gate:prod", **device))["files"] == []
    refused(http.get(released["files"][0]["url"], **device), "forbidden", "--device-source")
    ok(
        http.put(
            "/v1/models/gate:1", json={"model": released["source"]["model"], "verify": "load", "device_source": True}
        )
    )
    (source,) = ok(http.get("/v1/models/gate:prod", **device))["files"]
    assert sha256(http.get(source["url"], **device).content) == source["sha256"]

    ok(http.put("/v1/aliases/gate:prod", json={"version": "2"}))
    assert ok(resolve("gate:prod"))["key"] == two["key"]
    for url in (*addresses(one), source["url"]):
        refused(http.get(url, **device), "forbidden")


def test_a_device_learns_the_faults_of_a_released_version_only(store):
    ok(push(store.http, "flaw:1", models.dense()))
    disprove(store.server.data, build(store.http, "flaw:1"))

    def faults(**more):
        body = {"model": "flaw:1", "target": AVX2, **more}
        return len(store.http.post("/v1/resolve", json=body, headers=bearer(store.device)).json().get("faults", []))

    assert (faults(), faults(unknown=1)) == (0, 0)
    ok(store.http.put("/v1/aliases/flaw:prod", json={"version": "1"}))
    assert (faults(), faults(unknown=1)) == (1, 1)


def test_every_other_route_is_closed_to_a_device(store):
    public = {"/healthz", "/readyz", "/v1/hooks/{hook}", "/v1/resolve", "/v1/reports", "/v1/artifacts/{key}/copy"}
    public.add("/v1/catalogs/windows-ml")  # which lists only what the device may have
    statuses = {}
    for path, methods in ok(store.http.get("/openapi.json"))["paths"].items():
        url = re.sub(r"\{.*?\}", "a" * 64, path.replace("{form}", "separate").replace("{reference}", "m:1"))
        for method in methods if path not in public else ():
            asked = {"params": {"model": "m:1", "url": "/"}, "json": {"model": "m:1", "target": AVX2}}
            statuses[method, path] = store.http.request(method, url, headers=bearer(store.device), **asked).status_code
    assert len(statuses) > 50
    assert {route: status for route, status in statuses.items() if status != 403} == {}


def test_a_device_gets_a_released_bundle_and_eviction_spares_it(store):
    http, device = store.http, {"headers": bearer(store.device)}
    files = {"m.onnx": models.dense().SerializeToString(), "vocab.txt": b"a b"}
    for data in files.values():
        ok(http.put(f"/v1/uploads/{sha256(data)}", content=data), 201)
    folder = {"folder": {path: sha256(data) for path, data in files.items()}, "verify": "load"}
    ok(http.put("/v1/models/kit:1", json=folder))
    bundle = build(http, "kit:1")
    assert {http.get(url, **device).status_code for url in addresses(bundle)} == {403}
    ok(http.put("/v1/aliases/kit:prod", json={"version": "1"}))
    assert {http.get(url, **device).status_code for url in addresses(bundle)} == {200}

    for number, tags in ((1, ["prod"]), (2, [])):
        ok(push(http, f"kept:{number}", models.dense(), aliases=tags))
    served, idle = build(http, "kept:1"), build(http, "kept:2")
    with cache_in(store.server.data) as cache:
        settings = cache.settings.model_copy(update={"max_store_size": 1})
        evicted = {each.key for each in evict(cache.store, settings, float("inf"), dry_run=True)}
    assert idle["key"] in evicted
    assert evicted.isdisjoint([served["key"], bundle["key"], bundle["models"]["m.onnx"]["key"]])


def test_a_look_at_what_a_machine_has_is_no_hit_and_a_refusal_is_a_miss(store):
    http = store.http
    ok(push(http, "sum:1", models.dense(), aliases=["prod"]))
    result = build(http, "sum:1")
    machine = laptop(http, result)

    def added(token, headers=(), times=1, **more):
        before = ok(http.get("/v1/overview"))
        for _ in range(times):
            body = {"model": "sum:prod", "machine": machine, **more}
            http.post("/v1/resolve", json=body, headers=bearer(token) | dict(headers))
        after = ok(http.get("/v1/overview"))
        return [after[name] - before[name] for name in ("hits", "misses")], after["saved_seconds"] > before[
            "saved_seconds"
        ]

    assert added(store.device, {"Epcache-Cached": result["key"]}, times=2) == ([0, 0], False)
    assert added(store.device, {"Epcache-Cached": "0" * 64}, times=2) == ([2, 0], True)
    assert added(store.device, dims={"batch": 5}) == added(store.read, dims={"batch": 5}) == ([0, 1], False)
    assert added(store.device, machine=machine | {"devices": []}) == ([0, 1], False)


def test_machines_share_a_remembered_hit_only_if_the_same_fits_them(store):
    ok(push(store.http, "fit:1", models.dense(), aliases=["prod"]))
    machine = laptop(store.http, result := build(store.http, "fit:1"))

    def resolve(**changes):
        devices = [machine["devices"][0] | changes]
        body = {"model": "fit:prod", "machine": machine | {"devices": devices}}
        return store.http.post("/v1/resolve", json=body, headers=bearer(store.device))

    assert {ok(resolve(details={"DEVICE_LUID": str(n)}))["key"] for n in range(3)} == {result["key"]}
    refused(resolve(isa="sse4.2"), "no_fit")
    refused(
        store.http.post("/v1/resolve", json={"model": "fit:prod", "machine": machine, "target": 5}), "invalid_request"
    )
    refused(resolve(colour="red"), "invalid_request", "colour")
