"""What a proof compares with: the source's own outputs on the CPU provider."""

from pathlib import Path
from typing import Any, NamedTuple

import onnx

from ep_context.compile.messages import PREPARED_MODEL, SOURCE_MODEL
from ep_context.compile.randomness import random_outputs
from ep_context.compile.runtime import RUNTIME_ERRORS, cpu_session, explain, run_session
from ep_context.compile.verify.compare import difference, has_finite_values
from ep_context.compile.verify.samples import Feed, generate_inputs, read_samples
from ep_context.errors import ModelError
from ep_context.signature import describe_type

Outputs = dict[str, Any]


class Reference(NamedTuple):
    cases: list[tuple[Feed, Outputs]]
    reason: str | None = None


def run_source(folder: Path, samples: dict[str, str]) -> Reference:
    """What the source gives on the CPU provider, for each output that can be compared."""
    graph = onnx.load(folder / PREPARED_MODEL, load_external_data=False).graph
    names, random = [value.name for value in graph.output], random_outputs(graph)
    feeds = read_samples(folder, samples, graph.input) if samples else generate_inputs(graph.input)
    if not feeds:
        return Reference([], "inputs cannot be generated, as one is not a tensor of known rank")
    try:
        session = cpu_session(folder / SOURCE_MODEL)
    except RUNTIME_ERRORS as error:
        return Reference([], f"the CPU provider cannot run the source: {explain(error)}")

    cases, rejection = [], None
    for feed in feeds:
        try:
            outputs = run_session(session, feed)
        except RUNTIME_ERRORS as error:
            if foreign := _beyond_numpy(graph):
                return Reference([], f"ONNX Runtime's Python interface cannot pass {foreign}, as NumPy lacks the type")
            if samples:
                raise ModelError("invalid_samples", f"The source rejects the sample inputs: {explain(error)}") from None
            rejection = f"the source rejects the generated inputs: {explain(error)}"
            continue
        # Sample inputs may switch the noise off, as a voice's noise scales of 0 do.
        again = [run_session(session, feed) for _ in range(2 if samples and random else 0)]
        steady = {n for n in random if again and all(not difference(each[n], outputs[n])["error"] for each in again)}
        kept = [name for name in names if (name not in random or name in steady) and has_finite_values(outputs[name])]
        if kept:
            cases.append((feed, {name: outputs[name] for name in kept}))

    skipped = [name for name in names if all(name not in outputs for _, outputs in cases)]
    if not skipped:
        return Reference(cases)
    listed = ", ".join(map(repr, skipped))
    if set(skipped) <= set(random):
        return Reference(cases, f"the model draws random numbers, so {listed} cannot be compared")
    if rejection and not cases:
        return Reference(cases, rejection)
    return Reference(cases, f"the source gives random or no finite values for {listed} on these inputs")


def _beyond_numpy(graph: onnx.GraphProto) -> str:
    """The inputs and outputs of types such as bfloat16 and int4, described."""
    return ", ".join(
        f"{value.name!r} {describe_type(value.type)}"
        for value in (*graph.input, *graph.output)
        if value.type.HasField("tensor_type") and value.type.tensor_type.elem_type >= onnx.TensorProto.BFLOAT16
    )
