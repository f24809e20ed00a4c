"""The compile step, from `prepared.onnx` to the artifact folder."""

import hashlib
import itertools
import json
from pathlib import Path

import onnx

from ep_context.compile.backends import backend_for
from ep_context.compile.backends.interface import Backend
from ep_context.compile.graph.defaults import rename_optional_inputs
from ep_context.compile.graph.names import node_label
from ep_context.compile.messages import KNOWN_FAULTS, PREPARED_MODEL, Built, CompileRequest, Cuts, ModelPlan
from ep_context.compile.partition.artifact import finish
from ep_context.compile.partition.builder import Builder
from ep_context.compile.rewrites.repairs import apply_plan


def run(request: CompileRequest) -> list[Built]:
    """Compile each model into its artifact folder, and describe the results."""
    plans = request["models"]
    backends = [backend_for(request["recipe"], request["route"], Path(plan["folder"])) for plan in plans]
    if len(plans) == 1:
        return [finish(_compile_alone(plans[0], backends[0], request["cuts"]), backends[0], plans[0])]
    pairs = list(zip(plans, backends, strict=True))
    builders = [_builder(plan, backend, request["cuts"], offers_norms=True) for plan, backend in pairs]
    unfinished = {backend: builder.rounds() for backend, builder in zip(backends, builders, strict=True)}
    for number in itertools.count():
        for backend in unfinished:
            backend.share_blob(backends[0].folder / f"group-{number}", closes_group=backend is [*unfinished][-1])
        if not (unfinished := {backend: rounds for backend, rounds in unfinished.items() if next(rounds, False)}):
            break
    return [finish(*each) for each in zip(builders, backends, plans, strict=True)]


def _compile_alone(plan: ModelPlan, backend: Backend, cuts: Cuts) -> Builder:
    """Compile one model, and offer its norms only if that fails: an offer costs a session, and is rarely refused."""
    builder = _builder(plan, backend, cuts, offers_norms=False)
    builder.compile()
    if builder.needs_offers():
        builder = _builder(plan, backend, cuts, offers_norms=True)
        builder.compile()
    return builder


def _builder(plan: ModelPlan, backend: Backend, cuts: Cuts, *, offers_norms: bool) -> Builder:
    model = onnx.load(backend.folder / PREPARED_MODEL, load_external_data=False)
    faults = backend.known_faults(model)
    _note_known_faults(model, faults, backend.folder)
    on_cpu = apply_plan(model, plan, backend, faults)
    rename_optional_inputs(model.graph)
    builder = Builder(model, backend, _name(plan), on_cpu, cuts, offers_norms=offers_norms)
    builder.placement.move_slivers()  # not in a trial, which has to compile the very nodes that it is given
    return builder


def _note_known_faults(model: onnx.ModelProto, faults: dict[int, str], folder: Path) -> None:
    """Leave a sentence for each of the vendor's rules that applies. It is in a file, since the compile may yet fail."""
    first = {reason: model.graph.node[index] for index, reason in reversed(faults.items())}
    found = [f"The {node.op_type} node {node_label(node)!r} is unsafe: {why}." for why, node in first.items()]
    (folder / KNOWN_FAULTS).write_text(json.dumps(found))


def _name(plan: ModelPlan) -> str:
    """Return the start of the partitions' names. One process may load an artifact, and then its repair."""
    repairs = sorted((repair["output"], repair["action"]) for repair in plan["repairs"])
    return f"epcache_{hashlib.sha256(json.dumps([plan['key'], repairs]).encode()).hexdigest()[:16]}"
