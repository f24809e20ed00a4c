"""Peak heap from upload to download, with the proof of the outputs."""

import shutil
import statistics
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import heap, ours, peers, subjects, synthetic
from benchmarks.results import MIB, Point, Result, in_turn
from ep_context import MAX_MODEL_BYTES
from tests.support import stock
from tests.support.infrastructure import S3, Postgres, Site

_ALLOWANCE = 64
_SYNTHETIC = {"50 MiB": 50, "512 MiB": 512, "1.9 GiB": 1920, "5 GiB": 5120}


def real_models(folder: Path, rounds: int) -> Iterator[Result]:
    for name, path in subjects.real():
        yield from _beside_both_peers(folder, name, path, path, min(rounds, 2))


def synthetic_models(folder: Path, rounds: int) -> Iterator[Result]:
    for label, size in _SYNTHETIC.items():
        embed = size * MIB < MAX_MODEL_BYTES
        storages: tuple[synthetic.Storage, ...] = ("inline", "external") if embed else ("external",)
        for storage in storages:
            upload = synthetic.write_model(folder / "source", size * MIB, storage)
            model, name = upload.with_name("model.onnx"), f"{label}, {storage} weights"
            times = min(rounds, 2) if size <= 512 and storage == "inline" else 1
            if size < 512:
                yield from _beside_both_peers(folder, name, upload, model, times, plotted=storage == "inline")
            else:
                yield from _large(folder, name, upload, size, times, plotted=storage == storages[0])
            shutil.rmtree(upload.parent)


def qnn(folder: Path, rounds: int) -> Iterator[Result]:
    cases = [
        ("MiniLM at 1×128", next(subjects.real()).path, subjects.TOKENS),  # noqa: RUF001
        ("50 MiB", synthetic.write_model(folder / "source", 50 * MIB), {}),
    ]
    for name, path, dims in cases:
        asked: dict[str, Any] = {"target": "qnn-htp-v73", "dims": dims}
        own = [_growth(folder, path, target=asked["target"], dim=[f"{k}={v}" for k, v in dims.items()], embed=True)[0]]
        yield Result(f"heap, QNN, {name}", "MiB", own, "stock", [peers.growth("model-compiler", path, **asked)], 1)
        yield Result("the same", "MiB", own, "QNN's compile alone", [peers.growth("session", path, **asked)])


def limits(folder: Path, rounds: int) -> Iterator[Result]:
    upload = synthetic.write_model(folder / "source", 2304 * MIB, "external")
    with ours.fresh_server(folder) as server:
        with heap.watch(server.process.pid) as peaks:
            answer = server.compile(upload, memory_budget="768MiB")
        feed = {"x": np.random.default_rng(0).standard_normal((1, synthetic.WIDTH), np.float32)}
        stock.assert_runs_like(upload.with_name("model.onnx"), feed, server.save(answer, folder / "r"), tolerance=1e-3)
    yield Result("heap of the whole tree, 2.25 GiB under a budget", "MiB", [peaks.tree / MIB], "budget", [768], 1)
    for each in ("source", "r"):
        shutil.rmtree(folder / each)

    model = synthetic.write_model(folder / "source", 1920 * MIB)
    with closing(Postgres()) as postgres, closing(S3(folder)) as s3, Site(folder, postgres, s3) as site:
        worker, api = site.worker().ready(), site.server()
        with heap.watch(api.process.pid) as serving, heap.watch(worker.process.pid) as working:
            ours.download(api, ours.compile_upload(api, model, embed=True))
    for name, seen in (("API process", serving), ("worker without its steps", working)):
        grown = [(seen.root - seen.idle) / MIB]
        yield Result(f"heap of the {name}, 1.9 GiB through S3", "MiB", grown, "allowance", [_ALLOWANCE], 1)


def _beside_both_peers(
    folder: Path, name: str, upload: Path, model: Path, rounds: int, *, plotted: bool = False
) -> Iterator[Result]:
    own, script, bare = in_turn(
        rounds,
        lambda: _growth(folder, upload, embed=True)[0],
        lambda: peers.growth("model-compiler", model),
        lambda: peers.growth("bare", model),
    )
    point = _point(model.stat().st_size / MIB, own, script) if plotted else None
    yield Result(f"heap, {name}", "MiB", own, "stock", script, 1, point=point)
    yield Result("the same", "MiB", own, "bare compile + 64", [each + _ALLOWANCE for each in bare], 1)


def _large(folder: Path, name: str, upload: Path, size: int, rounds: int, *, plotted: bool) -> Iterator[Result]:
    """The embedded form is a view of the separate one, so one compile gives both downloads."""
    embed, goals = size * MIB < MAX_MODEL_BYTES, []

    def through_epcache() -> float:
        grown, blob = _growth(folder, upload, embed=embed)
        goals.append(1.05 * blob + _ALLOWANCE)
        return grown

    model = upload.with_name("model.onnx")
    own, script = in_turn(rounds, through_epcache, lambda: peers.growth("model-compiler", model, embed=embed))
    yield Result(f"heap, {name}", "MiB", own, "1.05 blobs + 64", goals, 1)
    peer = "stock" if embed else "stock, separate form"
    yield Result("the same", "MiB", own, peer, script, point=_point(size, own, script, embed) if plotted else None)


def _point(size: float, own: list[float], script: list[float], embed: bool = True) -> Point:
    peer = "stock ModelCompiler, embedded" if embed else "stock, separate (too large to embed)"
    return Point("memory", size, {"epcache": statistics.median(own), peer: statistics.median(script)})


def _growth(folder: Path, upload: Path, **query: Any) -> tuple[float, float]:
    """Of the whole tree; and the size of the blob. Both are MiB."""
    with ours.fresh_server(folder) as server, heap.watch(server.process.pid) as peaks:
        answer = ours.compile_upload(server, upload, **query)
        ours.download(server, answer)
        files = server.manifest(answer)["files"]
        ours.download(
            server, {"files": [each | {"url": f"{answer['manifest']}/separate/{each['name']}"} for each in files]}
        )
    return peaks.growth / MIB, sum(each["size"] for each in files) / MIB
