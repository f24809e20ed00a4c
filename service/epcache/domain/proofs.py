"""What a request asks to have proven, and whether an artifact's proofs and comparisons with a reference cover it."""

from collections.abc import Collection, Iterable

from ep_context.compile.backends import traits_of
from ep_context.compile.messages import Proved, Prover, QuantisingCost, Screened
from epcache.domain.targets import Plan
from epcache_base.digests import digest_of
from epcache_base.problems import Problem
from epcache_client.protocol.builds import Build
from epcache_client.protocol.manifest import Arithmetic, Manifest
from epcache_client.protocol.reports import Proof, ProofCase, ReferenceComparison, Repair
from epcache_client.protocol.verification import LEVELS

_KEPT_COMPARISONS = 16
_UNRECORDED_TOLERANCES: dict[Arithmetic, float] = {"f32": 1e-3, "f16": 0.1, "bf16": 0.1, "quantised": 0.3}
"""The defaults of the stored proofs that do not record their own."""


def default_tolerances(proof: Proof, plan: Plan, source: Arithmetic) -> dict[str, float]:
    """Return the error that each compared output is allowed unless the request says otherwise."""
    unrecorded = max(_UNRECORDED_TOLERANCES[source], _UNRECORDED_TOLERANCES[plan.recipe["precision"]])
    return {name: proof.tolerances.get(name, unrecorded) for name in proof.errors}


def is_sound(proof: Proof, plan: Plan, source: Arithmetic, tolerance: float | None = None) -> bool:
    """Return whether each output is within its default tolerance, or within a larger `tolerance`."""
    defaults = default_tolerances(proof, plan, source)
    return all(error <= max(defaults[name], tolerance or 0) for name, error in proof.errors.items())


def _for_request(proof: Proof, plan: Plan, source: Arithmetic) -> Proof:
    """Return `proof` with the request's own tolerance, or else the largest default."""
    if not proof.errors:
        return proof
    own = plan.build.tolerance
    return proof.model_copy(
        update={"tolerance": max(default_tolerances(proof, plan, source).values()) if own is None else own}
    )


def strongest(proofs: Iterable[Proof]) -> Proof:
    """Return the proof that shows most: by what it verified, how many outputs it compared, and where it ran."""

    def strength(proof: Proof) -> tuple[int, int, bool, bool]:
        return LEVELS.index(proof.verified), len(proof.errors), proof.asked == "outputs", bool(proof.device)

    return max(proofs, key=strength)


def drop_proofs_of(manifest: Manifest, tokens: Collection[str]) -> bool:
    """Take out the proofs that agents with these tokens ran, and return whether there were any."""
    kept = [proof for proof in manifest.proofs if not (proof.agent and proof.agent.token in tokens)]
    if len(kept) == len(manifest.proofs):
        return False
    reason = "the work of the agent that proved it was withdrawn"
    manifest.proofs = kept or [Proof(asked=manifest.report.proof.asked, verified="none", by=None, reason=reason)]
    manifest.report.proof = strongest(manifest.proofs)
    return True


def covering_proof(manifest: Manifest, plan: Plan) -> Proof | None:
    """Return the stored proof that answers the request; None if one has to be run, or if it is too far off."""
    proof = matching_proof(manifest, plan)
    is_too_far = proof and plan.build.verify == "outputs" and _worst(proof) > (proof.tolerance or 0)
    return None if is_too_far else proof


def matching_proof(manifest: Manifest, plan: Plan) -> Proof | None:
    """Return the stored proof on the request's inputs, whether or not it meets a strict tolerance.

    It takes a new proof to compare the artifact with a new reference, so until then there is none.
    """
    build = plan.build
    if manifest.disproved or (build.reference and not comparison_for(manifest, build)):
        return None
    proofs = [proof for proof in manifest.proofs if proof.verified != "none"]
    if build.require_device:
        proofs = [proof for proof in proofs if proof.device]
    if build.verify == "outputs":
        if doubtful(manifest, plan):
            return None
        compared = [proof for proof in proofs if proof.asked == "outputs"]
        proofs = [proof for proof in compared if proof.samples == _samples_digest(build)]
        # Somebody's real inputs stand in only for generated ones that were tried and allowed no comparison.
        if proofs and not (build.samples or any(proof.errors for proof in proofs)):
            proofs += [proof for proof in compared if proof.errors]
        proofs = [_for_request(proof, plan, manifest.source_arithmetic) for proof in proofs]
    return strongest(proofs) if proofs else unprovable(plan)


def doubtful(manifest: Manifest, plan: Plan) -> list[Proof]:
    """Return the proofs that passed only by somebody's larger tolerance."""
    source, tolerance = manifest.source_arithmetic, plan.build.tolerance
    return [proof for proof in manifest.proofs if not is_sound(proof, plan, source, tolerance)]


def prover_for(plan: Plan) -> Prover | None:
    """Return what loads a result on this machine. Under a budget, that is the compiler's own library, if it can."""
    target = plan.target
    leanest = traits_of(target).route_provers.get(target["routes"][0]) if plan.build.memory_budget else None
    return target["prover"] and (leanest or target["prover"])


def unprovable(plan: Plan) -> Proof | None:
    """Return the record that nothing was proven, if nothing here can load the result."""
    target = plan.target
    if plan.build.require_device or target["prover"]:
        return None
    reasons = [f"the builder has no device that loads {target['name']}", traits_of(target).checked_unproven]
    return Proof(asked=plan.build.verify, verified="none", by=None, reason="; ".join(filter(None, reasons)))


def is_proven_apart(plan: Plan) -> bool:
    """Return whether a model that shares its blob is proven by a compile of its own, as the prover loads no other."""
    return bool(traits_of(plan.target).shared_blob_obstacle and plan.target["prover"] and not plan.build.require_device)


def as_of_unshared(proof: Proof, plan: Plan) -> Proof:
    """Return the record of such a proof, which says what it was run on."""
    note = (
        f"this proof is of the graph compiled alone, with the same repairs, since "
        f"{traits_of(plan.target).shared_blob_obstacle}; the self-test checks the shared blob on the device"
    )
    return proof.model_copy(update={"notes": [*proof.notes, note]})


def record(proved: Proved, screened: Screened | None, plan: Plan, source: Arithmetic, by: Prover | None) -> Proof:
    """Return what a proof that passed has shown."""
    build, findings = plan.build, proved["differences"]
    errors = {name: found["error"] for name, found in findings.items()}
    proof = Proof(
        asked=build.verify,
        verified="outputs" if errors else "load",
        by=by,
        reason=proved["reason"],
        samples=_samples_digest(build) if build.verify == "outputs" else None,
        errors=errors,
        tolerances={name: found["tolerance"] for name, found in findings.items()},
        expected_errors={name: found["expected"] for name, found in findings.items() if found["expected"]},
        notes=proved["notes"],
        cases=[ProofCase(**case) for case in proved["cases"]],
        node_kinds=screened["kinds"] if screened else 0,
        left_out=[*proved["left_out"], *(screened["left_out"] if screened else [])],
    )
    return _for_request(proof, plan, source)


def require_tolerance(proof: Proof, plan: Plan, source: Arithmetic) -> Proof:
    """Return `proof`, or raise `output_mismatch` if it is further off than this one request tolerates."""
    error, tolerance = _worst(proof), plan.build.tolerance
    if plan.build.verify != "outputs" or tolerance is None or error <= tolerance:
        return proof
    output = max(proof.errors, key=proof.errors.__getitem__)
    detail = (
        f"On {'the sample' if proof.samples else 'generated'} inputs, output {output!r} has a relative error of "
        f"{error:.3g}, and this request's tolerance is {tolerance:g}. That is within the "
        f"{default_tolerances(proof, plan, source)[output]:.2g} that its rounding allows, so no node counts as wrong. "
        "Set a larger tolerance (tolerance), or keep the least exact operators on the CPU (cpu)."
    )
    raise Problem("output_mismatch", detail, output=output, error=error)


def fault_of(repair: Repair) -> str:
    """Return what is wrong without a repair, as a sentence."""
    return f"When the {repair.operator} node {repair.node!r} is compiled, {repair.error.rstrip('.')}."


def comparison_for(manifest: Manifest, build: Build) -> ReferenceComparison | None:
    """Return the stored comparison with the build's reference on the build's inputs, if there is one."""
    if not build.reference:
        return None
    return next(
        (each for each in manifest.references if (each.reference, each.samples) == _reference_digests(build)), None
    )


def record_comparison(manifest: Manifest, build: Build, cost: QuantisingCost) -> None:
    """Add a comparison to the manifest, in place of an earlier one of the same. Only the latest few are kept."""
    reference, samples = _reference_digests(build)
    others = [each for each in manifest.references if (each.reference, each.samples) != (reference, samples)]
    new = ReferenceComparison.model_validate({**cost, "reference": reference, "samples": samples})
    manifest.references = [*others, new][-_KEPT_COMPARISONS:]


def _reference_digests(build: Build) -> tuple[str, str | None]:
    return digest_of(build.model_dump()["reference"]), _samples_digest(build)


def _worst(proof: Proof) -> float:
    return max(proof.errors.values(), default=0.0)


def _samples_digest(build: Build) -> str | None:
    return digest_of(build.samples) if build.samples else None
