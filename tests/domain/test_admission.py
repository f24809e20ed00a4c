"""When a task may start, given the memory."""

import contextlib

import pytest

from epcache.domain import admission
from support.catalogs import MODEL, plan

MIB = 1 << 20
WEIGHTS = "b" * 64


@pytest.mark.parametrize(
    ("group", "mib"),
    [
        ([plan()], 256 + 11),
        ([plan(files={"w": WEIGHTS, "again": WEIGHTS})], 256 + 121),
        ([plan(samples={"s.npz": WEIGHTS})], 256 + 11),
        ([plan(target="qnn-htp-v73")], 256 + 60),
        ([plan(target="qnn-htp-v73")] * 2, 2 * (256 + 60)),
        ([plan(files={"w": WEIGHTS}, memory_budget="300MiB")], 300),
    ],
)
def test_the_expected_heap(group, mib):
    assert round(admission.expected_heap(group, {MODEL: 10 * MIB, WEIGHTS: 100 * MIB}.get) / MIB) == mib


class WouldWait(Exception):
    pass


def give_up():
    raise WouldWait


def starts(gate, size):
    with contextlib.suppress(WouldWait), gate.admit(size, give_up):
        return True
    return False


@pytest.fixture
def gate(monkeypatch):
    monkeypatch.setattr(admission, "_ASK_SECONDS", 0)
    return admission.Admission(10)


@pytest.mark.parametrize(
    ("running", "size", "admitted"),
    [([], 99, True), ([4, 3], 3, True), ([4, 3], 4, False), ([99], 1, False)],
)
def test_a_task_starts_if_it_fits_or_is_alone(gate, running, size, admitted):
    with contextlib.ExitStack() as stack:
        for each in running:
            stack.enter_context(gate.admit(each, give_up))
        assert starts(gate, size) == admitted
    assert starts(gate, 10)


def test_a_small_task_does_not_overtake_a_large_one(gate):
    overtook = []

    def while_the_large_one_waits():
        overtook.append(starts(gate, 1))
        give_up()

    with gate.admit(5, give_up):
        with pytest.raises(WouldWait), gate.admit(8, while_the_large_one_waits):
            pass
        assert (overtook, starts(gate, 1)) == ([False], True)
