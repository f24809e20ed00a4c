"""Read from a graph what each value is for: an index, a mask, a length, a shape, or plain data."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx
from onnx import TensorProto, numpy_helper

from ep_context import attributes, tensors
from ep_context.compile.graph.runtime import formal_inputs
from ep_context.compile.graph.shapes import FLOATS
from ep_context.signature import true_inputs
from ep_context.walk import all_nodes

DATA = "data"

# By the name that an operator's schema gives the input, after the operator and a dot. The first match counts.
_BY_SCHEMA = {
    "flag": r"\.(cond|training_mode|use_\w+)$",
    "cache": r"\.past(_key|_value)?$",
    "position": r"\.position_ids$",
    "mask": r"\.\w*mask\w*$",
    "count": r"\.(M|frame_\w+|dft_length|num_mel_bins|sample_rate|max_output_\w+|block_shape)$|^Trilu\.k",
    "length": r"\.\w*(seqlen\w*|_lens|sequence_lengths?)$",
    "index": r"\.(\w*indices|\w+_ids|target|labels|I)$",
    "axes": r"\.ax[ei]s$",
    "shape": r"\.(\w*shape|sizes?)$|^ConstantOfShape\.",
    "factors": r"^(Resize|Upsample)\.scales$|\.repeats$",
    "window": r"\.(starts|ends|steps)$",
    "pads": r"\.pads$",
    "parts": r"\.split$",
    "output_size": r"^TopK\.K$|^OneHot\.depth$",
    "range": r"^Range\.",
    "boxes": r"\.(rois|boxes)$",
    "region": r"\.roi$",
    "fraction": r"\.(ratio|\w+_threshold)$",
    "positive": r"\.(\w+_scale|scales|\w*var)$",
    "zero_point": r"\.\w*zero_points?$",
}
# Where the graph does not tell, exporters' names for a model's inputs do.
_BY_NAME = {
    "mask": r"mask",
    "position": r"(^|_)position(s|_ids)?$",
    "cache": r"^past|(^|_)cache(_|$)",
    "length": r"(^|_)(lengths?|lens?)$",
    "positive": r"(^|_)scales?$",
}
_REARRANGING = {
    *("Cast", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice"),
    *("Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
_SMALL_OFFSET = 1 << 20
_COMPARISONS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}


class Use(NamedTuple):
    """A node that reads a value, perhaps after it was rearranged."""

    role: str
    node: onnx.NodeProto
    formal: str
    """What the operator's schema calls that input."""
    offset: int = 0
    """What is added to the value on its way there."""


class Role(NamedTuple):
    name: str
    uses: list[Use]
    """Those that give the input this role."""
    is_bounded: bool
    """Whether the role keeps integers small. Those that may be large have to be exact wherever they go."""


class Roles:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._opsets = {opset.domain: opset.version for opset in model.opset_import}
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self._makers = {name: node for node in all_nodes(model) for name in node.output}
        self._readers: dict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        for node in all_nodes(model):
            for position, name in enumerate(node.input):
                self._readers[name].append((node, position))
        self.of_inputs = {value.name: self._role_of(value) for value in true_inputs(model.graph)}

    def at(self, node: onnx.NodeProto, position: int) -> Use:
        """Return what the node's operator makes of its input at `position`."""
        names = formal_inputs(node.domain, node.op_type, self._opsets.get(node.domain, 1))
        formal = names[min(position, len(names) - 1)] if names else ""
        return Use(_role_by_schema(f"{node.op_type}.{formal}"), node, formal)

    def cache_axis(self, name: str) -> int | None:
        """Return the axis along which an input holds earlier steps, if it is a cache that grows."""
        role = self.of_inputs[name]
        if role.name != "cache":
            return None
        joins = (node for node, position in self._readers[name] if node.op_type == "Concat" and position == 0)
        return next((attributes.integer(node, "axis", 0) for node in joins), -2 if role.uses else None)

    def _role_of(self, value: onnx.ValueInfoProto) -> Role:
        element = value.type.tensor_type.elem_type
        is_float = element in FLOATS
        uses = list(self._uses(value.name, is_float=is_float))
        named = next((role for role, pattern in _BY_NAME.items() if re.search(pattern, value.name.lower())), DATA)
        if named in ("mask", "position") and not (is_float and named == "position"):
            return Role(named, uses, is_bounded=True)
        role = uses[0].role if uses else DATA if is_float and named == "length" else named
        if role == "cache" and element == TensorProto.BOOL:
            role = DATA
        # Any number can be tested for zero, and a large one can be brought into a table by an offset.
        bounds = (use.node.op_type != "Cast" and abs(use.offset) < _SMALL_OFFSET for use in uses if use.role != "cache")
        return Role(role, [use for use in uses if use.role == role], any(bounds))

    def _uses(self, name: str, *, is_float: bool) -> Iterator[Use]:
        """Yield the uses of a value that give it a role, nearest first."""
        queue, seen = [(name, False, 0)], {name}
        for current, is_summed, offset in queue:
            for node, position in self._readers[current]:
                use = self.at(node, position)._replace(offset=offset)
                if use.role == DATA and not is_float:
                    use = use._replace(role=self._role_by_pattern(node, position))
                if use.role != DATA:
                    # What is added up into a length or a position is a mask.
                    yield use._replace(role="mask") if is_summed else use
                    continue
                sums = not is_float and node.op_type in ("ReduceSum", "CumSum")
                if sums or self._keeps_values(node, position, is_float=is_float):
                    moved = offset + self._offset(node, position)
                    queue += [(made, is_summed or sums, moved) for made in node.output if made not in seen]
                    seen.update(node.output)

    def _keeps_values(self, node: onnx.NodeProto, position: int, *, is_float: bool) -> bool:
        if node.op_type in ("Add", "Sub"):
            return not is_float and node.input[1 - position] in self._constants
        return node.op_type in _REARRANGING or (not is_float and node.op_type in ("Concat", "Where"))

    def _role_by_pattern(self, node: onnx.NodeProto, position: int) -> str:
        if node.op_type == "Cast" and attributes.integer(node, "to", 0) == TensorProto.BOOL:
            return "mask"
        if node.op_type == "Sub" and position == 1 and set(self._constant(node.input[0])) == {1}:
            return "mask"
        if node.op_type in _COMPARISONS and self._counts_up(node.input[1 - position]):
            return "length"
        return "count" if node.op_type == "Pow" and position == 1 else DATA

    def _offset(self, node: onnx.NodeProto, position: int) -> int:
        if node.op_type != "Add" and (node.op_type, position) != ("Sub", 0):
            return 0
        values = self._constant(node.input[1 - position])
        return int(values[0]) * (1 if node.op_type == "Add" else -1) if len(values) == 1 else 0

    def _constant(self, name: str) -> list[Any]:
        """Return the finite values of a small constant; none if it is not one."""
        tensor = self._constants.get(name)
        if tensor is None or tensors.is_external(tensor) or tensor.data_type == TensorProto.STRING:
            return []
        return [each for each in numpy_helper.to_array(tensor).ravel().tolist() if math.isfinite(each)]

    def _counts_up(self, name: str) -> bool:
        while (maker := self._makers.get(name)) and maker.op_type in _REARRANGING:
            name = maker.input[0]
        if values := self._constant(name):
            return len(values) > 2 and values == list(range(len(values)))
        return bool(maker and maker.op_type == "Range")


@functools.cache
def _role_by_schema(name: str) -> str:
    return next((role for role, pattern in _BY_SCHEMA.items() if re.search(pattern, name)), DATA)
