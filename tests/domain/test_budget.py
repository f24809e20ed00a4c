"""How a memory budget is divided, and what a compile without one is expected to take."""

import pytest

from epcache.domain.budget import Budget, expected_heap
from epcache_base.problems import Problem
from support.catalogs import MODEL, OPENVINO, cpu, declared, npu, plan, target

MIB = 1 << 20
WEIGHTS = "b" * 64


# The cuts are not in the key, so one budget must give the same ones in every release.
@pytest.mark.parametrize(
    ("total", "child", "room", "sizes"), [(356, 196, 100, [80, 40, 20, 10]), (1256, 1096, 1000, [800, 400, 200, 100])]
)
def test_the_division(total, child, room, sizes):
    budget = Budget(total * MIB)
    assert budget.child == child * MIB
    cuts = [{"partition_bytes": size * MIB, "weight_room": room * MIB} for size in sizes]
    assert [budget.cuts(size) for size in budget.partition_sizes()] == cuts


@pytest.mark.parametrize("total", [1, 264 * MIB - 1])
def test_a_budget_that_is_too_small_is_told_the_least_that_is_not(total):
    with pytest.raises(Problem, match=f"{total:,} bytes.*at least 264MiB") as raised:
        Budget(total).require_room()
    assert raised.value.code == "budget_too_small"
    Budget(264 * MIB).require_room()


def test_a_step_that_passes_the_budget_is_told_what_it_had():
    problem = Budget(1256 * MIB).exceeded("prove")
    assert problem.code == "budget_too_small"
    assert "budget of 1,256 MiB: the prove step needs more than the 1,096 MiB" in problem.detail


@pytest.mark.parametrize(
    ("built_for", "heap"),
    [(cpu(), 1356), (target("openvino-gpu", OPENVINO, "gpu"), 6256), (npu(), 6256), (declared(), 6256)],
)
def test_the_expected_heap(built_for, heap):
    assert expected_heap(built_for, plan().build, lambda _: 1000 * MIB) == heap * MIB


@pytest.mark.parametrize(
    ("planned", "mib"),
    [
        (plan(), 256 + 11),
        (plan(files={"w": WEIGHTS, "again": WEIGHTS}), 256 + 121),
        (plan(samples={"s.npz": WEIGHTS}), 256 + 11),
        (plan(target="qnn-htp-v73"), 256 + 60),
        (plan(files={"w": WEIGHTS}, memory_budget="300MiB"), 300),
    ],
)
def test_which_files_count(planned, mib):
    assert round(expected_heap(planned.target, planned.build, {MODEL: 10 * MIB, WEIGHTS: 100 * MIB}.get) / MIB) == mib
