"""The graph that is compiled: all of a decoder's layers, for a fixed number of tokens."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_tensor_value_info

from ep_context import attributes, tensors
from ep_context.compile.graph.names import IN_PLACE, node_id, node_label
from ep_context.compile.graph.runtime import RUNTIME_ERRORS, explain
from ep_context.compile.graph.shapes import set_shape
from ep_context.compile.inputs.capture import open_on_cpu
from ep_context.compile.inputs.samples import Feed
from ep_context.compile.messages import ChatNames as Names
from ep_context.compile.passes.decoder import anatomy as parts
from ep_context.compile.passes.decoder.anatomy import Anatomy, attention_nodes, unsupported
from ep_context.compile.passes.decoder.ends import states
from ep_context.compile.rewrites.rules import rewrite_nodes
from ep_context.signature import shape_of, value_types

_SPARE_ROWS = 8


def layers_of(model: onnx.ModelProto, anatomy: Anatomy) -> onnx.ModelProto:
    """Return what lies between the embeddings and the head, for any number of tokens.

    Its attention is told two lengths in place of a mask: where the tokens end, and how long the cache is.
    """
    rewired = onnx.ModelProto()
    rewired.CopyFrom(model)
    for node in attention_nodes(rewired):
        node.input[parts.LAST_POSITION], node.input[parts.TOTAL_LENGTH] = Names.LAST_POSITION, Names.TOTAL_LENGTH
        attributes.remove(node, "sliding_window_cache")  # all layers have one length of cache, which padding needs
    # An NPU squares the sum in float16 unless its norm is a node of its own, and a real decoder's states overflow.
    rewrite_nodes(rewired, {node_id(node) for node in rewired.graph.node if node.op_type.startswith("Skip")})
    layers, types = attention_nodes(rewired), value_types(model.graph)
    pasts, presents = (
        [helper.make_value_info(name, types[name]) for name in names]
        for names in (
            [name for node in layers for name in node.input[parts.PAST]],
            [name for node in layers for name in node.output[parts.PRESENT]],
        )
    )
    inputs = [states(model, anatomy, Names.EMBEDDED, "length"), *pasts]
    inputs += [make_tensor_value_info(Names.LAST_POSITION, TensorProto.INT32, [1, 1])]
    inputs += [make_tensor_value_info(Names.TOTAL_LENGTH, TensorProto.INT32, [1])]
    names = {anatomy.embedded: Names.EMBEDDED, anatomy.final: Names.FINAL}
    if anatomy.positions:
        inputs.append(make_tensor_value_info(Names.POSITIONS, TensorProto.INT64, [1, "length"]))
        names[anatomy.positions] = Names.POSITIONS
    fed, made = [*names.keys() - {anatomy.final}, *(each.name for each in inputs)], [each.name for each in presents]
    part = parts.part_between(rewired, fed, [anatomy.final, *made], "its layers read")
    free: dict[object, int | str] = dict(zip(shape_of(types[anatomy.tokens]) or [], (1, "length"), strict=True))
    for value in part.graph.value_info:
        if shape := shape_of(value.type):
            sizes = [free.get(size, size) if isinstance(size, str) else size for size in shape]
            value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, sizes))
    parts.declare(part, names, inputs, [states(model, anatomy, Names.FINAL, "length"), *presents])
    return part


def cut_tables(model: onnx.ModelProto, length: int) -> int:
    """Shorten the rotary tables to `length` positions. Returns that, or fewer if they have no more."""
    names = {name for node in attention_nodes(model) for name in node.input[parts.TABLES]}
    tables = [tensor for tensor in model.graph.initializer if tensor.name in names]
    length = min([length, *(tensor.dims[0] for tensor in tables)])
    for tensor in tables:
        if tensors.is_external(tensor):
            location, offset, _ = (entry.value for entry in tensor.external_data)
            tensor.dims[0] = length
            tensors.point_at(tensor, location, int(offset), tensors.byte_size(tensor))
        else:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor)[:length], tensor.name))
    return length


def fix_sizes(model: onnx.ModelProto, tokens: int, cache_length: int | None) -> None:
    """Fix every size but, without `cache_length`, the cache's. With it, the attention is marked to be compiled."""
    values = {value.name: value for value in (*model.graph.input, *model.graph.output)}
    for node in attention_nodes(model):
        shape = [1, attributes.integer(node, "kv_num_heads", 0), cache_length or 0, head_size(model, node)]
        for name in (*node.input[parts.PAST], *node.output[parts.PRESENT]):
            own = (shape_of(values[name].type) or [None] * 4)[2]
            set_shape(value := values.pop(name), shape)
            if isinstance(own, int):
                value.type.tensor_type.shape.dim[2].dim_value = own
            elif not cache_length:
                value.type.tensor_type.shape.dim[2].dim_param = "cache_length"
        if cache_length:
            node.name = node_label(node) + IN_PLACE
    sizes: dict[str, int] = {}
    for value in values.values():
        for dim, size in zip(value.type.tensor_type.shape.dim, (1, tokens), strict=False):
            if not dim.HasField("dim_value"):
                sizes[dim.dim_param], dim.dim_value = size, size
    for dim in (dim for value in model.graph.value_info for dim in value.type.tensor_type.shape.dim):
        if dim.dim_param and dim.dim_param in sizes:
            dim.dim_value = sizes[dim.dim_param]


def head_size(model: onnx.ModelProto, node: onnx.NodeProto) -> int:
    """Return the width of an attention's heads. The builder leaves it free in the cache's shape."""
    types = value_types(model.graph)
    heads, kv_heads = attributes.integer(node, "num_heads", 1), attributes.integer(node, "kv_num_heads", 1)
    widths = {
        node.input[parts.PAST][0]: 1,
        node.output[0]: heads,
        node.input[0]: heads + 2 * kv_heads * (not node.input[1]),
    }
    for name, count in widths.items():
        if name in types and isinstance(width := (shape_of(types[name]) or [None])[-1], int):
            return width // count
    raise unsupported(f"it does not state the width of the heads of {node_label(node)!r}")


def first_feed(model: onnx.ModelProto, tokens: int, given: Mapping[str, np.ndarray], cache_length: int | None) -> Feed:
    """Return inputs for a chat's first tokens. Hidden states that are not `given` are random."""
    layers, feed, random = attention_nodes(model), Feed(), np.random.default_rng(0)
    types, length = value_types(model.graph), cache_length or tokens + _SPARE_ROWS
    for node in layers:
        for name in node.input[parts.PAST]:
            stated = (shape_of(types[name]) or [None] * 4)[2]
            length = stated if isinstance(stated, int) else length
            shape = [1, attributes.integer(node, "kv_num_heads", 0), length, head_size(model, node)]
            feed[name] = np.zeros(shape, helper.tensor_dtype_to_np_dtype(types[name].tensor_type.elem_type))
    numbers = {layers[0].input[parts.LAST_POSITION]: tokens - 1, layers[0].input[parts.TOTAL_LENGTH]: length}
    for value in (each for each in model.graph.input if each.name not in feed):
        dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        sizes = [
            size if isinstance(size, int) else tokens if axis else 1
            for axis, size in enumerate(shape_of(value.type) or [])
        ]
        made = random.standard_normal(sizes) if dtype.kind == "f" else np.resize(np.arange(tokens), sizes)
        feed[value.name] = np.full(sizes, numbers[value.name], dtype) if value.name in numbers else made.astype(dtype)
    return feed | {name: array for name, array in given.items() if name in feed}


def next_feed(model: onnx.ModelProto, folder: Path, before: Feed, given: Mapping[str, np.ndarray]) -> Feed:
    """Return the inputs for one token, `given`, that follows those of `before`."""
    try:
        outputs = open_on_cpu(model, folder)(before)
    except RUNTIME_ERRORS as error:
        raise unsupported(f"the CPU provider cannot run its layers alone: {explain(error).rstrip('.')}") from None
    pairs = (zip(node.input[parts.PAST], node.output[parts.PRESENT], strict=True) for node in attention_nodes(model))
    caches = {past: outputs[present] for each in pairs for past, present in each}
    return before | caches | {name: array for name, array in given.items() if name in before}
