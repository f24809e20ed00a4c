"""Place, cut and compile one model, the same way for every backend."""

import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import onnx

from ep_context import tensors
from ep_context.compile.backends.interface import Backend, RejectedError
from ep_context.compile.graph.cutting import Cutter, Run
from ep_context.compile.graph.editing import node_id, node_label
from ep_context.compile.messages import NO_CUTS, Cuts
from ep_context.compile.partition.assembler import Piece, assemble, contexts_of
from ep_context.compile.partition.placement import Placement
from ep_context.compile.partition.slivers import leading_on_cpu
from ep_context.compile.passes.norm_fusion import FUSED_NORM, fuse_rms_norms
from ep_context.compile.passes.unfusing import unfuse_refused
from ep_context.graph import ContextGraph
from ep_context.walk import operator_name
from epcache_base.memory import release_freed_memory
from epcache_base.problems import ModelError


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

    @property
    def has_partitions(self) -> bool:
        return bool(contexts_of(self._pieces))

    def compile(self) -> None:
        """Compile all that the backend takes."""
        self._refuse_oversized_nodes()
        while True:
            leading = leading_on_cpu(self.source, self._done, self.placement.on_cpu)
            first = len(self._pieces)
            for run in self.source.runs({*self._done, *leading}, self.placement.on_cpu, self._cuts["partition_bytes"]):
                adjusted = self._adjusted(run)
                if not self._place(adjusted) or adjusted != run:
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
        contexts = contexts_of(self._pieces)
        digests = self._backend.link(contexts) if contexts else {}
        graph = assemble(self.source, self._pieces, self.placement.types)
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
        elif not (self.placement.check_boundary(run.nodes) and self._compile(run.nodes)):
            return False
        self._done.update(run.nodes)
        self.is_cut_by_size |= run.is_full
        return True

    def _compile(self, run: list[int]) -> bool:
        cutter, placement = self.source, self.placement
        placed = {*self._done, *run, *placement.on_cpu, *cutter.constant}
        if self._cuts["partition_bytes"] is not None:
            release_freed_memory()
        name, started = f"{self._name}_{len(self._pieces)}", time.perf_counter()
        print(f"Compiling partition {len(contexts_of(self._pieces)) + 1}: {len(run)} nodes")
        try:
            piece = self._backend.compile(
                cutter.submodel(run, placement.types), name, last=len(placed) == len(cutter.nodes)
            )
        except RejectedError as rejection:
            print(f"{self._backend.vendor} rejected it: {rejection}")
            self.rejections.append(rejection.with_traceback(None))
            placement.move_rejected(run, rejection)
            return False
        self._seconds += piece.seconds or time.perf_counter() - started
        placement.learn_types(piece.types)
        is_taken = bool(contexts_of([piece]))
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
