"""Keep one of each set of equal constants, and of equal nodes."""

import onnx_ir as ir
from onnx_ir.passes import common as passes

from ep_context.compile.graph.randomness import RANDOM_OPERATORS
from ep_context.compile.passes.digest import WeightDigests

_DRAW = "epcache.draw"


def share_constants(model: ir.Model, digests: WeightDigests) -> int:
    """Keep one of each set of initializers with equal type, shape and content. Returns how many went.

    onnx-ir's passes for this would read large weights into memory to compare them.
    """
    graph = model.graph
    first: dict[object, ir.Value] = {}
    before = len(graph.initializers)
    for name, value in list(graph.initializers.items()):
        tensor = value.const_value
        if tensor is None or value.is_graph_output():
            continue
        twin = first.setdefault((tensor.dtype, tuple(tensor.shape), digests.of_tensor(tensor)), value)
        if twin is not value:
            value.replace_all_uses_with(twin)
            del graph.initializers[name]
    return before - len(graph.initializers)


def merge_duplicate_nodes(model: ir.Model) -> int:
    """Keep one of each set of nodes that compute the same, except random ones. Returns how many went."""
    before = len(model.graph)
    # onnx-ir does not know every random operator, so each draw gets an attribute that no other has.
    draws = [node for node in model.graph if node.op_type in RANDOM_OPERATORS]
    for number, node in enumerate(draws):
        node.attributes[_DRAW] = ir.AttrInt64(_DRAW, number)
    passes.CommonSubexpressionEliminationPass()(model)
    for node in draws:
        del node.attributes[_DRAW]
    return before - len(model.graph)
