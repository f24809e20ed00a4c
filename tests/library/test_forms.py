"""Embedding and extracting, up to protobuf's limit. The stock runtime judges real results in tests/service."""

import os
import subprocess
import sys

import onnx
import pytest

import ep_context
from benchmarks import heap
from ep_context import MAX_MODEL_BYTES, ContextGraph, ContextNode, ModelError, Payload, read_graph
from support import models
from support.servers import EPCACHE


def context_model(*blobs, embed_mode):
    common = {"domain": "com.microsoft", "embed_mode": embed_mode, "source": "AnyExecutionProvider"}
    nodes = [
        models.node("EPContext", ["x"], [f"y{n}"], f"part{n}", ep_cache_context=blob, ep_sdk_version="7", **common)
        for n, blob in enumerate(blobs)
    ]
    return models.model(nodes, domains=["com.microsoft"])


def sparse_file(path, size):
    path.touch()
    os.truncate(path, size)
    return path


def graph_of_size(folder, size):
    def graph(blob_size):
        made = ContextGraph(models.model([]))
        made.add_node(ContextNode("n", ["x"], ["y"], {"ep_cache_context": Payload(blob, 0, blob_size)}))
        return made

    blob = sparse_file(folder / "blob", size)
    return graph(size - (graph(2**30).into_stream().size - 2**30))


def write_sparsely(stream, path):
    with path.open("wb") as file:
        for part in stream.into_parts():
            file.write(part) if isinstance(part, bytes) else file.seek(part.size, os.SEEK_CUR)
    return path


def test_extract_and_embed_undo_each_other_in_place(tmp_path):
    blobs = [b"small", os.urandom(50_000)]
    path = models.saved(original := context_model(*blobs, embed_mode=1), tmp_path / "model.onnx")

    model, *files = ep_context.extract(path, path)
    assert (model, [file.read_bytes() for file in files]) == (path, blobs)
    described = ep_context.inspect_model(path)["context_nodes"]
    assert [(each["blob_file"], each["blob_size"]) for each in described] == [(f.name, f.stat().st_size) for f in files]
    assert {(each["provider"], each["sdk_version"]) for each in described} == {("AnyExecutionProvider", "7")}

    ep_context.embed(path, path)
    assert onnx.load(path) == original


@pytest.mark.parametrize(
    ("location", "code"),
    [("absent.bin", "missing_blob"), ("../outside.bin", "unsafe_path"), ("link.bin", "unsafe_path")],
)
def test_a_blob_must_lie_beside_its_model(tmp_path, location, code):
    path = models.saved(context_model(location, embed_mode=0), tmp_path / "folder" / "model.onnx")
    path.with_name("link.bin").symlink_to(models.saved(b"private", tmp_path / "outside.bin"))
    with pytest.raises(ModelError, match=location) as raised:
        ep_context.embed(path, tmp_path / "out.onnx")
    assert raised.value.code == code
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize("size", [2_050_000_000, MAX_MODEL_BYTES])
def test_a_model_up_to_the_limit_is_written_and_read(tmp_path, size):
    path = write_sparsely(graph_of_size(tmp_path, size).into_stream(), tmp_path / "model.onnx")
    assert path.stat().st_size == size
    assert size - 200 < ep_context.inspect_model(path)["context_nodes"][0]["blob_size"] < size
    assert read_graph(path).into_stream().size == size


def test_onnx_itself_opens_a_model_of_exactly_the_limit(tmp_path):
    path = write_sparsely(graph_of_size(tmp_path, MAX_MODEL_BYTES).into_stream(), tmp_path / "model.onnx")
    script = "import onnx, sys; print(onnx.load(sys.argv[1]).graph.node[0].op_type)"
    assert (
        subprocess.run([sys.executable, "-c", script, path], capture_output=True, check=True).stdout == b"EPContext\n"
    )


def test_one_byte_more_is_refused_with_the_way_out(tmp_path):
    assert MAX_MODEL_BYTES == 2_147_483_647
    with pytest.raises(ModelError, match=r"2,147,483,648 bytes.*separate form") as raised:
        graph_of_size(tmp_path, MAX_MODEL_BYTES + 1).into_stream()
    assert raised.value.code == "too_large"
    with pytest.raises(ModelError, match="external data"):
        read_graph(tmp_path / "blob")
    with pytest.raises(ModelError, match="separate form"):
        ep_context.embed(models.saved(context_model("blob", embed_mode=0), tmp_path / "m.onnx"), tmp_path / "out.onnx")


def test_the_commands_need_far_less_memory_than_the_blob(tmp_path):
    size = 256 << 20
    sparse_file(tmp_path / "blob", size)
    models.saved(context_model("blob", embed_mode=0), tmp_path / "m.onnx")
    for arguments in (
        ["embed", "m.onnx", "-o", "one.onnx"],
        ["inspect", "one.onnx"],
        ["extract", "one.onnx", "-o", "out"],
    ):
        with subprocess.Popen([EPCACHE, *arguments], cwd=tmp_path) as command, heap.watch(command.pid) as peaks:
            assert command.wait() == 0
        assert 0 < peaks.tree < size / 2
    assert [file.stat().st_size for file in (tmp_path / "out").glob("*.bin")] == [size]
