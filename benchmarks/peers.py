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
from tests.support.platforms import Windows
from tests.support.servers import eventually

_MEMORY_CAP = 18 << 30
_SCRIPT = Path(__file__).with_name("peer_script.py")
STOCK_WAY = "model-compiler" if stock.IS_INTEL else "export"
"""For OpenVINO's times. Where the plugin has no device, only its memory can be had, under emulation."""


def growth(way: str, model: Path, **asked: Any) -> float:
    """MiB of heap, from after the script's imports."""
    emulated = way == "model-compiler" and "target" not in asked and not stock.IS_INTEL
    with _script(way, model, asked, stock.emulator() if emulated else []) as peer, heap.watch(peer.pid) as peaks:
        _finish(peer)
    return peaks.growth / MIB


def growth_under_wine(model: Path, **asked: Any) -> float:
    """MiB of heap of a Windows Python that writes the embedded model. Its imports count, as those of epcache's do."""
    with tempfile.TemporaryDirectory() as folder, Windows(Path(folder)) as windows:
        paths = [windows.spell(each) for each in (_SCRIPT, model, Path(folder, "result.onnx"))]
        command = [*windows.command, "-P", paths[0], "model-compiler", *paths[1:], json.dumps({"embed": True} | asked)]
        environment = windows.environment | {"PYTHONPATH": windows.spell(windows.home / "runtime")}
        with _started(command, cwd=folder, env=environment) as peer, heap.watch(peer.pid) as peaks:
            _finish(peer)
    return peaks.tree / MIB


def seconds(way: str, model: Path, **asked: Any) -> float:
    """Of the whole script."""
    started = time.perf_counter()
    with _script(way, model, asked, []) as peer:
        _finish(peer)
        return time.perf_counter() - started


def inference(model: Path) -> float:
    """Milliseconds of one run of a compiled model in the stock runtime: the median of several."""
    with _script("inference", model, {}, []) as peer:
        return 1000 * float(_finish(peer)[-2])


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
        script = [sys.executable, "-P", str(_SCRIPT), way, str(model)]
        command = [*cap, *launcher, *script, f"{folder}/result.onnx", options]
        with _started(command, cwd=folder) as peer:
            yield peer


@contextlib.contextmanager
def _started(command: list[Any], **arguments: Any) -> Iterator[subprocess.Popen[bytes]]:
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, **pipes, **arguments) as peer:
        assert peer.stdout and b"ready" in map(bytes.strip, peer.stdout)
        yield peer


def _finish(peer: subprocess.Popen[bytes]) -> list[bytes]:
    printed = peer.communicate(b"\n")[0]
    assert b"done" in printed.splitlines(), printed[-2000:]
    return printed.splitlines()
