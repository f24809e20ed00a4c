"""Chat models from onnxruntime-genai's builder, compiled for QNN with default options."""

import contextlib
import json
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from benchmarks.folders import CHAT, exported
from benchmarks.results import MIB, Check
from ep_context import tensors
from tests.support import runtimes
from tests.support.proxy import Proxy
from tests.support.servers import EPCACHE, Server, epcache, epcache_json

_TARGET = ["--target", "qnn-htp-v73"]
_FIRST_TOKENS = 4
_MOST_SECONDS, _MOST_SIZE, _MOST_HEAP = 300, 1.15, 4 << 30
# Those of Llama-3.2-3B.
_LAYERS, _WIDTH, _INNER, _HEADS, _KV_HEADS, _HEAD, _VOCABULARY, _CONTEXT = 28, 3072, 8192, 24, 8, 128, 128_256, 131_072
_BLOCK = 32


def run(folder: Path, _rounds: int) -> Iterator[Check]:
    source, data = exported("smollm2-genai"), ["--data-dir", folder / "data"]
    started = time.monotonic()
    bundle = epcache_json("compile", source, *_TARGET, "-o", folder / "shared", *data)
    seconds, report = time.monotonic() - started, bundle["models"]["model.prompt.onnx"]["report"]
    chat = [(each["description"], round(each["error"], 3)) for each in report["conversation"]["compiled"]]
    yield Check("SmolLM2 int4's build", f"{seconds:.0f} s", f"its chat: {chat}", "≤ 300 s", seconds <= _MOST_SECONDS)
    yield _size(folder / "shared", source)

    epcache("compile", source, *_TARGET, "-o", folder / "apart", *data, "--no-share-weights", "--verify", "load")
    case = {"source": source, "compiled": folder / "apart", "chats": [[CHAT]], "steps": _FIRST_TOKENS - 1}
    ((exchanges,),) = runtimes.chat([case])
    same, worst = (
        sum(each["source"] == each["compiled"] for each in exchanges),
        max(each["error"] for each in exchanges),
    )
    found = f"{same} of {_FIRST_TOKENS} are the source's"
    yield Check(
        "its first tokens in the stock package", found, f"scores within {worst:.3f}", "all", same == _FIRST_TOKENS
    )


def fine_tune(folder: Path, _rounds: int) -> Iterator[Check]:
    """What a sidecar downloads once one layer's weights have changed. The proof is cut short, as it changes no byte."""
    source = exported("smollm2-genai")
    tuned = shutil.copytree(source, folder / "tuned")
    for tensor in onnx.load(tuned / "model.onnx", load_external_data=False).graph.initializer:
        if ".layers.15." in tensor.name and tensor.data_type == TensorProto.UINT8:
            span = tensors.external_payload(tensor, tuned.joinpath)
            np.memmap(span.path, np.uint8, "r+", span.offset, span.size)[::3] ^= 1
    with Server(folder / "server", proof_timeout=40) as server, contextlib.closing(Proxy(server.url)) as way:
        moved = []
        for version, model in enumerate((source, tuned), 1):
            epcache("model", "push", model, f"chat:{version}", "--verify", "load", "--server", server.url)
            before = sum(way.passed.values())
            command = ["sidecar", f"chat:{version}", "--once", *_TARGET, "--server", way.url, "-o", folder / "laptop"]
            subprocess.run([f"{EPCACHE}-client", *map(str, command)], check=True, capture_output=True)
            moved.append((sum(way.passed.values()) - before) / MIB)
    found = f"{moved[1]:.1f} MiB, a share of {moved[1] / moved[0]:.3f}"
    yield Check("a fine-tune of one layer of 30", found, f"at first: {moved[0]:.1f} MiB", "less", moved[1] < moved[0])


def large(folder: Path, _rounds: int) -> Iterator[Check]:
    """The emulator would take many minutes for one token, so the proof gets less time than it has by default."""
    source = _LargeModel(folder / "source").save()
    settings = {"compile_memory": _MOST_HEAP, "proof_timeout": 120}
    bundle = epcache_json("compile", source, *_TARGET, "-o", folder / "out", "--data-dir", folder / "data", **settings)
    reports = [each["report"] for each in bundle["models"].values()]
    phases = [phase for report in reports for phase in report["phases"]]
    highest = max(phases, key=lambda phase: phase["peak_heap_bytes"])
    facts = f"verified: {[each['proof']['verified'] for each in reports]}; {len([*folder.glob('out/*.bin')])} blobs; "
    facts += ", ".join(f"{each['name']} {each['seconds']:.0f} s {each['peak_heap_bytes'] >> 20} MiB" for each in phases)
    found = f"{highest['peak_heap_bytes'] / MIB:,.0f} MiB, in {highest['name']}"
    yield Check("the heap for Llama-3.2-3B's shape", found, facts, "≤ 4 GiB", highest["peak_heap_bytes"] <= _MOST_HEAP)
    yield _size(folder / "out", source)


def _size(compiled: Path, source: Path) -> Check:
    ours, theirs = (sum(path.stat().st_size for path in each.glob("[!.]*")) for each in (compiled, source))
    found = f"{ours / theirs:.3f} times the source"
    return Check("its folder", found, f"source: {theirs / MIB:,.0f} MiB", "≤ 1.15", ours <= _MOST_SIZE * theirs)


class _LargeModel:
    """Random 4-bit weights in the graph that the builder writes. The builder itself would need 13 GB of floats."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._folder, self._random = folder, np.random.default_rng(0)
        self._graph = onnx.GraphProto(name="main")

    def save(self) -> Path:
        graph = self._graph
        graph.input.append(helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "length"]))
        graph.input.append(helper.make_tensor_value_info("attention_mask", TensorProto.INT64, ["batch", "total"]))
        graph.output.append(
            helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", "length", _VOCABULARY])
        )
        one = self._weight(np.ones(1, np.int64))
        last = self._add("Sub", self._add("ReduceSum", "attention_mask", one), one)
        total = self._add("Gather", self._add("Shape", "attention_mask"), self._weight(np.ones((), np.int64)))
        lengths = [self._add("Cast", each, to=TensorProto.INT32) for each in (last, total)]
        angles = np.outer(np.arange(_CONTEXT), 5e5 ** -np.linspace(0, 1, _HEAD // 2, endpoint=False))
        tables = [self._weight(each(angles).astype(np.float32)) for each in (np.cos, np.sin)]
        table, scales = self._packed(_WIDTH, _VOCABULARY)
        rows = self._add("Reshape", table, self._weight(np.array([_VOCABULARY, _WIDTH // 2])))
        blocks = {"bits": 4, "block_size": _BLOCK, "gather_axis": 0, "quantize_axis": 1}
        states = self._add("GatherBlockQuantized", rows, "input_ids", scales, width=_WIDTH, **blocks)
        for layer in range(_LAYERS):
            states = self._add("Add", states, self._attention(layer, self._norm(states), [*lengths, *tables]))
            normed = self._norm(states)
            gate, up = (self._product(normed, _WIDTH, _INNER) for _ in range(2))
            inner = self._add("Mul", self._add("Mul", gate, self._add("Sigmoid", gate)), up)
            states = self._add("Add", states, self._product(inner, _INNER, _WIDTH))
        self._product(self._norm(states), _WIDTH, _VOCABULARY, (table, scales))
        graph.node[-1].output[0] = "logits"
        opsets = [helper.make_opsetid("", 22), helper.make_opsetid("com.microsoft", 1)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), self._folder / "model.onnx")
        config = {"model": {"type": "llama", "context_length": _CONTEXT, "decoder": {"filename": "model.onnx"}}}
        (self._folder / "genai_config.json").write_text(json.dumps(config))
        return self._folder

    def _attention(self, layer: int, states: str, more: list[str]) -> str:
        pasts, presents = (
            [f"{side}.{layer}.{kind}" for kind in ("key", "value")] for side in ("past_key_values", "present")
        )
        for values, names, length in ((self._graph.input, pasts, "past"), (self._graph.output, presents, "total")):
            shape: list[str | int] = ["batch", _KV_HEADS, length, _HEAD]
            values.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in names)
        packed = self._product(states, _WIDTH, (_HEADS + 2 * _KV_HEADS) * _HEAD)
        heads = {"num_heads": _HEADS, "kv_num_heads": _KV_HEADS, "do_rotary": 1}
        mixed = self._add("GroupQueryAttention", packed, "", "", *pasts, *more, width=_HEADS * _HEAD, **heads)
        self._graph.node[-1].output.extend(presents)
        return self._product(mixed, _HEADS * _HEAD, _WIDTH)

    def _norm(self, states: str) -> str:
        scale = self._weight(self._random.uniform(0.5, 1.5, _WIDTH).astype(np.float32))
        return self._add("SimplifiedLayerNormalization", states, scale, axis=-1, epsilon=1e-5)

    def _product(self, states: str, rows: int, columns: int, weights: tuple[str, str] | None = None) -> str:
        sizes = {"K": rows, "N": columns, "bits": 4, "block_size": _BLOCK, "accuracy_level": 4}
        return self._add("MatMulNBits", states, *(weights or self._packed(rows, columns)), width=columns, **sizes)

    def _packed(self, rows: int, columns: int) -> tuple[str, str]:
        nibbles = self._random.integers(256, size=(columns, rows // _BLOCK, _BLOCK // 2), dtype=np.uint8)
        scales = self._random.uniform(-0.2, 0.2, (columns, rows // _BLOCK)).astype(np.float32) / rows**0.5
        return self._weight(nibbles), self._weight(scales)

    def _weight(self, values: Any) -> str:
        name, element = f"weight{len(self._graph.initializer)}", helper.np_dtype_to_tensor_dtype(values.dtype)
        tensor = self._graph.initializer.add(name=name, data_type=element, dims=values.shape)
        with (self._folder / "model.onnx.data").open("ab") as file:
            tensors.point_at(tensor, "model.onnx.data", file.tell(), values.nbytes)
            values.tofile(file)
            file.write(bytes(-values.nbytes % 64))
        return name

    def _add(self, operator: str, *inputs: str, width: int | None = None, **how: Any) -> str:
        """With a `width`, it is one of Microsoft's operators, whose output's shape the builder states."""
        name = f"value{len(self._graph.node)}"
        self._graph.node.append(
            helper.make_node(operator, inputs, [name], domain="com.microsoft" if width else "", **how)
        )
        if width:
            self._graph.value_info.append(
                helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", "length", width])
            )
        return name
