"""Learn, by running the model, the rank of values that an operator without shape inference makes."""

from pathlib import Path

import onnx
from onnx import helper

from ep_context.compilers.runtime import RUNTIME_ERRORS, cpu_session
from ep_context.signature import is_static, shape_of, value_types
from ep_context.verify.samples import generate_inputs

_CLASSICAL = "ai.onnx.ml"


def observe_ranks(model: onnx.ModelProto, folder: Path) -> bool:
    """Give such values a shape, so that the nodes after them can be compiled. Returns whether any got one."""
    types = value_types(model.graph)
    inner = {value.name for value in model.graph.value_info if value.type.HasField("tensor_type")}
    unranked = {
        name: node
        for node in model.graph.node
        for name in node.output
        if node.domain and name in inner and shape_of(types[name]) is None
    }
    if not unranked:
        return False
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    probe.graph.output.extend(helper.make_value_info(name, types[name]) for name in unranked)
    path = folder / "ranks.onnx"
    path.write_bytes(probe.SerializeToString())
    try:
        session = cpu_session(path)
        runs = [session.run(list(unranked), feed) for feed in generate_inputs(model.graph.input)]
    except RUNTIME_ERRORS:
        return False  # what follows these nodes then stays on the CPU, and the report says why
    for (name, node), *seen in zip(unranked.items(), *runs, strict=True):
        if len({array.ndim for array in seen}) == 1:
            # The classical operators' sizes follow from their inputs' sizes; another's may follow from data.
            fixed = node.domain == _CLASSICAL and all(n in types and is_static(types[n]) for n in node.input)
            shape = [size if fixed else None for size in seen[0].shape]
            types[name].CopyFrom(helper.make_tensor_type_proto(types[name].tensor_type.elem_type, shape))
    return bool(runs)
