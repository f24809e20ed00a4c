"""Which builds share a preparation."""

import pytest

from epcache.domain.preparations import preparing_first, repeated_preparations
from support.catalogs import plan

OTHER = "b" * 64


@pytest.mark.parametrize(
    ("difference", "is_shared"),
    [
        ({"target": "qnn-htp-v73"}, True),
        ({"precision": "bf16", "verify": "load", "name": "other", "memory_budget": "1GiB"}, True),
        ({"model": OTHER}, False),
        ({"files": {"w": OTHER}}, False),
        ({"samples": {"s.npz": OTHER}}, False),
        ({"dims": {"n": 1}}, False),
        ({"shapes": {"x": [1]}}, False),
        ({"cpu": ["Softmax"]}, False),
        ({"reference": {"model": OTHER}}, False),
    ],
)
def test_what_a_preparation_depends_on(difference, is_shared):
    assert bool(repeated_preparations([plan().build, plan(**difference).build])) == is_shared


def test_each_shape_is_begun_before_any_is_repeated():
    groups = [{position: plan(dims={"n": size})} for position, size in enumerate([1, 1, 1, 2, 2, 3])]
    assert [position for group in preparing_first(groups) for position in group] == [0, 3, 5, 1, 2, 4]
