"""Read the float model that a quantised one is compared with, and refuse one that cannot stand in its place."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx

from ep_context.compile.graph.runtime import RUNTIME_ERRORS, cpu_session, explain
from ep_context.compile.graph.shapes import types_agree
from ep_context.compile.inputs.stated_values import StatedInputs, constants_for, make_constant, shrink_to_one
from ep_context.compile.messages import REFERENCE_FOLDER, SOURCE_MODEL, PrepareRequest
from ep_context.compile.passes.source.reader import read_source
from ep_context.signature import describe_type, true_inputs
from epcache_base.problems import ModelError

_MAX_NAMED = 3


def prepare_reference(request: PrepareRequest, prepared: onnx.GraphProto) -> None:
    """Write the reference beside its files, with its weights in place. Raises `ModelError` if it is of no use."""
    folder = Path(request["folder"])
    own, reference = folder / REFERENCE_FOLDER, request["reference"]
    limits = request["max_graph_bytes"], request["max_tensor_bytes"]
    try:
        model, _ = read_source(own, reference["model"], reference["files"], *limits)
    except ModelError as error:
        raise ModelError(error.code, f"The reference cannot be used. {error.detail}") from None
    inputs = {value.name: value for value in model.graph.input}
    fixed = {name: number for name, number in StatedInputs.read(folder).fixed.items() if name in inputs}
    shrink_to_one(model.graph.input, fixed)
    make_constant(model, constants_for(inputs, fixed))
    fed = {value.name for value in (*true_inputs(model.graph), *prepared.input)}
    mismatches = [
        *_mismatches("input", [value for value in model.graph.input if value.name in fed], prepared.input),
        *_mismatches("output", model.graph.output, prepared.output),
    ]
    if mismatches:
        more = f"; and {len(mismatches) - _MAX_NAMED} more" if len(mismatches) > _MAX_NAMED else ""
        raise ModelError(
            "invalid_request",
            f"The reference must have the model's inputs and outputs, but {'; '.join(mismatches[:_MAX_NAMED])}{more}. "
            "Name the float model that this one was quantised from, or leave the reference out.",
        )
    (own / SOURCE_MODEL).write_bytes(model.SerializeToString())
    try:
        cpu_session(own / SOURCE_MODEL)
    except RUNTIME_ERRORS as error:
        raise ModelError("invalid_model", f"The CPU provider cannot run the reference: {explain(error)}") from None


def _mismatches(
    kind: str, in_reference: Sequence[onnx.ValueInfoProto], in_model: Sequence[onnx.ValueInfoProto]
) -> Iterator[str]:
    """Describe each difference. A size that is free in one of the two may be anything in the other."""
    theirs, ours = ({value.name: value.type for value in values} for values in (in_reference, in_model))
    for name in {**ours, **theirs}:
        if name not in theirs or name not in ours:
            yield f"only the {'model' if name in ours else 'reference'} has the {kind} {name!r}"
        elif not types_agree(theirs[name], ours[name]):
            yield f"its {kind} {name!r} is {describe_type(theirs[name])} and not {describe_type(ours[name])}"
