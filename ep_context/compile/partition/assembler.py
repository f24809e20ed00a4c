"""The one assembler: it joins a model's pieces in a context graph, which takes their nodes over by move."""

from collections.abc import Mapping, Sequence

import onnx
from onnx import helper

from ep_context.compile.backends.interface import CompiledPiece
from ep_context.compile.graph.cutting import Cutter
from ep_context.compile.graph.defaults import restore_optional_inputs
from ep_context.graph import ContextGraph, ContextNode

Piece = CompiledPiece | list[int]
"""What a backend made of a run of nodes, or the indices of a run that stays on the CPU."""


def contexts_of(pieces: Sequence[Piece]) -> list[ContextNode]:
    """Return the context nodes of the compiled pieces, in order."""
    compiled = (piece for piece in pieces if isinstance(piece, CompiledPiece))
    return [node for piece in compiled for node in piece.nodes if isinstance(node, ContextNode)]


def assemble(cutter: Cutter, pieces: Sequence[Piece], types: Mapping[str, onnx.TypeProto]) -> ContextGraph:
    """Return the cutter's model with `pieces` in place of its nodes. Their context nodes are left empty."""
    source = cutter.model
    opsets, metadata = {opset.domain: opset.version for opset in source.opset_import}, dict[str, str]()
    for piece in pieces:
        if isinstance(piece, CompiledPiece):
            opsets = {**piece.opsets, **opsets}
            metadata.update(piece.metadata)
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    graph = ContextGraph(onnx.ModelProto(ir_version=source.ir_version, opset_import=imports))
    helper.set_model_props(graph.skeleton, metadata)
    output = graph.skeleton.graph
    output.name = source.graph.name
    output.input.extend(source.graph.input)
    output.output.extend(source.graph.output)

    constant_outputs = [cutter.maker[n] for n in cutter.graph_outputs if cutter.maker.get(n) in cutter.constant]
    left = [index for piece in pieces if isinstance(piece, list) for index in piece] + constant_outputs
    output.node.extend(cutter.nodes[index] for index in cutter.with_constants(left) if index in cutter.constant)
    weights = {*cutter.weights_of(left), *(name for name in cutter.graph_outputs if name in cutter.weights)}
    output.initializer.extend(cutter.weights[name] for name in sorted(weights))
    for piece in pieces:
        if isinstance(piece, list):
            output.node.extend(cutter.nodes[index] for index in piece)
            continue
        output.initializer.extend(piece.weights)
        for node in piece.nodes:
            if isinstance(node, ContextNode):
                graph.add_node(node)
            else:
                output.node.append(node)
    inner = (name for node in output.node for name in node.output if name not in cutter.graph_outputs)
    output.value_info.extend(helper.make_value_info(name, types[name]) for name in inner if name in types)
    restore_optional_inputs(output)
    return graph
