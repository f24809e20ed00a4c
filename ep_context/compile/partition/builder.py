"""Place, cut and compile one model, the same way for every backend, and join its pieces in a context graph."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import onnx
from onnx import helper

from ep_context import tensors
from ep_context.compile.backends.interface import Backend, CompiledPiece, RejectedError
from ep_context.compile.graph.cutter import Cutter, Run
from ep_context.compile.graph.defaults import restore_optional_inputs
from ep_context.compile.graph.names import node_id, node_label
from ep_context.compile.messages import NO_CUTS, Cuts
from ep_context.compile.partition.placement import Placement, leading_on_cpu
from ep_context.compile.rewrites.norm_fusion import FUSED_NORM, fuse_rms_norms
from ep_context.compile.rewrites.repairs import unfuse_refused
from ep_context.graph import ContextGraph, ContextNode
from ep_context.walk import operator_name
from epcache_base.memory import release_freed_memory
from epcache_base.problems import ModelError

Piece = CompiledPiece | list[int]
"""What a backend made of a run of nodes, or the indices of a run that stays on the CPU."""


class AssembledModel(NamedTuple):
    graph: ContextGraph
    compile_seconds: float
    digests: Mapping[Path, str]
    """Of the files that were hashed already."""
    source: Cutter
    pieces: Collection[str]
    """The names under which the backend compiled them."""


class Builder:
    """Compiles one piece at a time; each blob is on disk, and its memory freed, before the next."""

    def __init__(
        self,
        model: onnx.ModelProto,
        backend: Backend,
        name: str,
        on_cpu: Mapping[str, str],
        cuts: Cuts = NO_CUTS,
        *,
        offers_norms: bool = True,
    ) -> None:
        """Plan the build. `on_cpu` has the reason for each node, by its id, that the backend must not get.

        Without `offers_norms`, the norms that are fused here are not first offered alone; see `needs_offers`.
        """
        self.rejections: list[RejectedError] = []
        self.is_cut_by_size = False
        self._backend = backend
        self._name = name
        self._cuts = cuts
        fused = fuse_rms_norms(model, on_cpu) if backend.needs_fused_norms else model
        self._unoffered = set[str]() if offers_norms or fused is model else _norms_in(fused) - _norms_in(model)
        self.source = Cutter(unfuse_refused(fused, backend, {*on_cpu, *self._unoffered}))
        self.placement = Placement(self.source, backend, on_cpu)
        self._done: set[int] = set()
        self._pieces: list[Piece] = []
        self._handed_back: set[str] = set()
        self._names: set[str] = set()
        self._seconds = 0.0
        self._round_bytes = 0
        self._has_ended_round = False

    @property
    def has_partitions(self) -> bool:
        return bool(_contexts_of(self._pieces))

    def compile(self) -> None:
        """Compile all that the backend takes."""
        for _ in self.rounds():
            pass

    def rounds(self) -> Iterator[bool]:
        """Compile as `compile` does, and pause after each partition's worth of weights, unless that was the last.

        Models that share weights take turns at these pauses, so that each of their blobs is closed before the next.
        """
        self._refuse_oversized_nodes()
        while True:
            leading = leading_on_cpu(self.source, self._done, self.placement.on_cpu)
            first = len(self._pieces)
            for run in self.source.runs({*self._done, *leading}, self.placement.on_cpu, self._cuts["partition_bytes"]):
                adjusted = self._adjusted(run)
                is_placed = self._place(adjusted)
                if self._has_ended_round:
                    self._has_ended_round = False
                    yield True
                if not is_placed or adjusted != run:
                    break  # some nodes moved to the CPU or across the cut, so what is left is cut afresh
            else:
                self._place_before(first, leading)
                return
            if len(self._pieces) > first:
                self._place_before(first, leading)

    def needs_offers(self) -> bool:
        """Return whether the compile left norms on the CPU that an offer would have had rewritten."""
        cutter, unoffered = self.source, self._unoffered
        moved = {node_id(cutter.nodes[index]) for index in self.placement.on_cpu}
        if not unoffered or (FUSED_NORM not in self._handed_back and moved.isdisjoint(unoffered)):
            return False
        others = {node_id(node) for node in cutter.nodes} - unoffered
        return unfuse_refused(cutter.model, self._backend, others) is not cutter.model

    def assemble(self) -> AssembledModel:
        """Move the compiled pieces into a context graph. In a group, call it once all models are compiled."""
        contexts = _contexts_of(self._pieces)
        digests = self._backend.link(contexts) if contexts else {}
        graph = _assemble(self.source, self._pieces, self.placement.types)
        return AssembledModel(graph, self._seconds, digests, self.source, self._names)

    def reasons(self, left: Collection[int]) -> dict[int, str]:
        """Return why these nodes are on the CPU, where that is known. Those that were handed back are offered again."""
        cutter, placement = self.source, self.placement
        reasons = {index: placement.on_cpu[index] for index in left if index in placement.on_cpu}
        offered: dict[int, None] = {}
        for index in sorted(set(left) - reasons.keys()):
            fed = (name for name in cutter.boundary([index])[0] if cutter.maker.get(name) not in offered)
            if all(name in placement.types for name in fed):
                offered[index] = None
        if offered and (self._backend.explains_each_node or not self.has_partitions):
            said = self._backend.why_handed_back(cutter.submodel(list(offered), placement.types))
            reasons |= {index: said[name] for index in offered if (name := node_id(cutter.nodes[index])) in said}
        return reasons

    def _place_before(self, position: int, on_cpu: list[int]) -> None:
        """Add nodes that run first. That waits for a compile, since a refusal may move a constant that they read."""
        if on_cpu:
            self._pieces.insert(position, on_cpu)
            self._done.update(on_cpu)

    def _adjusted(self, run: Run) -> Run:
        if run.is_full and self._backend.needs_quantised_cuts:
            return run._replace(nodes=self.source.ending_quantised(run.nodes, self.placement.on_cpu))
        return run

    def _place(self, run: Run) -> bool:
        """Add `run` to the pieces. Returns False if some of its nodes were moved to the CPU instead."""
        if run.on_cpu:
            self._pieces.append(run.nodes)
        elif not (self.placement.check_boundary(run.nodes) and self._compile(run.nodes, is_full=run.is_full)):
            return False
        self._done.update(run.nodes)
        self.is_cut_by_size |= run.is_full
        return True

    def _compile(self, run: list[int], *, is_full: bool) -> bool:
        cutter, placement = self.source, self.placement
        placed = {*self._done, *run, *placement.on_cpu, *cutter.constant}
        size, most = cutter.compiled_bytes(cutter.weights_of(run)), self._cuts["partition_bytes"]
        is_last = len(placed) == len(cutter.nodes)
        # The next piece is taken to be as large as this one.
        ends_round = not is_last and most is not None and (is_full or self._round_bytes + 2 * size > most)
        if most is not None:
            release_freed_memory()
        name, started = f"{self._name}_{len(self._pieces)}", time.perf_counter()
        print(f"Compiling partition {len(_contexts_of(self._pieces)) + 1}: {len(run)} nodes")
        try:
            piece = self._backend.compile(cutter.submodel(run, placement.types), name, last=is_last or ends_round)
        except RejectedError as rejection:
            print(f"{self._backend.vendor} rejected it: {rejection}")
            self.rejections.append(rejection.with_traceback(None))
            placement.move_rejected(run, rejection)
            return False
        self._seconds += piece.seconds or time.perf_counter() - started
        self._round_bytes, self._has_ended_round = 0 if ends_round else self._round_bytes + size, ends_round
        placement.learn_types(piece.types)
        is_taken = bool(_contexts_of([piece]))
        left = piece.nodes if is_taken else [cutter.nodes[index] for index in run]
        self._handed_back.update(operator_name(node) for node in left if isinstance(node, onnx.NodeProto))
        self._pieces.append(piece if is_taken else run)
        self._names.add(name)
        return True

    def _refuse_oversized_nodes(self) -> None:
        room = self._cuts["weight_room"]
        if room is None:
            return
        for index, node in enumerate(self.source.nodes):
            # The CPU provider maps its weights, and a constant node counts with its readers.
            if index in self.placement.on_cpu or index in self.source.constant:
                continue
            size = sum(tensors.byte_size(self.source.weights[name]) for name in self.source.weights_of([index]))
            if size > room:
                raise ModelError(
                    "budget_too_small",
                    f"The model cannot be split to fit the memory budget: the {node.op_type} node {node_label(node)!r} "
                    f"alone has {size >> 20:,} MiB of weights, and the budget leaves {room >> 20:,} MiB for them. "
                    "A weight is never divided. Raise memory_budget, or keep that node on the CPU (cpu).",
                )


def _norms_in(model: onnx.ModelProto) -> set[str]:
    return {node_id(node) for node in model.graph.node if node.op_type == FUSED_NORM}


def _contexts_of(pieces: Sequence[Piece]) -> list[ContextNode]:
    """Return the context nodes of the compiled pieces, in order."""
    compiled = (piece for piece in pieces if isinstance(piece, CompiledPiece))
    return [node for piece in compiled for node in piece.nodes if isinstance(node, ContextNode)]


def _assemble(cutter: Cutter, pieces: Sequence[Piece], types: Mapping[str, onnx.TypeProto]) -> ContextGraph:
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
