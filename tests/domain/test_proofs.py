"""Which stored proof answers which request, and which tolerance applies."""

import dataclasses

import pytest

from epcache.domain import proofs
from epcache_base.digests import digest_of
from epcache_base.problems import Problem
from epcache_client.protocol.manifest import Manifest
from epcache_client.protocol.reports import Proof
from support.catalogs import plan

MINE, THEIRS = {"a.npz": "b" * 64}, {"a.npz": "c" * 64}
NPU, LOAD = {"target": "qnn-htp-v73"}, {"verify": "load"}


def compared(error, samples=None):
    digest = samples and digest_of(samples)
    return Proof(asked="outputs", verified="outputs", by="provider", errors={"y": error}, samples=digest, tolerance=9)


STORED = {
    "nothing": Proof(asked="outputs", verified="none", by=None),
    "loaded": Proof(asked="load", verified="load", by="provider"),
    "incomparable": Proof(asked="outputs", verified="load", by="provider", reason="random"),
    "mine, incomparable": Proof(asked="outputs", verified="load", by="provider", samples=digest_of(MINE)),
    "generated": compared(1e-4),
    "mine": compared(2e-4, MINE),
    "theirs": compared(3e-4, THEIRS),
    "theirs, of more outputs": compared(0, THEIRS).model_copy(update={"errors": {"y": 0, "z": 0}}),
    "theirs, far off": compared(0.05, THEIRS),
}


def manifest(*names, **fields):
    known = {"proofs": [STORED[name] for name in names], "source_arithmetic": "f32", "group": []}
    return Manifest.model_construct(**known | fields)


def name_of(proof):
    """An answer has the request's tolerance, and is otherwise as it was stored."""
    if proof is None:
        return None
    return next(name for name, each in STORED.items() if each == proof.model_copy(update={"tolerance": each.tolerance}))


def with_prover(prover, **fields):
    found = plan(**fields)
    return dataclasses.replace(found, recipe=found.recipe | {"target": found.target | {"prover": prover}})


@pytest.mark.parametrize(
    ("stored", "asked", "expected"),
    [
        ([], LOAD, None),
        (["nothing"], LOAD, None),
        (["nothing"], {}, None),
        (["loaded"], LOAD, "loaded"),
        (["loaded"], {}, None),
        (["loaded", "theirs"], LOAD, "theirs"),
        (["loaded", "incomparable"], LOAD, "incomparable"),
        (["generated"], {}, "generated"),
        (["generated"], {"samples": MINE}, None),
        (["theirs"], {"samples": MINE}, None),
        (["generated", "theirs", "mine"], {"samples": MINE}, "mine"),
        # Somebody's samples stand in only where generated inputs were tried and allowed no comparison.
        (["theirs"], {}, None),
        (["theirs, of more outputs", "generated"], {}, "generated"),
        (["incomparable"], {}, "incomparable"),
        (["incomparable", "theirs"], {}, "theirs"),
        (["mine, incomparable", "theirs"], {"samples": MINE}, "mine, incomparable"),
        # A proof that passed only by a larger tolerance leaves the artifact in doubt for stricter requests.
        (["generated", "theirs, far off"], {}, None),
        (["generated", "theirs, far off"], {"tolerance": 0.05}, "generated"),
        (["theirs, far off"], LOAD, "theirs, far off"),
    ],
)
def test_which_proof_covers_a_request(stored, asked, expected):
    assert name_of(proofs.matching_proof(manifest(*stored), plan(**asked))) == expected
    assert name_of(proofs.covering_proof(manifest(*stored), plan(**asked))) == expected


@pytest.mark.parametrize("asked", [{}, LOAD])
def test_no_proof_covers_a_disproved_artifact(asked):
    assert proofs.matching_proof(manifest("generated", disproved=True), plan(**asked)) is None


@pytest.mark.parametrize(("tolerance", "is_covered"), [(0, False), (9e-5, False), (1e-4, True)])
def test_a_strict_request_finds_the_proof_but_may_not_accept_it(tolerance, is_covered):
    stored, strict = manifest("generated"), plan(tolerance=tolerance)
    assert proofs.matching_proof(stored, strict).tolerance == tolerance
    assert (proofs.covering_proof(stored, strict) is not None) == is_covered


@pytest.mark.parametrize(
    ("recorded", "asked", "source", "default"),
    [
        ({"y": 0.03}, NPU, "quantised", 0.03),
        ({"y": 0.03}, {"tolerance": 0.5}, "f32", 0.03),
        # An earlier release recorded none.
        ({}, {}, "f32", 1e-3),
        ({}, {}, "f16", 0.1),
        ({}, {"precision": "bf16"}, "f32", 0.1),
        ({}, NPU, "quantised", 0.3),
    ],
)
def test_default_tolerances(recorded, asked, source, default):
    proof = STORED["generated"].model_copy(update={"tolerances": recorded})
    assert proofs.default_tolerances(proof, plan(**asked), source) == {"y": default}


@pytest.mark.parametrize(("tolerance", "is_sound"), [(None, False), (0.01, False), (0.03, True)])
def test_one_outputs_tolerance_excuses_no_other(tolerance, is_sound):
    figures = {"errors": {"y": 0.05, "z": 0.03}, "tolerances": {"y": 0.1, "z": 0.02}}
    proof = STORED["generated"].model_copy(update=figures)
    assert proofs.is_sound(proof, plan(**NPU), "f32", tolerance) == is_sound


@pytest.mark.parametrize(
    ("asked", "source", "expected"),
    [
        ({}, "f32", ["theirs, far off"]),
        ({"tolerance": 0}, "f32", ["theirs, far off"]),
        ({"tolerance": 0.05}, "f32", []),
        ({}, "f16", []),
    ],
)
def test_doubtful_proofs(asked, source, expected):
    stored = manifest("loaded", "generated", "theirs, far off", source_arithmetic=source)
    assert list(map(name_of, proofs.doubtful(stored, plan(**asked)))) == expected


def test_the_strongest_proof_compared_most_outputs():
    both = STORED["generated"].model_copy(update={"errors": {"y": 0, "z": 0}})
    assert proofs.strongest([STORED["generated"], both, STORED["loaded"]]) is both
    assert name_of(proofs.strongest([STORED["nothing"], STORED["loaded"]])) == "loaded"


@pytest.mark.parametrize(
    ("prover", "group", "reason"),
    [
        (None, [], "no device that loads qnn-htp-v73"),
        (None, ["key"], "no device that loads qnn-htp-v73"),
        ("emulator", ["key"], None),
        ("emulator", [], None),
        ("provider", ["key"], None),
    ],
)
def test_what_nothing_here_can_load_is_answered_as_unproven(prover, group, reason):
    asked = with_prover(prover, **NPU, **LOAD)
    found = proofs.covering_proof(manifest(group=group), asked)
    assert found == proofs.unprovable(asked)
    if reason is None:
        assert found is None
    else:
        assert (found.asked, found.verified, found.by, reason in found.reason) == ("load", "none", None, True)


def test_another_machines_proof_counts_where_nothing_can_load_the_result():
    assert name_of(proofs.covering_proof(manifest("generated"), with_prover(None))) == "generated"


@pytest.mark.parametrize(
    ("asked", "errors", "expected"),
    [
        ({}, {"y": 1e-4}, ("outputs", "outputs", None, 1e-3)),
        ({"samples": MINE, "tolerance": 0.2}, {"y": 1e-4}, ("outputs", "outputs", digest_of(MINE), 0.2)),
        ({}, {}, ("outputs", "load", None, None)),
        ({"samples": MINE, **LOAD}, {}, ("load", "load", None, None)),
    ],
)
def test_a_record_claims_only_what_was_compared(asked, errors, expected):
    differences = {name: {"error": error, "tolerance": 1e-3, "expected": None} for name, error in errors.items()}
    proved = {"differences": differences, "notes": [], "reason": None, "cases": [], "left_out": ["a case"]}
    found = proofs.record(proved, {"kinds": 3, "left_out": ["a node"]}, plan(**asked), "f32", "emulator")
    assert (found.asked, found.verified, found.samples, found.tolerance) == expected
    assert (found.errors, found.by, found.node_kinds, found.left_out) == (errors, "emulator", 3, ["a case", "a node"])


@pytest.mark.parametrize("asked", [{}, {"tolerance": 1e-4}, {"tolerance": 0, **LOAD}])
def test_a_tolerance_that_is_met_or_does_not_apply(asked):
    assert proofs.require_tolerance(STORED["generated"], plan(**asked), "f32") is STORED["generated"]


@pytest.mark.parametrize(("stored", "inputs"), [("generated", "On generated"), ("mine", "On the sample")])
def test_a_tolerance_that_is_missed_names_the_worst_output(stored, inputs):
    proof = STORED[stored].model_copy(update={"errors": {"a": 1e-6, "b": 1e-4, "c": 2e-5}})
    with pytest.raises(Problem, match=f"{inputs} inputs, output 'b'.*1e-05.*within the 0.001") as raised:
        proofs.require_tolerance(proof, plan(tolerance=1e-5), "f32")
    assert (raised.value.code, raised.value.extra) == ("output_mismatch", {"output": "b", "error": 1e-4})
