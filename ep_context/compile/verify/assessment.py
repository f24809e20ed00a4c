"""Decide what an artifact's differences on one case mean: rounding, a near tie, a lack of precision, or a fault."""

import functools
import time
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ep_context.compile.backends.interface import Runner
from ep_context.compile.graph.names import listed, node_id
from ep_context.compile.messages import Failure, Finding, Repair, Searched
from ep_context.compile.process.journal import Unfinished
from ep_context.compile.rewrites.repairs import repair_for
from ep_context.compile.verify import search, tolerances
from ep_context.compile.verify.expectation import Errors, Expectation, fragile_regions
from ep_context.compile.verify.failures import Differences, beyond, failure_on, mismatch
from ep_context.compile.verify.partial_builds import PartialBuilds, surroundings
from ep_context.compile.verify.reference import Case
from ep_context.compile.verify.survey import Survey
from ep_context.compile.verify.views import AS_SCORES, tipped_name
from ep_context.walk import operator_name
from epcache_base.error_measure import NOT_FINITE

_NAMES = {"f16": "float16", "bf16": "bfloat16"}
_TIE_MULTIPLE = 4
"""The artifact and the build that shows its inner values need not tip quite the same ties."""
_COARSE_KERNELS = ((("Sigmoid",), tolerances.UNQUESTIONED), (("Erf", "Gelu"), tolerances.SUSPECT))
"""The operators that lead to each, and the error above which they are tried spelled out."""
_FINER_SHARE = 0.7
"""A function that is spelled out takes longer, so it must leave no more than this share of the error."""
_SPREAD_OVER_ALL = "no node is at fault, as the rounding of many adds up to that error"


class Assessed(NamedTuple):
    findings: dict[str, Finding]
    """Of the outputs that were compared. There are none if the case shows nothing."""
    notes: list[str]
    failure: Failure | None = None


class Assessment:
    """It may compile the model again, so the artifact must be closed first."""

    def __init__(
        self, survey: Survey, expectation: Expectation, builds: PartialBuilds, case: Case, found: Differences
    ) -> None:
        self._survey = survey
        self._expectation = expectation
        self._builds = builds
        self._case = case
        self._found = found
        self._expected = expectation.errors(case)
        self._own: Errors = {}
        self._least = expectation.floor
        self._is_suspect = max(self._expected.values(), default=0) > tolerances.SUSPECT
        self._ceiling = tolerances.SUSPECT if self._is_suspect else tolerances.UNQUESTIONED
        self._inner: set[str] | None = None
        """The names whose differences are from a build with the choices held equal, once there has been one."""
        self._scores: Differences = {}
        self._notes: list[str] = []

    def run(self, *, looks_inside: bool, may_set_aside: bool) -> Assessed:
        """Return the outcome.

        With `looks_inside`, the values before mute outputs are compared too. With `may_set_aside`, the case shows
        nothing if rounding ruins it all over the model, as noise can in a network that real data does not trouble.
        """
        self._allow_for_the_source()
        wrong, past = self._wrong(), self._survey.choices.past
        is_mute = looks_inside and self._expectation.inner.stand_ins
        # What rounding does to the values before a choice need not show in this case's outputs.
        is_hidden = any(
            error > tolerances.UNQUESTIONED for name, error in self._expected.items() if name not in self._found
        )
        if not past.isdisjoint(wrong) or is_mute or is_hidden or self._noisy:
            self._hold_choices_equal([name for name in wrong if name in past])
            self._allow_for_the_source()
        for operators, limit in _COARSE_KERNELS if looks_inside else ():
            if failure := self._coarse(operators, limit):
                return Assessed({}, [], failure)
        if not self._wrong():
            return self._passed()
        if self._is_suspect:
            regions = fragile_regions(self._survey, self._expectation, self._case, whatever_size=not may_set_aside)
            if repairs := [repair for region in regions or [] for repair in self._confirmed(region)]:
                return self._failed({"repairs": repairs, "reason": None})
            self._discount(regions or [])
        self._ceiling = tolerances.SPREAD
        if not self._wrong():
            return self._passed()
        if not self._is_explained():
            return self._searched() if self._is_slight() else self._failed()
        if may_set_aside:
            return Assessed({}, [])
        return self._failed({"repairs": [], "reason": _SPREAD_OVER_ALL, "blames": "the_target"})

    def _allow_for_the_source(self) -> None:
        if self._wrong() and not self._own:
            self._own = self._expectation.own_errors(self._case)

    @property
    def _noisy(self) -> list[str]:
        """The outputs that random draws change on this case."""
        outputs = self._survey.cutter.graph_outputs & self._survey.choices.noisy
        return sorted(outputs.difference(self._case.compared))

    def _coarse(self, operators: Sequence[str], limit: float) -> Failure | None:
        """Return a failure whose repair spells out all these operators, if that takes away much of a large error.

        A float16 kernel may be exact only to a fixed step, which no single node shows and a deep network adds up.
        """
        survey, compiled = self._survey, {*self._expectation.compiled}
        compiled -= {repair["output"] for repair in survey.request["model"]["repairs"]}
        # Spelled out, a node that computes in integers would compute in floats.
        integers = {node.output[0] for node in survey.cutter.nodes if node.op_type == "DequantizeLinear"}
        nodes = [node for node in survey.cutter.nodes if operator_name(node) in operators and node_id(node) in compiled]
        nodes = [node for node in nodes if node.input[0] not in integers]
        found = self._scores | {name: self._found[name] for name in self._found if name not in survey.choices.chosen}
        limits = dict.fromkeys(found, limit) | dict.fromkeys(self._scores, min(limit, tolerances.FAINT_SCORES))
        if not (self._expectation.is_narrow and nodes and (off := beyond(found, limits))):
            return None
        name, value = off[0], off[0].removesuffix(AS_SCORES)
        effect = f"{value!r} is off on {self._case.label}: {found[name]['description']}"
        repairs = [repair_for(node, f"its kernel is coarse, so {effect}", rewritten=True) for node in nodes]
        compare = self._expectation.inner.compare_with_scores
        finer = self._with_vendor(f"finer {operators[0]}", self._expectation.compiled, compare, repairs)
        helps = finer and name in finer and finer[name]["error"] <= _FINER_SHARE * found[name]["error"]
        if not (helps or self._is_untried(finer)):
            return None
        return {**failure_on(self._case, effect), "explained": {"repairs": repairs, "reason": None}}

    def _is_untried(self, found: Differences | None) -> bool:
        """Return whether time ran out. The repair is then made untried, so a slow machine publishes no worse result."""
        return found is None and time.monotonic() >= self._survey.journal.deadline

    def _is_slight(self) -> bool:
        is_small = all(self._found[name]["error"] <= tolerances.BLAMELESS for name in self._wrong())
        return is_small and self._expectation.floor == tolerances.NARROW_FLOOR

    def _searched(self) -> Assessed:
        """Search now, since a slight error is no failure unless some node causes it."""
        self._builds.close()
        failure, request = self._failed().failure, self._survey.request
        found = failure and search.run({**request, "failure": failure, "compile_seconds": request["source_seconds"]})
        if not found or found.get("blames") != "the_target":
            # A search that was cut short has time of its own in the next step.
            return self._failed(None if not found or found.get("blames") == "some_node" else found)
        self._notes.append(f"{listed(self._wrong())}: further off than rounding explains, but by no node's fault")
        self._least = tolerances.BLAMELESS
        return self._passed()

    def _default(self, name: str) -> float:
        expected, own = self._expected.get(name, 0), self._own.get(name, 0)
        return tolerances.tolerance(self._least, expected, own, self._ceiling)

    def _tolerances(self) -> dict[str, float]:
        return {name: max(self._default(name), self._survey.request["tolerance"]) for name in self._found}

    def _wrong(self) -> list[str]:
        return beyond(self._found, self._tolerances())

    def _is_explained(self) -> bool:
        errors = ((self._found[name]["error"], self._expected.get(name, 0)) for name in self._wrong())
        return all(error <= tolerances.MULTIPLE * expected for error, expected in errors)

    def _hold_choices_equal(self, wrong: list[str]) -> None:
        """Judge the outputs past a choice by the inner values, unless they are more wrong than near ties make them."""
        inner = self._with_vendor("all", self._expectation.compiled, self._expectation.inner.compare_with_ties)
        if inner is None:
            self._notes.append("the values before the outputs could not be compared, as a build that shows them failed")
            return
        past = self._survey.choices.past
        self._scores = {name: inner.pop(name) for name in [*inner] if name.endswith(AS_SCORES)}
        tipped = {name: inner.pop(tipped_name(name))["error"] for name in self._found if name in past}

        def is_tie(name: str) -> bool:
            found = self._found[name]
            return found["description"] != NOT_FINITE and found["error"] <= _TIE_MULTIPLE * tipped[name]

        ties = [name for name in wrong if is_tie(name)]
        kept = {name: each for name, each in self._found.items() if name not in past or name in {*wrong} - {*ties}}
        self._found, self._inner = inner | kept, inner.keys() - kept.keys()
        if noisy := [name for name in self._noisy if name in inner]:
            self._notes.append(f"{listed(noisy)}: compared in a second build, given the source's random numbers")
        if ties:
            self._notes.append(
                f"{listed(ties)}: near ties fall the other way on some inputs, so the values before each choice were "
                "compared, and the rest with the source's choices"
            )

    def _confirmed(self, region: list[int]) -> list[Repair]:
        """Return the region's repairs, if the vendor does suffer there. It may fuse the nodes, and never round."""
        around = surroundings(self._survey, region)
        around.intersection_update(self._expectation.compiled)
        found = self._with_vendor(f"around {region[0]}", around, self._expectation.inner.compare_vendor)
        floor, effect = self._expectation.floor, f"rounding would put an output off on {self._case.label}"
        allowed = {name: tolerances.tolerance(floor, 0, self._own.get(name, 0), 0) for name in found or {}}
        if found and (wrong := beyond(found, allowed)):
            effect = f"{wrong[0]!r} is wrong on {self._case.label}: {found[wrong[0]]['description']}"
        elif not self._is_untried(found):
            return []
        precision = _NAMES[self._survey.request["recipe"]["precision"]]
        error = f"{precision} cannot hold its values, so {effect}"
        return [repair_for(self._survey.cutter.nodes[index], error, rewritten=False) for index in sorted(region)]

    def _discount(self, regions: list[list[int]]) -> None:
        """Take the false alarms out of the expected error, or they would excuse a fault elsewhere."""
        exact = {node_id(self._survey.cutter.nodes[index]) for region in regions for index in region}
        if exact:
            rest = self._expectation.errors_of({*self._expectation.compiled} - exact, "but false alarms", self._case)
            self._expected = {} if isinstance(rest, Unfinished) else rest

    def _with_vendor(
        self,
        label: str,
        nodes: Collection[str],
        compare: Callable[[Case, Runner], Differences],
        more: Sequence[Repair] = (),
    ) -> Differences | None:
        survey = self._survey
        work = functools.partial(self._builds.run, compare, self._case, nodes, more)
        outcome = survey.journal.attempt(f"{survey.request['round']} compile {label} {self._case.name}", work)
        return None if isinstance(outcome, Unfinished) or outcome[1] else outcome[0]

    def _passed(self) -> Assessed:
        survey, findings = self._survey, {}
        stand_ins = self._expectation.inner.stand_ins if self._inner is not None else {}
        for output in (value.name for value in survey.cutter.model.graph.output):
            names = [output] if output in (*self._case.compared, *self._noisy) and output in self._found else []
            names += [name for name in stand_ins.get(output, []) if name in self._found]
            if self._inner and names and output in survey.choices.past:
                names += [name for name in self._found if name not in survey.cutter.graph_outputs]
                names = [name for name in names if name == output or self._own.get(name, 0) < 1]
            if names:
                name = max(names, key=lambda name: self._found[name]["error"] / self._default(name))
                expected = max(self._expected.get(name, 0), self._own.get(name, 0)) or None
                findings[output] = Finding(**self._found[name], tolerance=self._default(name), expected=expected)
        for output, names in stand_ins.items():
            self._notes.append(
                f"{output!r} is constant, empty or near zero, wholly or in part, on every input that was tried, so "
                f"{listed(names)} before it {'were' if names[1:] else 'was'} compared"
            )
        if unstable := [name for name in findings if self._own.get(name, 0) > tolerances.SPREAD]:
            self._notes.append(
                f"{listed(unstable)}: the CPU provider differs from itself, so only a gross fault would show"
            )
        return Assessed(findings, self._notes)

    def _failed(self, explained: Searched | None = None) -> Assessed:
        allowed, inner = self._tolerances(), self._inner or set()
        is_inner = inner.issuperset(self._wrong())
        if not is_inner:  # the search must not follow a near tie
            allowed = {name: each for name, each in allowed.items() if name not in inner}
        failure = mismatch(self._case, self._found, allowed, self._survey.cutter.graph_outputs)
        if failure:
            failure["is_inner"] = is_inner
        if failure and explained:
            failure["explained"] = explained
        return Assessed({}, [], failure)
