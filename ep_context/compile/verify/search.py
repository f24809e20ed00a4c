"""The search step: find the first node that a failure comes from, and others that are wrong in the same way."""

import bisect
import contextlib
import functools
from collections.abc import Collection, Iterator

from ep_context.compile.graph.names import node_id
from ep_context.compile.graph.runtime import RUNTIME_ERRORS
from ep_context.compile.inputs.capture import open_on_cpu, probe_of
from ep_context.compile.messages import Blame, Failure, Repair, Searched, SearchRequest, Verdict
from ep_context.compile.process.journal import Unfinished
from ep_context.compile.rewrites.repairs import repair_for
from ep_context.compile.rewrites.rules import rewrite_nodes
from ep_context.compile.verify.expectation import Expectation
from ep_context.compile.verify.failures import Judged, describe_end, failure_on, hang_timeout, mismatch
from ep_context.compile.verify.partial_builds import PartialBuilds
from ep_context.compile.verify.reference import Case
from ep_context.compile.verify.survey import Survey
from ep_context.compile.verify.trials import Trials
from ep_context.compile.verify.units import Unit, Units
from ep_context.compile.verify.views import Outputs

_LONGEST_FUSION = 16
_LEAST_JUMP = 1.25
"""In a longer stretch, a node is to blame only if the error grows by this factor with it."""
_FUSED_DISTANCE = 3


class _GiveUpError(Exception):
    """The message says why no node was found."""

    def __init__(self, reason: str, blames: Blame = "some_node") -> None:
        super().__init__(reason)
        self.blames = blames


def run(request: SearchRequest) -> Searched:
    """Return repairs for the first node at fault and for similar ones, or the reason why none was found."""
    search = _Search(request)
    try:
        index, repair = search.first_fault()
    except _GiveUpError as error:
        return {"repairs": [], "reason": str(error), "blames": error.blames}
    return {"repairs": [repair, *search.similar_faults(index, repair)], "reason": None}


class _Search:
    def __init__(self, request: SearchRequest) -> None:
        self._request = request
        self._sought = request["failure"]
        # A compiler's crash shows without a run.
        self._loads = self._sought["code"] != "compiler_crashed"
        self._survey = Survey(request)
        self._trials = Trials(request)
        self._cutter = self._survey.cutter
        expectation = Expectation(self._survey, self._trials.backend)
        self._compiled = expectation.compiled
        self._view = expectation.inner if self._sought.get("is_inner") else Outputs(self._survey)
        name = self._sought["case"]
        self._label = f"{request['round']} {name}"  # a proof may search once for each case
        self._case = next(case for case in self._survey.cases if case.name == name) if name else None

    def first_fault(self) -> tuple[int, Repair]:
        """Find a short stretch of the model that fails when it alone is compiled, and blame the node that ends it.

        Only that stretch runs on the vendor, so all tries together cost little more than two runs of the whole.
        """
        if self._case and self._fails(0, 0):
            raise _GiveUpError(
                "it happens with no node compiled, so it comes from the preparation or the CPU provider", "the_source"
            )
        start, end = self._shortest_stretch()
        failure = self._fails(start, end) if end else None
        if not failure:
            raise _GiveUpError("it did not happen again", "the_target")
        if end - start > _LONGEST_FUSION and failure["error"] < _LEAST_JUMP * self._error(start, end - 1, failure):
            raise _GiveUpError("no node is at fault, as the small errors of many add up", "the_target")
        index = self._cutter.maker[self._compiled[end - 1]]
        node = self._cutter.nodes[index]
        rewrite = repair_for(node, failure["description"], rewritten=True)
        is_new = all(repair["output"] != node_id(node) for repair in self._request["model"]["repairs"])
        if is_new and self._takes_rewrite(index) and not self._fails(start, end, rewrite):
            return index, rewrite
        return index, repair_for(node, failure["description"], rewritten=False)

    def _takes_rewrite(self, index: int) -> bool:
        """Return whether the vendor compiles all of the node's rewrite. If not, that would cut the model as well."""
        alone = self._cutter.submodel([index], self._survey.types)
        if not rewrite_nodes(alone, {node_id(self._cutter.nodes[index])}):
            return False
        work = functools.partial(self._trials.backend.takes, alone)
        return self._survey.journal.attempt(f"{self._label} offer {index}", work) is True

    def _shortest_stretch(self) -> tuple[int, int]:
        start, end = 0, len(self._compiled)
        while end - start > 1:
            middle = (start + end) // 2
            if self._fails(start, middle):
                end = middle
            elif self._fails(middle, end):
                start = middle
            else:  # the fault needs nodes of both halves
                ends = range(end)
                return start, bisect.bisect_left(ends, True, middle + 1, key=lambda n: bool(self._fails(start, n)))
        return start, end

    def similar_faults(self, culprit: int, repair: Repair) -> list[Repair]:
        """Try the nodes of the same operator, and those that read a wrong one, alone on what they really get.

        A model with the same fault in each of its layers would otherwise take a round for each.
        """
        if self._case is None:
            return []
        units, nodes = Units(self._survey), self._cutter.nodes
        repaired = {each["output"] for each in self._request["model"]["repairs"]}
        untried = {unit.index: unit for unit in units.on_data({*self._compiled} - repaired)}
        alike = [index for index in untried if nodes[index].op_type == nodes[culprit].op_type and index != culprit]
        suspects, repairs = [culprit, *self._readers(culprit)], []
        for index in suspects:
            unit = untried.pop(index, None)
            if unit is None:
                continue
            work = functools.partial(self._replay, units, unit, self._case)
            verdict = self._survey.journal.attempt(f"{self._label} replay {index}", work)
            if not (isinstance(verdict, dict) and verdict["error"]):
                if index == culprit:  # it is right by itself, so the fault is in how it is fused
                    repairs += self._fused_alike(culprit, alike, repair)
                continue
            if index == culprit:
                suspects += alike
            else:
                repairs.append(repair_for(nodes[index], verdict["error"], rewritten=verdict["rewritten"]))
                suspects += self._readers(index)
        return repairs

    def _fused_alike(self, culprit: int, alike: list[int], repair: Repair) -> list[Repair]:
        """Return the same repair for the nodes that follow the same operators as the culprit.

        A rewrite costs no partition, so all get it. Only those that fail with the nodes before them go to the CPU.
        """
        nodes, repairs = self._cutter.nodes, []

        def operators(index: int) -> list[str]:
            return sorted(nodes[each].op_type for each in self._with_makers(index, 1))

        alike = [index for index in alike if operators(index) == operators(culprit)]
        if repair["action"] == "rewritten":
            error = f"it is fused as {repair['node']!r} is, which is wrong"
            return [repair_for(nodes[index], error, rewritten=True) for index in alike]
        with contextlib.suppress(_GiveUpError):
            for index, failure in self._failing_when_fused(alike):
                repairs.append(repair_for(nodes[index], failure["description"], rewritten=False))
        return repairs

    def _failing_when_fused(self, indices: list[int]) -> Iterator[tuple[int, Failure]]:
        """Yield those that fail with the nodes before them. One try clears many at once."""
        fused = {node_id(self._cutter.nodes[each]) for i in indices for each in self._with_makers(i, _FUSED_DISTANCE)}
        failure = indices and self._try(f"fused {indices[0]} to {indices[-1]}", fused.intersection(self._compiled))
        if failure and len(indices) == 1:
            yield indices[0], failure
        elif failure:
            yield from self._failing_when_fused(indices[: len(indices) // 2])
            yield from self._failing_when_fused(indices[len(indices) // 2 :])

    def _with_makers(self, index: int, distance: int) -> set[int]:
        cutter, found = self._cutter, {index}
        for _ in range(distance):
            found |= {cutter.maker[name] for each in found for name in cutter.reads[each] if name in cutter.maker}
        return found

    def _replay(self, units: Units, unit: Unit, case: Case) -> Verdict | None:
        try:
            feed = open_on_cpu(probe_of(units.cutter, list(unit.inputs)), self._trials.folder)(case.read()[0])
        except RUNTIME_ERRORS:
            return None
        node = node_id(units.cutter.nodes[unit.index])
        return self._trials.verdict(units.model_of(unit, feed), node, [feed], generated=case.samples is None)

    def _readers(self, index: int) -> list[int]:
        return [reader for name in self._cutter.nodes[index].output for reader in self._cutter.readers.get(name, ())]

    def _fails(self, start: int, end: int, *more: Repair) -> Failure | None:
        return self._try(f"{start} to {end} {len(more)}", self._compiled[start:end], *more)

    def _error(self, start: int, end: int, like: Failure) -> float:
        outcome = self._outcome(f"{start} to {end} 0", self._compiled[start:end])
        return (
            0
            if isinstance(outcome, Unfinished) or like["output"] not in outcome[0]
            else outcome[0][like["output"]]["error"]
        )

    def _try(self, label: str, nodes: Collection[str], *more: Repair) -> Failure | None:
        """Return how a build fails in which only these nodes are compiled, if it is the sought kind of failure."""
        outcome = self._outcome(label, nodes, *more)
        if isinstance(outcome, Unfinished):
            return failure_on(self._case, f"the process {describe_end(outcome)}")
        found, failure = outcome
        if self._case and not failure:
            failure = mismatch(self._case, found, self._sought.get("tolerances", {}), self._cutter.graph_outputs)
        # A cut can bring a failure of its own, which would lead the search astray.
        return failure if failure and failure["code"] == self._sought["code"] else None

    def _outcome(self, label: str, nodes: Collection[str], *more: Repair) -> Judged | Unfinished:
        request = self._request

        def work() -> Judged:
            print(f"Trying {len(nodes)} of {len(self._compiled)} nodes")
            with contextlib.closing(PartialBuilds(self._survey, self._view)) as builds:
                return builds.run(self._view.compare_vendor, self._case, nodes, more, loads=self._loads)

        limit = hang_timeout(self._case, request) if self._case else None
        seconds = limit and limit + request["compile_seconds"] * 4
        outcome = self._survey.journal.attempt(f"{self._label} only {label}", work, seconds=seconds)
        if isinstance(outcome, Unfinished) and outcome.cause == "no_time":
            raise _GiveUpError("the time for repairs ran out (repair_timeout)")
        if isinstance(outcome, Unfinished) and outcome.cause == "memory":
            raise _GiveUpError("the search ran out of memory (compile_memory)")
        return outcome
