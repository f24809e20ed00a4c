"""Peak heap of builds that are cut into partitions, by a memory budget or to fit their worker."""

import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import heap, intel_npu, ours, peers, synthetic
from benchmarks.results import MIB, Result, in_turn
from tests.support import stock
from tests.support.servers import EPCACHE, Server

_QNN = "qnn-htp-v73"
_FEED = {"x": np.random.default_rng(0).standard_normal((1, synthetic.WIDTH), np.float32)}


def every_target(folder: Path, _rounds: int) -> Iterator[Result]:
    model = synthetic.write_model(folder / "source", 512 * MIB)
    with ours.fresh_server(folder) as server:
        answer, row = _under_budget(server, "QNN, 512 MiB", model, 768, target=_QNN)
        _judge_on_qnn(model, answer, server.save(answer, folder / "qnn"))
        yield row

    if stock.IS_INTEL:  # elsewhere the plugin has no device
        with Server(folder / "provider", openvino_route="provider") as server:
            answer, row = _under_budget(server, "OpenVINO's provider route, 512 MiB", model, 512)
            stock.assert_runs_like(model, _FEED, server.save(answer, folder / "plugin"), tolerance=1e-3, isa=None)
            yield row

    add = [EPCACHE, "toolchain", "add", "npu", "--platform", "windows-amd64", "--data-dir", str(folder / "wine/data")]
    subprocess.run(add, check=True, capture_output=True)
    with Server(folder / "wine") as server:
        yield _under_budget(server, "Intel's NPU under Wine, 512 MiB", model, 768, target=intel_npu.TARGET)[1]

    with Server(folder / "small", worker_memory="512MiB") as server:
        answer = ours.compile_upload(server, model, target=_QNN)
        _judge_on_qnn(model, answer, server.save(answer, folder / "fitted"))
    assert answer["report"]["cut_to_fit"]
    peak = max(phase["peak_heap_bytes"] for phase in answer["report"]["phases"]) / MIB
    yield Result("heap of the steps, QNN, 512 MiB, cut unasked", "MiB", [peak], "`worker_memory`", [512], 1)


def large(folder: Path, rounds: int) -> Iterator[Result]:
    upload = synthetic.write_model(folder / "source", 5120 * MIB, "external")
    with ours.fresh_server(folder) as server:
        answer, row = _under_budget(server, "OpenVINO, 5 GiB", upload, 512, target="openvino-cpu")
        cut = server.save(answer, folder / "cut")
    yield row
    if not stock.IS_INTEL:  # elsewhere the plugin has no device
        return
    with ours.fresh_server(folder) as server:
        uncut = ours.compile_upload(server, upload, verify="load")
        upload.unlink()
        whole = server.save(uncut, folder / "whole")
    assert uncut["report"]["partitions"] == 1
    stock.assert_runs_like(upload.with_name("model.onnx"), _FEED, cut, tolerance=1e-3, isa=None)
    shutil.rmtree(upload.parent)
    own, theirs = in_turn(min(rounds, 3), lambda: peers.inference(cut), lambda: peers.inference(whole))
    yield Result(f"one inference of its {answer['report']['partitions']} partitions", "ms", own, "uncut", theirs, 1.1)


def _under_budget(server: Any, name: str, upload: Path, budget_mib: int, **query: Any) -> tuple[Any, Result]:
    with heap.watch(server.process.pid) as peaks:
        answer = ours.compile_upload(server, upload, memory_budget=f"{budget_mib}MiB", **query)
        ours.download(server, answer)
    report = answer["report"]
    assert (report["partitions"] > 1, report["nodes_on_cpu"]) == (True, 0)
    return answer, Result(f"heap of the whole tree, {name}", "MiB", [peaks.tree / MIB], "budget", [budget_mib], 1)


def _judge_on_qnn(source: Path, answer: Any, result: Path) -> None:
    assert answer["report"]["proof"]["verified"] == "outputs"
    stock.assert_runs_like(
        source, _FEED, result, provider=stock.QNN, options=answer["provider_options"], tolerance=0.05
    )
