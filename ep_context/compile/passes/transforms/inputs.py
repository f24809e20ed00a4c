"""Settle a model's inputs: which are fed, which may be left out, which become constants, and their shapes."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import onnx
from onnx import TensorProto

from ep_context import tensors
from ep_context.compile.graph.defaults import note_default
from ep_context.compile.graph.runtime import formal_inputs
from ep_context.compile.graph.shapes import FLOATS, free_declared_sizes, set_shape, shapes_agree
from ep_context.compile.inputs.stated_values import (
    StatedInputs,
    check_ranges,
    constants_for,
    make_constant,
    require_inputs,
)
from ep_context.compile.messages import SOURCE_MODEL
from ep_context.compile.passes.draft import Changes, Draft
from ep_context.compile.passes.source.limits import require_bounded_inputs
from ep_context.compile.passes.transforms import input_shapes
from ep_context.signature import is_static, shape_of, true_inputs
from ep_context.walk import nested_nodes

_MAX_DEFAULT_BYTES = 1 << 20
_FIRST_IR_WITH_DEFAULTS = 4

# Each is matched against `Operator.operand`, as the operator's schema names it.
_WEIGHT = re.compile(
    r"(\w*Conv\w*|\w*Norm\w*|PRelu)\.(?!(x|input|skip|input_ids|segment_ids|mask|position_ids)$).*"
    r"|\w*(MatMul|Gemm)\w*\..*|(LSTM|GRU|RNN|DynamicQuantizeLSTM)\.[WRBP]|Q?Attention\.(weights?|bias)"
    r"|(DequantizeLinear|GatherBlockQuantized|Einsum)\..*|.*\.\w*_(scale|zero_point)|.*\.(cos|sin)_cache",
    re.IGNORECASE,
)
_LAYOUT = re.compile(r".*\.(shape|axes|pads|split|repeats|scales|sizes|starts|ends|steps)")
_TABLE = "Gather.data"
_SETTING = re.compile(r"(Add|Sub|Mul|Div|Greater|Less|Equal|\w+OrEqual|Where|If|NonMaxSuppression)\..*")
_REARRANGING = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_CHOSEN_NAME = re.compile(r"(?!.*(weight|bias|gamma|beta|eps))[a-z_]+(:0)?", re.IGNORECASE)

_Scope = tuple[str, str, str] | None
"""A local function, or None for the main graph."""


def settle_inputs(draft: Draft) -> Changes:
    """Apply the options to the model's inputs. One that has a default loses its initializer, and gets a note of it.

    Also writes the model that results are compared with. It takes what the artifact takes, and declares nothing stale.
    Raises `ModelError` for a shape, a range or a value that does not fit the model, or a shape that the target lacks.
    """
    model, graph, options, is_for_static = draft.proto, draft.proto.graph, draft.options, draft.static_shapes
    dims, shapes, ranges, fixed = options["dims"], options["shapes"], options["ranges"], options["fix"]
    named, required = [*shapes, *ranges, *fixed], [value.name for value in true_inputs(graph)]
    defaults = _defaults_of(model, draft.folder, named)
    source = onnx.ModelProto()
    source.CopyFrom(model)
    _remove_initializers(graph, set(defaults))
    inputs = {value.name: value for value in true_inputs(graph)}
    weights = [value.name for value in graph.input if value.name not in inputs]
    # Any scalar can be fixed, since a weight becomes a constant anyway.
    fixable = inputs | {value.name: value for value in graph.input if value.name in fixed}
    require_inputs([*shapes, *ranges], inputs, graph)
    require_inputs(list(fixed), fixable, graph)
    check_ranges(inputs, ranges)

    before = {name: shape_of(value.type) for name, value in inputs.items()}
    has_sums = input_shapes.has_open_sums(model, dims)
    sizes = input_shapes.fix_shapes(model, dims, shapes, static=is_for_static)
    has_free_default = False
    for name in sorted(defaults.keys() - fixed.keys()):
        value, default = inputs[name], defaults[name]
        fits = shapes_agree(value.type, onnx.helper.make_tensor_type_proto(default.data_type, default.dims))
        if not fits and name in shapes:  # so the input must be fed
            _remove_initializers(source.graph, {name})
            continue
        has_free_default |= fits and not is_static(value.type)
        if is_for_static or not fits:
            set_shape(value, default.dims)
        note_default(value, default)
    constants = constants_for(fixable, fixed)
    after = {name: shape_of(value.type) for name, value in inputs.items() if name not in fixed}
    make_constant(model, constants)
    if is_for_static:
        input_shapes.require_static_inputs(model, sizes)

    input_shapes.drop_placeholders(source, input_shapes.ambiguous_names(source.graph, shapes))
    free_declared_sizes(source)
    make_constant(source, constants)
    (draft.folder / SOURCE_MODEL).write_bytes(source.SerializeToString())
    StatedInputs(required, ranges, fixed).write(draft.folder)
    require_bounded_inputs(true_inputs(graph), draft.max_tensor_bytes)
    if has_sums or has_free_default or not all(is_static(value.type) for value in true_inputs(graph)):
        draft.suits_every_target = False
    return {
        "shapes_fixed": {name: shape for name, shape in after.items() if shape is not None and shape != before[name]},
        "inputs_made_constant": [name for name in weights if name not in fixed],
    }


def _remove_initializers(graph: onnx.GraphProto, names: set[str]) -> None:
    for position in reversed(range(len(graph.initializer))):
        if graph.initializer[position].name in names:
            del graph.initializer[position]


def _defaults_of(model: onnx.ModelProto, folder: Path, named: Collection[str]) -> dict[str, TensorProto]:
    """Return the default of each input that has one and can be fed, and make the model hold those values inline.

    Some exporters list weights among the inputs. The request says how the `named` ones are fed, so they are none.
    """
    graph = model.graph
    inputs = {value.name for value in graph.input}
    listed = {tensor.name: tensor for tensor in graph.initializer if tensor.name in inputs}
    if not listed or model.ir_version < _FIRST_IR_WITH_DEFAULTS:
        return {}
    readers = _Readers(model)
    uses = {name: readers.uses_of(name) for name in listed}
    large = {name for name, tensor in listed.items() if _is_large(tensor)}
    weights = large | {name for name, tensor in listed.items() if _is_weight(tensor, uses[name])}
    has_layout = any(_LAYOUT.fullmatch(use) for each in uses.values() for use in each)
    # An exporter lists all of them, though a tool may have added some since. Then a bias looks like any other value.
    if (weights or (has_layout and len(listed) == len(graph.initializer))) and 2 * len(listed) > len(graph.initializer):
        weights |= {name for name, tensor in listed.items() if not _is_setting(tensor, uses[name])}
    defaults = {
        name: tensor for name, tensor in listed.items() if name not in weights or (name in named and name not in large)
    }
    for tensor in filter(tensors.is_external, defaults.values()):
        tensors.hold_inline(tensor, tensors.external_payload(tensor, folder.joinpath).read())
    return defaults


def _is_large(tensor: TensorProto) -> bool:
    return tensor.data_type != TensorProto.STRING and tensors.byte_size(tensor) > _MAX_DEFAULT_BYTES


def _is_weight(tensor: TensorProto, uses: Collection[str]) -> bool:
    is_table = _TABLE in uses and len(tensor.dims) > 1 and tensor.data_type != TensorProto.INT64
    return is_table or any(map(_WEIGHT.fullmatch, uses))


def _is_setting(tensor: TensorProto, uses: Collection[str]) -> bool:
    """Return whether it is one number, such as a temperature or a threshold, under a name that no exporter made up."""
    is_number = tensor.data_type in (*FLOATS, TensorProto.BOOL) and set(tensor.dims) <= {1}
    return is_number and bool(uses and _CHOSEN_NAME.fullmatch(tensor.name)) and all(map(_SETTING.fullmatch, uses))


class _Readers:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        opsets = [*(opset for each in model.functions for opset in each.opset_import), *model.opset_import]
        self._opsets = {opset.domain: opset.version for opset in opsets}
        self._readers: dict[tuple[_Scope, str], list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        bodies = [(None, model.graph.node), *((scope, each.node) for scope, each in self._functions.items())]
        for scope, nodes in bodies:
            for node in nested_nodes(nodes):
                for position, name in enumerate(node.input):
                    self._readers[scope, name].append((node, position))

    def uses_of(self, name: str) -> set[str]:
        """Return each `Operator.operand` that a value becomes, also inside functions and after it is rearranged."""
        uses, seen = set[str](), set[tuple[_Scope, str]]()
        waiting: list[tuple[_Scope, str]] = [(None, name)]
        while waiting:
            if (value := waiting.pop()) in seen:
                continue
            seen.add(value)
            for node, position in self._readers.get(value, ()):
                if function := self._functions.get(call := (node.domain, node.op_type, node.overload)):
                    waiting += [(call, formal) for formal in function.input[position : position + 1]]
                elif node.op_type in _REARRANGING and not position:
                    waiting += [(value[0], result) for result in node.output]
                else:
                    operands = formal_inputs(node.domain, node.op_type, self._opsets.get(node.domain, 1)) or [""]
                    uses.add(f"{node.op_type}.{operands[min(position, len(operands) - 1)]}")
        return uses
