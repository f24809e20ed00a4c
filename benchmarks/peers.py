"""Run the stock ways of doing what epcache does."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx

from benchmarks import heap
from benchmarks.results import MIB
from tests.support import stock
from tests.support.servers import eventually

_MEMORY_CAP = 18 << 30
STOCK_WAY = "model-compiler" if stock.IS_INTEL else "export"
"""For OpenVINO's times. Where the plugin has no device, only its memory can be had, under emulation."""


def growth(way: str, model: Path, **asked: Any) -> float:
    """MiB of heap, from after the script's imports."""
    emulated = way == "model-compiler" and "target" not in asked and not stock.IS_INTEL
    with _script(way, model, asked, stock.emulator() if emulated else []) as peer, heap.watch(peer.pid) as peaks:
        _finish(peer)
    return peaks.growth / MIB


def seconds(way: str, model: Path, **asked: Any) -> float:
    """Of the whole script."""
    started = time.perf_counter()
    with _script(way, model, asked, []) as peer:
        _finish(peer)
        return time.perf_counter() - started


@contextlib.contextmanager
def serving(command: list[str], url: str) -> Iterator[str]:
    def answers() -> bool:
        with contextlib.suppress(httpx.TransportError):
            return bool(httpx.head(url, trust_env=False))
        return False

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            eventually(answers, f"{command[0]} starts", 60)
            yield url
        finally:
            server.terminate()


@contextlib.contextmanager
def _script(way: str, model: Path, asked: dict[str, Any], launcher: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    # Embedding takes several times the model's size, and must not take the machine down.
    cap = ["prlimit", f"--{'as' if launcher else 'data'}={_MEMORY_CAP}"]
    options = json.dumps({"target": "openvino", "dims": {}, "embed": True} | asked)
    with tempfile.TemporaryDirectory() as folder:
        script = [sys.executable, "-P", str(Path(__file__).with_name("peer_script.py")), way, str(model)]
        command = [*cap, *launcher, *script, f"{folder}/result.onnx", options]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, cwd=folder, **pipes) as peer:
            assert peer.stdout and b"ready\n" in iter(peer.stdout.readline, b"")
            yield peer


def _finish(peer: subprocess.Popen[bytes]) -> None:
    printed = peer.communicate(b"\n")[0]
    assert b"done\n" in printed, printed[-2000:]
