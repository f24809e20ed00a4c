"""The quantise step, from the uploaded float model to a quantised one with the same free shapes."""

import collections
from collections.abc import Sequence
from pathlib import Path

import onnx

from ep_context import tensors
from ep_context.compile.graph.defaults import default_of
from ep_context.compile.graph.names import node_id
from ep_context.compile.graph.runtime import RUNTIME_ERRORS, explain
from ep_context.compile.graph.weight_files import gather_weights
from ep_context.compile.inputs.calibration import Calibration, Example, read_calibration
from ep_context.compile.messages import QUANTISED_MODEL, QuantiseRequest, QuantiseResult, Raised
from ep_context.compile.passes.draft import Draft, Pass
from ep_context.compile.passes.source.reader import drop_documentation
from ep_context.compile.passes.source.selection import Selection
from ep_context.compile.passes.step import PASSES, open_draft, take_digest
from ep_context.compile.passes.transforms import flat_graph, folding
from ep_context.compile.quantise import float_model
from ep_context.compile.quantise.agreement import worst_error
from ep_context.compile.quantise.layout import MASKED, Layout
from ep_context.compile.quantise.ranges import Ranges, tame_masks
from ep_context.compile.quantise.search import Judge, Search, examples_for, shares
from ep_context.compile.quantise.weights import Weights
from ep_context.compile.quantise.widths import FLOAT, Units, Widths
from ep_context.compile.quantise.writer import Writer
from ep_context.signature import true_inputs
from ep_context.walk import all_tensors, operator_name
from epcache_base.memory import release_freed_memory
from epcache_base.problems import ModelError

FLOAT_PASSES: list[Pass] = [
    float_model.require_float,
    float_model.size_fixed_inputs,
    *PASSES[: PASSES.index(take_digest)],
    float_model.widen_halves,
    float_model.raise_opset,
    flat_graph.drop_inferable_types,
    float_model.fuse_layers,
    folding.fold_constants,
]
_ACTIVATION_BITS = {"w8a16": 16, "w8a8": 8}
_NAMES = {8: "8", 16: "16", FLOAT: "float"}
_LISTED_RAISED = 200


def run(request: QuantiseRequest) -> QuantiseResult:
    """Write the quantised model and its weights into the request's folder, and say what was done.

    Raises `ModelError` if the model or the calibration data is of no use, or if `max_error` cannot be met.
    """
    draft, _ = open_draft(request)
    drop_documentation(draft.proto)
    selection = Selection(draft.proto, request["options"]["cpu"])
    float_bytes = sum(tensors.byte_size(each) for each in all_tensors(draft.proto) if not each.string_data)
    for each in FLOAT_PASSES:
        each(draft)
    release_freed_memory()
    calibration = read_calibration(draft.folder, request["calibration"], true_inputs(draft.proto.graph))
    try:
        return _quantise(request, draft, selection.ids_in(draft.proto.graph), calibration, float_bytes)
    except RUNTIME_ERRORS as error:
        raise ModelError("invalid_calibration", f"The model rejects the calibration inputs: {explain(error)}") from None


def _quantise(
    request: QuantiseRequest, draft: Draft, kept: list[str], calibration: Calibration, float_bytes: int
) -> QuantiseResult:
    model, folder, (seen, held_out) = draft.proto, draft.folder, calibration
    layout = Layout(model, folder, kept, _inputs_with_masks(seen))
    print(f"Calibrating on {len(seen)} inputs, with {len(held_out)} more held out")
    units = Units(layout, Ranges(layout, folder, seen))
    if not units.of_node:
        cause = "No node of the model can be quantised: none works on float data outside a branch or a loop"
        raise ModelError("nothing_compiled", f"{cause}. Compile it without quantize, or fix what chooses the branch.")
    judge = Judge(model, folder, layout.judged(), [*held_out, *max(examples_for(units, calibration), key=len)])
    tame_masks(layout, units.ranges.mask_value)
    writer = Writer(units, Weights(folder))
    search, bits = Search(writer, judge, calibration), _ACTIVATION_BITS[request["options"]["quantize"]]
    widths = search.run(bits, request["aim"])
    quantised = writer.quantised(widths)
    found = judge.compare(quantised, held_out)
    if (error := worst_error(found)) > request["max_error"]:
        raise ModelError(
            "max_error_exceeded",
            f"Quantising cannot keep the error within {request['max_error']:g}. The best that it reached is "
            f"{error:.3g}, with every value in 16 bits or more and {shares(units, widths, None)[FLOAT]:.0%} of them in "
            "float. Raise max_error, calibrate on more inputs, or compile the float model.",
        )
    weights_file = _save(quantised, folder)
    raised = _raised(search, units, widths, bits)
    integer_nodes = units.node_widths(widths)
    floats = (node for index, node in enumerate(layout.cutter.nodes) if index not in integer_nodes)
    return {
        "weights_file": weights_file,
        "cpu": kept,
        "judged": layout.judged(),
        "calibration_inputs": len(seen),
        "held_out_inputs": len(held_out),
        "on_cpu": found,
        "float_bytes": float_bytes,
        "activation_bits": {_NAMES[width]: share for width, share in shares(units, widths, "activation").items()},
        "weight_bits": {_NAMES[width]: share for width, share in shares(units, widths, "weights").items()},
        "raised": raised[:_LISTED_RAISED],
        "raised_count": len(raised),
        "float_operators": collections.Counter(operator_name(n) for n in floats if node_id(n) in layout.data),
    }


def _inputs_with_masks(examples: Sequence[Example]) -> set[str]:
    arrays = ((name, array) for example in examples for name, array in example.read().items())
    return {name for name, array in arrays if array.dtype.kind == "f" and (array <= MASKED).any()}


def _raised(search: Search, units: Units, widths: Widths, activation_bits: int) -> list[Raised]:
    """Return what has more bits than the scheme gives it, the most harmful first."""
    found = []
    for unit, width in widths.items():
        if width > (activation_bits if unit.kind == "activation" else 8):
            (node, operator), (harm, count) = units.describe(unit), search.harms.get(unit, (0, 0))
            others = f" and {count - 1} like it" if count > 1 else " alone"
            why = f"rounding it{others} costs an error of {harm:.2g}" if count else "nothing less met the budget"
            entry = Raised(node=node, operator=operator, kind=unit.kind, to=_NAMES[width], reason=why)
            found.append((harm / max(count, 1) ** 0.5, entry))
    return [entry for _, entry in sorted(found, key=lambda pair: -pair[0])]


def _save(model: onnx.ModelProto, folder: Path) -> str | None:
    """Write the model with the defaults of its inputs, and its weights beside it. Returns their file's name."""
    for value in model.graph.input:
        if (default := default_of(value)) is not None:
            model.graph.initializer.append(default)
            value.ClearField("metadata_props")
    name = gather_weights([model], folder)
    (folder / QUANTISED_MODEL).write_bytes(model.SerializeToString())
    return name
