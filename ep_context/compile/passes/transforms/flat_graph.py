"""Make one flat graph of a model, with each constant and each node once, and no types that may go stale."""

import itertools

import onnx_ir as ir
from onnx_ir.passes import common as passes

from ep_context.compile.graph.names import shortened
from ep_context.compile.graph.operators import RANDOM_OPERATORS
from ep_context.compile.passes.draft import Changes, Draft
from epcache_base.problems import ModelError

_DRAW = "epcache.draw"


def drop_inferable_types(draft: Draft) -> None:
    """Drop the types of inner values that can be inferred again, since they go stale when a model is edited."""
    graph = draft.proto.graph
    opaque = {name for node in graph.node if node.domain not in ("", "ai.onnx") for name in node.output}
    kept = [value for value in graph.value_info if value.name in opaque]
    graph.ClearField("value_info")
    graph.value_info.extend(kept)


def flatten(draft: Draft) -> Changes:
    """Inline functions, and make every constant an initializer of the main graph and of nothing else."""
    pipeline = ir.passes.Sequential(
        passes.TopologicalSortPass(),
        passes.InlinePass(),
        passes.RemoveInitializersFromInputsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.RemoveUnusedNodesPass(),
    )
    try:
        flat, functions = draft.ir, len(draft.ir.functions)
        pipeline(flat)
    except Exception as error:  # onnx-ir wraps whatever a malformed graph trips over
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ModelError("invalid_model", f"The graph is not valid ONNX: {shortened(str(cause))}") from error
    _rename_shadowed_constants(flat)
    flat.ir_version = max(flat.ir_version, 4)  # before 4, every initializer had to be an input too
    return {"functions_inlined": functions}


def _rename_shadowed_constants(model: ir.Model) -> None:
    """Two branches may use one name. Once one's constant is in the main graph, that is no longer valid."""
    graphs = list(model.graphs())
    names = {value.name for graph in graphs for value in graph.inputs}
    names.update(value.name for graph in graphs for node in graph for value in node.outputs)
    names.update(name for graph in model.graph.subgraphs() for name in graph.initializers)
    constants = model.graph.initializers
    for name in [name for name in constants if name in names]:
        others = (f"{name}/lifted_{number}" for number in itertools.count())
        constants[name].name = next(other for other in others if other not in names and other not in constants)


def share_constants(draft: Draft) -> Changes:
    """Keep one of each set of initializers with equal type, shape and content.

    onnx-ir's passes for this would read large weights into memory to compare them.
    """
    graph = draft.ir.graph
    first: dict[object, ir.Value] = {}
    before = len(graph.initializers)
    for name, value in list(graph.initializers.items()):
        tensor = value.const_value
        if tensor is None or value.is_graph_output():
            continue
        twin = first.setdefault((tensor.dtype, tuple(tensor.shape), draft.weights.of_tensor(tensor)), value)
        if twin is not value:
            value.replace_all_uses_with(twin)
            del graph.initializers[name]
    return {"constants_shared": before - len(graph.initializers)}


def merge_duplicate_nodes(draft: Draft) -> Changes:
    """Keep one of each set of nodes that compute the same, except random ones."""
    model, before = draft.ir, len(draft.ir.graph)
    # onnx-ir does not know every random operator, so each draw gets an attribute that no other has.
    draws = [node for node in model.graph if node.op_type in RANDOM_OPERATORS]
    for number, node in enumerate(draws):
        node.attributes[_DRAW] = ir.AttrInt64(_DRAW, number)
    passes.CommonSubexpressionEliminationPass()(model)
    for node in draws:
        del node.attributes[_DRAW]
    return {"nodes_merged": before - len(model.graph)}
