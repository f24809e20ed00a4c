"""A step goes on where its process ended. An exception that nothing handles stands in for that end."""

import math
import shutil

import pytest

from ep_context.compile.process.journal import Journal, Unfinished, record_interruption


def interrupt(folder, names, cause, **limits):
    """Do the named work, and leave the journal as a process would that ended in the last."""
    journal, saved = Journal(folder, limits.pop("deadline", math.inf)), folder / "saved"
    for name in names[:-1]:
        journal.attempt(name, lambda name=name: name.upper())
    journal.attempt(names[-1], lambda: str(shutil.copy(folder / "journal.jsonl", saved)), **limits)
    saved.replace(folder / "journal.jsonl")
    assert record_interruption(folder, cause, "how")


def never():
    pytest.fail("it was done twice")


def test_a_crash_is_blamed_only_on_work_that_had_the_process_to_itself(tmp_path):
    interrupt(tmp_path, ["first", "second"], "crash")
    interrupt(tmp_path, ["first", "second"], "crash")  # only the second runs this time
    journal = Journal(tmp_path, math.inf)
    assert (journal.attempt("first", never), journal.attempt("second", never)) == ("FIRST", Unfinished("crash", "how"))


def test_work_that_crashed_after_other_work_is_tried_again(tmp_path):
    interrupt(tmp_path, ["first", "second"], "crash")
    assert Journal(tmp_path, math.inf).attempt("second", lambda: 2) == 2


@pytest.mark.parametrize(("limits", "cause"), [({"seconds": 1e6}, "timeout"), ({}, "no_time")])
def test_its_own_limit_is_told_from_the_deadline(tmp_path, limits, cause):
    interrupt(tmp_path, ["slow"], "timeout", **limits)
    assert Journal(tmp_path, math.inf).attempt("slow", never).cause == cause


def test_nothing_starts_after_the_deadline_and_an_end_outside_any_work_is_final(tmp_path):
    assert Journal(tmp_path, 0.0).attempt("late", never) == Unfinished("no_time")
    with pytest.raises(ZeroDivisionError):
        Journal(tmp_path, math.inf).attempt("faulty", lambda: 1 / 0)
    assert not record_interruption(tmp_path, "crash", "how")
