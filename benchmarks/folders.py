"""Real exports, compiled as folders and run by their stock consumers. Nothing here is timed."""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.results import Check
from benchmarks.subjects import EXPORTS
from tests.support import runtimes
from tests.support.servers import AVX2, EPCACHE

CHAT = "<|im_start|>user\nWhat is gravity?<|im_end|>\n<|im_start|>assistant\n"
SENTENCE = "The weather is nice today, so we will walk to the market."
QNN = ["--target", "qnn-htp-v73", "--dim", "batch_size=1"]
PROVEN = "`verified: outputs`"
TOKENS = 32
# The CPU provider rounds an int4 model's activations to 8 bits, so a near tie sooner or later goes the other way.
FIRST_INT4_TOKENS = 8


def run(folder: Path, _rounds: int) -> Iterator[Check]:
    speech = folder / "sentence.wav"
    subprocess.run(["espeak-ng", "-s", "140", "-w", speech, SENTENCE], check=True)
    yield from _generates(folder, "SmolLM2 int4, onnxruntime-genai", "smollm2-genai", CHAT, FIRST_INT4_TOKENS)
    yield from _generates(folder, "SmolLM2 with a KV cache, optimum", "smollm2-optimum", CHAT)
    yield from _generates(folder, "whisper-tiny, optimum", "whisper-tiny", speech)
    yield from _generates(folder, "t5-small, optimum", "t5-small", f"translate English to German: {SENTENCE}")

    encoder = ["--include", "encoder_model.onnx", "--shape", "input_features=1x80x3000"]
    yield _proven(
        "whisper-tiny's encoder for QNN", _compile(folder, "whisper-tiny", folder / "encoder", *QNN, *encoder)
    )
    bundle = _compile(folder, "minilm-o2", folder / "minilm", *QNN, "--dim", "sequence_length=128")
    yield _proven("MiniLM O2 for QNN, 1 x 128", bundle, partitions=1)


def _generates(folder: Path, title: str, name: str, given: str | Path, first: int | None = None) -> Iterator[Check]:
    bundle = _compile(folder, name, folder / name / "out", "--target", AVX2)
    yield _proven(title, bundle)
    if "models" in bundle:
        case = runtimes.Case(name, exported(name), folder / name, str(given), TOKENS)
        yield _same_tokens(runtimes.consume(case)[0], first)


def exported(name: str) -> Path:
    if not (EXPORTS / name).exists():
        EXPORTS.mkdir(parents=True, exist_ok=True)
        runtimes.export(EXPORTS, "real", name)
    return EXPORTS / name


def _compile(folder: Path, name: str, out: Path, *options: str) -> Any:
    """The bundle, or the problem."""
    command = [EPCACHE, "compile", str(exported(name)), "-o", str(out), "--data-dir", str(folder / "data"), "--json"]
    return json.loads(subprocess.run([*command, *options], capture_output=True, check=False).stdout)


def _proven(title: str, bundle: Any, partitions: int | None = None) -> Check:
    goal = f"{PROVEN}, {partitions} partition" if partitions else PROVEN
    if "models" not in bundle:
        return Check(title, f"{bundle['code']}: {bundle['detail']}", "", goal, is_met=False)
    reports = {path: result["report"] for path, result in bundle["models"].items()}
    found = "; ".join(
        f"{path}: {each['proof']['verified']}, partitions {each['partitions']}, nodes on the CPU {each['nodes_on_cpu']}"
        for path, each in reports.items()
    )
    is_proven = all(each["proof"]["verified"] == "outputs" for each in reports.values())
    is_whole = all(partitions in (None, each["partitions"]) for each in reports.values())
    return Check(title, found, "", goal, is_proven and is_whole)


def _same_tokens(seen: Any, first: int | None) -> Check:
    ours, theirs = seen["compiled"], seen["source"]
    pairs = list(zip(ours["values"], theirs["values"], strict=False))
    same = next((number for number, (one, other) in enumerate(pairs) if one != other), len(pairs))
    found = f"the first {same} of {len(theirs['values'])} are equal: {ours['text']!r}"
    is_compiled = not {"CPU", "CPUExecutionProvider"} & set(ours["providers"])
    is_met = is_compiled and (same >= first if first else ours["values"] == theirs["values"])
    return Check(
        "its greedy tokens", found, f"source: {theirs['text']!r}", f"the first {first}" if first else "all", is_met
    )
