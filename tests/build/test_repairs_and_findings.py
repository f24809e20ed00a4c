"""What a build does about a fault, and what it keeps of it for the next request."""

import signal

import pytest

from epcache.build.repairs import MAX_ROUNDS
from epcache.domain.steps import Crash
from epcache_base.differences import INCOMPARABLE
from epcache_base.problems import Problem
from support.builds import SAMPLES, Key, found, gave_up, off_by, outcome_of, wrong

CRASHED = Crash("compile", -signal.SIGSEGV, "")
ON_SAMPLES = wrong(samples=0)
OVERFLOW = {"description": "the samples overflow float16", "is_representable": True}
BEYOND = OVERFLOW | {"is_representable": False}


@pytest.mark.parametrize(
    ("script", "trace", "outcome", "disproofs", "faults"),
    [
        ({"screen": [found("a", "b")]}, "screen, native, prove", ["a", "b"], 0, 2),
        ({"prove": [wrong()], "search": [found("a")]}, "screen, native, prove, search, native, prove", ["a"], 1, 0),
        ({"prove": [wrong(explained=found("a"))]}, "screen, native, prove, native, prove", ["a"], 1, 0),
        ({"compile": [CRASHED], "search": [found("a")]}, "screen, native, search, native, prove", ["a"], 0, 1),
        (
            {"prove": [wrong(), wrong()], "search": [found("a"), found("b")]},
            "screen, native, prove, search, native, prove, search, native, prove",
            ["a", "b"],
            2,
            0,
        ),
        (
            {"prove": [wrong()], "search": [gave_up("some_node")]},
            "screen, native, prove, search",
            "output_mismatch",
            1,
            0,
        ),
    ],
)
def test_a_fault_is_repaired_and_kept(tmp_path, script, trace, outcome, disproofs, faults):
    key = Key(tmp_path)
    assert (outcome_of(key.ask(script)), key.trace) == (outcome, trace)
    assert (len(key.findings.disproofs), len(key.findings.faults)) == (disproofs, faults)
    assert [each.node for each in key.findings.repairs] == (outcome if isinstance(outcome, list) else [])


@pytest.mark.parametrize(
    ("failure", "blames", "ways"),
    [
        (wrong(0.01), "some_node", ["(cpu)", "--samples", "(tolerance)", "another target"]),
        (wrong(0.9), "the_target", ["--samples", "another target"]),
        (wrong(INCOMPARABLE, samples=0), "some_node", ["(cpu)", "another target"]),
        (wrong(0.9, samples=0), "the_source", ["source as it is"]),
    ],
)
def test_a_refusal_names_only_the_ways_out_that_can_work(tmp_path, failure, blames, ways):
    detail = Key(tmp_path).ask({"prove": [failure], "search": [gave_up(blames)]}, samples=SAMPLES).detail
    every = ["(cpu)", "--samples", "(tolerance)", "another target", "source as it is"]
    assert [way for way in every if way in detail] == ways


@pytest.mark.parametrize(("error", "advises_tolerance"), [(0.01, True), (0.9, False), (INCOMPARABLE, False)])
def test_the_rounds_of_repairs_are_bounded_and_share_one_deadline(tmp_path, error, advises_tolerance):
    key, rounds = Key(tmp_path), range(MAX_ROUNDS + 1)
    refusal = key.ask({"prove": [wrong(error) for _ in rounds], "search": [found(f"n{n}") for n in rounds]})
    assert f"the next node at fault is the Mul node 'n{MAX_ROUNDS}'" in refusal.detail
    assert ("tolerance" in refusal.detail, refusal.extra["node"]) == (advises_tolerance, f"n{MAX_ROUNDS}")
    assert len({request["deadline"] for step, request in key.steps.requests if step == "search"}) == 1


@pytest.mark.parametrize(
    ("force", "trace"), [(False, "screen, screen, native, prove"), (True, "screen, native, prove")]
)
def test_a_node_that_is_wrong_alone_disproves_what_was_only_loaded(tmp_path, force, trace):
    key = Key(tmp_path)
    loaded = key.ask(verify="load")
    assert (outcome_of(key.ask({"screen": [found("equal")]}, force=force)), key.trace) == (["equal"], trace)
    (disproof,) = key.findings.disproofs
    assert ("'equal'" in disproof.detail, disproof.files) == (True, [loaded.files[0].sha256])
    assert key.findings.trusted is False


def test_no_rebuild_has_less_than_the_repairs_and_the_proof_that_a_fault_needed(tmp_path):
    key = Key(tmp_path)
    key.ask({"prove": [wrong()], "search": [found("a")]})
    key.stored = None
    rebuilt = key.ask(verify="load")
    assert (outcome_of(rebuilt), key.trace) == (["a"], "screen, native, prove")
    assert rebuilt.proofs[0].verified == "outputs"


def test_samples_that_found_no_repair_are_put_to_every_later_build(tmp_path):
    key = Key(tmp_path)
    key.ask({"prove": [ON_SAMPLES], "search": [gave_up("some_node")]}, samples=SAMPLES)
    assert outcome_of(key.ask({"prove": [ON_SAMPLES], "search": [found("a")]}, verify="load")) == ["a"]
    assert [request["samples"] for step, request in key.steps.requests if step == "prove"] == [[SAMPLES]] * 2
    assert key.findings.samples == []


@pytest.mark.parametrize(("misfit", "kept"), [(None, [SAMPLES]), (OVERFLOW, [])])
def test_samples_that_pass_only_by_a_large_tolerance_are_kept_for_the_next_request(tmp_path, misfit, kept):
    key = Key(tmp_path)
    lax = key.ask({"prove": [off_by(1)], "scale": [misfit]}, samples=SAMPLES, tolerance=2)
    assert (outcome_of(lax), lax.report.proof.errors, key.findings.samples) == ([], {"y": 1}, kept)


@pytest.mark.parametrize(
    ("misfit", "pinned", "script", "outcome", "said", "disproofs"),
    [
        (None, False, {"search": [found("a")]}, ["a"], "", 1),
        (None, True, {"search": [gave_up("some_node")]}, "output_mismatch", "(cpu)", 1),
        (OVERFLOW, False, {"search": [found("a")]}, ["a"], "", 1),
        (OVERFLOW, False, {"search": [gave_up("some_node")]}, "output_mismatch", "only this request", 0),
        (
            OVERFLOW,
            False,
            {"search": [found("a")], "compile": [Problem("nothing_compiled", "None.")] * 2},
            "nothing_compiled",
            "only this request",
            0,
        ),
        (OVERFLOW, True, {}, "invalid_samples", "pinned", 0),
        (BEYOND, False, {}, "invalid_samples", "(range)", 0),
    ],
)
def test_samples_that_are_out_of_scale_disprove_only_what_they_repair(
    tmp_path, misfit, pinned, script, outcome, said, disproofs
):
    key = Key(tmp_path)
    key.ask()
    key.findings.pinned = pinned
    answer = key.ask({"prove": [ON_SAMPLES], "scale": [misfit], **script}, samples=SAMPLES)
    assert (outcome_of(answer), len(key.findings.disproofs)) == (outcome, disproofs)
    assert said in getattr(answer, "detail", "")


@pytest.mark.parametrize(
    ("first", "blames", "disproofs"),
    [
        ({"samples": SAMPLES}, "the_target", 0),
        ({"samples": SAMPLES}, "some_node", 1),
        ({"verify": "load"}, "the_target", 1),
    ],
)
def test_generated_inputs_disprove_what_real_ones_passed_only_if_a_node_may_be_at_fault(
    tmp_path, first, blames, disproofs
):
    key = Key(tmp_path)
    key.ask(**first)
    refusal = key.ask({"prove": [wrong()], "search": [gave_up(blames)]})
    assert (refusal.code, len(key.findings.disproofs)) == ("output_mismatch", disproofs)


def test_a_fault_that_a_device_showed_is_not_built_without_one(tmp_path):
    key = Key(tmp_path)
    key.findings.awaits_device = True
    assert (outcome_of(key.ask()), key.trace) == ("unproven", "")


def test_a_vendors_rules_are_kept_though_the_build_is_refused(tmp_path):
    (tmp_path / "known-faults.json").write_text('["It is unsafe."]')
    key = Key(tmp_path)
    key.ask({"compile": [Problem("nothing_compiled", "None.")] * 2})
    assert key.findings.faults == ["It is unsafe."]


@pytest.mark.parametrize(
    ("verify", "code", "outcome"),
    [("outputs", "interrupted", []), ("load", "interrupted", "interrupted"), ("load", "out_of_memory", [])],
)
def test_a_self_test_that_fails_costs_the_build_only_if_a_retry_would_show_more(tmp_path, verify, code, outcome):
    script = {"self_test": [Problem(code, "It ended.")]}
    assert outcome_of(Key(tmp_path).ask(script, verify=verify, target="qnn-htp-v73")) == outcome
