"""What a difference is taken to mean. The CPU provider, with its results edited, stands in for a vendor."""

import types

import numpy as np
import pytest
from onnx import TensorProto

from ep_context.compile.inputs.capture import open_on_cpu
from ep_context.compile.verify import assessment, search
from ep_context.compile.verify.expectation import Expectation
from ep_context.compile.verify.views import Outputs
from support.models import constant, node, value, weight

BACKEND = types.SimpleNamespace(
    known_faults=lambda _: {}, needs_fused_norms=False, updates_caches_in_place=True, has_floats=True
)
ROWS = [value("x", (64, 16))]


def builds_by(run):
    return types.SimpleNamespace(run=run, close=lambda: None)


@pytest.fixture
def assess():
    def run(survey, edit_artifact, edit_inner=dict, case=1):
        expectation = Expectation(survey, BACKEND)

        def build(compare, case, *_):
            cpu = open_on_cpu(expectation.inner.model(), survey.folder)
            return compare(case, lambda feed: edit_inner(cpu(feed))), None

        case = survey.cases[case]
        found = Outputs(survey).compare(case, lambda _: edit_artifact(case.read()[1]))
        judge = assessment.Assessment(survey, expectation, builds_by(build), case, found)
        return judge.run(looks_inside=True, may_set_aside=False)

    return run


@pytest.mark.parametrize("damage", [np.nan, 2])
def test_a_choice_that_did_not_tip_excuses_nothing(survey, assess, damage):
    nodes = [
        node("Greater", ["x", "zero"], ["on"]),
        node("Where", ["on", "x", "zero"], ["h"]),
        node("MatMul", ["h", "w"], ["y"]),
    ]
    found = survey(nodes, [constant("zero", 0, np.float32), weight("w", 16, 16)])
    failure = assess(found, lambda outputs: {"y": outputs["y"] * np.float32(damage)}).failure
    assert (failure["output"], failure["is_inner"]) == ("y", False)


@pytest.mark.parametrize("is_near", [True, False])
def test_a_near_tie_may_tip_but_a_clear_choice_may_not(survey, assess, is_near):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Greater", ["h", "zero"], ["y"])]
    found = survey(nodes, [constant("zero", 0, np.float32), weight("w", 16, 16)], ROWS, precision="f16")
    scores = open_on_cpu(Expectation(found, BACKEND).inner.model(), found.folder)(found.cases[1].read()[0])["h"]
    nearest, moved = np.argsort(np.abs(scores), axis=None), scores.copy()
    moved.flat[nearest[:24] if is_near else nearest[-120:]] *= -1
    vendor = {"h": moved if is_near else scores, "y": moved > 0}
    assessed = assess(found, lambda _: vendor, lambda _: vendor)
    if is_near:
        assert assessed.failure is None and "near ties" in assessed.notes[0]
    else:
        assert "do not follow" in assessed.failure["description"]


@pytest.mark.parametrize(
    "tail", [node("Cast", ["p"], ["y"], to=TensorProto.FLOAT), node("ReduceMean", ["p", "rows"], ["y"])]
)
def test_the_order_of_many_small_shares_counts(survey, assess, tail):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Softmax", ["h"], ["p"]), tail]
    found = survey(nodes, [weight("w", 16, 1000), constant("rows", [0])], precision="f16")
    assert assess(found, lambda outputs: {"y": outputs["y"][..., ::-1]}).failure["error"] > 0.5


@pytest.mark.parametrize("damage", [1, 1.1])
def test_what_follows_a_draw_is_compared_on_the_sources_noise(survey, assess, damage):
    nodes = [node("RandomNormalLike", ["x"], ["noise"]), node("Add", ["x", "noise"], ["h"])]
    found = survey([*nodes, node("MatMul", ["h", "w"], ["y"])], [weight("w", 16, 16)])
    assessed = assess(found, dict, lambda values: values | {"y": values["y"] * np.float32(damage)})
    if damage == 1:
        assert assessed.findings["y"]["error"] < 1e-6 and "random numbers" in assessed.notes[0]
    else:
        assert (assessed.failure["output"], assessed.failure["is_inner"]) == ("y", True)


def test_any_tie_is_near_where_the_source_cannot_repeat_what_goes_into_it(survey):
    def own_error(factor):
        nodes = [node("Mul", ["x", "factor"], ["angle"]), node("Sin", ["angle"], ["wave"])]
        constants = [constant("factor", factor, np.float32), constant("half", 0.5, np.float32)]
        found = survey([*nodes, node("Greater", ["wave", "half"], ["y"])], constants, ROWS)
        return Expectation(found, BACKEND).own_errors(found.cases[1])["y"]

    assert (own_error(3.3), own_error(33333.3)) == (0, 1)


def test_a_slight_error_passes_only_on_the_case_where_no_node_causes_it(survey, monkeypatch):
    found = survey([node("Abs", ["x"], ["h"]), node("Neg", ["h"], ["y"])], precision="f16")
    slight = {"y": {"error": 0.045, "description": "it is a little off"}}

    def build(_compare, case, nodes, *_, **__):
        return slight if case.name == "generated-1" and "y" in nodes else {}, None

    monkeypatch.setattr(search, "PartialBuilds", lambda *_: builds_by(build))
    monkeypatch.setattr(search, "Trials", lambda _: types.SimpleNamespace(backend=BACKEND))
    monkeypatch.setattr(search._Search, "similar_faults", lambda *_: [])
    blameless, blamed = (
        assessment.Assessment(found, Expectation(found, BACKEND), builds_by(build), case, slight).run(
            looks_inside=False, may_set_aside=False
        )
        for case in found.cases[:2]
    )
    assert (blameless.failure, blameless.findings["y"]["tolerance"]) == (None, 0.05)
    assert [repair["output"] for repair in blamed.failure["explained"]["repairs"]] == ["y"]


@pytest.mark.parametrize("has_time", [True, False])
def test_a_coarse_kernel_is_cleared_only_by_a_trial(survey, has_time):
    found = survey([node("Erf", ["x"], ["y"])], precision="f16")
    expectation, case = Expectation(found, BACKEND), found.cases[1]
    off = {"y": {"error": 0.03, "description": "it is a little off"}}
    judge = assessment.Assessment(found, expectation, builds_by(lambda *_: (off, None)), case, off)
    if not has_time:
        found.journal.deadline = 0
    failure = judge._coarse(["Erf"], 0.02)
    assert failure is None if has_time else failure["explained"]["repairs"][0]["action"] == "rewritten"


@pytest.mark.parametrize("has_time", [True, False])
def test_a_fragile_region_is_a_false_alarm_only_by_a_trial(survey, has_time):
    found = survey([node("Sin", ["x"], ["y"])], precision="f16")
    sound = {"y": {"error": 0, "description": "it is right"}}
    judge = assessment.Assessment(
        found, Expectation(found, BACKEND), builds_by(lambda *_: (sound, None)), found.cases[1], sound
    )
    if not has_time:
        found.journal.deadline = 0
    assert [repair["action"] for repair in judge._confirmed([0])] == ([] if has_time else ["kept_on_cpu"])
