"""The slim distribution, installed by itself, and the parts that stand in for onnx in it."""

import contextlib
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import uv
from onnx import TensorProto, helper

from epcache_client import Problem
from epcache_client.local.model import weight_files
from support import models, stock
from support.application import Application
from support.servers import AVX2, ok
from support.tls import relaying, with_tls


@pytest.fixture(scope="module")
def slim(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slim")

    def run(*arguments):
        command = [uv.find_uv_bin(), "-q", "--no-python-downloads", *arguments]
        return subprocess.check_output(command, cwd=folder, env=os.environ | {"VIRTUAL_ENV": str(folder / "env")})

    run("venv", "--python", sys.executable, "env")
    run("build", "--out-dir", "dist", Path(__file__).parents[2] / "client")
    run("pip", "install", *folder.glob("dist/*.whl"))
    return folder / "env" / "bin", run


def test_a_build_agent_needs_no_compiler_and_no_runtime(slim, server, tmp_path):
    programs, uv_in_it = slim
    installed = {each["name"] for each in json.loads(uv_in_it("pip", "list", "--format", "json"))}
    assert "httpx" in installed and not installed & {"onnx", "onnxruntime", "numpy", "typer", "epcache"}
    source = models.dense()
    graph, data = models.split(source, "sub/w.bin")
    models.saved(data, tmp_path / "sub" / "w.bin")
    models.saved(graph, tmp_path / "m.onnx")

    def run(*arguments, status=0, **variables):
        command = [programs / "epcache-client", *arguments, "--json"]
        done = subprocess.run(
            command, cwd=tmp_path, env={"EPCACHE_SERVER": server.url} | variables, capture_output=True
        )
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout)

    built = run("compile", "m.onnx", "--target", AVX2, "--dim", "batch=2", "-o", "out")
    stock.assert_runs_like(source, models.feed(), tmp_path / "out" / "m_ctx.onnx")
    build = ok(server.http.get("/v1/jobs"))["jobs"][0]["order"]["builds"][0]
    ok(server.http.put("/v1/models/slim:1", json={key: build[key] for key in ("model", "files", "dims")}))
    pull = ("pull", "slim:1", "--target", AVX2)
    tunnels = []

    def tunnel(connection):
        tunnels.append(connection.recv(4096).split()[0])
        connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        return connection

    with (
        relaying(server.url, with_tls(tmp_path)) as port,
        relaying(url := f"https://127.0.0.1:{port}", tunnel) as proxy,
    ):
        assert "SSL_CERT_FILE" in run(*pull, status=3, EPCACHE_SERVER=url)["detail"]
        pulled = run(*pull, "--embed", EPCACHE_SERVER=url, SSL_CERT_FILE="ca.pem", HTTPS_PROXY=f"127.0.0.1:{proxy}")
    assert (pulled["key"], pulled["model"], set(tunnels)) == (built["key"], "slim_ctx.onnx", {b"CONNECT"})
    assert run(*pull, status=1, EPCACHE_TOKEN="wrong")["code"] == "unauthorized"
    assert "--target" in run("pull", "slim:1", status=1)["detail"]
    assert (
        "its own source"
        in run("compile", "m.onnx", "--name", "m", "--target", AVX2, "--dim", "batch=2", status=1)["detail"]
    )

    kept = ("sidecar", "--once", "slim:1", "-o", "shared")
    assert "--target" in run(*kept, status=1)["detail"]
    assert run(*kept, "--target", AVX2)["models"]["slim"]["placed"]["key"] == built["key"]
    assert "EPCACHE_SERVER" in run(*kept, "--target", AVX2, status=1, EPCACHE_SERVER="")["detail"]
    for versions, status in (('onnxruntime = "1.0"', 0), ('QNNExecutionProvider = "2.7.0"', 1)):
        (tmp_path / "list.toml").write_text(f"versions = {{ {versions} }}")
        answer = run(*kept, "--target", AVX2, "--models", "list.toml", status=status)
        assert "`onnxruntime`" in answer["detail"] if status else answer["models"]["slim"]["placed"]["key"] is None

    # A runtime from before plugins.
    uv_in_it("pip", "install", "onnxruntime==1.20.1")
    with Application([], programs / "python") as old:
        facts = old.session("slim:1", models.feed(), server=server.url, cache_dir=tmp_path / "cache")
    assert facts["origin"] == "cpu"
    stock.assert_close(facts["values"], stock.reference(source, models.feed()))


def test_weight_files_are_found_wherever_a_tensor_can_be(tmp_path):
    def external(name):
        tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=[1], data_location=TensorProto.EXTERNAL)
        tensor.external_data.add(key="location", value=name)
        models.saved(b"1234", tmp_path / name)
        return tensor

    inner = helper.make_graph([models.node("Constant", [], ["c"], value=external("constant"))], "g", [], [])
    function = helper.make_function("own", "F", [], [], [models.node("A", [], [], ts=[external("list")])], [])
    decoy = TensorProto(name="decoy", raw_data=b"\x0a\x08location\x12\x01x")
    decoy.external_data.add(key="location", value="inline after all")
    source = models.model(
        [models.node("If", [], [], then_branch=inner)], [external("top"), decoy], functions=[function]
    )
    source.graph.sparse_initializer.add(values=external("sparse"))
    path = models.saved(source, tmp_path / "m.onnx")
    assert set(weight_files(path)) == {"constant", "list", "top", "sparse"}

    generator, content = random.Random(0), path.read_bytes()
    for _ in range(300):
        at = generator.randrange(len(content))
        path.write_bytes(content[:at] + generator.randbytes(generator.randrange(3)) + content[at + 1 :])
        with contextlib.suppress(Problem):
            assert all(file.parent == tmp_path for file in weight_files(path).values())

    (tmp_path / "top").unlink()
    (tmp_path / "top").symlink_to(sys.executable)
    with pytest.raises(Problem, match="leaves"):
        weight_files(models.saved(source, path))
