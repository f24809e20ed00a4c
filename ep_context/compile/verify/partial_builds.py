"""Compile some nodes of a model, leave the rest on the CPU, and run that. It shows what those nodes alone do."""

import contextlib
from collections.abc import Callable, Collection, Sequence

from ep_context.compile.backends.interface import Runner
from ep_context.compile.backends.openers import opener_for
from ep_context.compile.graph.names import node_id
from ep_context.compile.graph.runtime import RUNTIME_ERRORS
from ep_context.compile.inputs.capture import open_on_cpu
from ep_context.compile.messages import Failure, ModelPlan, Repair
from ep_context.compile.rewrites.repairs import apply_plan
from ep_context.compile.verify.failures import Differences, Judged, judged, load_failure
from ep_context.compile.verify.reference import Case
from ep_context.compile.verify.survey import Survey
from ep_context.compile.verify.trials import Trials
from ep_context.compile.verify.views import Outputs

_FUSED_DISTANCE = 6


class PartialBuilds:
    """Each is a real artifact, so it also shows what goes wrong only in fused nodes, or only in the plugin.

    The latest stays open for the next case, so close this before anything else is compiled.
    """

    def __init__(self, survey: Survey, view: Outputs) -> None:
        self._survey = survey
        self._view = view
        self._files = contextlib.ExitStack()
        self._latest: tuple[object, Runner | Failure | None] | None = None

    def run(
        self,
        compare: Callable[[Case, Runner], Differences],
        case: Case | None,
        nodes: Collection[str],
        more: Sequence[Repair] = (),
        *,
        loads: bool = True,
    ) -> Judged:
        """Compile only the nodes with these ids, and compare on `case`. Without one, the result is only loaded."""
        wanted = {*nodes}, [*more], loads
        if self._latest is None or self._latest[0] != wanted:
            self.close()
            self._latest = wanted, self._open(nodes, more, loads=loads)
        opened = self._latest[1]
        if not callable(opened):
            return {}, opened
        return judged(case, lambda: compare(case, opened)) if case else ({}, None)

    def close(self) -> None:
        """Free the latest build's blob and files."""
        self._latest = None
        self._files.close()

    def _open(self, nodes: Collection[str], more: Sequence[Repair], *, loads: bool) -> Runner | Failure | None:
        request, cutter = self._survey.request, self._survey.cutter
        trials, model = Trials(request), self._view.model()
        others = {node_id(node) for index, node in enumerate(cutter.nodes) if index not in cutter.constant} - {*nodes}
        plan: ModelPlan = {**request["model"]}
        plan["cpu"], plan["repairs"] = [*plan["cpu"], *others], [*plan["repairs"], *more]
        trial = self._files.enter_context(trials.build(model, apply_plan(model, plan, trials.backend), request["cuts"]))
        if not loads:
            return None
        try:
            if trial.partitions:
                return opener_for(trials.backend, request)(trial.model)
            return open_on_cpu(self._view.model(), self._survey.folder)
        except RUNTIME_ERRORS as error:
            return load_failure(error)


def surroundings(survey: Survey, indices: Collection[int]) -> set[str]:
    """Return the ids of the nodes, and of all that a compiler may fuse them with: up to the next layers of weights."""
    cutter, found, edge = survey.cutter, set(indices), set(indices)
    for _ in range(_FUSED_DISTANCE):
        edge = {other for index in edge for other in neighbours(survey, index)} - found
        found |= edge
        edge = {index for index in edge if not survey.has_weights(index)}
    return {node_id(cutter.nodes[index]) for index in found}


def neighbours(survey: Survey, index: int) -> set[int]:
    """Return the nodes that make a node's inputs or read its outputs, apart from constant ones."""
    cutter = survey.cutter
    makers = {cutter.maker[name] for name in cutter.reads[index] if name in cutter.maker}
    readers = {reader for name in cutter.nodes[index].output for reader in cutter.readers.get(name, ())}
    return (makers | readers) - cutter.constant
