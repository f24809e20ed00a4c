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


def test_a_task_that_learns_its_size_waits_for_room_behind_the_others(gate):
    with gate.admit(2, give_up) as first:
        with gate.admit(2, give_up) as second:
            second.grow_to(8)
            with pytest.raises(WouldWait):
                first.grow_to(3)
            assert not starts(gate, 1)
        assert not starts(gate, 8)


def test_past_the_limit_the_task_furthest_past_its_share_makes_room(gate):
    with gate.admit(7, give_up) as honest, gate.admit(1, give_up) as greedy:
        greedy.use(11)  # alone, it is the step's own limit that ends it
        greedy.use(3)
        honest.use(7)
        honest.use(8)
        with pytest.raises(admission.CrowdedOutError):
            greedy.use(3)
