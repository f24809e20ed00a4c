"""What a pass is: a function that changes a `Draft`, and may return entries for the report.

A draft shows its model as onnx-ir's or as protobuf, whichever a pass asks for. In both, a large weight is only a
reference to its bytes in the draft's folder, and a pass must not read them all into memory. Each change of form copies
the graph, and onnx-ir writes it back in its own spelling. So a pass uses the form of its neighbours in the list:
protobuf where the source is copied as it was sent and where ONNX Runtime takes the graph, and onnx-ir in between.
"""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx_ir
from onnx import TensorProto, defs, helper

from ep_context.compile.messages import Change, PrepareRequest
from ep_context.compile.passes.source.digests import WeightDigests
from ep_context.walk import all_graphs, all_nodes, nested_nodes

_HIDDEN_MAP = "epcache.map"


class Draft:
    """A model on its way to being prepared. It is not told of the samples, as they are not in the artifact's key."""

    def __init__(self, model: onnx.ModelProto, request: PrepareRequest, weights: WeightDigests) -> None:
        self.folder = Path(request["folder"])
        self.options: Mapping[str, Any] = request["options"]
        """The fields of the build specification, as JSON, but for those that only the compile reads."""
        self.static_shapes = request["static_shapes"]
        self.suits_every_target = True
        """A pass clears it if its result depends on `static_shapes`."""
        self.max_tensor_bytes = request["max_tensor_bytes"]
        self.weights = weights
        self.digest = ""
        """What stands for the model in the artifact's key."""
        self._model: onnx.ModelProto | onnx_ir.Model = model

    @property
    def ir(self) -> onnx_ir.Model:
        """The model, to be changed in place. It is stale once `proto` has been asked for."""
        if isinstance(self._model, onnx.ModelProto):
            _respell(self._model)
            self._model = onnx_ir.from_proto(self._model)
        return self._model

    @property
    def proto(self) -> onnx.ModelProto:
        """The model, to be changed in place or replaced. It is stale once `ir` has been asked for."""
        if isinstance(self._model, onnx_ir.Model):
            self._model = onnx_ir.to_proto(self._model)
            _restore(self._model)
        return self._model

    @proto.setter
    def proto(self, model: onnx.ModelProto) -> None:
        self._model = model


Changes = dict[str, Change]
"""Entries for `preparation` in the report."""
Pass = Callable[[Draft], Changes | None]


def _respell(model: onnx.ModelProto) -> None:
    """Rewrite `model` in place so that onnx-ir can read it. Call `_restore` on what onnx-ir makes of it."""
    _shorten_default_domain(model)
    _align_function_opsets(model)
    _make_string_constants_tensors(model)
    _hide_maps(model)


def _restore(model: onnx.ModelProto) -> None:
    """Undo what only onnx-ir may see, and put back the empty inputs that it drops though a `Loop` must list them."""
    for node in all_nodes(model):
        if node.op_type == "Loop" and not node.domain:
            node.input.extend([""] * (2 - len(node.input)))
    for each in _innermost_types(model):
        if each.opaque_type.domain == _HIDDEN_MAP:
            each.ParseFromString(bytes.fromhex(each.opaque_type.name))


def _hide_maps(model: onnx.ModelProto) -> None:
    """Disguise map types as opaque ones.

    onnx-ir has no map type, but carries an opaque type's name through every pass.
    """
    for each in _innermost_types(model):
        if each.HasField("map_type"):
            name = each.SerializeToString(deterministic=True).hex()
            each.opaque_type.CopyFrom(onnx.TypeProto.Opaque(domain=_HIDDEN_MAP, name=name))


def _innermost_types(model: onnx.ModelProto) -> Iterator[onnx.TypeProto]:
    """Yield every type that the model states, without the sequences and optionals around it."""
    types = [value.type for graph in all_graphs(model) for value in (*graph.input, *graph.output, *graph.value_info)]
    types += [value.type for function in model.functions for value in function.value_info]
    types += [attribute.tp for node in all_nodes(model) for attribute in node.attribute if attribute.HasField("tp")]
    while types:
        each = types.pop()
        if (kind := each.WhichOneof("value")) in ("sequence_type", "optional_type"):
            types.append(getattr(each, str(kind)).elem_type)
        else:
            yield each


def _shorten_default_domain(model: onnx.ModelProto) -> None:
    for node in all_nodes(model):
        if node.domain == "ai.onnx":
            node.domain = ""
    for opsets in (model.opset_import, *(function.opset_import for function in model.functions)):
        for opset in opsets:
            if opset.domain == "ai.onnx":
                opset.domain = ""


def _align_function_opsets(model: onnx.ModelProto) -> None:
    """Give each function the model's operator sets, where its operators are the same in both."""
    versions = {opset.domain: opset.version for opset in model.opset_import}
    for function in model.functions:
        for opset in function.opset_import:
            wanted = versions.setdefault(opset.domain, opset.version)
            used = (node for node in nested_nodes(function.node) if node.domain == opset.domain)
            if all(_defined_in(node, opset.version) == _defined_in(node, wanted) for node in used):
                opset.version = wanted


def _defined_in(node: onnx.NodeProto, opset: int) -> int | None:
    try:
        return defs.get_schema(node.op_type, opset, node.domain).since_version
    except (defs.SchemaError, TypeError):
        return None


def _make_string_constants_tensors(model: onnx.ModelProto) -> None:
    """Turn string constants into tensors, since onnx-ir would encode them as ASCII."""
    constants = (node for node in all_nodes(model) if node.op_type == "Constant" and not node.domain)
    for attribute in (attribute for node in constants for attribute in node.attribute):
        if attribute.name in ("value_string", "value_strings") and not attribute.ref_attr_name:
            single = attribute.name == "value_string"
            strings = [attribute.s] if single else list(attribute.strings)
            dims = [] if single else [len(strings)]
            tensor = TensorProto(data_type=TensorProto.STRING, dims=dims, string_data=strings)
            attribute.CopyFrom(helper.make_attribute("value", tensor))
