"""What both commands refuse, and warn of, when they save a bundle."""

from pathlib import Path

from epcache_client.bundle_wire import BundleResult
from epcache_client.problems import Problem
from epcache_client.proof_gaps import share_warning, warning_for
from epcache_client.spec import Verify
from epcache_client.terminal import say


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
