"""Place, cut and compile one model, the same way for every backend."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import onnx

from ep_context import tensors
from ep_context.allocator import release_freed_memory
from ep_context.compile.assembler import Piece, assemble, contexts_of
from ep_context.compile.backends.interface import Backend, RejectedError
from ep_context.compile.cutting import Cutter, Run
from ep_context.compile.editing import node_id, node_label
from ep_context.compile.messages import NO_CUTS, Cuts
from ep_context.compile.norm_fusion import FUSED_NORM, fuse_rms_norms
from ep_context.compile.placement import Placement
from ep_context.compile.unfusing import unfuse_refused
from ep_context.errors import ModelError
from ep_context.graph import ContextGraph
from ep_context.walk import operator_name


class AssembledModel(NamedTuple):
    graph: ContextGraph
    reasons: Mapping[str, str]
    """Why an operator was left on the CPU, where that is known."""
    compile_seconds: float
    digests: Mapping[Path, str]
    """Of the files that were hashed already."""
    source: Cutter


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
        self._cutter = Cutter(unfuse_refused(fused, backend, {*on_cpu, *self._unoffered}))
        self._placement = Placement(self._cutter, backend, on_cpu)
        self._done: set[int] = set()
        self._pieces: list[Piece] = []
        self._handed_back: set[str] = set()
        self._untaken: list[int] = []
        self._seconds = 0.0

    def compile(self) -> None:
        """Compile all that the backend takes."""
        self._refuse_oversized_nodes()
        while True:
            for run in self._cutter.runs(self._done, self._placement.on_cpu, self._cuts["partition_bytes"]):
                adjusted = self._adjusted(run)
                if not self._place(adjusted) or adjusted != run:
                    break  # some nodes moved to the CPU or across the cut, so what is left is cut afresh
            else:
                return

    def needs_offers(self) -> bool:
        """Return whether the compile left norms on the CPU that an offer would have had rewritten."""
        cutter, unoffered = self._cutter, self._unoffered
        moved = {node_id(cutter.nodes[index]) for index in self._placement.on_cpu}
        if not unoffered or (FUSED_NORM not in self._handed_back and moved.isdisjoint(unoffered)):
            return False
        others = {node_id(node) for node in cutter.nodes} - unoffered
        return unfuse_refused(cutter.model, self._backend, others) is not cutter.model

    def assemble(self) -> AssembledModel:
        """Move the compiled pieces into a context graph. In a group, call it once all models are compiled."""
        contexts = contexts_of(self._pieces)
        digests = self._backend.link(contexts) if contexts else {}
        reasons = dict.fromkeys(self._handed_back, f"{self._backend.vendor} does not take it")
        for index, reason in reversed(self._placement.on_cpu.items()):
            reasons[operator_name(self._cutter.nodes[index])] = reason
        return AssembledModel(
            assemble(self._cutter, self._pieces, self._placement.types), reasons, self._seconds, digests, self._cutter
        )

    def vendor_reason(self) -> str | None:
        """Return why the vendor handed a whole run back, if it did and says why. This offers the run again."""
        if not self._untaken:
            return None
        return self._backend.why_handed_back(self._cutter.submodel(self._untaken, self._placement.types))

    def _adjusted(self, run: Run) -> Run:
        if run.is_full and self._backend.needs_quantised_cuts:
            return run._replace(nodes=self._cutter.ending_quantised(run.nodes, self._placement.on_cpu))
        return run

    def _place(self, run: Run) -> bool:
        """Add `run` to the pieces. Returns False if some of its nodes were moved to the CPU instead."""
        if run.on_cpu:
            self._pieces.append(run.nodes)
        elif not (self._placement.check_boundary(run.nodes) and self._compile(run.nodes)):
            return False
        self._done.update(run.nodes)
        self.is_cut_by_size |= run.is_full
        return True

    def _compile(self, run: list[int]) -> bool:
        cutter, placement = self._cutter, self._placement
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
        if not is_taken and len(run) > len(self._untaken):
            self._untaken = run
        return True

    def _refuse_oversized_nodes(self) -> None:
        room = self._cuts["weight_room"]
        if room is None:
            return
        for index, node in enumerate(self._cutter.nodes):
            # The CPU provider maps its weights, and a constant node counts with its readers.
            if index in self._placement.on_cpu or index in self._cutter.constant:
                continue
            size = sum(tensors.byte_size(self._cutter.weights[name]) for name in self._cutter.weights_of([index]))
            if size > room:
                raise ModelError(
                    "budget_too_small",
                    f"The model cannot be split to fit the memory budget: the {node.op_type} node {node_label(node)!r} "
                    f"alone has {size >> 20:,} MiB of weights, and the budget leaves {room >> 20:,} MiB for them. "
                    "A weight is never divided. Raise memory_budget, or keep that node on the CPU (cpu).",
                )


def _norms_in(model: onnx.ModelProto) -> set[str]:
    return {node_id(node) for node in model.graph.node if node.op_type == FUSED_NORM}
