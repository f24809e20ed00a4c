"""What a build finds against a vendor is kept, unless only samples that are out of all scale show it."""

import io

import numpy as np
import pytest
from onnx import TensorProto

from epcache.app.local_client import SidecarCache
from epcache.config.settings import load_settings
from epcache_client import Problem
from epcache_client.protocol.models import ResolveRequest
from support import models
from support.disproofs import check_copy
from support.models import WIDTH, node, value, weight
from support.servers import AVX2, ok, refused, sha256

QNN = "qnn-htp-v73"


def with_samples(source, x):
    samples = io.BytesIO()
    np.savez(samples, x=x)
    return {"model": ("m.onnx", source.SerializeToString()), "samples": ("s.npz", samples.getvalue())}


def known_against(server, source):
    build = {"model": sha256(source.SerializeToString()), "target": AVX2, "options": {"no_such": "1"}}
    return refused(server.http.post("/v1/builds", json=build), "option_not_allowed").get("faults", [])


def test_a_wrong_node_and_a_vendors_rule_outlive_the_builds_that_they_refused(server):
    a, b, y = (value(name, [4], TensorProto.INT64) for name in ("a", "b", "y"))
    source = models.model([node("Add", ["a", "b"], ["y"], name="later")], [], [a, b], [y])
    (wrong,) = refused(server.post(source, target=QNN), "nothing_compiled")["faults"]
    assert (wrong["provider"], "its output is wrong" in wrong["detail"]) == ("QNNExecutionProvider", True)
    folder = models.tar({"m.onnx": source.SerializeToString()})
    job = ok(server.http.post("/v1/bundles", content=folder, params={"target": AVX2, "wait": False}), 202)
    server.finished(job)
    rule, _ = faults = refused(server.http.get(job["bundle"]), "bundle_failed")["faults"]
    assert (rule["provider"], "narrows 64-bit" in rule["detail"]) == ("OpenVINOExecutionProvider", True)
    assert known_against(server, source) == faults == [rule, wrong]

    sidecar = SidecarCache(load_settings(None, data_dir=server.data))
    with sidecar.connect(False) as backend, pytest.raises(Problem) as raised:
        backend.request(ResolveRequest(model=sha256(source.SerializeToString()), target="no-such"), {})
    sidecar.close()
    assert raised.value.extra["faults"] == faults


def test_samples_that_are_out_of_scale_cost_nobody_else_their_artifact(server):
    nodes = [node("Mul", ["x", "x"], ["square"]), node("MatMul", ["square", "w"], ["y"])]
    source = models.model(nodes, [weight("w")], [value("x", (1, WIDTH))], [value("y", (1, WIDTH))])
    unit = np.random.default_rng(0).standard_normal((1, WIDTH))
    release = server.compile(source, target=QNN)

    def send(scale, **query):
        return server.post(None, files=with_samples(source, unit * scale), target=QNN, **query)

    refused(send(1e5), "invalid_samples", "beyond the range of float16", "(range)")
    refused(send(1e300), "invalid_samples", "cannot hold")
    # Every node overflows, so there is no repair.
    refused(send(1e3), "nothing_compiled", "overflow float16", "only this request")
    server.http.put(f"{release['manifest']}/pin")
    refused(send(1e3), "invalid_samples", "pinned")
    again = server.compile(source, target=QNN)
    assert (again["cache"], again["files"], check_copy(server, release).status_code) == ("hit", release["files"], 204)
    assert known_against(server, source) == ok(server.http.get(f"{release['manifest']}/disproofs"))["disproofs"] == []


def test_samples_that_overflow_inside_a_model_disprove_it_once_it_is_repaired(server):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Mul", ["h", "h"], ["y"], name="square")]
    source = models.model(nodes, [weight("w")], [value("x", (1, WIDTH))], [value("y", (1, WIDTH))])
    first, large = server.compile(source, target=QNN), np.random.default_rng(0).standard_normal((1, WIDTH)) * 1e3
    repaired = server.compile(None, files=with_samples(source, large), target=QNN)
    assert [each["node"] for each in repaired["report"]["repairs"]] == ["square"]
    assert [check_copy(server, each).status_code for each in (first, repaired)] == [410, 204]

    ok(server.http.post(f"{first['manifest']}/reinstate"))
    assert (check_copy(server, first).status_code, known_against(server, source)) == (204, [])
    assert server.compile(source, target=QNN, force=True)["report"]["repairs"] == []
