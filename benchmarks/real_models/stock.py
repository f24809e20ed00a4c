"""The stock runtime, which runs every artifact, and the stock compiler, which epcache is held against."""

import hashlib
import importlib.metadata
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import onnx

from benchmarks.real_models import CACHE
from benchmarks.real_models.catalog import Model
from benchmarks.real_models.measure import Runs
from tests.support.servers import AVX2
from tests.support.stock import F32, OPENVINO, QNN, launcher_for

V73 = "qnn-htp-v73"

_PACKAGES = ("onnxruntime", "onnxruntime-ep-openvino", "onnxruntime-qnn", "openvino")


class StockError(Exception):
    """The stock runtime or compiler has failed."""


class Compiled(NamedTuple):
    """What came of the stock compiler."""

    partitions: int
    runs: Runs
    failure: str


def run(model: Model, target: str, artifact: Path, options: dict[str, str]) -> Runs:
    values = artifact.with_name("values.pickle")
    values.write_bytes(pickle.dumps(model.feeds()))
    _call_plugin(target, options, "run", artifact, values)
    runs: Runs = pickle.loads(values.read_bytes())
    return runs


def compiled(model: Model, target: str) -> Compiled:
    """The outputs are cached, not a verdict on them, so that the measure can change."""
    digest = hashlib.sha256(repr([*map(importlib.metadata.version, _PACKAGES)]).encode())
    for path in (model.path, *model.feed_files):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    cached = CACHE / "stock" / f"{model.name}-{target}-{digest.hexdigest()}.pickle"
    if not cached.exists():
        cached.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cached.parent) as folder:
            Path(folder, "result").write_bytes(pickle.dumps(tuple(_compile(model, target, Path(folder)))))
            Path(folder, "result").replace(cached)
    return Compiled(*pickle.loads(cached.read_bytes()))


def _compile(model: Model, target: str, folder: Path) -> Compiled:
    source, artifact, options, partitions = model.path, folder / "compiled.onnx", F32, 0
    if target == V73:
        import onnxruntime_qnn

        options = {"backend_path": onnxruntime_qnn.get_qnn_htp_path(), "htp_arch": "73", "soc_model": "43"}
        source = _with_fixed_shapes(model, folder / "fixed.onnx")
    try:
        _call_plugin(target, options, "compile", source, artifact)
        partitions = sum(node.op_type == "EPContext" for node in onnx.load(artifact).graph.node)
        if not partitions:
            return Compiled(0, [], "nothing is compiled")
        return Compiled(partitions, run(model, target, artifact, options), "")
    except StockError as error:
        return Compiled(partitions, [], str(error))


def _with_fixed_shapes(model: Model, path: Path) -> Path:
    proto, shapes = onnx.load(model.path), model.shapes()
    for value in proto.graph.input:
        for dimension, size in zip(value.type.tensor_type.shape.dim, shapes.get(value.name, ()), strict=False):
            dimension.dim_value = size
    onnx.save(proto, path)
    return path


def _call_plugin(target: str, options: dict[str, str], *arguments: object) -> None:
    provider = OPENVINO if target == AVX2 else QNN
    launcher, script = launcher_for(provider), Path(__file__).with_name("plugin_script.py")
    command = [*launcher, sys.executable, "-P", str(script), provider, json.dumps(options), *map(str, arguments)]
    variables = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "OV_CPU_MAX_ISA": "AVX2"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace", check=False)
    if -done.returncode in (signal.SIGKILL, signal.SIGTERM):
        done.check_returncode()  # no fault of the vendor's, so it must not be cached as one
    if done.returncode:
        last_words = done.stderr.rpartition("Traceback (most recent call last)")[2].split()
        raise StockError(f"exit status {done.returncode}: {' '.join(last_words)[-500:]}")
