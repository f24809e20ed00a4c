"""When a task may start, given the memory."""

import contextlib

import pytest

from epcache.domain import admission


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
