"""Folders through `bundle()` and the sidecar."""

import contextlib
from pathlib import Path

from epcache_client import Client
from support import disproofs, models
from support.folders import Folder, tree
from support.proxy import Proxy
from support.servers import AVX2, epcache_json, eventually, sha256
from support.sidecars import Sidecar, record


def test_bundle_has_the_cache_and_the_fallback_of_session(app, server, tmp_path):
    folder = Folder()
    source = folder.saved(tmp_path / "source")
    with Client(server.url) as client, contextlib.closing(Proxy(server.url)) as proxy:
        common = {"server": proxy.url, "cache_dir": tmp_path / "cache", "verify": "load", "target": AVX2}

        def bundle(model, **arguments):
            return app.session(model, models.feed(), is_bundle=True, **common | arguments)

        with proxy.outage():
            facts = bundle(source)
            assert (facts["origin"], facts["problem"], facts["path"]) == ("source", "unavailable", str(source))
            assert bundle(source, strict=True)["raised"] == "unavailable"
        first = bundle(source)
        folder.assert_is_ready(Path(first["path"]))
        with proxy.outage():
            again = bundle(source)
        assert (first["origin"], again["origin"], again["path"], again["imported"]) == (
            "server",
            "cache",
            first["path"],
            ["pydantic"],
        )
        models.saved(b"new", source / "onnx" / "added.txt")
        changed = bundle(source)
        assert Path(changed["path"], "onnx", "added.txt").read_bytes() == b"new"

        models.saved(b"\x08\x01no model", source / "bad.onnx")
        client.push(source, "app/speech:1")
        facts = bundle("app/speech")
        assert (facts["origin"], facts["problem"], facts["version"]) == ("source", "bundle_failed", "app/speech:1")
        assert tree(source).items() <= tree(Path(facts["path"])).items()
        kept = bundle("app/speech", keep_failed=True)
        assert (kept["origin"], Path(kept["path"], "bad.onnx").exists()) == ("server", True)

        disproofs.disprove(server.data, record(Path(kept["path"]))["models"]["onnx/decoder.onnx"])
        facts = bundle("app/speech", keep_failed=True, refresh=True)
        assert "The cached copy is dropped" in " ".join(facts["log"])
        assert not Path(kept["path"]).exists()

        assert "bundle()" in app.session("app/speech", models.feed(), **common)["detail"]
        assert bundle(source, colour="red")["raised"] == "TypeError"


def test_the_sidecar_switches_a_whole_folder_at_once(server, tmp_path):
    folder, shared = Folder(), tmp_path / "shared"
    source = folder.saved(tmp_path / "speech.v1")
    arguments = ("-o", shared, "--target", AVX2, "--verify", "load")
    with Client(server.url) as client:
        models.saved(b"only in the first", source / "old.txt")
        client.push(source, "side/speech:1", aliases=["prod"])
        with Sidecar(tmp_path / "sidecar", "side/speech:prod", *arguments, "--server", server.url) as sidecar:
            eventually(sidecar.is_ready, "it is in place")
            first = (shared / "speech").resolve()
            (source / "old.txt").unlink()
            folder.sources["encoder.onnx"], folder.plain["tokenizer.json"] = models.dense(), b"second"
            models.saved(folder.sources["encoder.onnx"], source / "encoder.onnx")
            models.saved(b"second", source / "tokenizer.json")
            client.push(source, "side/speech:2", aliases=["prod"])

            def switched():
                placed = record(current := (shared / "speech").resolve())
                assert all(sha256((current / f["name"]).read_bytes()) == f["sha256"] for f in placed["files"])
                return placed["version"] == "side/speech:2"

            eventually(switched, "it follows the alias")
    assert (first / "old.txt").exists()
    assert not (shared / "speech" / "old.txt").exists()
    assert (shared / "speech" / "onnx" / "decoder.onnx").samefile(first / "onnx" / "decoder.onnx")

    listed = models.saved(
        f'[models.own]\nmodel = "./speech.v1"\ntarget = "{AVX2}"\nverify = "load"'.encode(), tmp_path / "m.toml"
    )
    status = epcache_json("sidecar", "--once", "--models", listed, "-o", shared, "--data-dir", server.data)
    assert set(status["models"]["own"]["placed"]["models"]) == set(folder.sources)
    folder.assert_is_ready(shared / "speech", shared / "own")
