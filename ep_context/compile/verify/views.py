"""The two ways to hold a model against its source: by its outputs, and by the values before its choices as well."""

import functools
import math
import pickle
import statistics
from collections.abc import Callable, Iterator

import numpy as np
import onnx
from onnx import TensorProto, helper

from ep_context import attributes
from ep_context.compile.backends.interface import Runner, Values
from ep_context.compile.graph.operators import RANDOM_OPERATORS, is_step
from ep_context.compile.graph.runtime import RUNTIME_ERRORS
from ep_context.compile.inputs.capture import open_on_cpu, probe_of
from ep_context.compile.inputs.samples import Feed
from ep_context.compile.verify.choices import held_name
from ep_context.compile.verify.reference import Case
from ep_context.compile.verify.survey import Survey
from ep_context.signature import shape_of
from epcache_base.differences import INCOMPARABLE, Difference
from epcache_base.error_measure import Comparison, difference, has_finite_values, size_of

_NEAR_ZERO = 0.1
"""Of an output's usual size, or of the span of a bounded one such as a probability."""
_FEW_VALUES, _FEW_VALUES_FLOOR = 8, 0.5
"""A few numbers can all lie near zero by chance."""
_FAINT = 0.05
"""A detector's scores stay below this on inputs that show nothing."""
_NEAR_TIE = 0.25
"""At a near tie, a value is off by less than this share of its own size and its tensor's RMS."""
AS_SCORES = "/epcache.scores"
"""Ends the name of a difference that is never a fault, but tells what real inputs' scores would suffer."""


def tipped_name(output: str) -> str:
    """Return the name under which a comparison tells what the vendor's choices alone do to an output."""
    return f"{output}/epcache.tipped"


class Outputs:
    """The model as an application sees it."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey

    def model(self) -> onnx.ModelProto:
        """Return a copy of the model that is run."""
        return self._survey.prepared()

    def read(self, case: Case) -> tuple[Feed, Values]:
        """Return the inputs, and the right values for them."""
        return case.read()

    def compare(self, case: Case, run: Runner) -> dict[str, Difference]:
        """Run the case, and return how far each value is off."""
        feed, expected = self.read(case)
        return self._differences(case, {**feed, **run(feed)}, expected)

    def compare_vendor(self, case: Case, run: Runner) -> dict[str, Difference]:
        """Return the same for a compiled model."""
        return self.compare(case, run)

    def _differences(self, case: Case, actual: Values, expected: Values) -> dict[str, Difference]:
        return {
            name: difference(actual[name], wanted, self.comparison(case, name, wanted))
            for name, wanted in expected.items()
        }

    def comparison(self, case: Case, name: str, wanted: object) -> Comparison:
        """Return how a value is compared on `case`."""
        survey = self._survey
        sizes = [each.sizes[name] for each in survey.cases if name in each.sizes]
        is_small = isinstance(wanted, np.ndarray) and wanted.size < _FEW_VALUES
        usual = statistics.median_low(sizes or [0]) * (_FEW_VALUES_FLOOR if is_small else _NEAR_ZERO)
        low, high = survey.bounds[name]
        # A softmax over many classes is small by nature, and its order still counts.
        is_bounded = math.isfinite(high - low) and name not in survey.shares
        return Comparison(
            is_generated=case.samples is None,
            is_half=survey.request["recipe"]["precision"] == "f16",
            each_value=name in case.exact,
            floor=max(usual, _NEAR_ZERO * min(high - low, 1) if is_bounded else 0),
            parts=self._parts(name),
        )

    def _parts(self, name: str) -> tuple[int, tuple[int, ...]] | None:
        node, types = self._maker(name), self._survey.types
        shapes = [shape_of(types[each]) if each in types else None for each in node.input]
        if node.op_type != "Concat" or not all(shapes):
            return None
        axis = attributes.integer(node, "axis", 0) % len(shapes[0] or [])
        sizes = [shape[axis] for shape in shapes if shape]
        return axis, tuple(size for size in sizes if isinstance(size, int) and size)

    def _maker(self, name: str) -> onnx.NodeProto:
        cutter = self._survey.cutter
        return cutter.nodes[cutter.maker[name]] if name in cutter.maker else onnx.NodeProto()


class InnerValues(Outputs):
    """The model with its choices and draws held equal to the source's.

    It shows what goes into choices and into mute outputs. For a model with none of these, that is only its outputs.
    """

    _latest: tuple[str, tuple[Feed, Values]] | None = None

    def model(self) -> onnx.ModelProto:
        """Return a copy of the model that is run."""
        return self._survey.choices.opened(super().model(), self._shown)

    def read(self, case: Case) -> tuple[Feed, Values]:
        """Return the inputs with the choices, and the right values for them. The latest are kept."""
        if self._latest is None or self._latest[0] != case.name:
            self._latest = case.name, self._read(case)
        return self._latest[1]

    def _read(self, case: Case) -> tuple[Feed, Values]:
        feed, expected = case.read()
        if not self._shown:
            return feed, expected
        choices, exact = self._survey.choices, self._exact_on(case, feed)
        heard = {name: exact[name] for name in self._survey.cutter.graph_outputs & choices.noisy}
        expected = {name: value for name, value in sorted(heard.items()) if size_of(value)} | expected
        if case.variation is not None:  # silence is full of ties, which even the preparation may tip
            expected |= {name: exact[name] for name in expected if name in choices.past}
        expected = (
            {name: exact[name] for name in self._shown} | expected | {name: exact[name] for name in choices.chosen}
        )
        return feed | {held_name(name): exact[name] for name in choices.held}, expected

    def _exact_on(self, case: Case, feed: Feed) -> Values:
        """Return the source's inner values. Its draws are kept, since every step must see the same."""
        if not self._survey.choices.drawn:
            return self._exact(feed)
        path = case.folder / f"{case.name}.drawn"
        if not path.exists():
            path.with_suffix(".partial").write_bytes(pickle.dumps(self._exact(feed)))
            path.with_suffix(".partial").replace(path)
        kept: Values = pickle.loads(path.read_bytes())
        return kept

    def compare_vendor(self, case: Case, run: Runner) -> dict[str, Difference]:
        """Return what `compare` does, and whether each choice follows from the values that the vendor made it on."""
        feed, expected = self.read(case)
        actual = {**feed, **run(feed)}
        found = self._differences(case, actual, expected)
        for name in self._survey.choices.chosen:
            found[name] = max(found[name], self._choice_difference(name, actual), key=lambda each: each["error"])
        return found

    def compare_with_scores(self, case: Case, run: Runner) -> dict[str, Difference]:
        """Return what `compare_vendor` does, and under names that end in `AS_SCORES`, what faint scores suffer."""
        feed, expected = self.read(case)
        actual = {**feed, **run(feed)}
        return self.compare_vendor(case, lambda _: actual) | self._score_differences(actual, self._numbers(expected))

    def compare_with_ties(self, case: Case, run: Runner) -> dict[str, Difference]:
        """Return what `compare_with_scores` does, and how far the source's outputs move with the vendor's choices."""
        choices, (feed, expected) = self._survey.choices, self.read(case)
        actual = run(feed)
        found = self.compare_with_scores(case, lambda _: actual)
        own = {name: actual[name] for name in choices.chosen}
        outputs = {name: value for name, value in case.read()[1].items() if name in choices.past}
        moved = {name: expected[name] for name in outputs}
        if not all(np.array_equal(own[name], expected[name]) for name in own):
            held = {held_name(name): own[name] for name in choices.held if name in own}
            try:
                moved = open_on_cpu(self.model(), self._survey.folder)(feed | held) | own
            except RUNTIME_ERRORS:  # a later choice was made among another number of things
                return found | {tipped_name(name): Difference(error=INCOMPARABLE, description="") for name in outputs}
        return found | {tipped_name(name): each for name, each in super()._differences(case, moved, outputs).items()}

    @functools.cached_property
    def stand_ins(self) -> dict[str, list[str]]:
        """For each output that is constant, empty or near zero on every input, the last values before it that vary."""
        outputs = (value.name for value in self._survey.cutter.model.graph.output)
        choices = self._survey.choices
        random = {*choices.random, *choices.noisy, *choices.drawn}
        found = {name: self._stand_ins_for(name) for name in outputs if name not in random}
        return {name: values for name, values in found.items() if values}

    def _differences(self, case: Case, actual: Values, expected: Values) -> dict[str, Difference]:
        chosen = self._survey.choices.chosen
        found = super()._differences(case, actual, self._numbers(expected))
        found |= {name: self._tie_difference(case, name, actual, expected) for name in chosen}
        # Boxes may lie far from the origin, and it is their sizes that decide what overlaps.
        for index in self._survey.choices.chosen.values():
            node = self._survey.cutter.nodes[index]
            name, has_corners = node.input[0], not attributes.integer(node, "center_point_box", 0)
            is_like = name in found and actual[name].shape == expected[name].shape
            if node.op_type == "NonMaxSuppression" and has_corners and is_like:
                with np.errstate(invalid="ignore"):
                    sizes = [values[name][..., 2:] - values[name][..., :2] for values in (actual, expected)]
                of_sizes = difference(sizes[0], sizes[1], Comparison(is_generated=case.samples is None))
                of_sizes["description"] = f"for the boxes' sizes, {of_sizes['description']}"
                found[name] = max(found[name], of_sizes, key=lambda each: each["error"])
        return found

    def _numbers(self, values: Values) -> Values:
        apart = {*self._survey.choices.chosen, *self._survey.choices.drawn}
        return {name: value for name, value in values.items() if name not in apart and has_finite_values(value)}

    def _score_differences(self, actual: Values, expected: Values) -> dict[str, Difference]:
        """Return how far the faint scores would be off by their logits alone, against their own small size."""
        found, nodes = {}, (self._maker(name) for name in sorted(self._faint))
        for name in (node.input[0] for node in nodes if node.op_type == "Sigmoid" and node.input[0] in expected):
            if actual[name].shape == expected[name].shape and expected[name].size:
                with np.errstate(all="ignore"):
                    scores = [np.exp(each[name] - expected[name].max()) for each in (actual, expected)]
                found[name + AS_SCORES] = difference(scores[0], scores[1])
        return found

    def _tie_difference(self, case: Case, name: str, actual: Values, expected: Values) -> Difference:
        """Return whether a threshold is passed the other way where nothing nearly ties, as at an infinite mask."""
        index = self._survey.choices.chosen[name]
        sides = [each for each in self._survey.choices.inputs_of(index) if each in expected]
        are_alike = all(actual[each].shape == expected[each].shape for each in (name, *sides))
        if is_step(self._survey.cutter.nodes[index]) and are_alike:
            tipped = np.asarray(actual[name] != expected[name])
            for found, wanted in ((actual[each], expected[each]) for each in sides):
                is_near = np.isclose(found, wanted, _NEAR_TIE, _NEAR_TIE * (size_of(wanted) or 0))
                if case.samples is None:  # no user sends what makes NaN
                    is_near |= np.isnan(wanted)
                if (tipped & ~is_near).any():
                    return {"error": 1, "description": "it falls the other way where there is no near tie"}
        return {"error": 0, "description": "it differs at near ties at most"}

    def _choice_difference(self, name: str, actual: Values) -> Difference:
        survey, index = self._survey, self._survey.choices.chosen[name]
        alone = survey.cutter.submodel([index], survey.types)
        alone.graph.ClearField("output")
        alone.graph.output.add(name=name)
        feed = {each: actual.get(held_name(each), actual[each]) for each in survey.choices.inputs_of(index)}
        wanted, made = open_on_cpu(alone, survey.folder)(feed)[name], actual[name]
        share = float(np.sum(made != wanted) / max(made.size, 1)) if made.shape == wanted.shape else 1
        description = f"a share of {share:.3g} of its choices do not follow from the values before them"
        return {"error": share, "description": description}

    @functools.cached_property
    def _shown(self) -> list[str]:
        choices, made = self._survey.choices, self._survey.cutter.maker
        before = [name for index in choices.chosen.values() for name in choices.inputs_of(index) if name in made]
        stand_ins = (name for each in self.stand_ins.values() for name in each)
        return list(dict.fromkeys([*before, *choices.chosen, *choices.drawn, *stand_ins]))

    @functools.cached_property
    def _exact(self) -> Runner:
        cutter, choices = self._survey.cutter, self._survey.choices
        names = list(dict.fromkeys([*self._shown, *(cutter.graph_outputs & (choices.past | choices.noisy))]))
        probe = probe_of(cutter, names)
        for seed, node in enumerate(node for node in probe.graph.node if node.op_type in RANDOM_OPERATORS):
            if all(each.name != "seed" for each in node.attribute):  # so that each build comes to the same verdict
                node.attribute.append(helper.make_attribute("seed", float(seed + 1)))
        return open_on_cpu(probe, self._survey.folder)

    def _stand_ins_for(self, output: str) -> list[str]:
        survey = self._survey

        def varies(name: str) -> bool:
            low, high = survey.seen.get(name, (0, 0))
            is_float = survey.element(name) in (TensorProto.FLOAT, TensorProto.FLOAT16)
            return is_float and name in survey.choices.continuous and low < high and name not in mute

        tail = self._before([output], lambda node: not any(map(survey.constants.is_matrix, node.input)))
        mute = self._faint.intersection(tail) if self._faint else set()
        sizes = [case.sizes.get(output) for case in survey.cases if output in case.compared]
        if not sizes or (None not in sizes and len(set(sizes)) == 1 and (len(sizes) > 1 or not sizes[0])):
            mute.add(output)
        if not mute:
            return []
        starts = sorted(mute)
        reached = self._before(starts, lambda node: not any(map(varies, node.output)))
        return [name for name in reached if varies(name) and name in survey.cutter.maker]

    @functools.cached_property
    def _faint(self) -> set[str]:
        scores = (node.output[0] for node in self._survey.cutter.nodes if node.op_type in ("HardSigmoid", "Sigmoid"))
        return {name for name in scores if name in self._survey.seen and self._survey.seen[name][1] < _FAINT}

    def _before(self, names: list[str], goes_through: Callable[[onnx.NodeProto], bool]) -> Iterator[str]:
        """Yield `names` and what they are made from, as far as `goes_through` holds for the nodes on the way."""
        cutter, queue, seen = self._survey.cutter, list(names), set(names)
        for name in queue:
            yield name
            if name in cutter.maker and goes_through(self._maker(name)):
                added = [each for each in cutter.reads[cutter.maker[name]] if each not in seen]
                queue += added
                seen.update(added)
