"""Qualcomm's NPUs: cross-compiled, and run in the vendor's emulator."""

import json
import re

import pytest

from support import models, stock
from support.servers import AVX2, epcache, epcache_json, ok, refused, sha256

pytest.importorskip("onnxruntime_qnn", reason="needs the qnn extra")

V73 = "qnn-htp-v73"


def assert_runs_on_qnn(source, feed, answer, *results):
    stock.assert_runs_like(
        source, feed, *results, provider=stock.QNN, options=answer["provider_options"], tolerance=0.05
    )


def test_several_partitions_load_in_both_forms(server, tmp_path):
    source = models.with_cpu_only_operator(batch=2)
    answer, embedded = server.compile(source, target=V73), server.compile(source, target=V73, embed=True)
    report = answer["report"]
    assert (report["partitions"], report["nodes_on_cpu"]) == (2, 1)
    assert (report["proof"]["verified"], report["proof"]["by"]) == ("outputs", "emulator")
    assert "/" not in json.dumps(answer["provider_options"])
    results = server.save(answer, tmp_path / "separate"), server.save(embedded, tmp_path / "embedded")
    assert_runs_on_qnn(source, models.feed(), answer, *results)


@pytest.mark.parametrize(("target", "arch"), [("qnn-htp-v69", 69), ("qnn-htp-v85", 85), ("qnn-soc-57", 75)])
def test_a_blob_is_for_the_generation_that_was_asked_for(server, target, arch):
    graph, data = models.split(models.dense(batch=1))
    answer = server.compile(models.tar({"m.onnx": graph, "weights.bin": data}), target=target, verify="load")
    assert answer["target"] == target
    assert re.search(rb";arch=(\d+)", server.http.get(answer["files"][1]["url"]).content)[1] == b"%d" % arch


def test_what_qnn_cannot_do_is_refused(server):
    refused(server.post(models.dense(batch=None), target=V73), "dynamic_shape", "'x'", "shape")
    refused(server.post(models.dense(), target=V73), "dynamic_shape", "'x'", "batch")
    refused(server.post(models.dense(batch=1), target="qnn-soc-9999"), "nothing_compiled")
    refused(server.post(b"", target=V73, memory_budget="1GiB"), "cannot_partition", V73)
    refused(server.post(b"", target=V73, option="backend_path=own.so"), "option_not_allowed", "vtcm_mb")
    refused(server.post(b"", target=V73, option="vtcm_mb=../x"), "option_not_allowed")
    order = {"builds": [{"model": sha256(b""), "target": AVX2}], "share_weights": True}
    refused(server.http.post("/v1/matrix", json=order), "cannot_share")


def test_a_group_shares_one_blob(server, tmp_path):
    source = models.dense(2, width=512)
    data = source.SerializeToString()
    ok(server.http.put(f"/v1/uploads/{sha256(data)}", content=data), 201)

    def group(**more):
        builds = [{"model": sha256(data), "target": V73, "dims": {"batch": n}, **more} for n in (2, 64)]
        return ok(server.http.post("/v1/matrix", json={"builds": builds, "share_weights": True}))["results"]

    answers, embedded = group(), group(embed=True)
    alone = server.compile(source, target=V73, dim="batch=2", verify="load")

    assert answers[0]["files"][1]["sha256"] == answers[1]["files"][1]["sha256"]
    assert answers[0]["files"][1]["size"] < 1.3 * alone["files"][1]["size"]
    assert len({answer["key"] for answer in [*answers, alone]}) == 3
    assert [answer["cache"] for answer in answers + embedded] == ["miss", "miss", "hit", "hit"]
    blob = server.http.get(answers[0]["files"][1]["url"]).content
    for answer, one_file in zip(answers, embedded, strict=True):
        assert (answer["report"]["proof"]["verified"], answer["report"]["proof"]["by"]) == ("none", None)
        assert blob in server.http.get(one_file["files"][0]["url"]).content
    assert server.manifest(answers[0])["group"] == [answers[1]["key"]]
    # The reason for not proving them. Once this fails, the emulator can load groups, and epcache should use it.
    case = stock.Case(server.save(answers[0], tmp_path / "result"), models.feed(2, 512))
    assert isinstance(stock.attempt([case], stock.QNN, answers[0]["provider_options"]), str)


DECLARED = """
[targets.board]
provider = "QNNExecutionProvider"
package = "onnxruntime_qnn"
options = { backend_path = "libQnnHtp.so", soc_model = 43, htp_arch = 73 }
allowed_options = ["vtcm_mb"]
precision = "f16"
static_shapes = true
runs_on = "emulator"

[targets.far-away]
provider = "QNNExecutionProvider"
package = "onnxruntime_qnn"
options = { backend_path = "libQnnHtp.so", soc_model = 43, htp_arch = 73 }
runs_on = "nothing"

[targets.absent]
provider = "NvTensorRTRTXExecutionProvider"
library = "no-such-library.so"
"""


def test_a_provider_declared_in_the_configuration(start_server, tmp_path):
    server = start_server(config=str(models.saved(DECLARED.encode(), tmp_path / "epcache.toml")))
    source = models.dense(batch=2)
    answer = server.compile(source, target="board", option="vtcm_mb=4")
    assert (answer["report"]["proof"]["verified"], answer["report"]["proof"]["by"]) == ("outputs", "emulator")
    assert answer["provider_options"]["vtcm_mb"] == "4"
    assert_runs_on_qnn(source, models.feed(), answer, server.save(answer, tmp_path / "result"))
    for value in ("/lib/own", "own.so", "..\\own"):
        refused(server.post(source, target="board", option=f"vtcm_mb={value}"), "option_not_allowed")

    unproven = server.compile(source, target="far-away")["report"]["proof"]
    assert (unproven["verified"], unproven["by"]) == ("none", None)
    assert "no device" in unproven["reason"]
    assert "no-such-library.so" in epcache_json("targets", "--server", server.url)["unavailable"]["absent"]
    several = models.saved(models.with_cpu_only_operator(batch=2), tmp_path / "several.onnx")
    failure = epcache("compile", several, "--target", "board", "--embed", "--server", server.url, status=1)
    assert "cannot_embed" in failure.stderr


def test_a_missing_system_library_is_named(tmp_path):
    models.saved(b"", tmp_path / "lib" / "libatomic.so.1")
    found = epcache_json("targets", "--data-dir", tmp_path / "data", LD_LIBRARY_PATH=str(tmp_path / "lib"))
    assert "libatomic1" in found["unavailable"][V73]
    assert AVX2 in [each["name"] for each in found["targets"]]
