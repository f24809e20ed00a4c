"""The grid says what a device would get."""

import secrets

from epcache_client import Client
from support import models
from support.disproofs import cache_in, disprove
from support.fleets import push
from support.servers import AVX2, ok

QNN = "qnn-htp-v73"


def cells(server, *references, target=AVX2):
    grid = ok(server.http.post("/v1/grid", json={"models": references, "targets": [target]}))
    return [grid["cells"][each][target] for each in references]


def resolve(server, reference, target=AVX2):
    return server.http.post("/v1/resolve", json={"model": reference, "target": target})


def test_a_build_of_the_same_file_with_other_options_fills_no_cell(server):
    name, source = secrets.token_hex(4), models.dense()
    ok(push(server.http, f"{name}:1", source, cpu=["Tanh"]))
    server.compile(source, verify="load")
    assert cells(server, f"{name}:1")[0]["state"] == "not_built"
    built = ok(resolve(server, f"{name}:1"))
    with cache_in(server.data) as cache, cache.store.database.write() as connection:
        connection.exec_driver_sql("UPDATE artifacts SET used_at = 1 WHERE key = ?", (built["key"],))
    (cell,) = cells(server, f"{name}:1")
    assert (cell["state"], cell["key"], cell["verified"]) == (
        "built",
        built["key"],
        built["report"]["proof"]["verified"],
    )
    (listed,) = ok(server.http.get("/v1/artifacts", params={"search": built["key"]}))["artifacts"]
    assert listed["used_at"].startswith("1970")  # looking at it was no use
    other = server.compile(source, verify="load", cpu="Tanh", dim="batch=8")
    ok(server.http.put(f"/v1/aliases/{name}:prod", json={"version": "1"}))
    ok(resolve(server, f"{name}:prod"))
    grid = ok(server.http.post("/v1/grid", json={"models": [f"{name}:1"], "dims": {"batch": 8}}))
    assert grid["cells"][f"{name}:1"][AVX2]["key"] == other["key"]
    with cache_in(server.data) as cache:
        assert [cache.releases.serves(each["key"]) for each in (built, other)] == [True, False]
    disprove(server.data, built)
    assert cells(server, f"{name}:1")[0]["state"] == "not_built"
    assert cells(server, f"{name}:1", target="nothing")[0]["code"] == "unknown_target"


def test_two_versions_of_one_file_each_have_their_own_state(server):
    name, source = secrets.token_hex(4), models.dense()
    ok(push(server.http, f"{name}:1", source, dims={"batch": 1}))
    ok(push(server.http, f"{name}:2", source, dims={}))
    assert [resolve(server, f"{name}:{version}", QNN).status_code for version in (1, 2)] == [200, 422]
    fixed, free = cells(server, f"{name}:1", f"{name}:2", target=QNN)
    assert (fixed["state"], fixed["emulated"]) == ("built", True)
    assert (free["state"], free["code"], free["key"]) == ("failed", "dynamic_shape", None)
    assert ok(server.http.post("/v1/grid", json={"models": [f"{name}:2"]}))["targets"] == [QNN]


def test_a_folder_that_is_partly_built_names_the_model_that_failed(server, tmp_path):
    name = secrets.token_hex(4)
    models.saved(models.dense(), tmp_path / "good.onnx")
    models.saved(models.model([models.node("Unknown", ["x"], ["y"])]), tmp_path / "bad.onnx")
    with Client(server.url) as client:
        client.push(tmp_path, f"{name}:1", verify="load", keep_failed=True)
        client.push(tmp_path, f"{name}:2", verify="load")
    built = ok(resolve(server, f"{name}:1"))
    assert resolve(server, f"{name}:2").json()["code"] == "bundle_failed"
    kept, refused = cells(server, f"{name}:1", f"{name}:2")
    assert (kept["kind"], kept["key"], kept["failed"]) == ("bundle", built["key"], ["bad.onnx"])
    assert refused["state"] == "failed"
    assert "bad.onnx" in refused["detail"]

    disprove(server.data, built["models"]["good.onnx"])
    query = {"search": name, "sort": "used"}
    (listed,) = ok(server.http.get("/v1/bundles", params=query))["bundles"]
    assert (listed["failed"], listed["disproved"]) == (["bad.onnx"], True)
    assert ok(server.http.get("/v1/bundles", params=query | {"cursor": listed["cursor"]}))["bundles"] == []
    assert ok(server.http.get("/v1/bundles", params=query | {"after": listed["key"]}))["bundles"] == []
    assert server.http.get("/v1/bundles", params=query | {"after": "0" * 64}).json()["code"] == "not_found"
