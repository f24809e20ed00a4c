"""In which cuts a model is tried, and what is said when none fits."""

import pytest

from epcache.domain.budget import budget_of
from epcache.domain.partitioning import MemoryLimit, Partitioning, PartitionTooLarge
from support.catalogs import cpu, declared, npu, plan

MIB = 1 << 20


def partitioning(target, limit, weights, largest=4, budget=None, most=None):
    asked = budget_of(target, plan(memory_budget=budget and budget * MIB).build)
    weight = {"name": "table", "size": largest * MIB}
    return Partitioning(
        target, MemoryLimit(limit * MIB, "worker_memory"), asked, weights * MIB, weight, most and most * MIB
    )


@pytest.mark.parametrize(
    ("case", "sizes"),
    [
        (partitioning(cpu(), 1096, 1000), [None, 600, 300, 150, 75]),
        (partitioning(cpu(), 1096, 1010), [606, 303, 151, 75]),
        (partitioning(cpu(), 1096, 9000), [800, 400, 200, 100]),
        (partitioning(npu(), 1012, 400), [None, 240, 120, 60, 30]),
        (partitioning(npu(), 1012, 1000), [320, 160, 80, 40]),
        (partitioning(declared(), 428, 1000), [None, 80, 40, 20, 10]),  # an unknown compiler is tried first
        (partitioning(cpu(), 1096, 9000, largest=500), [800, 400]),
        (partitioning(cpu(), 1096, 9000, largest=8999), [None]),
        (partitioning(cpu(), 50, 10), [None]),
        (partitioning(cpu(), 50, 100), [8]),
        (partitioning(npu(), 9000, 2000, most=400), [400, 240, 120, 60, 30]),
        (partitioning(npu(), 9000, 1, budget=497), [80, 40, 20, 10]),  # in every release, as they are in no key
        (partitioning(declared(), 9000, 1, budget=588), [80, 40, 20, 10]),
        (partitioning(cpu(), 596, 9000, budget=1256), [400, 200, 100, 50]),  # a budget beyond the worker
        (partitioning(cpu(), 1000, 9000, budget=1256), [800, 480, 240, 120, 60]),
    ],
)
def test_the_sizes_of_the_partitions(case, sizes):
    tried = [attempt.cuts["partition_bytes"] for attempt in case.attempts()]
    assert [size and size // MIB for size in tried] == sizes


def test_only_a_cut_that_nobody_asked_for_has_a_reason():
    estimated, retried, *_ = partitioning(cpu(), 1096, 9000).attempts()
    assert "would need more than 1,096 MiB (worker_memory)" in estimated.reason
    assert "needed more than 1,096 MiB" in retried.reason
    assert estimated.cuts["weight_room"] is None  # no estimate refuses a node
    assert {attempt.reason for attempt in partitioning(cpu(), 9000, 9000, budget=512).attempts()} == {None}


@pytest.mark.parametrize(
    ("case", "code", "said"),
    [
        (partitioning(cpu(), 1096, 9000, largest=5000), "out_of_memory", "'table' alone has 5,000 MiB"),
        (partitioning(cpu(), 1096, 9000), "out_of_memory", "Partitions of 100 MiB of weights did not help"),
    ],
)
def test_a_refusal_says_what_cannot_be_cut(case, code, said):
    problem = case.refusal(PartitionTooLarge("It needs more.", "compile"), case.attempts()[-1])
    assert problem.code == code
    assert said in problem.detail
