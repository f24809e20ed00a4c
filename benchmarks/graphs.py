"""How time and memory grow with the number of nodes, outside the vendor's compiler."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx
from onnx import helper

from benchmarks import ours
from benchmarks.results import MIB, Result
from tests.support import models

_DEPTH = 50


def wide_graph(nodes: int) -> onnx.ModelProto:
    """Chains of small layers side by side, each with weights of its own, that one Concat joins."""
    made, weights, ends = [], [], []
    for chain in range(nodes // _DEPTH):
        value = "x"
        for layer in range(_DEPTH // 2):
            weights.append(models.weight(name := f"w{chain}_{layer}", 8, 8))
            made.append(helper.make_node("MatMul", [value, name], [f"m{name}"]))
            made.append(helper.make_node("Tanh", [f"m{name}"], [value := f"t{name}"]))
        ends.append(value)
    made.append(helper.make_node("Concat", ends, ["y"], axis=0))
    graph: onnx.ModelProto = models.model(
        made, weights, [models.value("x", (1, 8))], [models.value("y", (len(ends), 8))]
    )
    return graph


def chain(nodes: int) -> onnx.ModelProto:
    """Small layers one after the other, each with weights of its own."""
    made, weights, value = [], [], "x"
    for layer in range(nodes // 2):
        weights.append(models.weight(name := f"w{layer}", 8, 8))
        made.append(helper.make_node("MatMul", [value, name], [f"m{layer}"]))
        made.append(helper.make_node("Tanh", [f"m{layer}"], [value := f"t{layer}"]))
    graph: onnx.ModelProto = models.model(made, weights, [models.value("x", (1, 8))], [models.value(value, (1, 8))])
    return graph


def run(folder: Path, rounds: int) -> Iterator[Result]:
    yield from _growth("", wide_graph, 50_000, folder, rounds)
    # OpenVINO's own time for a chain grows with the square of its length, so this one is shorter.
    yield from _growth("a chain of ", chain, 10_000, folder, rounds)


def _growth(
    kind: str, make: Callable[[int], onnx.ModelProto], nodes: int, folder: Path, rounds: int
) -> Iterator[Result]:
    paths = [models.saved(make(size), folder / f"{make.__name__}{size}.onnx") for size in (nodes, nodes // 10)]
    large, small = zip(
        *([_outside_the_vendor(folder, path) for path in paths] for _ in range(min(rounds, 2))), strict=True
    )
    for position, (what, unit) in enumerate([("time", "s"), ("heap of the preparation", "MiB")]):
        own, theirs = ([each[position] for each in runs] for runs in (large, small))
        yield Result(f"{kind}{nodes:,} nodes: {what}", unit, own, f"{nodes // 10:,} nodes", theirs, 12)


def _outside_the_vendor(folder: Path, model: Path) -> tuple[float, float]:
    """The whole request but for OpenVINO's compile and its load; and the heap of the step that has no vendor."""
    with ours.fresh_server(folder) as server:
        started = time.perf_counter()
        report = ours.compile_upload(server, model, verify="load")["report"]
        seconds = time.perf_counter() - started - sum(report["startup"].values())
    return seconds, report["phases"][0]["peak_heap_bytes"] / MIB
