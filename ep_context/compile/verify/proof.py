"""The prove step: open the artifact from its own folder, and compare it with the source on the CPU."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from ep_context.compile.messages import (
    ARTIFACT_FOLDER,
    ARTIFACT_MODEL,
    Difference,
    Proved,
    ProveRequest,
)
from ep_context.compile.runtime import RUNTIME_ERRORS, explain, plugin_session, run_session
from ep_context.compile.verify.compare import difference
from ep_context.compile.verify.reference import Outputs, Reference, run_source
from ep_context.compile.verify.samples import Feed
from ep_context.errors import ModelError


def run(request: ProveRequest) -> Proved:
    folder = Path(request["folder"])
    reference = run_source(folder, request["samples"]) if request["compare"] else Reference([])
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


def _run_with_plugin(model: Path, request: ProveRequest, feeds: list[Feed]) -> tuple[float, list[Outputs]]:
    started = time.perf_counter()
    with _loading():
        session = plugin_session(model, request["recipe"])
    seconds = time.perf_counter() - started
    with _running():
        return seconds, [run_session(session, feed) for feed in feeds]


def _run_piecewise(model: Path, request: ProveRequest, feeds: list[Feed]) -> tuple[float, list[Outputs]]:
    from ep_context.compile.verify.piecewise import Piecewise  # other targets' toolchains need no openvino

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
