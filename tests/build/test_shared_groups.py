"""A group whose shared blob the prover cannot load: each model is proven alone, and then all are compiled together."""

import signal
import zipfile

import pytest

from ep_context.compile.messages import SELF_TEST_FILE
from epcache.domain.steps import Crash
from support.builds import SAMPLES, Key, found, gave_up, outcome_of, wrong

V73 = {"target": "qnn-htp-v73"}
ALONE = "provider, prove"
CRASHED = Crash("compile", -signal.SIGSEGV, "")


def requests(key, wanted):
    return [request for step, request in key.steps.requests if step == wanted]


@pytest.mark.parametrize(
    ("script", "trace", "repairs"),
    [
        ({}, f"{ALONE}, {ALONE}, provider", [[], []]),
        ({"screen": [{}, found("a")]}, f"{ALONE}, {ALONE}, provider", [[], ["a"]]),
        ({"prove": [wrong()], "search": [found("a")]}, f"{ALONE}, search, {ALONE}, {ALONE}, provider", [["a"], []]),
        # A repair that only the group needs is proven too.
        (
            {"compile": [{}, {}, CRASHED], "search": [found("a")]},
            f"{ALONE}, {ALONE}, provider, search, {ALONE}, provider",
            [["a"], []],
        ),
    ],
)
def test_the_group_is_compiled_with_the_repairs_of_each_model(tmp_path, script, trace, repairs):
    key = Key(tmp_path, models=2)
    manifest = key.ask(script, **V73)
    assert key.trace == f"screen, screen, {trace}"
    assert [[each["node"] for each in plan["repairs"]] for plan in requests(key, "compile")[-1]["models"]] == repairs
    assert (outcome_of(manifest), manifest.group) == (repairs[0], [f"{1:064}"])
    assert manifest.files[0].sha256 == f"{len(key.steps.requests):064}"  # of the last step
    assert (manifest.report.proof.verified, manifest.report.startup.with_artifact_seconds) == ("outputs", None)
    assert all("compiled alone" in proof.notes[-1] for proof in (manifest.report.proof, *manifest.proofs))


def test_a_model_that_stays_wrong_refuses_the_group(tmp_path):
    key = Key(tmp_path, models=2)
    refusal = key.ask({"prove": [{}, wrong()], "search": [gave_up("the_target")]}, **V73)
    assert (refusal.code, key.trace) == ("output_mismatch", f"screen, screen, {ALONE}, {ALONE}, search")


@pytest.mark.parametrize(
    ("held", "runs_artifact"), [("self_test.json", [True] * 2), ("model.onnx", [True, True, False])]
)
def test_a_self_test_is_made_again_only_if_it_names_the_unshared_blob(tmp_path, held, runs_artifact):
    with zipfile.ZipFile(tmp_path / SELF_TEST_FILE, "w") as archive:
        archive.writestr(held, "")
    key, made = Key(tmp_path, models=2), [True, False, True][: len(runs_artifact)]
    manifest = key.ask({"prove": [{"finished": ["a"]}] * 2, "self_test": made}, **V73)
    assert [each["runs_artifact"] for each in requests(key, "self_test")] == runs_artifact
    assert manifest.self_test.name == SELF_TEST_FILE


@pytest.mark.parametrize(
    ("script", "trace", "is_kept"),
    [
        ({}, f"screen, {ALONE}", True),
        ({"prove": [wrong()], "search": [found("a")]}, f"screen, {ALONE}, search, screen, screen, {ALONE}", False),
    ],
)
def test_a_cached_group_is_proven_on_new_samples_by_a_compile_alone(tmp_path, script, trace, is_kept):
    key = Key(tmp_path, models=2)
    files = key.ask(**V73).files
    manifest = key.ask(script, samples=SAMPLES, **V73)
    assert key.trace.startswith(trace)
    assert (manifest.files == files, bool(key.findings.disproofs)) == (is_kept, not is_kept)
    assert manifest.proofs[-1].samples
    assert "compiled alone" in manifest.proofs[-1].notes[-1]
