"""The main job over HTTP."""

import io
import json
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from onnx import helper

from support import models, stock
from support.models import node, value, weight
from support.servers import AVX2, ok, refused, sha256


def test_curl_to_stock_runtime_in_both_forms(server, tmp_path):
    source = models.dense(2)
    path = models.saved(source, tmp_path / "source.onnx")
    curl = ["curl", "-sS", "--noproxy", "*", "--data-binary", f"@{path}", f"{server.url}/v1/compile?target={AVX2}"]
    first = json.loads(subprocess.run(curl, capture_output=True, check=True).stdout)
    embedded = server.compile(source, embed=True, name="名前 #1%")

    assert (first["cache"], first["target"], first["model"]) == ("miss", AVX2, "model_ctx.onnx")
    assert (first["report"]["partitions"], first["report"]["nodes_on_cpu"]) == (1, 0)
    assert (embedded["cache"], embedded["key"]) == ("hit", first["key"])
    assert [file["name"] for file in embedded["files"]] == ["名前 #1%.onnx"]
    results = server.save(first, tmp_path / "separate"), server.save(embedded, tmp_path / "embedded")
    seen = stock.assert_runs_like(source, models.feed(), *results, options=first["provider_options"])
    assert [facts["rating"] for facts in seen] == ["EP_SUPPORTED_OPTIMAL"] * 2


def test_the_default_target_is_answered_by_its_concrete_name(server, tmp_path):
    source = models.dense()
    answer = ok(server.http.post("/v1/compile", content=source.SerializeToString()))
    assert answer["target"] == ok(server.http.get("/v1/targets"))["aliases"]["openvino-cpu"] != "openvino-cpu"
    assert answer["report"]["proof"]["verified"] == "outputs"
    stock.assert_runs_like(source, models.feed(), server.save(answer, tmp_path / "result"), isa=None)


def test_names_order_and_metadata_are_kept(server, tmp_path):
    nodes = [node("MatMul", ["a", "w"], ["z out"]), node("Sub", ["z out", "b"], ["first"])]
    inputs, outputs = [value("b"), value("unused"), value("a")], [value("z out"), value("first")]
    source = models.model(nodes, [weight("w")], inputs, outputs)
    helper.set_model_props(source, {"labels": "猫,犬", "long": "x" * 10_000})
    feed = {name: models.array(3, models.WIDTH) for name in ("a", "b", "unused")}

    result = server.save(server.compile(source, dim="batch=3"), tmp_path / "result")

    (facts,) = stock.assert_runs_like(source, feed, result)
    assert (facts["inputs"], facts["outputs"]) == (["b", "unused", "a"], ["z out", "first"])
    assert (facts["metadata"]["labels"], facts["metadata"]["long"]) == ("猫,犬", "x" * 10_000)
    wrong_size = {name: np.concatenate([each, each]) for name, each in feed.items()}
    assert "invalid dimensions" in stock.attempt([stock.Case(result, wrong_size)])


def test_a_re_export_is_a_hit_and_other_weights_or_metadata_are_not(server):
    source = models.dense()
    first = server.compile(source)

    source.doc_string, source.producer_name = "exported again", "another exporter"
    source.graph.node[0].doc_string = 'File "train.py", line 7'
    source.graph.node[0].metadata_props.add(key="pkg.torch.onnx.stack_trace", value="forward()")
    graph, data = models.split(source)
    again = server.compile(models.tar({"m.onnx": graph, "weights.bin": data}))
    other_weights = server.compile(models.tar({"m.onnx": graph, "weights.bin": data[:-4] + bytes(4)}))
    helper.set_model_props(source, {"labels": "new"})
    other_metadata = server.compile(source)

    assert (again["cache"], again["key"]) == ("hit", first["key"])
    assert (other_weights["cache"], other_metadata["cache"]) == ("miss", "miss")
    assert len({first["key"], other_weights["key"], other_metadata["key"]}) == 3


def test_concurrent_requests_share_one_compile(server):
    source = models.dense()
    queries = [{}] * 5 + [{"name": "other"}]
    with ThreadPoolExecutor(len(queries)) as pool:
        answers = list(pool.map(lambda query: server.compile(source, **query), queries))
    assert sorted(answer["cache"] for answer in answers) == ["joined"] * 5 + ["miss"]
    assert len({answer["key"] for answer in answers}) == 1
    assert answers[-1]["model"] == "other.onnx"


def test_force_compiles_again(server):
    source = models.dense()
    before = server.manifest(server.compile(source, verify="load"))
    forced = server.compile(source, verify="load", force=True)
    assert (forced["cache"], forced["key"]) == ("miss", before["key"])
    assert server.manifest(forced)["created_at"] > before["created_at"]


def test_a_build_farm_uploads_only_what_is_missing(server):
    graph, data = models.split(models.dense(), "farm.bin")
    build = {"model": sha256(graph), "files": {"farm.bin": sha256(data)}, "target": AVX2}
    upload = f"/v1/uploads/{sha256(data)}"
    assert server.http.head(upload).status_code == 404
    assert ok(server.http.put(upload, content=data), 201) == {"sha256": sha256(data), "size": len(data)}
    assert server.http.head(upload).status_code == 200

    assert refused(server.http.post("/v1/builds", json=build), "missing_uploads")["missing"] == [sha256(graph)]
    ok(server.http.put(f"/v1/uploads/{sha256(graph)}", content=graph), 201)
    first = ok(server.http.post("/v1/builds", content=json.dumps(build)))

    for digest in (sha256(graph), sha256(data)):
        server.blob(digest).unlink()
    again = ok(server.http.post("/v1/builds", json=build, params={"wait": False}))
    assert (first["cache"], again["cache"], again["key"]) == ("miss", "hit", first["key"])


def test_one_request_can_answer_with_the_files(server):
    source = models.dense()
    response = server.post(source, headers={"Accept": "application/x-tar"}, verify="load")
    answer = server.compile(source, verify="load")
    with tarfile.open(fileobj=io.BytesIO(response.content)) as archive:
        found = {entry.name: sha256(archive.extractfile(entry).read()) for entry in archive}
    assert found == {file["name"]: file["sha256"] for file in answer["files"]}
    assert (response.headers["epcache-key"], response.headers["epcache-cache"]) == (answer["key"], "miss")
