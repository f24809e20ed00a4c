"""How a result falls short, in its proof or in what is compiled, and what to do about it."""

from collections.abc import Iterable
from pathlib import Path

from epcache_base.problems import Problem
from epcache_client.protocol.builds import CompileResult, Proof
from epcache_client.protocol.bundles import BundleResult
from epcache_client.protocol.spec import Verify
from epcache_client.terminal import percentage, say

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


def require_comparable(results: Iterable[CompileResult]) -> None:
    """Raise `unproven` for an accelerator's result that nobody can check. For a name, the server does that."""
    for each in results:
        if each.device != "cpu" and not (each.self_test or each.report.proof.errors):
            detail = f"No output of the artifact for {each.target} can be compared, so it is not used."
            raise Problem("unproven", f"{detail} {gap_in(each.report.proof, 'outputs')}", comparable=False)


def least_tolerance(results: Iterable[CompileResult]) -> float:
    """Return the request's own tolerance, which the self-tests of its results allow at least."""
    return max(each.self_test.tolerance if each.self_test else 0 for each in results)


def warning_for(answer: CompileResult, require: Verify | None) -> str | None:
    """Return the warning for a result whose outputs are not proven, unless the user has said what is required."""
    gap = gap_in(answer.report.proof, "outputs")
    if require or not gap:
        return None
    accept = "" if answer.report.proof.verified == "none" else ", and --require load accepts this"
    return f"{answer.model} for {answer.target}: {gap} --require outputs insists on a full proof{accept}."


def share_warning(answer: CompileResult) -> str | None:
    """Return the warning for a result that leaves most of the arithmetic on the CPU."""
    share = answer.report.compute_share
    if share is None or share >= _LOW_SHARE:
        return None
    return (
        f"{answer.model} for {answer.target}: Most of the model runs on the CPU, with {percentage(share)} of its "
        "arithmetic compiled, so it may be no faster than the source. The report says why each node is there."
    )


def warn_of_gap(answer: CompileResult, require: Verify | None) -> None:
    """Print the warnings of `share_warning` and `warning_for`, if there are any."""
    for warning in filter(None, (share_warning(answer), warning_for(answer, require))):
        say(f"epcache: warning: {warning}", error=True)


def refuse_own_source(source: Path, output: Path) -> None:
    """Raise `invalid_request` if a folder's bundle would be saved over it."""
    if source.resolve() == output.resolve():
        raise Problem("invalid_request", f"The result would replace its own source, {source}. Choose another -o.")


def bundle_warnings(bundle: BundleResult, require: Verify | None) -> list[str]:
    """Return a warning for each model that failed, or whose outputs are not proven."""
    gaps = [warning_for(each.model_copy(update={"model": path}), require) for path, each in bundle.models.items()]
    failures = [f"{path} is carried over as it is. {each.detail} ({each.code})" for path, each in bundle.failed.items()]
    return [*filter(None, gaps), *failures]


def warn_of_bundle(bundle: BundleResult, require: Verify | None) -> None:
    """Print a warning for each model that runs mostly on the CPU, and those of `bundle_warnings`."""
    shares = (share_warning(each.model_copy(update={"model": path})) for path, each in bundle.models.items())
    for warning in (*filter(None, shares), *bundle_warnings(bundle, require)):
        say(f"epcache: warning: {warning}", error=True)
