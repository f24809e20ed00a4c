"""What a model's inputs and inner values can be, from the graph. Only the CPU provider runs."""

import math

import numpy as np
import pytest
from onnx import TensorProto

from ep_context.compile.verify.node_trials import group_key, trial_of
from ep_context.compile.verify.sweeps import counting_trial, counting_units
from ep_context.compile.verify.units import Units
from support.models import constant, node, value, weight

INT32, INT64, FLOAT, INF = TensorProto.INT32, TensorProto.INT64, TensorProto.FLOAT, math.inf


def number(name, values):
    return constant(name, values, np.float32)


def feeds(found):
    return {case.summary["description"]: case.read()[0] for case in found.cases}


def trial(found, operator):
    units = Units(found)
    nodes = found.cutter.nodes
    (unit,) = (each for each in units.on_data({n.output[0] for n in nodes}) if nodes[each.index].op_type == operator)
    return trial_of(units, [unit], [])


def tried_values(found, operator):
    return np.concatenate([array.ravel() for feed in trial(found, operator).make()[1] for array in feed.values()])


BELOW_THE_TOP = [node("ReduceMax", ["x", "last"], ["top"]), node("Sub", ["x", "top"], ["gap"])]
LAST = [constant("last", [-1])]


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([node("Softmax", ["x"], ["y"])], (0, 1)),
        (BELOW_THE_TOP, (-INF, 0)),
        ([*BELOW_THE_TOP, node("Exp", ["gap"], ["e"]), node("ReduceSum", ["e", "last"], ["y"])], (0, 16)),
        ([node("Mul", ["x", "x"], ["square"]), node("Add", ["square", "two"], ["y"])], (2, INF)),
        (
            [
                node("ArgMax", ["x"], ["i"], axis=1),
                node("Cast", ["i"], ["f"], to=FLOAT),
                node("Mul", ["f", "two"], ["y"]),
            ],
            (0, 30),
        ),
        ([node("Clip", ["x", "", "two"], ["c"]), node("Neg", ["c"], ["y"])], (-2, INF)),
        ([node("Tanh", ["x"], ["t"]), node("Div", ["two", "t"], ["y"])], (-INF, INF)),
    ],
)
def test_bounds_hold_what_runs_give(survey, nodes, expected):
    found, name = survey(nodes, [*LAST, number("two", 2)]), nodes[-1].output[0]
    assert found.bounds[name] == expected
    assert expected[0] <= found.seen[name][0] < found.seen[name][1] <= expected[1]


def test_an_exponent_below_the_maximum_is_tried_far_down_and_never_above_zero(survey):
    values = tried_values(survey([*BELOW_THE_TOP, node("Exp", ["gap"], ["y"])], LAST), "Exp")
    assert values.min() <= -100 and values.max() == 0


def test_a_norms_divisor_is_not_tried_on_its_epsilon_unless_a_run_got_there(survey):
    def least(*before):
        nodes = [*before, node("Mul", ["h", "h"], ["square"]), node("Add", ["square", "epsilon"], ["sum"])]
        nodes += [node("Sqrt", ["sum"], ["root"]), node("Div", ["x", "root"], ["y"])]
        found = survey(nodes, [number("epsilon", 1e-12)])
        return min(feed["root"].min() for feed in trial(found, "Div").make()[1])

    assert least(node("Relu", ["x"], ["h"])) < 2e-6
    assert least(node("Cos", ["x"], ["c"]), node("Max", ["c", "x"], ["m"]), node("Exp", ["m"], ["h"])) >= 2**-14


def test_a_function_is_tried_as_far_as_runs_took_it(survey):
    def farthest(factor):
        nodes = [node("Mul", ["x", "factor"], ["h"]), node("Tanh", ["h"], ["y"])]
        return np.abs(tried_values(survey(nodes, [number("factor", factor)]), "Tanh")).max()

    assert farthest(0.5) < 10 and 300 < farthest(100) < 3000


@pytest.mark.parametrize(("before", "gets_infinity"), [("Softmax", False), ("Neg", True)])
def test_only_an_unbounded_value_is_tried_on_infinity(survey, before, gets_infinity):
    values = tried_values(survey([node(before, ["x"], ["p"]), node("IsNaN", ["p"], ["y"])]), "IsNaN")
    assert (np.isnan(values).any(), np.isinf(values).any()) == (True, gets_infinity)


def test_a_stated_range_limits_the_cases_and_the_trials(survey):
    nodes, inputs = [node("Add", ["x", "x"], ["y"])], [value("x", (4, 8), INT64)]
    found = survey(nodes, inputs=inputs, ranges={"x": (-3, 900)})
    generated = np.concatenate([feed["x"].ravel() for feed in feeds(found).values()])
    assert (
        (generated.min(), generated.max())
        == (-3, 900)
        == (tried_values(found, "Add").min(), tried_values(found, "Add").max())
    )
    assert tried_values(survey(nodes, inputs=inputs), "Add").max() > 2**32


def test_a_remembered_pass_stands_for_the_same_trial_under_any_name_and_for_no_other(survey):
    def digest(source="x", result="y", divisor=3, before="Neg"):
        nodes = [node(before, [source], ["h"]), node("Div", ["h", "by"], [result], name=result)]
        return trial(survey(nodes, [number("by", [divisor] * 16)], [value(source, (2, 16))]), "Div").digest

    assert digest() == digest(source="other", result="names")
    assert len({digest(), digest(divisor=4), digest(before="Sigmoid")}) == 3


def test_nodes_with_extreme_constants_are_not_represented_by_ordinary_ones(survey):
    divisors = {"a": 2, "b": 3, "c": 8e4, "d": 1e-6}
    nodes = [node("Div", ["x", name], [f"by {name}"]) for name in divisors]
    found = survey(
        [*nodes, node("Sum", [n.output[0] for n in nodes], ["y"])], [number(k, [v] * 16) for k, v in divisors.items()]
    )
    units = Units(found)
    a, b, c, d = (group_key(units, unit, []) for unit in units.on_data({n.output[0] for n in nodes}))
    assert a == b and len({b, c, d}) == 3


def test_data_gets_silence(survey):
    found = feeds(survey([node("Neg", ["x"], ["y"])], inputs=[value("x", (1, 100))]))
    fading = found["values that fade into silence"]["x"][0]
    assert not found["silence"]["x"].any() and fading[:30].all() and not fading[75:].any()


def test_integers_get_every_byte_and_the_constants_that_they_are_compared_with(survey):
    nodes = [
        node("Equal", ["codes", "padding"], ["a"]),
        node("Equal", ["rate", "usual"], ["b"]),
        node("And", ["a", "b"], ["y"]),
    ]
    inputs = [value("codes", (1, 4000), INT32), value("rate", [], INT64)]
    found = list(feeds(survey(nodes, [constant("padding", 777, np.int32), constant("usual", 16000)], inputs)).values())
    assert {*range(256), 777} <= {code for feed in found for code in feed["codes"][0].tolist()}
    assert found[0]["rate"] == 16000 and any(feed["rate"] != 16000 for feed in found)


@pytest.mark.parametrize("name", ["position_ids", "t"])
def test_what_becomes_an_angle_gets_late_positions_whatever_its_name(survey, name):
    nodes = [
        node("Cast", [name], ["f"], to=FLOAT),
        node("Mul", ["f", "rates"], ["angle"]),
        node("Sin", ["angle"], ["y"]),
    ]
    found = survey(nodes, [number("rates", [1, 0.1])], [value(name, (4, 1), INT64)])
    assert feeds(found)["late positions"][name].min() > 2048


def test_data_is_as_large_as_its_first_divisor_says(survey):
    found = feeds(survey([node("Div", ["x", "full"], ["y"])], [number("full", 255)]))
    assert 200 < found["fixed sizes, positive values"]["x"].max() <= 255


@pytest.mark.parametrize(("size", "is_kept"), [(0.003, True), (1, False)])
def test_pixels_are_tried_only_on_a_network_that_is_made_for_them(survey, size, is_kept):
    kernel = number("w", np.random.default_rng(0).standard_normal((4, 3, 3, 3)) * size)
    found = survey([node("Conv", ["x", "w"], ["y"])], [kernel], [value("x", (1, 3, 16, 16))])
    assert ("pixels from 0 to 255" in feeds(found)) == is_kept


def test_an_image_is_large_enough_for_every_pool(survey):
    nodes = [
        node("Conv", ["x", "w"], ["c"], strides=[16, 16]),
        node("MaxPool", ["c"], ["y"], kernel_shape=[3, 3], strides=[3, 3]),
    ]
    found = survey(nodes, [weight("w", 2, 1, 1, 1)], [value("x", (1, 1, "h", "w"))])
    assert len(found.cases) > 2 and all(min(case.read()[0]["x"].shape[2:]) > 32 for case in found.cases)


def test_narrow_integers_stay_within_their_type(survey):
    nodes = [node("Cast", ["position_ids"], ["row"], to=INT64), node("Gather", ["table", "row"], ["y"])]
    found = survey(nodes, [weight("table", 300, 2)], [value("position_ids", (1, 9), TensorProto.UINT8)])
    assert found.bounds["position_ids"] == (0, 255) and feeds(found)["late positions"]["position_ids"].max() == 127


def test_a_size_with_a_high_floor_is_swept_from_there(survey):
    nodes = [node("Shape", ["x"], ["size"], end=1), node("Max", ["size", "least"], ["n"])]
    nodes += [node("Cast", ["n"], ["f"], to=FLOAT), node("Cos", ["f"], ["y"])]
    found = survey(nodes, [constant("least", [4096])], [value("x", ("n", 2))])
    units = Units(found)
    (unit,) = counting_units(units, {"f", "y"})
    swept = [feed["n"][0] for feed in counting_trial(units, unit, [{"n": np.array([4096])}], found.request).make()[1]]
    assert min(swept) == 4096 and len(set(swept)) > 1000
