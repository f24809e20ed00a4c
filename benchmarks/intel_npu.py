"""Real models for Intel's NPU, under Wine. Nothing here can run the results."""

import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import folders, heap, ours, peers, subjects, synthetic
from benchmarks.results import MIB, Check, Result
from tests.support import models
from tests.support.servers import EPCACHE, Server

TARGET = "openvino-npu-4000"


def run(folder: Path, _rounds: int) -> Iterator[Result | Check]:
    add = [EPCACHE, "toolchain", "add", "npu", "--platform", "windows-amd64", "--data-dir", str(folder / "data")]
    subprocess.run(add, check=True, capture_output=True)
    cases: list[tuple[str, Path, dict[str, int]]] = [
        ("MiniLM at 1×128", models.minilm(), subjects.TOKENS),  # noqa: RUF001
        ("ResNet-50", subjects.exported("resnet50"), {}),
        ("whisper-tiny's encoder", folders.exported("whisper-tiny") / "encoder_model.onnx", {"batch_size": 1}),
        ("512 MiB", synthetic.write_model(folder / "source", 512 * MIB), {}),
    ]
    with Server(folder) as server:
        for name, model, dims in cases:
            with heap.watch(server.process.pid) as peaks:
                sizes = [f"{dimension}={size}" for dimension, size in dims.items()]
                answer = ours.compile_upload(server, model, target=TARGET, dim=sizes, embed=True)
                ours.download(server, answer)
            yield _is_whole(f"{name} for `{TARGET}`", answer)
            stock = peers.growth_under_wine(model, target=TARGET, dims=dims)
            yield Result("its heap", "MiB", [peaks.growth / MIB], "stock, under Wine", [stock], 1)


def _is_whole(title: str, answer: Any) -> Check:
    report, size = answer["report"], answer["files"][0]["size"] / MIB
    found = f"partitions {report['partitions']}, nodes on the CPU {report['nodes_on_cpu']}, {size:,.0f} MiB"
    return Check(title, found, "", "1 partition", report["partitions"] == 1)
