"""Which copies a disproof reaches, what a refusal says of it, and how an administrator undoes it."""

import io

import numpy as np
import pytest

from epcache.store.index.disproof_record import NodeFault
from epcache_client import Client, Problem
from epcache_client.protocol.models import ResolveRequest
from epcache_client.protocol.reports import Repair
from support import models
from support.disproofs import DETAIL, cache_in, check_copy, disproof_of, disprove
from support.servers import AVX2, epcache, epcache_json, ok, refused, sha256

PROVIDER = "OpenVINOExecutionProvider"
FIRST, SECOND = (Repair(node=name, output=name, operator="Tanh", error="NaN", action="kept_on_cpu") for name in "ab")


@pytest.fixture(scope="module")
def template(server):
    with cache_in(server.data) as cache:
        return cache.manifest(server.compile(models.dense(), verify="load")["key"])


class Key:
    """One key of an empty store, whose builds are only manifests."""

    def __init__(self, cache, template):
        self.cache, self.template, self.key = cache, template, template.key

    def publish(self, name, *repairs):
        """Returns the digests of the separate form. That of the embedded form is `name`'s own."""
        manifest = self.template.model_copy(deep=True)
        manifest.report.repairs, manifest.embedded.sha256 = list(repairs), sha256(name.encode())
        for file in manifest.files:
            file.sha256 = sha256(f"{name} {file.name}".encode())
        self.cache.artifacts.publish([manifest], {self.key: None})
        self.cache.disproofs.save_repairs(self.key, list(repairs), [])
        return [file.sha256 for file in manifest.files]

    def disprove(self, files, detail=DETAIL, repairs=None):
        self.cache.disproofs.disprove(self.key, disproof_of(files, detail), {}, repairs)

    def wrong(self, *copies):
        return [bool(self.cache.disproofs.of_copy(self.key, each)) for each in copies]


@pytest.fixture
def key(template, tmp_path):
    with cache_in(tmp_path / "data") as cache:
        yield Key(cache, template)


def test_a_disproof_reaches_every_build_that_was_made_in_the_same_way(key):
    before_force, forced = key.publish("before"), key.publish("forced")
    key.disprove(forced)
    repaired = key.publish("repaired", FIRST)
    unrecorded = ["f" * 64]
    assert key.wrong(before_force, [sha256(b"before")], forced, unrecorded) == [True] * 4
    assert key.wrong(repaired, [sha256(b"repaired")]) == [False] * 2

    key.cache.bundles.delete_artifact(key.key)
    key.disprove(["e" * 64], repairs=[])
    assert key.wrong(repaired) == [False]
    key.disprove(["e" * 64], repairs=[FIRST])
    assert key.wrong(repaired) == [True]


def test_only_the_latest_builds_disproofs_are_undone_however_often_that_is_asked(key):
    key.disprove(first := key.publish("first"), "A true fault.")
    key.disprove(second := key.publish("second", FIRST), "A false alarm.")
    key.disprove(["e" * 64], "A try at its repair.")
    key.publish("third", FIRST, SECOND)
    for _ in range(2):
        history = key.cache.disproofs.reinstate(key.key, None)
        assert [each.detail for each in history.disproofs] == ["A true fault."]
        assert [len(each.disproofs) for each in history.reinstatements] == [2]
        assert (key.wrong(first, second), key.cache.disproofs.get(key.key).repairs) == ([True, False], [FIRST])
    assert key.cache.disproofs.reinstate(key.key, None, every=True).disproofs == []
    assert (key.wrong(first), key.cache.disproofs.get(key.key).repairs) == ([False], [])


def test_a_key_is_not_reinstated_while_it_is_built_or_if_it_was_never_disproved(key):
    with pytest.raises(Problem, match="Nothing has been disproved"):
        key.cache.disproofs.reinstate(key.key, None)
    key.disprove(key.publish("first"))
    with key.cache.store.locks.hold(f"key:default:{key.key}"), pytest.raises(Problem, match="being built"):
        key.cache.disproofs.reinstate(key.key, None)


def test_faults_are_a_few_for_each_vendor_and_only_of_that_source_and_namespace(key):
    faults, (model, weights, others) = key.cache.faults, (letter * 64 for letter in "abc")
    faults.link(key.key, PROVIDER, [model, weights])
    faults.link("d" * 64, "QNNExecutionProvider", [model, weights])
    assert faults.of([model, weights]) == []
    key.cache.disproofs.note_faults("d" * 64, [NodeFault(detail=f"{n}.", token="agent") for n in range(9)])
    key.disprove(key.publish("first"))
    assert [each["detail"] for each in faults.of([model, weights, others])] == [DETAIL, "0.", "1.", "2."]
    assert faults.of([model, others]) == []
    assert type(faults)(key.cache.store.database, "other").of([model, weights]) == []

    key.cache.disproofs.reinstate(key.key, None)
    assert {each["provider"] for each in faults.of([model, weights])} == {"QNNExecutionProvider"}
    key.cache.disproofs.forget_findings_of("d" * 64, "agent")
    assert faults.of([model, weights]) == []


def test_every_refusal_tells_of_a_disproof_until_an_admin_undoes_it(start_server):
    server, source = start_server(repair_timeout=0.001), models.small_variances()
    digest, first = sha256(source.SerializeToString()), server.compile(source)
    ok(server.http.put("/v1/models/m:1", json={"model": digest}))
    tokens = {
        scope: epcache_json("token", "create", scope, "--scope", scope, "--data-dir", server.data)
        for scope in ("read", "compile", "admin")
    }

    def act_as(scope):
        server.http.headers["Authorization"] = f"Bearer {tokens[scope]['token']}"

    def refusals():
        build = {"model": digest, "target": AVX2, "dims": {"batch": 3}}
        machine = {"onnxruntime": "1.0.0", "providers": {}}
        requests = [
            ("builds", build, "forbidden"),
            ("builds", build | {"options": {"no_such": "1"}}, "option_not_allowed"),
            ("builds", build | {"of_a_later_release": 1}, "invalid_request"),
            ("matrix", {"builds": [build]}, "forbidden"),
            ("bundles", {"folder": {"a/m.onnx": digest}, "target": AVX2}, "forbidden"),
            ("resolve", build | {"model": "m:1"}, "forbidden"),
            ("resolve", {"model": digest, "machine": machine}, "no_fit"),
        ]
        found = [refused(server.http.post(f"/v1/{route}", json=body), code) for route, body, code in requests]
        return [each.get("faults") for each in found]

    act_as("compile")
    samples = io.BytesIO()
    np.savez(samples, **models.FAR_BELOW_ZERO)
    files = {"model": ("m.onnx", source.SerializeToString()), "samples": ("s.npz", samples.getvalue())}
    job = server.submit(None, files=files)
    problem = server.finished(job)["problem"]
    said = [word in problem["detail"] for word in ("NaN", "repair_timeout", "(cpu)", "tolerance", "verify")]
    assert (problem["code"], said) == ("output_mismatch", [True, True, True, False, False])
    refused(server.http.get(first["files"][0]["url"]), "disproved", status=410)
    (fault,) = faults = problem["faults"]
    assert (fault["provider"], "NaN" in fault["detail"]) == (PROVIDER, True)
    refused(server.http.post(f"{first['manifest']}/reinstate"), "forbidden")
    act_as("read")
    assert refusals() == [faults] * 7
    with Client(server.url, token=tokens["read"]["token"]) as client, pytest.raises(Problem) as raised:
        client.resolve(ResolveRequest(model="m", target=AVX2))
    assert raised.value.extra["faults"] == faults

    admin = {"server": server.url, "token": tokens["admin"]["token"]}
    history = epcache_json("artifact", "reinstate", first["key"], **admin)
    (undoing,) = history["reinstatements"]
    assert undoing["by"] == {"kind": "token", "name": "admin", "token": tokens["admin"]["id"]}
    assert ([each["by"]["name"] for each in undoing["disproofs"]], history["disproofs"]) == (["compile"], [])
    assert (refusals(), check_copy(server, first).status_code) == ([None] * 7, 204)
    assert "faults" not in server.finished(job)["problem"]
    again = ok(server.http.post("/v1/builds", json={"model": digest, "target": AVX2}))
    assert (again["cache"], again["files"]) == ("hit", first["files"])
    assert again["report"]["proof"] == first["report"]["proof"]
    assert server.manifest(first)["reinstatements"] == [undoing]

    # With no server, and after the artifact is gone.
    disprove(server.data, first)
    epcache("artifact", "delete", first["key"], **admin)
    assert refusals() == [[{"provider": PROVIDER, "detail": DETAIL}]] * 7
    lines = epcache("artifact", "reinstate", first["key"], "--data-dir", server.data).stdout.splitlines()
    assert ("reinstated" in lines[-1], "the user" in lines[-1], len(lines)) == (True, True, 5)
    assert (refusals(), check_copy(server, first).status_code) == ([None] * 7, 204)
