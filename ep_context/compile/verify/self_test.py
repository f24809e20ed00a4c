"""The self-test step: keep a few inputs with the source's outputs, so that any machine can check the artifact."""

import functools
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ep_context.compile.backends import backend_for
from ep_context.compile.backends.interface import Runner, Values
from ep_context.compile.backends.openers import opener_for
from ep_context.compile.graph.runtime import RUNTIME_ERRORS
from ep_context.compile.inputs.capture import open_on_cpu
from ep_context.compile.inputs.samples import Feed
from ep_context.compile.inputs.variations import LARGE_INTEGERS
from ep_context.compile.messages import ARTIFACT_FOLDER, ARTIFACT_MODEL, SELF_TEST_FILE, Precision, SelfTestRequest
from ep_context.compile.verify import tolerances
from ep_context.compile.verify.choices import held_name
from ep_context.compile.verify.expectation import Errors, Expectation, fragile_regions
from ep_context.compile.verify.proof import Artifact
from ep_context.compile.verify.reference import Case
from ep_context.compile.verify.survey import Survey
from ep_context.compile.verify.views import Outputs
from epcache_base.differences import INCOMPARABLE
from epcache_base.error_measure import Comparison, difference

_MAX_SETS = 6
_UNPROVEN_SETS = 2
"""Where the proof ran other inputs, each of these takes one more run of the artifact."""
_LEAST_ROOM, _SHARE_OF_ARTIFACT = 128 << 10, 0.02
_MARGIN = 2
"""A device may be this many times as far off as the artifact was here."""
_WIDEST_TOLERANCE = 0.7
"""Silence in place of the output is off by 1."""


class _DataSet(NamedTuple):
    description: str
    feed: Feed
    outputs: Values
    comparisons: dict[str, Comparison]
    tolerances: dict[str, float]

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in (*self.feed.values(), *self.outputs.values()))


def run(request: SelfTestRequest) -> bool:
    """Write the self-test into the model's folder. Returns False if there is nothing that a machine could compare."""
    maker, kept = _Maker(request), list[_DataSet]()
    room = max(_LEAST_ROOM, _SHARE_OF_ARTIFACT * request["artifact_bytes"])
    for each in maker.data_sets():
        is_first_of_an_output = bool(each.outputs.keys() - {name for other in kept for name in other.outputs})
        if is_first_of_an_output or each.size <= room:
            kept.append(each)
            room -= each.size
        if len(kept) == _MAX_SETS or room <= 0:
            break
    if kept:
        _write(maker.folder / SELF_TEST_FILE, kept, maker.held_artifact())
    return bool(kept)


class _Maker:
    def __init__(self, request: SelfTestRequest) -> None:
        self._request = request
        self._survey = survey = Survey(request)
        self.folder = survey.folder
        self._backend = backend_for(request["recipe"], request["route"], survey.folder)
        self._expectation = Expectation(survey, self._backend)
        self._artifact = Artifact(survey, self._backend)
        self._view = Outputs(survey)
        self._precision = request["recipe"]["precision"]
        self._latest: tuple[Precision, Runner] | None = None

    def data_sets(self) -> Iterator[_DataSet]:
        """Yield the sets, those that tell most first."""
        survey, request = self._survey, self._request
        found = survey.reference.cases(generated=request["generate"], samples=True)
        survey.cases = [case for case in found if not case.is_guess or case.name in request["finished"]]
        others = survey.cases[:_UNPROVEN_SETS] if request["runs_artifact"] else survey.cases
        cases = [case for case in survey.cases if case.name in request["finished"]] or others
        cases = [case for case in cases if all(map(_is_plain, case.read()[0].values()))]
        if cases and not request["runs_artifact"] and (large := self._large_integers(cases[0])):
            yield large
        for case, is_fragile in self._ranked(cases):
            if data_set := self._data_set(case, is_fragile=is_fragile):
                yield data_set

    def held_artifact(self) -> onnx.ModelProto | None:
        """Return the artifact's graph with inputs in place of its draws; None if it has none."""
        if not self._survey.choices.drawn:
            return None
        return self._with_draws_fed(onnx.load(self.folder / ARTIFACT_FOLDER / ARTIFACT_MODEL, load_external_data=False))

    def _ranked(self, cases: list[Case]) -> Iterator[tuple[Case, bool]]:
        """Yield each case that suits, and whether it shows nodes that cannot stand the target's precision.

        Where no proof has repaired those, only the device can tell whether it suffers from them.
        """
        expectation = self._expectation
        if self._request["runs_artifact"] or not expectation.is_narrow:
            yield from ((case, False) for case in cases)
            return
        worst = {case.name: max(self._errors(case, self._precision).values(), default=0) for case in cases}
        by_error = sorted(cases, key=lambda case: -worst[case.name])
        calm = [case for case in by_error if worst[case.name] <= tolerances.UNQUESTIONED]
        for case in by_error[:1]:
            is_rough = case not in calm
            if is_rough and fragile_regions(self._survey, expectation, case, whatever_size=False):
                yield case, True
        yield from ((case, False) for case in calm or by_error[::-1])

    def _data_set(self, case: Case, *, is_fragile: bool) -> _DataSet | None:
        feed, outputs = self._read(case)
        if not (is_fragile or any(array.any() for array in feed.values())):
            return None  # much that is wrong is right on silence
        allowed = {name: self._tolerance(case, name, is_fragile=is_fragile) for name in outputs}
        kept = {name: outputs[name] for name in outputs if allowed[name] <= _WIDEST_TOLERANCE}
        comparisons = {name: self._view.comparison(case, name, kept[name]) for name in kept}
        return _DataSet(case.summary["description"], feed, kept, comparisons, allowed) if kept else None

    def _tolerance(self, case: Case, name: str, *, is_fragile: bool) -> float:
        """Return what a sound device stays within. It is `INCOMPARABLE` if one may be as far off as any other."""
        expectation, is_chosen = self._expectation, name in self._survey.choices.past
        if name in case.exact:
            return INCOMPARABLE if self._request["runs_artifact"] and self._seen(case).get(name, 1) else 0
        # A device has no search, which lets a slight error pass.
        least = tolerances.BLAMELESS if expectation.floor == tolerances.NARROW_FLOOR else expectation.floor
        seen = self._seen(case).get(name, INCOMPARABLE) if self._request["runs_artifact"] else None
        if seen is not None and _MARGIN * seen <= least / _MARGIN and not is_chosen:
            return least
        expected = self._errors(case, self._precision).get(name, INCOMPARABLE)
        own = self._errors(case, "f32").get(name, INCOMPARABLE) if tolerances.MULTIPLE * expected > least else 0
        allowed = tolerances.tolerance(least, expected if expectation.is_narrow else 0, own, tolerances.SPREAD)
        if seen is not None:
            return INCOMPARABLE if is_chosen and max(seen, expected) > allowed else max(allowed, _MARGIN * seen)
        if is_chosen and not is_fragile and case.variation is not None:
            return INCOMPARABLE  # silence and the like are full of exact ties, which a device may break in any way
        if is_chosen and expectation.is_narrow and not is_fragile:
            # A device rounds worse than the model of it, so no tie may be near enough to tip in bfloat16.
            return allowed if self._errors(case, "bf16").get(name, INCOMPARABLE) <= tolerances.SPREAD else INCOMPARABLE
        return allowed

    def _large_integers(self, like: Case) -> _DataSet | None:
        """Return integers that 32 bits or a float cannot hold. A proof tries those on each node alone."""
        feed = self._survey.reference.generator.vary(LARGE_INTEGERS, like.read()[0]) if like.exact else None
        if feed is None or like.samples is not None or self._survey.choices.drawn:
            return None
        path = self.folder / "large-integers.npz"

        def work() -> bool:
            try:
                outputs = open_on_cpu(self._survey.prepared(), self.folder)(feed)
            except RUNTIME_ERRORS:
                return False
            np.savez(path, *(outputs[name] for name in names))
            return True

        names = [name for name in like.exact if _is_plain(like.read()[1].get(name))]
        if not names or self._survey.journal.attempt("large integers", work, seconds=self._seconds(like)) is not True:
            return None
        outputs = dict(zip(names, np.load(path).values(), strict=True))
        exact = dict.fromkeys(names, Comparison(is_generated=True, each_value=True))
        return _DataSet(LARGE_INTEGERS.description, feed, outputs, exact, dict.fromkeys(names, 0))

    def _read(self, case: Case) -> tuple[Feed, Values]:
        """Return the inputs with the source's draws, and the outputs that say something."""
        choices, (feed, outputs) = self._survey.choices, case.read()
        outputs = {name: outputs[name] for name in case.compared}
        if choices.drawn:
            held, inner = self._expectation.inner.read(case)
            feed |= {name: held[held_name(name)] for name in choices.drawn if name in choices.held}
            noisy = self._survey.cutter.graph_outputs & choices.noisy
            outputs |= {name: inner[name] for name in inner if name in noisy}
        return feed, {name: value for name, value in outputs.items() if _is_plain(value)}

    def _seen(self, case: Case) -> Errors:
        """Return the artifact's errors here. The journal has them if the proof ran the case."""
        if self._survey.choices.drawn:
            return self._attempt("artifact", case, lambda: self._held_artifact_runner, None)
        outcome = self._artifact.judge(case)
        return {name: found["error"] for name, found in outcome[0].items()} if outcome else {}

    def _errors(self, case: Case, precision: Precision) -> Errors:
        """Return the errors of the model of rounding, as an application would see them: with no choice held."""

        def opened() -> Runner:
            if self._latest is None or self._latest[0] != precision:
                self._latest = None
                model = self._with_draws_fed(self._survey.prepared())
                self._latest = precision, self._expectation.rounded(model, self._expectation.compiled, precision)
            return self._latest[1]

        return self._attempt(precision, case, opened, self._request["source_seconds"])

    def _attempt(self, label: str, case: Case, opened: Any, seconds: float | None) -> Errors:
        def work() -> Errors:
            feed, wanted = self._read(case)
            try:
                found = opened()(feed)
            except RUNTIME_ERRORS:
                return {}
            comparisons = {name: self._view.comparison(case, name, wanted[name]) for name in wanted}
            return {name: difference(found[name], wanted[name], comparisons[name])["error"] for name in wanted}

        name = f"{self._request['round']} self-test {label} {case.name}"
        outcome = self._survey.journal.attempt(name, work, seconds=seconds)
        return outcome if isinstance(outcome, dict) else {}

    def _seconds(self, like: Case) -> float:
        """Return how long a run like this one may take. A large integer may be a loop's limit."""
        return min(self._request["source_seconds"], 5 + 10 * like.seconds)

    @functools.cached_property
    def _held_artifact_runner(self) -> Runner:
        path, model = (self.folder / ARTIFACT_FOLDER / "held.onnx").absolute(), self.held_artifact()
        path.write_bytes(model.SerializeToString() if model else b"")
        return opener_for(self._backend, self._request)(path)

    def _with_draws_fed(self, model: onnx.ModelProto) -> onnx.ModelProto:
        choices, graph = self._survey.choices, model.graph
        fed = [name for name in choices.drawn if name in choices.held]
        for field, names in ((graph.node, lambda node: node.output), (graph.value_info, lambda value: [value.name])):
            for position in reversed([n for n, each in enumerate(field) if not {*fed}.isdisjoint(names(each))]):
                del field[position]
        graph.input.extend(helper.make_value_info(name, self._survey.types[name]) for name in fed)
        return model


def _is_plain(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _write(path: Path, data_sets: list[_DataSet], model: onnx.ModelProto | None) -> None:
    """Write ONNX's layout of test data. The same sets give the same bytes."""
    with zipfile.ZipFile(path, "w") as archive:

        def add(name: str, content: bytes) -> None:
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)

        described = {}
        for number, each in enumerate(data_sets):
            folder = f"test_data_set_{number}"
            for kind, values in (("input", each.feed), ("output", each.outputs)):
                for position, (name, array) in enumerate(values.items()):
                    add(f"{folder}/{kind}_{position}.pb", numpy_helper.from_array(array, name).SerializeToString())
            outputs = {
                name: {"tolerance": each.tolerances[name], "comparison": each.comparisons[name]._asdict()}
                for name in each.outputs
            }
            described[folder] = {"description": each.description, "outputs": outputs}
        add("self_test.json", json.dumps({"format": 1, "data_sets": described}, indent=2).encode())
        if model:
            add("model.onnx", model.SerializeToString())
