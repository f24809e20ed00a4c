"""The two stages that stay on the CPU: the embeddings, which also count the tokens, and the head."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node, make_tensor_value_info

from ep_context.compile.graph.weight_files import gather_weights
from ep_context.compile.messages import EMBEDDINGS_MODEL, HEAD_MODEL
from ep_context.compile.messages import ChatNames as Names
from ep_context.compile.passes.decoder.anatomy import Anatomy, declare, part_between
from ep_context.signature import shape_of, value_types

_INT32, _INT64 = TensorProto.INT32, TensorProto.INT64


def states(model: onnx.ModelProto, anatomy: Anatomy, name: str, length: int | str) -> onnx.ValueInfoProto:
    """Return the value through which hidden states pass from one stage to the next."""
    norm = next(node for node in model.graph.node if node.output[0] == anatomy.final)
    scale = next(tensor for tensor in model.graph.initializer if tensor.name in norm.input[1:])
    stated = value_types(model.graph).get(anatomy.final if name == Names.FINAL else anatomy.embedded)
    return make_tensor_value_info(
        name, stated.tensor_type.elem_type if stated else scale.data_type, [1, length, scale.dims[0]]
    )


def embeddings_of(model: onnx.ModelProto, anatomy: Anatomy) -> onnx.ModelProto:
    """Return the first stage. A window of tokens ends in padding, which is negative.

    onnxruntime-genai takes that padding for tokens when it counts those of earlier turns. So this stage counts for
    itself, and the configuration feeds its count back to it.
    """
    part = part_between(model, [anatomy.tokens], [anatomy.embedded], "its embeddings read")
    element = value_types(model.graph)[anatomy.tokens].tensor_type.elem_type
    counting = [
        make_node("Max", [anatomy.tokens, "epcache.zero"], ["epcache.known"]),
        make_node("GreaterOrEqual", [anatomy.tokens, "epcache.zero"], ["epcache.is_real"]),
        make_node("Cast", ["epcache.is_real"], ["epcache.ones"], to=_INT32),
        make_node("ReduceSum", ["epcache.ones"], ["epcache.count"]),
        make_node("Add", [Names.BEFORE, "epcache.count"], [Names.AFTER]),
        make_node("Sub", ["epcache.count", "epcache.one"], ["epcache.last_real"]),
        make_node("Reshape", ["epcache.last_real", "epcache.row"], [Names.LAST_TOKEN]),
        make_node("Shape", [anatomy.tokens], ["epcache.size"], start=1),
        make_node("Cast", ["epcache.size"], ["epcache.length"], to=_INT32),
        make_node("Sub", [Names.BEFORE, "epcache.one"], ["epcache.previous"]),
        make_node("Add", ["epcache.previous", "epcache.length"], [Names.LAST_POSITION]),
    ]
    constants = {
        "epcache.zero": np.zeros((), helper.tensor_dtype_to_np_dtype(element)),
        "epcache.one": np.ones((), np.int32),
        "epcache.row": np.ones(1, np.int64),
        Names.BEFORE: np.zeros((1, 1), np.int32),
    }
    counts = [make_tensor_value_info(name, _INT32, [1, 1]) for name in (Names.BEFORE, Names.PAST_LENGTH)]
    outputs = [
        states(model, anatomy, Names.EMBEDDED, "length"),
        *(make_tensor_value_info(name, _INT32, [1, 1]) for name in (Names.LAST_POSITION, Names.AFTER)),
        make_tensor_value_info(Names.LAST_TOKEN, _INT32, [1]),
    ]
    if anatomy.positions:
        counting += [
            make_node("CumSum", ["epcache.ones", "epcache.one"], ["epcache.numbers"]),
            make_node("Add", ["epcache.numbers", "epcache.previous"], ["epcache.places"]),
            make_node("Cast", ["epcache.places"], [Names.POSITIONS], to=_INT64),
        ]
        outputs.append(make_tensor_value_info(Names.POSITIONS, _INT64, [1, "length"]))
    # Unless some stage declares the past's length, onnxruntime-genai supplies no total length.
    inputs = [make_tensor_value_info(anatomy.tokens, element, [1, "length"]), *counts]
    declare(part, {anatomy.tokens: "epcache.known", anatomy.embedded: Names.EMBEDDED}, inputs, outputs)
    part.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    return _starting_with(part, counting)


def head_of(model: onnx.ModelProto, anatomy: Anatomy) -> onnx.ModelProto:
    """Return the last stage. It scores only the window's last real token, which saves most of its work."""
    part = part_between(model, [anatomy.final], [anatomy.logits], "its head reads")
    logits = value_types(model.graph)[anatomy.logits]
    shape = [1, 1, (shape_of(logits) or [None])[-1]]
    inputs = [states(model, anatomy, Names.FINAL, "length"), make_tensor_value_info(Names.LAST_TOKEN, _INT32, [1])]
    declare(part, {}, inputs, [make_tensor_value_info(anatomy.logits, logits.tensor_type.elem_type, shape)])
    return _starting_with(part, [make_node("Gather", [Names.FINAL, Names.LAST_TOKEN], [anatomy.final], axis=1)])


def save_ends(embeddings: onnx.ModelProto, head: onnx.ModelProto, folder: Path) -> list[str]:
    """Write both with one file of weights, in which tied ones lie once. Returns the files' names."""
    weights = gather_weights([embeddings, head], folder)
    for name, model in ((EMBEDDINGS_MODEL, embeddings), (HEAD_MODEL, head)):
        (folder / name).write_bytes(model.SerializeToString())
    return [EMBEDDINGS_MODEL, HEAD_MODEL, *filter(None, [weights])]


def _starting_with(part: onnx.ModelProto, nodes: list[onnx.NodeProto]) -> onnx.ModelProto:
    for node in reversed(nodes):
        part.graph.node.insert(0, node)
    part.graph.ClearField("value_info")
    return part
