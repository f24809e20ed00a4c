"""The prove step: open the artifact from its own folder, and compare it with the source on the CPU."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from ep_context.compilers.runtime import RUNTIME_ERRORS, cpu_session, explain, plugin_session
from ep_context.errors import ModelError
from ep_context.randomness import random_outputs
from ep_context.signature import describe_type
from ep_context.steps.messages import (
    ARTIFACT_FOLDER,
    ARTIFACT_MODEL,
    PREPARED_MODEL,
    SOURCE_MODEL,
    Difference,
    Proved,
    ProveRequest,
)
from ep_context.verify.compare import difference, has_finite_values
from ep_context.verify.samples import Feed, generate_inputs, read_samples

Outputs = dict[str, Any]


class _Reference(NamedTuple):
    cases: list[tuple[Feed, Outputs]]
    reason: str | None = None


def run(request: ProveRequest) -> Proved:
    folder = Path(request["folder"])
    reference = _reference(folder, request["samples"]) if request["compare"] else _Reference([])
    runner = _run_piecewise if request["prover"] == "openvino" else _run_with_plugin
    model = (folder / ARTIFACT_FOLDER / ARTIFACT_MODEL).absolute()
    load_seconds, results = runner(model, request, [feed for feed, _ in reference.cases])
    worst: dict[str, Difference] = {}
    for (_, expected), actual in zip(reference.cases, results, strict=True):
        for name, wanted in expected.items():
            found = difference(actual[name], wanted)
            if name not in worst or found["error"] > worst[name]["error"]:
                worst[name] = found
    return {"load_seconds": load_seconds, "differences": worst, "reason": reference.reason}


def _reference(folder: Path, samples: dict[str, str]) -> _Reference:
    """What the source gives on the CPU provider, for each output that can be compared."""
    graph = onnx.load(folder / PREPARED_MODEL, load_external_data=False).graph
    names, random = [value.name for value in graph.output], random_outputs(graph)
    feeds = read_samples(folder, samples, graph.input) if samples else generate_inputs(graph.input)
    if not feeds:
        return _Reference([], "inputs cannot be generated, as one is not a tensor of known rank")
    try:
        session = cpu_session(folder / SOURCE_MODEL)
    except RUNTIME_ERRORS as error:
        return _Reference([], f"the CPU provider cannot run the source: {explain(error)}")

    cases, rejection = [], None
    for feed in feeds:
        try:
            outputs = _run_session(session, feed)
        except RUNTIME_ERRORS as error:
            if foreign := _beyond_numpy(graph):
                return _Reference([], f"ONNX Runtime's Python interface cannot pass {foreign}, as NumPy lacks the type")
            if samples:
                raise ModelError("invalid_samples", f"The source rejects the sample inputs: {explain(error)}") from None
            rejection = f"the source rejects the generated inputs: {explain(error)}"
            continue
        # Sample inputs may switch the noise off, as a voice's noise scales of 0 do.
        again = [_run_session(session, feed) for _ in range(2 if samples and random else 0)]
        steady = {n for n in random if again and all(not difference(each[n], outputs[n])["error"] for each in again)}
        kept = [name for name in names if (name not in random or name in steady) and has_finite_values(outputs[name])]
        if kept:
            cases.append((feed, {name: outputs[name] for name in kept}))

    skipped = [name for name in names if all(name not in outputs for _, outputs in cases)]
    if not skipped:
        return _Reference(cases)
    listed = ", ".join(map(repr, skipped))
    if set(skipped) <= set(random):
        return _Reference(cases, f"the model draws random numbers, so {listed} cannot be compared")
    if rejection and not cases:
        return _Reference(cases, rejection)
    return _Reference(cases, f"the source gives random or no finite values for {listed} on these inputs")


def _beyond_numpy(graph: onnx.GraphProto) -> str:
    """The inputs and outputs of types such as bfloat16 and int4, described."""
    return ", ".join(
        f"{value.name!r} {describe_type(value.type)}"
        for value in (*graph.input, *graph.output)
        if value.type.HasField("tensor_type") and value.type.tensor_type.elem_type >= onnx.TensorProto.BFLOAT16
    )


def _run_session(session: Any, feed: Feed) -> Outputs:
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))


def _run_with_plugin(model: Path, request: ProveRequest, feeds: list[Feed]) -> tuple[float, list[Outputs]]:
    started = time.perf_counter()
    with _loading():
        session = plugin_session(model, request["recipe"])
    seconds = time.perf_counter() - started
    with _running():
        return seconds, [_run_session(session, feed) for feed in feeds]


def _run_piecewise(model: Path, request: ProveRequest, feeds: list[Feed]) -> tuple[float, list[Outputs]]:
    from ep_context.verify.piecewise import Piecewise  # other targets' toolchains need no openvino

    runner = Piecewise(model, request["recipe"])
    results = [{**feed, **runner.constant_outputs()} for feed in feeds]
    for load, nodes in runner.pieces():
        with _loading():
            piece = load()
        with _running():
            for values in results:
                runner.advance(piece, nodes, values)
        del piece  # freed before the next one is loaded
    return runner.load_seconds, results


@contextlib.contextmanager
def _loading() -> Iterator[None]:
    try:
        yield
    except RUNTIME_ERRORS as error:
        raise ModelError("load_failed", f"The compiled model does not load: {explain(error)}") from None


@contextlib.contextmanager
def _running() -> Iterator[None]:
    try:
        yield
    except RUNTIME_ERRORS as error:
        raise ModelError(
            "output_mismatch",
            f"The compiled model fails on inputs that the source accepts: {explain(error)} "
            "Fix its shapes (dim, shape), send real sample inputs (samples), or use verify=load.",
        ) from None
