"""Remove from a model what no compiler needs, and flatten what they cannot read."""

import itertools

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ep_context.compile.graph.wording import shortened
from ep_context.walk import all_graphs, all_nodes, all_tensors
from epcache_base.problems import ModelError


def drop_documentation(model: onnx.ModelProto) -> int:
    """Drop doc strings, the producer, and all metadata but the model's own. Returns the bytes saved.

    onnx-ir's pass for this leaves what values, tensors and attributes carry.
    """
    before = model.ByteSize()
    for field in ("doc_string", "producer_name", "producer_version"):
        model.ClearField(field)
    graphs, nodes = list(all_graphs(model)), list(all_nodes(model))
    values = [value for graph in graphs for value in (*graph.input, *graph.output, *graph.value_info)]
    for part in itertools.chain(graphs, nodes, values, all_tensors(model), model.functions):
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
    for node in nodes:
        for attribute in node.attribute:
            attribute.ClearField("doc_string")
    return before - model.ByteSize()


def drop_inferable_types(model: onnx.ModelProto) -> None:
    """Drop the types of inner values that can be inferred again, since they go stale when a model is edited."""
    graph = model.graph
    opaque = {name for node in graph.node if node.domain not in ("", "ai.onnx") for name in node.output}
    kept = [value for value in graph.value_info if value.name in opaque]
    graph.ClearField("value_info")
    graph.value_info.extend(kept)


def flatten(model: onnx.ModelProto) -> ir.Model:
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
        flat = pipeline(ir.from_proto(model)).model
    except Exception as error:  # onnx-ir wraps whatever a malformed graph trips over
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ModelError("invalid_model", f"The graph is not valid ONNX: {shortened(str(cause))}") from error
    _rename_shadowed_constants(flat)
    flat.ir_version = max(flat.ir_version, 4)  # before 4, every initializer had to be an input too
    return flat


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
