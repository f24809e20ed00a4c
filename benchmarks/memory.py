"""Peak heap from upload to download, beside the stock way. Exits with 1 if a goal is missed."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import heap, synthetic
from tests.support import stock
from tests.support.infrastructure import S3, Postgres, Site
from tests.support.servers import Server

MIB = 1 << 20
Goal = tuple[str, float, float]
"""What was measured, its value in MiB, and the most that it may be."""


def one_blob(folder: Path) -> Iterator[Goal]:
    model = synthetic.write_model(folder / "source", 512 * MIB)
    peaks, answer, _ = _through_epcache(folder, model, embed=True)
    blob, growth = answer["files"][0]["size"] / MIB, (peaks.tree - peaks.idle) / MIB
    peer = _stock_growth(model, folder / "stock.onnx") / MIB
    print(f"  blob {blob:,.0f} MiB; epcache {growth / blob:.2f} blobs; stock {peer:,.0f} MiB, {peer / blob:.2f} blobs")
    print(f"  epcache / stock: {growth / peer:.2f}")
    yield "growth of the tree", growth, 1.1 * blob + 100
    yield "growth of the server", (peaks.root - peaks.idle) / MIB, 32


def budget(folder: Path) -> Iterator[Goal]:
    upload = synthetic.write_model(folder / "source", 2304 * MIB, "external")
    peaks, _, result = _through_epcache(folder, upload, memory_budget="768MiB")
    _run_in_stock_plugin(upload.with_name("model.onnx"), result)
    yield "the whole tree", peaks.tree / MIB, 768
    yield "growth of the server", (peaks.root - peaks.idle) / MIB, 32


def past_4_gib(folder: Path) -> Iterator[Goal]:
    upload = synthetic.write_model(folder / "source", 4352 * MIB, "external")
    peaks, answer, result = _through_epcache(folder, upload)
    _run_in_stock_plugin(upload.with_name("model.onnx"), result)
    yield "growth of the tree", (peaks.tree - peaks.idle) / MIB, 1.1 * answer["files"][1]["size"] / MIB + 100
    yield "growth of the server", (peaks.root - peaks.idle) / MIB, 32


def through_s3(folder: Path) -> Iterator[Goal]:
    model = synthetic.write_model(folder / "source", 1920 * MIB)
    with closing(Postgres()) as postgres, closing(S3(folder)) as s3, Site(folder, postgres, s3) as site:
        worker, api = site.worker().ready(), site.server()
        with heap.watch(api.process.pid) as serving, heap.watch(worker.process.pid) as working:
            api.save(api.compile(model, embed=True), folder / "result")
    yield "growth of the API process", (serving.root - serving.idle) / MIB, 64
    yield "growth of the worker, without its child", (working.root - working.idle) / MIB, 64


def _through_epcache(folder: Path, upload: Path, **query: Any) -> tuple[heap.Peaks, Any, Path]:
    with Server(folder / "server") as server, heap.watch(server.process.pid) as peaks:
        started = time.perf_counter()
        answer = server.compile(upload, **query)
        result = server.save(answer, folder / "result")
        report, seconds = answer["report"], time.perf_counter() - started
    phases = ", ".join(f"{p['name']} {p['peak_heap_bytes'] / MIB:,.0f} MiB" for p in report["phases"])
    print(f"  {seconds:.0f} s; partitions: {report['partitions']}; proven: {report['proof']['verified']}")
    print(f"  idle server {peaks.idle / MIB:,.0f} MiB, {phases}")
    return peaks, answer, result


def _stock_growth(model: Path, output: Path) -> int:
    """Growth from the point where the runtime is imported, as epcache's is from an idle server."""
    launcher = [] if stock.IS_INTEL else stock.emulator()
    # Embedding takes several times the model's size, and must not take the machine down.
    cap = [] if launcher else ["prlimit", f"--data={8 << 30}"]
    command = [*cap, *launcher, sys.executable, "-m", "benchmarks.stock_compile", str(model), str(output)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer:
        assert peer.stdout and peer.stdout.readline() == b"ready\n"
        with heap.watch(peer.pid) as peaks:
            peer.communicate(b"\n")
    assert peer.returncode == 0 and output.stat().st_size > 0.99 * model.stat().st_size
    return peaks.tree - peaks.idle


def _run_in_stock_plugin(source: Path, result: Path) -> None:
    feed = {"x": np.random.default_rng(0).standard_normal((1, synthetic.WIDTH), np.float32)}
    stock.assert_runs_like(source, feed, result, tolerance=1e-3)
    print("  the stock plugin runs the result, and matches the CPU provider")


def main() -> None:
    cases = {case.__name__: case for case in (one_blob, budget, past_4_gib, through_s3)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=cases)
    only, missed = parser.parse_args().only, False
    for name in [only] if only else cases:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            for what, value, limit in cases[name](Path(folder)):
                print(f"  {what}: {value:,.0f} MiB, goal {limit:,.0f}: {'met' if value <= limit else 'MISSED'}")
                missed |= value > limit
    sys.exit(missed)


if __name__ == "__main__":
    main()
