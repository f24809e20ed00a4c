"""Run a model on the CPU provider, and see what happens inside it."""

import contextlib
import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from ep_context.compile.backends.interface import Runner, Values
from ep_context.compile.graph.cutter import Cutter
from ep_context.compile.graph.runtime import RUNTIME_ERRORS, cpu_session, run_session, stopping_after
from ep_context.compile.inputs.generation import InputGenerator, RejectedInputsError
from ep_context.walk import all_nodes

_SEARCH_SECONDS = 5
_LOOP_SECONDS = 60


def shape_name(value: str) -> str:
    """Return the output under which a probe gives the shape of a value."""
    return f"{value}/epcache.shape"


def probe_of(cutter: Cutter, values: Collection[str], shapes: Collection[str] = ()) -> onnx.ModelProto:
    """Return as much of the model as it takes to give `values`, and the shapes of `shapes`. It has the same inputs."""
    makers = [cutter.maker[name] for name in (*values, *shapes) if name in cutter.maker]
    probe = cutter.submodel(cutter.with_ancestors(makers), {})
    graph = probe.graph
    for field in ("input", "output"):
        graph.ClearField(field)
    graph.input.extend(cutter.model.graph.input)
    graph.node.extend(helper.make_node("Shape", [name], [shape_name(name)]) for name in shapes)
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in (*values, *map(shape_name, shapes)))
    return probe


def open_on_cpu(model: onnx.ModelProto, folder: Path, *, optimised: bool = False) -> Runner:
    """Open a model whose large weights lie in `folder`."""
    return functools.partial(run_session, cpu_session(model.SerializeToString(), folder, optimised=optimised))


def run_on_generated_inputs(probe: onnx.ModelProto, folder: Path) -> list[dict[str, Any]]:
    """Return the outputs for each of two generated cases that the model accepts."""
    generator, runs = InputGenerator(probe), list[Values]()
    if not generator.unranked:
        with contextlib.suppress(*RUNTIME_ERRORS):
            session = cpu_session(probe.SerializeToString(), folder)
            may_not_end = any(node.op_type == "Loop" for node in all_nodes(probe))
            with stopping_after(_LOOP_SECONDS) if may_not_end else contextlib.nullcontext() as options:
                run = functools.partial(run_session, session, options=options)
                for number in range(2):
                    with contextlib.suppress(RejectedInputsError):
                        runs.append(generator.generate(number, run, _SEARCH_SECONDS).outputs)
    return runs
