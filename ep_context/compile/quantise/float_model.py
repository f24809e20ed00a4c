"""The passes that make a float model ready to be quantised."""

import onnx
from onnx import TensorProto, helper, version_converter

from ep_context import attributes
from ep_context.compile.graph.names import rename_values, shortened
from ep_context.compile.graph.operators import is_quantised
from ep_context.compile.graph.runtime import optimise
from ep_context.compile.inputs.stated_values import shrink_to_one
from ep_context.compile.passes.draft import Draft
from ep_context.compile.passes.source.reader import reference_in_place
from ep_context.reader import read_graph
from ep_context.walk import all_graphs, all_nodes
from epcache_base.problems import ModelError

_OPSET, _IR_VERSION = 21, 10
"""The first whose QuantizeLinear has 16 bits."""
_HALF, _FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT
_AS_HALF, _AS_FLOAT = "/epcache.half", "/epcache.float"


def require_float(draft: Draft) -> None:
    """Raise `invalid_request` for a model that is quantised already."""
    if node := next(filter(is_quantised, all_nodes(draft.proto)), None):
        raise ModelError(
            "invalid_request",
            f"The model is quantised already: it has {node.op_type} nodes. Compile it as it is, with its float model "
            "as the reference, or give that float model to quantize.",
        )


def widen_halves(draft: Draft) -> None:
    """Have a float16 model compute in float32, which ranges are measured in. Its inputs and outputs keep their type."""
    model, graph = draft.proto, draft.proto.graph
    fed = [value for value in graph.input if value.type.tensor_type.elem_type == _HALF]
    given = [value for value in graph.output if value.type.tensor_type.elem_type == _HALF and value not in fed]
    weights = [tensor for tensor in graph.initializer if tensor.data_type == _HALF]
    outer = {value.name: value.name + _AS_FLOAT for value in (*fed, *given)}
    for node in all_nodes(model):
        for name in ("to", "dtype"):
            if attributes.integer(node, name, 0) == _HALF:
                attributes.put(node, name, _FLOAT)
        for tensor in (each.t for each in node.attribute if each.t.data_type == _HALF):
            tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype("float32")))
    for each in all_graphs(model):
        for value in (*each.value_info, *(() if each is graph else (*each.input, *each.output))):
            if value.type.tensor_type.elem_type == _HALF:
                value.type.tensor_type.elem_type = _FLOAT
    rename_values(graph, outer)
    for value in (*fed, *given):
        value.name = value.name.removesuffix(_AS_FLOAT)
    first = [helper.make_node("Cast", [value.name], [outer[value.name]], to=_FLOAT) for value in fed]
    for tensor in weights:
        first.append(helper.make_node("Cast", [tensor.name + _AS_HALF], [tensor.name], to=_FLOAT))
        tensor.name += _AS_HALF
    for node in reversed(first):
        graph.node.insert(0, node)
    graph.node.extend(helper.make_node("Cast", [outer[value.name]], [value.name], to=_HALF) for value in given)


def raise_opset(draft: Draft) -> None:
    """Convert the model to an operator set with 16-bit quantisation, which also has Gelu and LayerNormalization."""
    model = draft.proto
    if all(opset.domain for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", _OPSET))
    if (opset := next(each.version for each in model.opset_import if not each.domain)) < _OPSET:
        try:
            converted = version_converter.convert_version(model, _OPSET)
        except (RuntimeError, version_converter.ConvertError) as error:
            raise ModelError(
                "invalid_model",
                f"Quantising needs operator set {_OPSET}, and ONNX cannot convert this model from set {opset}: "
                f"{shortened(str(error))} Export it with set {_OPSET} or later.",
            ) from None
        converted.graph.ClearField("input")
        converted.graph.input.extend(model.graph.input)  # the converter drops the notes of their defaults
        draft.proto = converted
    draft.proto.ir_version = max(model.ir_version, _IR_VERSION)


def fuse_layers(draft: Draft) -> None:
    """Fold what is done to weights into them, and make one node of each norm and each Gelu.

    Otherwise every value inside those would be rounded. Unlike the prepare step's folding, this reads the weights.
    """
    before, after = draft.folder / "unfused.onnx", draft.folder / "fused.onnx"
    model = draft.proto
    before.write_bytes(model.SerializeToString())
    after.unlink(missing_ok=True)
    optimise(before, after, [], draft.max_tensor_bytes, weights_file="fused.data")
    graph = read_graph(after)
    reference_in_place(graph, draft.folder, draft.folder.joinpath)
    fused = graph.skeleton.graph
    for field in ("node", "initializer", "value_info"):
        model.graph.ClearField(field)
    model.graph.node.extend(fused.node)
    model.graph.initializer.extend(fused.initializer)


def size_fixed_inputs(draft: Draft) -> None:
    """Give the inputs that become constants one element. The build's sizes do not reach the quantiser."""
    shrink_to_one(draft.proto.graph.input, draft.options["fix"])
