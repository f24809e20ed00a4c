"""Machines that exist only as reports, and ids on a chosen side of a rollout."""

import itertools

from epcache.domain.rollouts import is_moved

from .servers import AVX2, ok, sha256


def ids(name, candidate, percent, *, moved):
    every = (f"{number:032x}" for number in itertools.count())
    return (each for each in every if is_moved(each, name, candidate, percent) == moved)


def bearer(token, machine_id=None):
    return {"Authorization": f"Bearer {token}"} | ({"Epcache-Machine": machine_id} if machine_id else {})


def push(http, reference, source, **fields):
    data = source.SerializeToString()
    ok(http.put(f"/v1/uploads/{sha256(data)}", content=data), 201)
    return http.put(f"/v1/models/{reference}", json={"model": sha256(data), "verify": "load", **fields})


def build(http, reference):
    return ok(http.post("/v1/resolve", json={"model": reference, "target": AVX2}))


def laptop(http, result, **changes):
    """The description of a machine that `result` fits."""
    built = ok(http.get(result["manifest"]))["fingerprint"]
    device = {"provider": built["provider"], "device": "cpu", "isa": "avx2"}
    return {
        "onnxruntime": built["onnxruntime"],
        "providers": {built["provider"]: built["plugin"]},
        "devices": [device],
    } | changes


def report(http, token, machine_id, model, machine, result=None, **fields):
    runs = {name: result[name] for name in ("version", "key", "target")} if result else {}
    body = {"id": machine_id, "model": model, "origin": "cache", "machine": machine, **runs, **fields}
    response = http.post("/v1/reports", json=body, headers=bearer(token))
    assert response.status_code == 204, response.text


def failure_of(result):
    return {"origin": "cpu", "version": result["version"], "problem": "output_mismatch", "self_test": "failed"} | {
        "failed_version": result["version"],
        "failed_key": result["key"],
    }
