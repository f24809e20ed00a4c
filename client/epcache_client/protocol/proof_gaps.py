"""How a result falls short, in its proof or in what is compiled, and what to do about it."""

from epcache_base.problems import Problem
from epcache_client.protocol.builds import Result
from epcache_client.protocol.reports import Proof
from epcache_client.protocol.spec import Verify
from epcache_client.terminal import percentage

_LOW_SHARE = 0.5


def gap_in(proof: Proof, level: Verify) -> str | None:
    """Return what `proof` lacks of `level`, with the reason and the way out; None if it lacks nothing."""
    reason = f": {proof.reason.rstrip('.')}" if proof.reason else ""
    if proof.verified == "none":
        return f"Nothing was proven{reason}. Have an agent on the device prove it (--require-device)."
    if level == "load" or (proof.verified == "outputs" and not proof.reason):
        return None
    if proof.asked == "load":
        return "It loads, but no output was compared, since only that was asked (verify=load). Leave that out."
    which = "Some outputs were not" if proof.verified == "outputs" else "It loads, but no output was"
    return f"{which} compared{reason}. Give {'other' if proof.samples else 'real'} sample inputs (--samples)."


def require_comparable(result: Result) -> None:
    """Raise `unproven` for an accelerator's result that nobody can check. For a name, the server does that."""
    for each in result.artifacts().values():
        if each.device != "cpu" and not (each.self_test or each.report.proof.errors):
            detail = f"No output of the artifact for {each.target} can be compared, so it is not used."
            raise Problem("unproven", f"{detail} {gap_in(each.report.proof, 'outputs')}", comparable=False)


def least_tolerance(result: Result) -> float:
    """Return the request's own tolerance, which the self-tests of its result allow at least."""
    return max(each.self_test.tolerance if each.self_test else 0 for each in result.artifacts().values())


def proof_warnings(result: Result, require: Verify | None) -> list[str]:
    """Warn of each model that failed and, unless the user has said what is required, of each that is not proven."""
    warnings = []
    for path, each in result.artifacts().items():
        if not require and (gap := gap_in(each.report.proof, "outputs")):
            accept = "" if each.report.proof.verified == "none" else ", and --require load accepts this"
            warnings.append(f"{path} for {each.target}: {gap} --require outputs insists on a full proof{accept}.")
    failed = result.failures().items()
    return [*warnings, *(f"{path} is carried over as it is. {each.detail} ({each.code})" for path, each in failed)]


def share_warnings(result: Result) -> list[str]:
    """Warn of each model that leaves most of its arithmetic on the CPU."""
    return [
        f"{path} for {each.target}: Most of the model runs on the CPU, with {percentage(share)} of its "
        "arithmetic compiled, so it may be no faster than the source. The report says why each node is there."
        for path, each in result.artifacts().items()
        if (share := each.report.compute_share) is not None and share < _LOW_SHARE
    ]
