"""The search step: find the first node that a failure comes from, and others that are wrong in the same way."""

import bisect
import functools
from collections.abc import Sequence

import onnx

from ep_context.compile.capture import open_on_cpu, probe_of
from ep_context.compile.cutting import Cutter
from ep_context.compile.editing import node_id
from ep_context.compile.journal import Journal, Unfinished
from ep_context.compile.messages import PREPARED_MODEL, Failure, ModelPlan, Repair, Searched, SearchRequest, Verdict
from ep_context.compile.repairs import apply_plan, repair_for
from ep_context.compile.rewrites import rewrite_nodes
from ep_context.compile.runtime import RUNTIME_ERRORS
from ep_context.compile.verify.judging import describe_end, hang_timeout, judge, load_failure
from ep_context.compile.verify.opening import opener_for
from ep_context.compile.verify.reference import Case, Reference
from ep_context.compile.verify.trials import Trials
from ep_context.compile.verify.units import Unit, Units


class _GiveUpError(Exception):
    """The message says why no node was found."""


def run(request: SearchRequest) -> Searched:
    """Return repairs for the first node at fault and for similar ones, or the reason why none was found."""
    search = _Search(request)
    try:
        index, repair = search.first_fault()
    except _GiveUpError as error:
        return {"repairs": [], "reason": str(error)}
    return {"repairs": [repair, *search.similar_faults(index)], "reason": None}


class _Search:
    def __init__(self, request: SearchRequest) -> None:
        self._request = request
        self._trials = Trials(request)
        self._journal = Journal(self._trials.folder, request["deadline"])
        self._cutter = Cutter(self._prepared())
        self._on_cpu = apply_plan(self._prepared(), request["model"], self._trials.backend)
        nodes = self._cutter.nodes
        self._compiled = [
            i for i, n in enumerate(nodes) if i not in self._cutter.constant and node_id(n) not in self._on_cpu
        ]
        self._case: Case | None = None
        if name := request["failure"]["case"]:
            reference = Reference(request, self._cutter.model, self._journal)
            cases = reference.cases(generated=request["generate"], samples=True)
            self._case = next(case for case in cases if case.name == name)

    def first_fault(self) -> tuple[int, Repair]:
        """Find the shortest start of the model that fails when it is compiled, with the rest on the CPU.

        Each try is a real artifact, so this also finds what shows only in fused nodes, or only in the plugin.
        """
        total = len(self._compiled)
        count = bisect.bisect_left(range(total), True, lo=min(1, total), key=lambda n: bool(self._fails(n)))
        error = self._fails(count) if total else None
        if not error:
            raise _GiveUpError("it did not happen again")
        if count == 1 and self._fails(0):
            raise _GiveUpError("it happens with no node compiled, so it comes from the preparation or the CPU provider")
        index = self._compiled[count - 1]
        node = self._cutter.nodes[index]
        rewrite = repair_for(node, error, rewritten=True)
        is_new = all(repair["output"] != node_id(node) for repair in self._request["model"]["repairs"])
        if is_new and rewrite_nodes(self._prepared(), {node_id(node)}) and not self._fails(count, rewrite):
            return index, rewrite
        return index, repair_for(node, error, rewritten=False)

    def similar_faults(self, culprit: int) -> list[Repair]:
        """Try the nodes of the same operator, and those that read a wrong one, alone on what they really get.

        A model with the same fault in each of its layers would otherwise take a round for each.
        """
        if self._case is None:
            return []
        units, nodes = Units(self._cutter.model), self._cutter.nodes
        repaired = {repair["output"] for repair in self._request["model"]["repairs"]}
        untried = {unit.index: unit for unit in units.on_data({*self._on_cpu, *repaired})}
        alike = [index for index in untried if nodes[index].op_type == nodes[culprit].op_type]
        suspects, repairs = [culprit, *self._readers(culprit)], []
        for index in suspects:
            unit = untried.pop(index, None)
            if unit is None:
                continue
            work = functools.partial(self._replay, units, unit, self._case)
            verdict = self._journal.attempt(f"{self._request['round']} replay {index}", work)
            if not (isinstance(verdict, dict) and verdict["error"]):
                continue
            if index == culprit:  # if it is right by itself, trying similar nodes alone would show nothing either
                suspects += alike
            else:
                repairs.append(repair_for(nodes[index], verdict["error"], rewritten=verdict["rewritten"]))
                suspects += self._readers(index)
        return repairs

    def _replay(self, units: Units, unit: Unit, case: Case) -> Verdict | None:
        try:
            feed = open_on_cpu(probe_of(units.cutter, list(unit.inputs)), self._trials.folder)(case.read()[0])
        except RUNTIME_ERRORS:
            return None
        node = node_id(units.cutter.nodes[unit.index])
        return self._trials.verdict(units.model_of(unit, feed), node, [feed], generated=case.samples is None)

    def _readers(self, index: int) -> list[int]:
        return [reader for name in self._cutter.nodes[index].output for reader in self._cutter.readers.get(name, ())]

    def _fails(self, count: int, *more: Repair) -> str | None:
        """Return how a build fails in which only the first `count` nodes are compiled, if it is the sought failure."""
        request, sought = self._request, self._request["failure"]
        limit = hang_timeout(self._case, request) if self._case else None
        outcome = self._journal.attempt(
            f"{request['round']} first {count} {len(more)}",
            functools.partial(self._build_and_run, count, more),
            seconds=limit and limit + request["compile_seconds"] * 4,
        )
        if not isinstance(outcome, Unfinished):
            # A cut can bring a failure of its own, which would lead the search astray.
            return outcome["description"] if outcome and outcome["code"] == sought["code"] else None
        if outcome.cause == "no_time":
            raise _GiveUpError("the time for repairs ran out (repair_timeout)")
        if outcome.cause == "memory":
            raise _GiveUpError("the search ran out of memory (compile_memory)")
        return f"the process {describe_end(outcome)}"

    def _build_and_run(self, count: int, more: Sequence[Repair]) -> Failure | None:
        request, model, backend = self._request, self._prepared(), self._trials.backend
        later = [node_id(self._cutter.nodes[index]) for index in self._compiled[count:]]
        plan: ModelPlan = {**request["model"]}
        plan["cpu"], plan["repairs"] = [*plan["cpu"], *later], [*plan["repairs"], *more]
        print(f"Trying the first {count} of {len(self._compiled)} nodes")
        with self._trials.build(model, apply_plan(model, plan, backend), request["cuts"]) as trial:
            if request["failure"]["code"] == "compiler_crashed":
                return None
            try:
                if trial.partitions:
                    runner = opener_for(backend, request)(trial.model)
                else:
                    runner = open_on_cpu(self._prepared(), self._trials.folder)
            except RUNTIME_ERRORS as error:
                return load_failure(error)
            return judge(runner, self._case, request)["failure"] if self._case else None

    def _prepared(self) -> onnx.ModelProto:
        return onnx.load(self._trials.folder / PREPARED_MODEL, load_external_data=False)
