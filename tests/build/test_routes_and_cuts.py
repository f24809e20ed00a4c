"""Which routes and cuts a build tries, and how its proof loads the result."""

import errno
import math
import shutil
import signal
import types

import pytest

from ep_context.compile.process.journal import Journal, Unfinished, journal_length, record_interruption
from epcache.domain.steps import Crash, OutOfMemory
from epcache_base.problems import Problem
from support.builds import Key, gave_up, outcome_of

FAILED, REFUSED = Problem("compile_failed", "No."), Problem("nothing_compiled", "None.")
KILLED, CRASHED = Crash("compile", -signal.SIGKILL, ""), Crash("compile", -signal.SIGSEGV, "")
FULL = OutOfMemory("compile", "more than there is", "")
TOO_LARGE = "It needs more."
V73 = {"target": "qnn-htp-v73"}


@pytest.mark.parametrize(
    ("script", "options", "trace", "outcome"),
    [
        ({}, {}, "native, prove", []),
        ({"compile": [FAILED]}, {}, "native, provider, prove", []),
        ({"compile": [KILLED]}, {}, "native, provider, prove", []),
        ({"compile": [CRASHED], "search": [gave_up("the_target")]}, {}, "native, search, provider, prove", []),
        ({"compile": [REFUSED, FAILED]}, {}, "native, provider", "nothing_compiled"),
        ({"compile": [Problem("timeout", "Slow.")]}, {}, "native", "timeout"),
        ({"compile": [Problem("unsupported_precision", "No.")]}, {}, "native", "unsupported_precision"),
        ({"compile": [FAILED]}, {"memory_budget": "356MiB"}, "native 80", "compile_failed"),
        ({"compile": [FAILED]}, V73, "provider", "compile_failed"),
    ],
)
def test_the_first_route_that_works_is_taken(tmp_path, script, options, trace, outcome):
    key = Key(tmp_path)
    assert (outcome_of(key.ask(script, verify="load", **options)), key.trace) == (outcome, trace)


def test_each_route_is_screened_by_itself(tmp_path):
    key = Key(tmp_path)
    assert key.ask({"compile": [FAILED]}).route == "provider"
    assert key.trace == "screen, native, screen, provider, prove"
    assert [request["prover"] for step, request in key.steps.requests if step == "screen"] == ["openvino", "provider"]


@pytest.mark.parametrize("end", [FAILED, CRASHED])
def test_a_failure_on_a_full_disk_is_the_disks(tmp_path, monkeypatch, end):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=2 << 20))
    with pytest.raises(OSError, match="no room") as raised:
        Key(tmp_path).ask({"compile": [end]})
    assert raised.value.errno == errno.ENOSPC


@pytest.mark.parametrize(
    ("limit", "weights", "script", "trace", "said"),
    [
        (176, 64, {}, "native, prove", None),
        (176, 144, {}, "native 64, prove parts", "would need"),  # the blob alone would fit, but not beside a process
        (176, 128, {}, "native 64, prove", "would need"),
        (176, 128, {"prove": [TOO_LARGE]}, "native 64, prove, prove parts", "would need"),
        (176, 144, {"prove": [TOO_LARGE]}, "native 64, prove parts, native 32, prove parts", "needed"),
        (176, 60, {"compile": [FULL]}, "native, native 36, prove", "needed"),
        (176, 60, {"prove": [TOO_LARGE]}, "native, prove, native 36, prove", "needed"),
        (176, 60, {"compile": [FULL, FAILED]}, "native, native 36, provider, prove", None),
    ],
)
def test_a_model_is_cut_until_its_compile_and_its_proof_fit(tmp_path, limit, weights, script, trace, said):
    key = Key(tmp_path, limit, weights)
    reason = key.ask(script, verify="load").report.cut_to_fit
    assert key.trace == trace
    assert reason.startswith(f"The build {said} more than 176 MiB") if said else reason is None


@pytest.mark.parametrize(
    ("key", "options", "script", "trace", "code"),
    [
        ({"weights": 60}, {}, {"compile": [FULL] * 4}, "native, native 36, native 18, native 9", "out_of_memory"),
        ({"weights": 16}, {}, {"prove": [TOO_LARGE]}, "native, prove", "out_of_memory"),
        ({"weights": 60}, {}, {"prove": [Problem("out_of_memory", "The source.")]}, "native, prove", "out_of_memory"),
        (
            {"weights": 60, "models": 2},
            V73,
            {"compile": [FULL] * 4},
            "provider, provider 36, provider 18, provider 9",
            "out_of_memory",
        ),
        (
            {"weights": 100},
            {"memory_budget": "356MiB"},
            {"compile": [FULL] * 3, "prove": [TOO_LARGE]},
            "native 80, native 40, native 20, native 10, prove parts",
            "budget_too_small",
        ),
    ],
)
def test_what_no_cut_helps_is_refused(tmp_path, key, options, script, trace, code):
    key = Key(tmp_path, **key)
    assert (outcome_of(key.ask(script, verify="load", **options)), key.trace) == (code, trace)


def test_a_later_proof_loads_a_cut_result_as_its_worker_can(tmp_path):
    key = Key(tmp_path, limit=176, weights=144)
    files = key.ask(verify="load").files
    stronger = key.ask()
    assert (stronger.files, stronger.report.proof.verified, key.trace) == (files, "outputs", "screen, prove parts")


@pytest.mark.parametrize(
    ("key", "options", "trace", "by"),
    [
        ({}, {}, "native, prove", "provider"),
        ({}, {"memory_budget": "356MiB"}, "native 80, prove", "openvino"),
        ({}, V73 | {"memory_budget": "497MiB"}, "provider 80, prove", "emulator"),
        ({"target": {"prover": None}}, {"memory_budget": "356MiB"}, "native 80", None),
        ({"models": 2}, V73, "provider, prove, provider, prove, provider", "emulator"),
        ({"models": 2, "target": {"prover": "provider"}}, V73, "provider, prove, prove", "provider"),
    ],
)
def test_what_proves(tmp_path, key, options, trace, by):
    key = Key(tmp_path, **key)
    assert (key.ask(verify="load", **options).report.proof.by, key.trace) == (by, trace)


@pytest.mark.parametrize(
    ("processes", "cause", "goes_on", "load"),
    [
        ([["load"]], "memory", True, Unfinished("memory", "how")),
        ([["source", "load"]], "memory", True, "again"),  # the source may have filled it
        ([["source", "load"], ["source", "load"]], "memory", True, Unfinished("memory", "how")),
        ([["load"], ["load"]], "memory", False, Unfinished("memory", "how")),  # the second has done nothing
        ([["load"]], "crash", False, "done"),
    ],
)
def test_a_stop_for_memory_that_comes_late_is_blamed_on_the_work_that_has_just_ended(
    tmp_path, processes, cause, goes_on, load
):
    """On a busy machine, a result that is too large finishes loading before its process is stopped."""
    for names in processes:
        since, journal = journal_length(tmp_path), Journal(tmp_path, math.inf)
        for name in names:
            journal.attempt(name, lambda: "done")
        is_resumed = record_interruption(tmp_path, cause, "how", since)
    assert (is_resumed, Journal(tmp_path, math.inf).attempt("load", lambda: "again")) == (goes_on, load)


@pytest.mark.parametrize(
    ("name", "digest"), [("../../key", "0" * 64), ("/key", "0" * 64), ("..", "0" * 64), ("blob", "../other/00/0")]
)
def test_a_step_cannot_have_the_service_publish_what_it_cannot_reach(tmp_path, name, digest):
    own, foreign = {"name": "model.onnx", "sha256": "0" * 64}, {"name": name, "sha256": digest}
    for built in ({"files": [own, foreign]}, {"embedded": {"frame": foreign}}):
        assert "no file of its own" in Key(tmp_path).ask({"compile": [built]}, **V73).detail
