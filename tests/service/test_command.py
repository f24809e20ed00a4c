import contextlib
import os
import pty
import socket
import subprocess

import pytest

from support import models, stock
from support.folders import tree
from support.servers import AVX2, EPCACHE, epcache, epcache_json, sha256


def test_with_no_server_on_the_same_cache(server, tmp_path):
    source = models.with_cpu_only_operator()
    graph, data = models.split(source, "sub/w.bin")
    models.saved(data, tmp_path / "sub" / "w.bin")
    path = models.saved(graph, tmp_path / "my model.onnx")
    models.saved(models.npz(**models.feed()), tmp_path / "in.npz")
    arguments = ("compile", path, "--target", AVX2, "--dim", "batch=2", "--data-dir", server.data)

    printed = epcache(*arguments, "--samples", "in.npz", cwd=tmp_path)

    for expected in ("(miss)", "my model_ctx.onnx", "1 ai.onnx.ml.LinearRegressor", "on sample inputs", "start-up"):
        assert expected in printed.stdout
    lines = printed.stderr.splitlines()
    assert [each for each in lines if each in ("prepare", "compile")] == ["prepare", "compile"]
    assert "warning" not in printed.stderr.lower()
    over_http = server.compile(models.tar({"my model.onnx": graph, "sub/w.bin": data}), dim="batch=2")
    assert epcache_json(*arguments, "-o", tmp_path / "again") == over_http
    assert over_http["cache"] == "hit"

    epcache("embed", "my model_ctx.onnx", "-o", "one/file.onnx", cwd=tmp_path)
    epcache("extract", "one/file.onnx", "-o", "apart", cwd=tmp_path)
    results = tmp_path / "my model_ctx.onnx", tmp_path / "one/file.onnx", tmp_path / "apart/file.onnx"
    stock.assert_runs_like(source, models.feed(), *results)
    assert sha256(results[1].read_bytes()) == epcache_json(*arguments, "--embed", cwd=tmp_path)["files"][0]["sha256"]
    described = epcache("inspect", results[1]).stdout
    assert all(word in described for word in ("OpenVINOExecutionProvider 2026.4", "embedded", "Intel AVX2"))


def test_with_a_server_a_hit_uploads_nothing_and_a_miss_only_what_the_model_names(server, tmp_path):
    graph, data = models.split(models.dense())
    archive = models.saved(
        models.zipped({"top/m.onnx": graph, "top/weights.bin": data, "top/unused": b"unused"}), tmp_path / "m.zip"
    )
    arguments = ("compile", archive, "--name", "result", "-o", tmp_path / "out")

    first = epcache_json(*arguments, server=server.url)
    second = epcache_json(*arguments, "--server", server.url)

    assert (first["cache"], second["cache"], first["model"]) == ("miss", "hit", "result.onnx")
    assert server.log.read_text().count(f"PUT /v1/uploads/{sha256(data)}") == 1
    assert sha256(b"unused") not in server.log.read_text()
    kept = {name: sha256(content) for name, content in tree(tmp_path / "out").items()}
    assert kept == {file["name"]: file["sha256"] for file in first["files"]}


def test_a_terminal_shows_progress_and_no_escape_code_from_a_model(tmp_path):
    source = models.model([models.node("Odd\x1b]0;title\x07[bold]", ["x"], ["y"], domain="own")], domains=["own"])
    ours, theirs = pty.openpty()
    command = [EPCACHE, "compile", models.saved(source, tmp_path / "m.onnx"), "--data-dir", tmp_path / "data"]
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 65536):
                shown += chunk
    os.close(ours)
    assert process.returncode == 1
    assert b"prepare" in shown
    assert b"\x1b]0;" not in shown
    assert b"Odd\\x1b]0;title\\x07[bold]" in shown
    assert not list(tmp_path.glob("data/blobs/*/*/*"))


@pytest.mark.parametrize(
    ("arguments", "status", "named"),
    [
        (["compile", "absent.onnx"], 1, "does not exist"),
        (["compile", "m.onnx", "--name", "m.onnx"], 1, "its own source"),
        (["compile", "m.onnx", "-o", "m.onnx/inside"], 1, "in the way"),
        (["compile", "m.onnx", "--dim", "batch=one"], 1, "batch"),
        (["compile", "apart.onnx"], 1, "missing_weights"),
        (["compile", "m.onnx", "--data-dir", "d", "--server", "s"], 2, "not both"),
        (["compile", "m.onnx", "--target", "\udcff", "--server", "localhost:99999"], 1, "target"),
        (["targets", "--server", "localhost:99999"], 1, "HOST:PORT"),
        (["compile", "m.onnx", "-o", "s3://bucket"], 1, "no credentials"),
        (["worker"], 1, "database_url"),
        (["embed", "m.onnx", "-o", "out.onnx"], 1, "not_compiled"),
        (["serve", "--host", "0.0.0.0"], 1, "--open"),
    ],
)
def test_a_mistake_is_explained(tmp_path, arguments, status, named):
    source = models.dense()
    models.saved(source, tmp_path / "m.onnx")
    models.saved(models.split(source)[0], tmp_path / "apart.onnx")
    failure = epcache(*arguments, status=status, cwd=tmp_path, data_dir=str(tmp_path / "data"))
    assert named in failure.stderr
    assert "Traceback" not in failure.stderr
    assert (tmp_path / "m.onnx").read_bytes() == source.SerializeToString()


def test_a_port_that_is_taken_and_answers_nobody(tmp_path):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        port = taken.getsockname()[1]
        assert "already in use" in epcache("serve", "--port", port, "--data-dir", tmp_path, status=1).stderr
        failure = epcache("targets", "--server", f"http://user:password@127.0.0.1:{port}", status=3, retry_timeout=1)
    assert f"No answer from http://127.0.0.1:{port}" in failure.stderr


def test_the_help_cuts_no_summary_short_and_names_each_value():
    assert "...\n" not in epcache("--help", COLUMNS="80").stdout.partition("Commands:")[2]
    for command in ("compile", "model push", "doctor", "worker"):
        assert "<list" not in epcache(*command.split(), "--help").stdout
