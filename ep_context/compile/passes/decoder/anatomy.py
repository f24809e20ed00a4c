"""Find the parts of a decoder as onnxruntime-genai's builder writes it, and refuse any other."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import onnx
from onnx import helper, numpy_helper

from ep_context.compile.graph.cutter import Cutter
from ep_context.compile.graph.names import listed, rename_values
from ep_context.compile.graph.operators import ATTENTION
from ep_context.signature import shape_of, value_types
from epcache_base.problems import ModelError

PAST, PRESENT, LAST_POSITION, TOTAL_LENGTH, TABLES = slice(3, 5), slice(1, 3), 5, 6, slice(7, 9)
"""Where GroupQueryAttention has these among its inputs and outputs."""
_FIRST_OPSET = 15


class Anatomy(NamedTuple):
    tokens: str
    mask: str
    positions: str | None
    logits: str
    """These four are inputs and an output of the decoder."""
    embedded: str
    final: str
    """What the first norm reads, and what the last one makes."""


def unsupported(cause: str) -> ModelError:
    """Return the refusal of a decoder that cannot be split."""
    return ModelError(
        "unsupported_decoder",
        f"The decoder cannot become a pipeline, as {cause}. Export it with onnxruntime-genai's builder for the CPU "
        "(-e cpu), choose a target that takes free shapes, or keep it as it is (exclude).",
    )


def attention_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Return the nodes that hold the cache."""
    return [node for node in model.graph.node if node.op_type == ATTENTION]


def anatomy_of(model: onnx.ModelProto) -> Anatomy:
    """Return the parts of a flat, sorted decoder. Raises `unsupported_decoder`."""
    cutter, graph, layers = Cutter(model), model.graph, attention_nodes(model)
    if not layers:
        raise unsupported(f"its attention is not {ATTENTION}, the only kind that can leave room in its cache")
    if next(each.version for each in model.opset_import if not each.domain) < _FIRST_OPSET:
        raise unsupported(f"its operator set is older than {_FIRST_OPSET}")
    caches = {name for node in layers for name in (*node.input[PAST], *node.output[PRESENT])}
    inputs, outputs = (
        [each.name for each in values if each.name not in caches] for values in (graph.input, graph.output)
    )
    if len(caches) != 4 * len(layers) or not caches <= {each.name for each in (*graph.input, *graph.output)}:
        raise unsupported("some layer has no cache of its own among the inputs and outputs")
    norms = [node for node in cutter.nodes if "Norm" in node.op_type]
    masks = _inputs_behind(cutter, (node.input[LAST_POSITION] for node in layers))
    tokens = _inputs_behind(cutter, [norms[0].input[0]] if norms else [])
    positions = "position_ids" if "position_ids" in inputs else None
    if len(masks) != 1 or len(tokens) != 1 or len(shape_of(value_types(graph)[tokens[0]]) or []) != 2:
        raise unsupported("it does not start from token ids and an attention mask")
    if others := [name for name in inputs if name not in (*masks, *tokens, positions)] + outputs[1:]:
        raise unsupported(f"it also has {listed(others)}, which a pipeline does not carry")
    before_logits = set(cutter.with_ancestors([cutter.maker[name] for name in outputs]))
    final = next((node.output[0] for node in norms[::-1] if cutter.maker[node.output[0]] in before_logits), None)
    if final is None:
        raise unsupported("no norm comes before its head")
    return Anatomy(tokens[0], masks[0], positions, outputs[0], norms[0].input[0], final)


def settle_rotary_tables(model: onnx.ModelProto, mask: str) -> int | None:
    """Have a decoder that changes its tables for a long text keep the first. Returns the length that they serve."""
    cutter, limit = Cutter(model), None
    for choice in (node for node in cutter.nodes if node.op_type == "If"):
        test = cutter.nodes[cutter.maker[choice.input[0]]] if choice.input[0] in cutter.maker else onnx.NodeProto()
        if (
            test.op_type == "Greater"
            and test.input[1] in cutter.weights
            and _inputs_behind(cutter, test.input) == [mask]
        ):
            limit = int(numpy_helper.to_array(cutter.weights[test.input[1]]).item())
            choice.input[0] = f"{choice.output[0]}/epcache.never"
            model.graph.initializer.append(helper.make_tensor(choice.input[0], onnx.TensorProto.BOOL, [], b"\0", True))
    return limit


def part_between(model: onnx.ModelProto, inputs: Sequence[str], outputs: Sequence[str], what: str) -> onnx.ModelProto:
    """Return the nodes that make `outputs` from `inputs` as a model. It lists neither yet."""
    cutter, found, unvisited = Cutter(model), set[int](), list(outputs)
    while unvisited:
        if (name := unvisited.pop()) in inputs or name in cutter.weights:
            continue
        if name not in cutter.maker:
            raise unsupported(f"{what} {listed([name])} in a way that is not known here")
        if cutter.maker[name] not in found:
            found.add(cutter.maker[name])
            unvisited += cutter.reads[cutter.maker[name]]
    part = cutter.submodel(sorted(found), value_types(model.graph))
    for field in ("input", "output"):
        part.graph.ClearField(field)
    return part


def declare(part: onnx.ModelProto, names: dict[str, str], *sides: Iterable[onnx.ValueInfoProto]) -> None:
    """Rename a part's values, and give it its inputs and outputs."""
    rename_values(part.graph, names)
    for field, values in zip((part.graph.input, part.graph.output), sides, strict=True):
        field.extend(values)
    ends = {value.name for value in (*part.graph.input, *part.graph.output)}
    for index in reversed([n for n, value in enumerate(part.graph.value_info) if value.name in ends]):
        del part.graph.value_info[index]


def _inputs_behind(cutter: Cutter, names: Iterable[str]) -> list[str]:
    read = set(names)
    for index in cutter.with_ancestors([cutter.maker[name] for name in read if name in cutter.maker]):
        read.update(cutter.reads[index])
    return [value.name for value in cutter.model.graph.input if value.name in read]
