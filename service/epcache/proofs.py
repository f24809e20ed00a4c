"""What a request asks to have proven, and whether an artifact's proofs cover it."""

from collections.abc import Iterable

from ep_context.compile.messages import Proved, Prover
from epcache.keys import digest_of
from epcache.problems import Problem
from epcache.targets import Plan
from epcache_client.manifest import Arithmetic, Manifest
from epcache_client.wire import Build, Proof

TOLERANCES: dict[Arithmetic, float] = {"f32": 1e-3, "f16": 0.1, "bf16": 0.1, "quantised": 0.3}
_STRENGTH = ("none", "load", "outputs")


def tolerance_for(plan: Plan, source: Arithmetic) -> float:
    if plan.build.tolerance is not None:
        return plan.build.tolerance
    return max(TOLERANCES[source], TOLERANCES[plan.recipe["precision"]])


def strongest(proofs: Iterable[Proof]) -> Proof:
    return max(proofs, key=lambda proof: (_STRENGTH.index(proof.verified), len(proof.errors), proof.asked == "outputs"))


def covering_proof(manifest: Manifest, plan: Plan) -> Proof | None:
    """The stored proof that answers the request; None if one has to be run."""
    build, tolerance = plan.build, tolerance_for(plan, manifest.source_arithmetic)
    proofs = [proof for proof in manifest.proofs if proof.verified != "none"]
    if build.verify == "outputs":
        compared = [proof for proof in proofs if proof.asked == "outputs"]
        proofs = [proof for proof in compared if proof.samples == _samples_digest(build)]
        # Somebody's real inputs stand in only for generated ones that were tried and allowed no comparison.
        if proofs and not (build.samples or any(proof.errors for proof in proofs)):
            proofs += [proof for proof in compared if proof.errors]
        proofs = [
            proof.model_copy(update={"tolerance": tolerance}) if proof.errors else proof
            for proof in proofs
            if all(error <= tolerance for error in proof.errors.values())
        ]
    if proofs:
        return strongest(proofs)
    return unprovable(plan, shared=bool(manifest.group))


def unprovable(plan: Plan, *, shared: bool) -> Proof | None:
    """The record that nothing was proven, if nothing here can load the result."""
    target = plan.recipe["target"]
    if target["prover"] is None:
        reason = f"this machine has no device that loads {target['name']}"
    elif shared and target["prover"] == "emulator":
        reason = "QNN's emulator crashes on any blob of shared weights; to check a model's numbers, compile it alone"
    else:
        return None
    return Proof(asked=plan.build.verify, verified="none", by=None, reason=reason)


def judge(proved: Proved, plan: Plan, source: Arithmetic, by: Prover) -> Proof:
    """Raises `output_mismatch` if an output is further off than the request tolerates."""
    build, tolerance, differences = plan.build, tolerance_for(plan, source), proved["differences"]
    errors = {name: found["error"] for name, found in differences.items()}
    if errors and errors[worst := max(errors, key=errors.__getitem__)] > tolerance:
        inputs, real = ("the sample", "") if build.samples else ("generated", "send real sample inputs (samples), ")
        raise Problem(
            "output_mismatch",
            f"On {inputs} inputs, output {worst!r} differs from the source's on the CPU: "
            f"{differences[worst]['description']}, and the tolerance is {tolerance:g}. You can {real}"
            "set a larger tolerance (tolerance), or prove loading only (verify=load).",
            output=worst,
            error=errors[worst],
        )
    return Proof(
        asked=build.verify,
        verified="outputs" if errors else "load",
        by=by,
        reason=proved["reason"],
        samples=_samples_digest(build) if build.verify == "outputs" else None,
        errors=errors,
        tolerance=tolerance if errors else None,
    )


def _samples_digest(build: Build) -> str | None:
    return digest_of(build.samples) if build.samples else None
