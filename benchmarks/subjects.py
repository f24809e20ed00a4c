"""The real models."""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import uv

from tests.support import models

EXPORTS = Path(os.environ.get("BENCHMARK_EXPORTS") or Path.home() / ".cache" / "epcache-benchmarks")
TOKENS = {"batch_size": 1, "sequence_length": 128}


class Subject(NamedTuple):
    name: str
    path: Path


def real() -> Iterator[Subject]:
    yield Subject("MiniLM", models.minilm())
    yield Subject("MiniLM int8", models.minilm("model_quantized.onnx"))
    yield Subject(
        "Piper", models.from_hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    )
    yield Subject("ResNet-50", exported("resnet50"))
    yield Subject("GPT-2", exported("gpt2"))


def exported(name: str) -> Path:
    """Made once, with PyTorch in an environment of its own."""
    if not (path := EXPORTS / f"{name}.onnx").exists():
        script = Path(__file__).with_name("export_script.py")
        subprocess.run([uv.find_uv_bin(), "run", "--quiet", "--script", script, EXPORTS], check=True)
    return path
