"""Both programs and the client save in one way."""

import json
import subprocess
from pathlib import Path

import pytest

from epcache.cli import file_commands
from epcache_client import Client, Problem, ResolveRequest
from support import models
from support.folders import tree
from support.servers import AVX2, EPCACHE, epcache, epcache_json, sha256


@pytest.fixture(scope="module")
def source(server, tmp_path_factory):
    path = models.saved(models.dense(), tmp_path_factory.mktemp("saving") / "model.onnx")
    with Client(server.url) as client:
        client.push(path, "saving:1", verify="load")
    return path


def test_a_pull_never_replaces_the_source(server, source, tmp_path):
    models.saved(source.read_bytes(), tmp_path / "own" / "model.onnx")
    pull = ["pull", "saving:1", "--target", AVX2, "--name", "model.onnx", "--server", server.url, "-o"]
    assert "did not write" in epcache(*pull, tmp_path / "own", status=1).stderr
    slim = subprocess.run([Path(EPCACHE).with_name("epcache-client"), *pull, tmp_path / "own"], capture_output=True)
    assert (slim.returncode, b"did not write" in slim.stderr) == (1, True)
    with Client(server.url) as client:
        result = client.compile(source, target=AVX2, verify="load", name="model.onnx")
        client.save(client.model("saving:1"), tmp_path / "fetched")
        for folder in (source.parent, tmp_path / "own", tmp_path / "fetched"):
            with pytest.raises(Problem, match="would replace"):
                client.save(result, folder)
            assert tree(folder) == {"model.onnx": tree(tmp_path / "own")["model.onnx"]}


def test_a_pull_says_how_to_open_its_model_and_updates_one_that_has_no_record(server, source, tmp_path):
    out, pull = tmp_path / "out", ("pull", "saving", "--target", AVX2, "--dim", "batch=1")
    server.save(server.compile(source, verify="load", name="saving_ctx"), out)
    answer = epcache_json(*pull, "-o", out, server=server.url)
    saved = tree(out)
    index = json.loads(saved.pop("saving_ctx.epcache.json"))
    told = ("version", "key", "target", "provider", "device", "provider_options")
    assert (index["version"], [index[name] for name in told]) == ("saving:1", [answer[name] for name in told])
    assert {name: sha256(content) for name, content in saved.items()} == {
        file["name"]: file["sha256"] for file in index["files"]
    }
    with Client(server.url) as client:
        client.save(client.resolve(ResolveRequest(model="saving:1", target=AVX2, dims={"batch": 1})), tmp_path / "too")
        assert json.loads((tmp_path / "too" / "model_ctx.epcache.json").read_bytes())["key"] == answer["key"]


def test_a_package_replaces_only_its_own_manifest(server, source, tmp_path):
    text = f'model = "{source}"\ntargets = ["{AVX2}"]\nverify = "load"\n[builds.one]\n'
    matrix, out = models.saved(text.encode(), tmp_path / "m.toml"), tmp_path / "out"
    command = ("matrix", matrix, "--package", "-o", out, "--server", server.url)
    manifest = models.saved(b'{"name": "my extension"}', out / "manifest.json")
    assert "manifest.json" in epcache(*command, status=1).stderr
    assert tree(out) == {"manifest.json": b'{"name": "my extension"}'}

    manifest.unlink()
    epcache(*command)
    for record in out.rglob(".epcache-saved/*"):  # as an earlier release left it
        record.unlink()
    matrix.write_text(text + "[builds.two]\n")
    epcache(*command)
    assert json.loads(manifest.read_bytes())["components"].keys() == {"one", "two"}


@pytest.mark.parametrize("command", [file_commands.embed, file_commands.extract])
def test_embed_and_extract_replace_only_their_input_or_their_own_output(tmp_path, command):
    def context_model(blob):
        node = models.node("EPContext", ["x"], ["y"], domain="com.microsoft", ep_cache_context=blob, embed_mode=1)
        return models.saved(models.model([node]), tmp_path / "m_ctx.onnx")

    mine = models.saved(b"mine", tmp_path / "m.onnx")
    with pytest.raises(Problem, match="did not write"):
        command(context_model(b"first"), mine)
    assert mine.read_bytes() == b"mine"
    command(context_model(b"first"), tmp_path / "out")
    command(model := context_model(b"second"), tmp_path / "out")
    command(model, model)
    assert tree(tmp_path / "out").items() <= tree(tmp_path).items()
