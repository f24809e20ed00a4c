"""What rounding should cost on each case, which nodes cannot stand it, and which cases are worth the vendor's time."""

import functools
import math
from collections.abc import Callable, Collection, Iterator

import onnx

from ep_context.compile.backends.interface import Backend, Runner
from ep_context.compile.graph.arithmetic import Arithmetic, total
from ep_context.compile.graph.names import node_id
from ep_context.compile.graph.operators import is_step
from ep_context.compile.graph.runtime import RUNTIME_ERRORS
from ep_context.compile.inputs.capture import open_on_cpu
from ep_context.compile.messages import Precision
from ep_context.compile.process.journal import Unfinished
from ep_context.compile.rewrites.norm_fusion import fuse_rms_norms
from ep_context.compile.rewrites.repairs import apply_plan
from ep_context.compile.verify import tolerances
from ep_context.compile.verify.partial_builds import neighbours
from ep_context.compile.verify.reference import Case
from ep_context.compile.verify.rounding import add_rounding
from ep_context.compile.verify.survey import Survey, peak_of
from ep_context.compile.verify.views import InnerValues
from ep_context.walk import all_nodes

Errors = dict[str, float]

_EMULATED_OPERATIONS = 20_000_000
"""An emulator gets as many cases as fit into this, and at least one."""
_MAX_FRAGILE_LAYERS = 4


class Expectation:
    def __init__(self, survey: Survey, backend: Backend) -> None:
        self.inner = InnerValues(survey)
        self._survey = survey
        self._backend = backend
        self._precision = survey.request["recipe"]["precision"]
        self.is_narrow = self._precision != "f32"

    @functools.cached_property
    def floor(self) -> float:
        """The least default tolerance. Quantised weights alone round nothing as the model runs."""
        operators = (node.op_type for node in all_nodes(self._survey.cutter.model))
        quantises = any("Quantize" in each.removesuffix("Quantized") or "QLinear" in each for each in operators)
        rounds = self.is_narrow or quantises or self._survey.request["arithmetic"] in ("f16", "bf16")
        return max(
            tolerances.NARROW_FLOOR if rounds else tolerances.FLOAT32_FLOOR, self._survey.request.get("error_budget", 0)
        )

    @functools.cached_property
    def compiled(self) -> list[str]:
        """The ids of the nodes that the vendor is given, in the graph's order."""
        survey = self._survey
        on_cpu = apply_plan(survey.prepared(), survey.request["model"], self._backend)
        nodes = (node for index, node in enumerate(survey.cutter.nodes) if index not in survey.cutter.constant)
        return [name for name in map(node_id, nodes) if name not in on_cpu]

    def errors(self, case: Case) -> Errors:
        """Return each value's error from the rounding of a target that is narrower than float32."""
        found = self._errors("rounded", case, lambda: self._rounded) if self.is_narrow else {}
        return {} if isinstance(found, Unfinished) else found

    def errors_of(self, nodes: Collection[str], label: str, case: Case) -> Errors | Unfinished:
        """Return the same if only these nodes are compiled. `label` names them in the journal."""
        return self._errors(f"rounded {label}", case, lambda: self._open(nodes, self._precision))

    def own_errors(self, case: Case) -> Errors:
        """Return how far the source differs from itself: by the last bits of its own arithmetic, and when optimised."""
        found = [
            self._errors("shaken", case, lambda: self._open(self.compiled, "f32")),
            self._errors(
                "optimised", case, lambda: open_on_cpu(self.inner.model(), self._survey.folder, optimised=True)
            ),
        ]
        known = [{name: error for name, error in each.items() if error < 2} for each in found if isinstance(each, dict)]
        own = {name: max(each.get(name, 0) for each in known) for errors in known for name in errors}
        choices = self._survey.choices
        # Where the source cannot repeat what goes into a choice, any tie may be a near one.
        for name, index in choices.chosen.items():
            if is_step(self._survey.cutter.nodes[index]) and any(
                own.get(each, 0) > self.floor for each in choices.inputs_of(index)
            ):
                own[name] = 1
        return own

    def picks(self) -> list[Case]:
        """Return the cases for the vendor. An emulator gets all samples, and the few generated ones that show most."""
        cases = [
            case for case in self._survey.cases if not (case.is_guess and self.worst(case) > tolerances.UNQUESTIONED)
        ]
        if self._survey.request["prover"] == "emulator":
            cases = self._fewest(cases)
        for case in cases:
            self.errors(case)
        vars(self).pop("_rounded", None)
        return cases

    def worst(self, case: Case) -> float:
        """Return the largest expected error on the case."""
        return max(self.errors(case).values(), default=0)

    def _fewest(self, cases: list[Case]) -> list[Case]:
        generated = [case for case in cases if case.samples is None]
        by_error = sorted(generated, key=self.worst, reverse=True)
        suspects = [case for case in by_error if self.worst(case) > tolerances.SUSPECT]
        picked, rest = list[Case](), [case for case in generated if case not in suspects] or by_error[::-1]
        operations = total(Arithmetic(self._survey.cutter.model).work).operations
        room = max(_EMULATED_OPERATIONS // max(operations, 1), 1)
        covered = set[object]()
        paths, reach = ({case.name: of(case) for case in rest} for of in (self._paths, self._reach))
        for turn in range(len(rest)):
            sure = [case for case in rest if picked or not case.is_guess] or rest
            best = max(sure, key=lambda case: (len(paths[case.name] - covered), len(reach[case.name] - covered)))
            if turn >= room and paths[best.name] <= covered:
                break
            rest.remove(best)
            picked.append(best)
            covered |= paths[best.name] | reach[best.name]
        picked += [*suspects[:room], *(case for case in rest if case.is_guess)]  # it may be what real inputs are like
        return [case for case in cases if case.samples is not None or case in picked]

    def _paths(self, case: Case) -> set[object]:
        """Return what some case must show: each output, and each state of each flag."""
        roles = self._survey.reference.generator.roles.of_inputs
        flags = [name for name, role in roles.items() if role.name == "flag"]
        feed = case.read()[0] if flags else {}
        return {*case.compared, *((name, bool(feed[name].any())) for name in flags)}

    def _reach(self, case: Case) -> set[object]:
        """Return, for each value, the powers of two that it passes on either side of zero."""
        ends = (
            (name, side, end) for name, pair in self._survey.observed(case).items() for side, end in enumerate(pair)
        )
        sizes = ((name, side, min(peak_of((end, 0) if side == 0 else (0, end)), 2.0**17)) for name, side, end in ends)
        return {(name, side, power) for name, side, size in sizes if size for power in range(-2, math.frexp(size)[1])}

    @functools.cached_property
    def _rounded(self) -> Runner:
        return self._open(self.compiled, self._precision)

    def _open(self, nodes: Collection[str], precision: Precision) -> Runner:
        return self.rounded(self.inner.model(), nodes, precision)

    def rounded(self, model: onnx.ModelProto, nodes: Collection[str], precision: Precision) -> Runner:
        """Open `model`, which is changed, with these nodes rounded."""
        if self._backend.needs_fused_norms:
            model = fuse_rms_norms(model, {*map(node_id, model.graph.node)}.difference(self.compiled))
        add_rounding(model, set(nodes), precision)
        return open_on_cpu(model, self._survey.folder)

    def _errors(self, label: str, case: Case, opened: Callable[[], Runner]) -> Errors | Unfinished:
        def work() -> Errors:
            try:
                found = self.inner.compare(case, opened())
            except RUNTIME_ERRORS:
                return {}
            return {name: each["error"] for name, each in found.items()}

        request = self._survey.request
        name = f"{request['round']} {label} {case.name}"
        return self._survey.journal.attempt(name, work, seconds=request["source_seconds"])


def fragile_regions(
    survey: Survey, expectation: Expectation, case: Case, *, whatever_size: bool
) -> list[list[int]] | None:
    """Return the connected groups of nodes of which each, rounded alone, puts an output past the least tolerance.

    None means that many layers of weights do, so the inputs are as likely the cause as the model. With
    `whatever_size`, they are returned all the same.
    """
    nodes, fragile = expectation.compiled, list[int]()
    position_of = {survey.cutter.maker[name]: position for position, name in enumerate(nodes)}

    def harm(start: int, end: int) -> float:
        errors = expectation.errors_of(nodes[start:end], f"{start} to {end}", case)
        return 0 if isinstance(errors, Unfinished) else max(errors.values(), default=0)

    def culprits(start: int, end: int) -> Iterator[int]:
        if end > start and harm(start, end) > tolerances.SUSPECT:
            if end - start == 1:
                yield survey.cutter.maker[nodes[start]]
            else:
                yield from culprits(start, (start + end) // 2)
                yield from culprits((start + end) // 2, end)

    regions = []
    for first in culprits(0, len(nodes)):
        region, tried = [] if first in fragile else [first], {first, *fragile}
        for index in region:
            fragile.append(index)
            if not whatever_size and sum(map(survey.has_weights, fragile)) > _MAX_FRAGILE_LAYERS:
                return None
            others = sorted((neighbours(survey, index) & position_of.keys()) - tried)
            region += [each for each in others if harm(position_of[each], position_of[each] + 1) > expectation.floor]
            tried.update(others)
        regions += [region] if region else []
    return regions
