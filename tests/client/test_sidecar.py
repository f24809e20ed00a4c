import contextlib
import json

from epcache_client import Client
from support import models, stock
from support.proxy import Proxy
from support.servers import AVX2, epcache, epcache_json, eventually, sha256
from support.sidecars import Sidecar, record


def test_it_follows_an_alias_and_outlasts_its_upstream(server, tmp_path):
    sources, shared = [models.dense(), models.dense()], tmp_path / "shared"
    paths = [models.saved(source, tmp_path / f"{n}.onnx") for n, source in enumerate(sources)]
    listed = tmp_path / "models.toml"
    listed.write_text("".join(f'[models.{n}]\nmodel = "side/{n}:prod"\ntarget = "{AVX2}"\n' for n in ("a", "b")))
    with Client(server.url) as client, contextlib.closing(Proxy(server.url)) as proxy:
        arguments = ("--models", listed, "-o", shared, "--server", proxy.url)
        client.push(paths[0], "side/a:1", aliases=["prod"], verify="load")
        with Sidecar(tmp_path / "sidecar", *arguments, retry_timeout=0) as sidecar:
            eventually((shared / "a").exists, "the first is in place")
            assert not (sidecar.is_ready() or (shared / ".ready").exists())
            client.push(paths[0], "side/b:1", aliases=["prod"], verify="load")
            eventually(lambda: sidecar.is_ready() and (shared / ".ready").exists(), "both are")
            first, old_blob = (shared / "a").resolve(), record(shared / "a")["files"][1]["name"]

            client.push(models.saved(b"\x08\x01no model", tmp_path / "bad.onnx"), "side/a:2", aliases=["prod"])
            sidecar.wait_for_log("What is in place stays.*invalid_model")
            client.push(paths[1], "side/a:3", aliases=["prod"], verify="load")

            def switched():
                placed = record(folder := (shared / "a").resolve())
                assert all(sha256((folder / f["name"]).read_bytes()) == f["sha256"] for f in placed["files"])
                assert sidecar.is_ready()
                return placed["version"] == "side/a:3"

            eventually(switched, "it follows the alias")
            assert (shared / "a" / old_blob).exists()
            blob = shared / "a" / record(shared / "a")["files"][1]["name"]
            content = blob.read_bytes()
            with proxy.outage():
                sidecar.wait_for_log("What is in place stays.*unavailable")
                assert sidecar.is_ready()
                assert epcache_json("sidecar", "--once", *arguments, retry_timeout=0)["ready"]
                blob.write_bytes(content[::-1])
                eventually(lambda: not sidecar.is_ready(), "it sees the damage")
            eventually(sidecar.is_ready, "it mends it")
        assert sidecar.process.returncode == 0
    seen = stock.run([stock.Case(folder / "model.onnx", models.feed()) for folder in (first, shared / "a")])
    for source, facts in zip(sources, seen, strict=True):
        stock.assert_close(facts["values"], stock.reference(source, models.feed()))
    assert record(shared / "a")["provider_options"] == stock.F32

    # Earlier releases recorded another digest. Their folder serves during an outage, and is renewed after it.
    earlier = {name: value for name, value in record(shared / "a").items() if name != "asked"} | {"request": "0" * 64}
    (shared / "a" / "epcache.json").write_text(json.dumps(earlier))
    once = ("sidecar", "--once", *arguments[:-1])
    assert epcache_json(*once, proxy.url, retry_timeout=0)["models"]["a"]["placed"]["asked"] is None
    renewed = epcache_json(*once, server.url)["models"]["a"]["placed"]
    assert (bool(renewed["asked"]), renewed["files"]) == (True, earlier["files"])


def test_with_no_upstream_it_compiles_for_this_machine_or_leaves_the_source(tmp_path):
    source = models.dense()
    graph, data = models.split(source)
    models.saved(data, tmp_path / "weights.bin")
    arguments = ("sidecar", "--once", models.saved(graph, tmp_path / "own.onnx"), "-o", tmp_path / "shared")
    placed = epcache_json(*arguments, "--data-dir", tmp_path / "data")["models"]["own"]["placed"]
    if stock.IS_INTEL:
        stock.assert_runs_like(source, models.feed(), tmp_path / "shared/own/model.onnx", isa=None)
        assert placed["target"].startswith("openvino-cpu-")

    # The application has a plugin for which nothing can be built.
    (tmp_path / "other.toml").write_text('versions = { OpenVINOExecutionProvider = "1.0" }')
    arguments += ("--models", tmp_path / "other.toml", "--data-dir", tmp_path / "data")
    assert epcache_json(*arguments, "--strict", status=1)["code"] == "no_fit"
    assert not (tmp_path / "shared/.ready").exists()
    assert "Its source is in place" in epcache(*arguments).stderr
    assert record(tmp_path / "shared/own")["provider"] is None
    left = stock.reference(tmp_path / "shared/own/model.onnx", models.feed())
    stock.assert_close(left, stock.reference(source, models.feed()))


def test_a_mistake_in_the_list_is_explained(tmp_path):
    (tmp_path / "list.toml").write_text('[models."../up"]\nmodel = "m:1"\ndim = 1')
    for arguments, named in [
        ([], "No model"),
        (["a/m:1", "b/m:1"], "Two models"),
        (["m:1", "M:1"], "only in case"),
        (["--models", "list.toml"], "../up"),
    ]:
        assert named in epcache("sidecar", "-o", "out", *arguments, cwd=tmp_path, status=1).stderr
    assert not (tmp_path / "out").exists()
