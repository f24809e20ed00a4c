"""A seeded sample of ONNX's own operator tests. `python -m benchmarks.conformance` runs them all."""

import contextlib

import pytest

from benchmarks.conformance import running
from benchmarks.conformance.cases import operator_tests
from benchmarks.conformance.judge import Judge
from support import stock
from support.servers import AVX2


@pytest.fixture(scope="module")
def tests():
    return {test.name: test for test in operator_tests()}


@pytest.fixture
def judge():
    with contextlib.closing(Judge()) as opened:
        yield opened


@pytest.mark.parametrize(("target", "size", "compiled"), [(AVX2, 8, 5), ("qnn-htp-v73", 4, 1)])
def test_none_is_wrong_or_refused(server, tmp_path, tests, target, size, compiled):
    chosen = running.sample(tests.values(), size, seed=11)
    outcomes = list(running.run(server, target, chosen, tmp_path))
    assert [each for each in outcomes if each.result in ("wrong", "refused")] == []
    assert sum(each.result == "wholly compiled" for each in outcomes) >= compiled


def test_the_judge_sees_what_a_proof_of_loading_lets_through(server, tmp_path, tests, judge):
    test = tests["test_mul_uint8"]
    feed = test.feed | {"x": test.feed["x"] + 200}
    test = test._replace(feed=feed, expected=stock.reference(test.model, feed))
    answer = server.compile(test.model, verify="load")
    assert "255 instead of" in judge.find_damage(test, server.save(answer, tmp_path / "result"), answer)


def test_the_judge_tells_right_floats_from_wrong_ones(server, tmp_path, tests, judge):
    test = tests["test_tanh_example"]
    answer = server.compile(test.model, verify="load")
    model, negated = server.save(answer, tmp_path / "result"), [-each for each in test.expected]
    assert judge.find_damage(test, model, answer) is None
    assert judge.find_damage(test._replace(expected=negated), model, answer).startswith("-0.76")


def test_a_tie_with_a_threshold_and_an_empty_axis_are_reached(server, tmp_path, tests):
    chosen = [tests[name] for name in ("test_nonmaxsuppression_iou_threshold_boundary", "test_reduce_max_empty_set")]
    assert [(each.result, each.repaired) for each in running.run(server, AVX2, chosen, tmp_path)] == [
        ("partly on the CPU", True)
    ] * 2
