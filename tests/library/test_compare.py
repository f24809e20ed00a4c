import numpy as np
import pytest

from epcache_base.error_measure import CHANNEL_ALLOWANCE, INCOMPARABLE, Comparison, difference

LOWEST = np.finfo(np.float32).min


def floats(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        (floats(3, 4), floats(3, 4), 0),
        (floats(3, 4.5), floats(3, 4), 0.1),
        (floats(3e-3, 4.5e-3), floats(3e-3, 4e-3), 0.1),
        (floats(3, 4.5, LOWEST), floats(3, 4, LOWEST), 0.1),
        (floats(np.nan, 1), floats(np.nan, 1), 0),
        (floats(np.nan, 1), floats(1, 1), INCOMPARABLE),
        (floats(1, 1), floats(np.inf, 1), INCOMPARABLE),
        (floats(1, 1), floats(1), INCOMPARABLE),
        (np.ones(2), floats(1, 1), INCOMPARABLE),
        (np.array([1000, 7]), np.array([1001, 7]), 0.5),
        (np.array([30, 45], np.uint8), np.array([30, 40], np.uint8), 0.1),
        (np.array(["a", "b"]), np.array(["a", "c"]), 0.5),
        ([{"cat": 3.0, "dog": 4.5}], [{"dog": 4.0, "cat": 3.0}], 0.1),
    ],
)
def test_difference(actual, expected, error):
    assert difference(actual, expected)["error"] == pytest.approx(error, rel=1e-5)


def test_one_wrong_value_shows_in_a_node_though_not_in_a_model():
    expected = np.ones(10_000, np.float32)
    actual = np.append(expected[1:], np.float32(0))
    assert difference(actual, expected)["error"] == pytest.approx(0.01)
    assert difference(actual, expected, Comparison(each_value=True)) == {"error": 0.5, "description": "it has 0 for 1"}


@pytest.mark.parametrize(
    ("actual", "expected", "standard", "is_right"),
    [
        (floats(0, 1), floats(np.nan, 1), Comparison(is_generated=True), True),
        (floats(np.nan, 1), floats(0, 1), Comparison(is_generated=True), False),
        (floats(np.inf, 1), floats(1e6, 1), Comparison(is_generated=True, is_half=True), True),
        (floats(np.inf, 1), floats(1e6, 1), Comparison(is_half=True), False),
        (floats(-65504, 1), floats(LOWEST, 1), Comparison(is_half=True), True),
        (floats(-65504, 1), floats(LOWEST, 1), Comparison(), False),
        (np.uint8([200]), np.uint8([201]), Comparison(each_value=True), False),
        (np.uint8([200]), np.uint8([201]), Comparison(each_value=True, is_quantised=True), True),
    ],
)
def test_what_is_excused(actual, expected, standard, is_right):
    assert (difference(actual, expected, standard)["error"] == 0) == is_right


def detections(scores):
    boxes = np.linspace(100, 640, 4 * len(scores), dtype=np.float32).reshape(-1, 4)
    return np.column_stack([boxes, scores]).astype(np.float32)


def test_boxes_do_not_drown_ruined_scores():
    scores = np.linspace(0.1, 0.9, 20)
    found = difference(detections(scores / 2), detections(scores))
    assert found["error"] == pytest.approx(0.5 / CHANNEL_ALLOWANCE)
    assert "at index 4 of axis 1" in found["description"]


def test_a_single_row_is_divided_by_the_parts_that_were_joined():
    actual, expected = detections([0.2]), detections([0.8])
    assert difference(actual, expected)["error"] < 1e-3
    assert difference(actual, expected, Comparison(parts=(1, (4, 1))))["error"] == pytest.approx(
        0.75 / CHANNEL_ALLOWANCE
    )


@pytest.mark.parametrize("scores", [np.full(20, 1e-5), np.append(np.zeros(19), 0.01)], ids=["faint", "sparse"])
def test_a_channel_with_next_to_nothing_in_it_raises_no_alarm(scores):
    assert difference(detections(scores + 1e-4), detections(scores))["error"] < 1e-3


def test_an_output_near_zero_is_read_on_its_floor():
    actual, expected = floats(0, 0), floats(3e-8, 4e-8)
    assert difference(actual, expected)["error"] > 0.01
    assert difference(actual, expected, Comparison(floor=0.1))["error"] < 1e-6


def test_a_feature_that_lies_near_zero_by_chance_is_no_drowned_channel():
    expected = np.tile(floats(2, -3, 0.01, 1), (16, 1))
    assert difference(expected + np.float32(0.02), expected)["error"] < 0.02
