"""What a quantisation depends on, and how a missed budget is tried again."""

import pytest

from epcache.domain.quantisation import BudgetMissed, quantisation_key, within_budget, without_sizes
from support.catalogs import plan


def key_with(**options):
    return quantisation_key(plan().build.model_copy(update=options), {}, "default", 0.7)


@pytest.mark.parametrize(
    ("options", "is_read"),
    [
        ({"quantize": "w8a8"}, True),
        ({"fix": {"gain": 2}}, True),
        ({"ranges": {"x": [0, 1]}}, True),
        ({"cpu": ["Add"]}, True),
        ({"prompt_window": 4}, True),
        ({"dims": {"length": 2}}, False),
        ({"shapes": {"x": [2]}}, False),
        ({"buckets": {"length": [2]}}, False),
        ({"target": "qnn-htp-v75"}, False),
    ],
)
def test_what_reaches_the_quantiser_is_in_its_key(options, is_read):
    given = without_sizes(plan().build.model_copy(update=options))
    assert all(getattr(given, name) == value for name, value in options.items()) == is_read
    assert (key_with(**options) != key_with()) == is_read


def test_the_default_budget_is_the_same_when_it_is_spelt_out():
    assert key_with() == key_with(max_error=0.05) != key_with(max_error=0.02)


@pytest.mark.parametrize(
    ("errors", "shares", "outcome"),
    [([0.01], [0.7], 0.01), ([0.06, 0.04], [0.7, 0.4], 0.04), ([0.06, 0.08], [0.7, 0.4], "missed by 0.06")],
)
def test_a_missed_budget_is_tried_once_more_and_the_nearest_miss_is_told(errors, shares, outcome):
    tried, log = [], []

    def attempt(share):
        tried.append(share)
        if (error := errors[len(tried) - 1]) > 0.05:
            raise BudgetMissed("max_error_exceeded", f"missed by {error}", error=error)
        return error

    try:
        found = within_budget(attempt, log.append)
    except BudgetMissed as missed:
        found = missed.detail
    assert (found, tried, len(log)) == (outcome, shares, sum(error > 0.05 for error in errors))
