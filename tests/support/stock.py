"""The judge of every artifact: a stock ONNX Runtime with the stock plugin, in a process of its own."""

import atexit
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime as ort
import pytest

OPENVINO, QNN = "OpenVINOExecutionProvider", "QNNExecutionProvider"
F32 = {"load_config": json.dumps({"CPU": {"INFERENCE_PRECISION_HINT": "f32"}})}
CPU_INFO = Path("/proc/cpuinfo").read_text()
IS_INTEL = "GenuineIntel" in CPU_INFO


class Case(NamedTuple):
    model: Path
    feed: dict
    component: str | None = None


def emulator(cpu="Haswell-v4"):
    """By default an Intel CPU with AVX2."""
    if not shutil.which("qemu-x86_64"):
        pytest.skip("needs qemu-x86_64, from the qemu-user package")
    return ["qemu-x86_64", "-cpu", cpu]


@functools.cache
def on_intel():
    """A launcher under which OpenVINO's plugin has a device."""
    if IS_INTEL:
        return []
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    library = Path(folder := tempfile.mkdtemp(), "as_intel.so")
    atexit.register(shutil.rmtree, folder)
    source = Path(__file__).with_name("as_intel.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-Wall", "-Werror", "-o", library, source], check=True)
    return ["env", f"LD_PRELOAD={library}"]


def launcher_for(provider):
    return on_intel() if provider == OPENVINO else []


@functools.cache
def _warm_python(launcher, python, path):
    """Another `path` may have another ONNX Runtime."""
    command = [*launcher, python, "-P", Path(__file__).with_name("warm_python.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    process = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, **pipes)
    atexit.register(process.communicate)
    return process


def attempt(cases, provider=OPENVINO, options=F32, python=sys.executable, isa="AVX2", launcher=None):
    """For each case, what the application saw, with its outputs under "values"; or what it printed as it failed."""
    launcher = launcher or launcher_for(provider)
    with tempfile.TemporaryDirectory() as name:
        folder, listed = Path(name), []
        for number, case in enumerate(cases):
            files = {"feed": str(folder / f"feed{number}.npz"), "result": str(folder / f"result{number}.npz")}
            np.savez(files["feed"], **case.feed)
            listed.append({"model": str(case.model), "component": case.component, **files})
        (folder / "request").write_text(json.dumps({"provider": provider, "options": options, "cases": listed}))
        script = Path(__file__).with_name("stock_application.py")
        variables = {"HOME": name} | ({"ONEDNN_MAX_CPU_ISA": isa} if isa else {})
        runner = _warm_python(tuple(launcher), python, os.environ.get("PYTHONPATH", ""))
        print(json.dumps([[str(script), "request", "seen"], name, variables]), file=runner.stdin)
        assert runner.stdout.readline() == "ended\n", "the process that forks each script has ended"
        if not (folder / "seen").exists():
            return (folder / "log").read_text(errors="replace")
        seen = json.loads((folder / "seen").read_text())
        for facts, case in zip(seen, listed, strict=True):
            with np.load(case["result"]) as result:
                facts["values"] = list(result.values())
        return seen


def run(cases, provider=OPENVINO, **how):
    seen = attempt(cases, provider, **how)
    assert isinstance(seen, list), seen
    assert all(facts["providers"][0] == provider for facts in seen)
    return seen


def reference(source, feed):
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.disable_prepacking", "1")
    model = source.SerializeToString() if hasattr(source, "SerializeToString") else source
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"]).run(None, feed)


def assert_close(found, expected, tolerance=1e-4):
    for actual, wanted in zip(found, expected, strict=True):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        assert np.linalg.norm(wanted) > 0
        assert np.linalg.norm(actual.astype(float) - wanted) <= tolerance * np.linalg.norm(wanted)


def assert_runs_like(source, feed, *models, tolerance=1e-4, **how):
    seen = run([Case(model, feed) for model in models], **how)
    for facts in seen:
        assert_close(facts["values"], reference(source, feed), tolerance)
    return seen
