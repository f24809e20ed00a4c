"""Short seeded runs. FUZZ_RUNS makes the first two longer."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from onnx import TensorProto, helper

from support import models


def seeds(target):
    values = random.Random(0).randbytes(4200)
    raw, typed = (
        helper.make_tensor("w", TensorProto.UINT8, [4200], values, raw=True),
        TensorProto(float_data=[1] * 1100),
    )
    branch = helper.make_graph([models.node("Constant", [], ["c"], value=typed)], "branch", [], [])
    model = models.model([models.node("If", ["x"], ["y"], then_branch=branch, text=values)], [raw]).SerializeToString()
    if target == "reader":
        return [model]
    files = {"top/m.onnx": model[:100], "top/é/w.bin": b"weights", "__MACOSX/._m.onnx": b""}
    return [models.zipped(files), *(models.tar(files, mode) for mode in ("w", "w:gz", "w:bz2"))]


@pytest.mark.parametrize("target", ["reader", "archives"])
def test_atheris(tmp_path, target):
    pytest.importorskip("atheris", reason="atheris has no wheel for this Python")
    for number, seed in enumerate(seeds(target)):
        models.saved(seed, tmp_path / "corpus" / str(number))
    runs = os.environ.get("FUZZ_RUNS", "3000")
    command = [
        sys.executable,
        "-P",
        Path(__file__).with_name("targets.py"),
        target,
        "corpus",
        "-seed=1",
        f"-runs={runs}",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace", check=False)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-1000:]
    assert f"Done {runs}" in done.stderr


def test_the_api_from_its_specification(start_server, tmp_path):
    server = start_server()
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--checks", checks]
    command += ["--seed", "1", "--max-examples", "4", "--phases", "fuzzing", "--generation-database", "none"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr
    assert server.log.read_text().count('"status": 4') > 50
