"""Replace an operator by its definition, where ONNX gives one in other operators."""

import onnx
from onnx import inliner

from ep_context.compile.graph.editing import rename_values
from ep_context.compile.passes.rewrites.exponentials import floored
from ep_context.compile.passes.rewrites.replacement import Replacement
from ep_context.walk import subgraphs


def expand_function(new: Replacement) -> bool:
    """Spell the node as ONNX defines it. Returns False if there is no definition in flat, standard operators."""
    node = new.node
    try:
        called = [(node.domain, node.op_type)]
        graph = inliner.inline_selected_functions(new.as_model([node]), called, inline_schema_functions=True).graph
    except (RuntimeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    if any(inner.op_type == node.op_type or inner.domain or any(subgraphs(inner)) for inner in graph.node):
        return False
    made = (name for inner in graph.node for name in inner.output if name and name not in node.output)
    rename_values(graph, {name: new.new_name() for name in made})
    for inner in graph.node:
        inner.name = new.new_name()
        if inner.op_type == "Exp" and node.op_type.endswith("Softmax"):
            inner.input[0] = floored(new, inner.input[0], like=node.input[0])
        new.nodes.append(inner)
    return True
