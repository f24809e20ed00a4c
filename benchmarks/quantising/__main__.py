"""Quantise real models with default options, and run the results in QNN's emulator on inputs that no quantiser saw."""

import argparse
import contextlib
import json
import pickle
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime_qnn
from onnxruntime.tools.onnx_model_utils import make_input_shape_fixed

from benchmarks import heap
from benchmarks.quantising.catalog import MODELS, Model
from benchmarks.real_models import REPOSITORY, Feed
from tests.support import stock
from tests.support.servers import Server, epcache_json

_TARGET = "qnn-htp-v73"
_OPTIONS = {"backend_path": onnxruntime_qnn.get_qnn_htp_path(), "htp_arch": "73", "soc_model": "60"}
_EIGHT_BITS_TOO = ("resnet-50", "vit")
_STOCK_SHARE = 4
"""The stock result is run on one input in so many, as the emulator is slow."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks.quantising", description=__doc__)
    parser.add_argument("--match", default="", metavar="PATTERN", help="Only such rows, as in 'vit w8a8'.")
    parser.add_argument("--no-stock", action="store_true")
    flags = parser.parse_args()
    rows = [(model, "w8a16") for model in MODELS] + [(each, "w8a8") for each in MODELS if each.name in _EIGHT_BITS_TOO]
    rows = [(model, scheme) for model, scheme in rows if re.search(flags.match, f"{model.name} {scheme}")]
    if missing := {model.name for model, _ in rows if not (model.folder / "model.onnx").exists()}:
        script = [".tools/real_models/bin/python", "-m", "benchmarks.quantising.fetch_script", *missing]
        for command in (["make", "--silent", "real-model-exporters"], script):
            subprocess.run(command, cwd=REPOSITORY, stdout=sys.stderr, check=True)
    with tempfile.TemporaryDirectory() as data, Server(Path(data)) as server:
        for model, scheme in rows:
            with tempfile.TemporaryDirectory() as folder:
                row = _Row(model, scheme, Path(folder))
                print(f"{model.name} {scheme}, epcache: {row.ours(server)}", flush=True)
                if not flags.no_stock:
                    print(f"{model.name} {scheme}, stock: {row.stock()}", flush=True)


class _Row:
    def __init__(self, model: Model, scheme: str, folder: Path) -> None:
        self._scheme, self._folder = scheme, folder
        self._source, self._calibration = model.folder / "model.onnx", model.folder / "calibration"
        self._feeds = [dict(np.load(each)) for each in sorted((model.folder / "unseen").iterdir())[: model.unseen]]
        self._wanted = [stock.reference(self._source, feed)[0] for feed in self._feeds]
        fixed = onnx.load(self._source)
        for name, array in self._feeds[0].items():
            make_input_shape_fixed(fixed.graph, name, array.shape)
        onnx.save(fixed, folder / "fixed.onnx")
        self._half_bytes = _blob_bytes(self._compiled(folder / "fixed.onnx"))

    def ours(self, server: Any) -> str:
        shapes = [f"--shape={name}={'x'.join(map(str, array.shape))}" for name, array in self._feeds[0].items()]
        flags = ["--quantize", self._scheme, "--calibration", self._calibration, "--target", _TARGET, *shapes]
        started = time.monotonic()
        try:
            result = epcache_json("compile", self._source, *flags, "-o", self._folder / "out", "--server", server.url)
        except AssertionError as refusal:
            return f"refused: {refusal}"
        report, seconds = result["report"], time.monotonic() - started
        done, size = report["quantisation"], self._source.stat().st_size
        peaks = {phase["name"]: phase["peak_heap_bytes"] / size for phase in report["phases"]}
        highest = max(peaks, key=peaks.__getitem__)
        return (
            f"{self._figures(self._folder / 'out' / result['model'], self._feeds)}; "
            f"heap {peaks['quantize']:.1f} times the file, and {peaks[highest]:.1f} in {highest}; at 8 bits "
            f"{done['weight_bits']['8']:.0%} of weights and {done['activation_bits']['8']:.0%} of activations; "
            f"its own verdict {done['error']:.3f} on {done['compiled_inputs']} inputs; "
            f"{len(report['repairs'])} repairs; {seconds:.0f} s, in "
            + ", ".join(f"{phase['name']} {phase['seconds']:.0f}" for phase in report["phases"])
        )

    def stock(self) -> str:
        script, output = Path(__file__).with_name("stock_script.py"), self._folder / "stock.onnx"
        arguments = [script, self._scheme, self._folder / "fixed.onnx", self._calibration, output]
        command = [sys.executable, *map(str, arguments)]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process, heap.watch(process.pid) as peaks:
            process.wait()
        memory = f"heap {peaks.root / self._source.stat().st_size:.1f} times the file"
        if process.returncode:
            return f"fails to quantise; {memory}"
        with contextlib.suppress(subprocess.CalledProcessError):
            feeds = self._feeds[: -(-len(self._feeds) // _STOCK_SHARE)]
            return f"{self._figures(self._compiled(output), feeds)}; {memory}"
        return f"fails to compile or to run; {memory}"

    def _figures(self, compiled: Path, feeds: list[Feed]) -> str:
        values = self._folder / "values.pickle"
        values.write_bytes(pickle.dumps(feeds))
        _call_plugin("run", compiled, values)
        pairs = [
            (outputs[0], wanted)
            for outputs, wanted in zip(pickle.loads(values.read_bytes()), self._wanted, strict=False)
        ]
        found, wanted = (np.concatenate([pair[side].ravel() for pair in pairs]).astype(float) for side in (0, 1))
        cosine = found @ wanted / (np.linalg.norm(found) * np.linalg.norm(wanted))
        top = np.mean([ours.argmax(-1) == theirs.argmax(-1) for ours, theirs in pairs])
        nodes = onnx.load(compiled, load_external_data=False).graph.node
        partitions = sum(node.op_type == "EPContext" for node in nodes)
        return (
            f"{partitions} partitions; cosine {cosine:.4f} and {top:.1%} of top "
            f"answers on {len(pairs)} inputs; blob {_blob_bytes(compiled) / self._half_bytes:.2f} of float16's"
        )

    def _compiled(self, model: Path) -> Path:
        output = self._folder / model.stem / "compiled.onnx"
        output.parent.mkdir()
        _call_plugin("compile", model, output)
        return output


def _call_plugin(action: str, model: Path, output: Path) -> None:
    script = REPOSITORY / "benchmarks" / "real_models" / "plugin_script.py"
    command = [sys.executable, str(script), stock.QNN, json.dumps(_OPTIONS), action, str(model), str(output)]
    subprocess.run(command, check=True, capture_output=True)


def _blob_bytes(compiled: Path) -> int:
    return sum(each.stat().st_size for each in compiled.parent.glob("*.bin"))


if __name__ == "__main__":
    main()
