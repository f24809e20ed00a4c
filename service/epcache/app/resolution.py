"""From a machine's wish to the best artifact that it can load, or the job that builds one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from epcache.app.submission import Submitter, identity_of
from epcache.domain.errors import Problem
from epcache.domain.fitting import Fit, find_fits
from epcache.domain.targets import Targets
from epcache.store.cache import Cache
from epcache_client.api import checked
from epcache_client.model_wire import Defaults, PendingResolve, Resolved, ResolveRequest
from epcache_client.names import is_digest
from epcache_client.wire import DEFAULT_TOOLCHAIN, BatchRequest, Build, Source

REMEMBER_FAILURE_SECONDS = 600
_Result = TypeVar("_Result")


@dataclass
class Candidates:
    version: str | None
    builds: list[Build]
    """Best first."""
    reasons: list[str]
    """Why there are no others."""

    @classmethod
    def of(cls, wish: ResolveRequest, cache: Cache, targets: Targets) -> "Candidates":
        if is_digest(wish.model):
            version, source, defaults = None, Source(model=wish.model, files=wish.files), Defaults()
        elif wish.files:
            raise Problem("invalid_request", "A named model has its own weight files. Leave `files` out.")
        else:
            named = cache.models.get(wish.model)
            version, source, defaults = f"{named.name}:{named.version}", named.source, named.defaults
        fields = source.model_dump() | defaults.model_dump()
        fields |= wish.model_dump(
            include={"precision", "options", "verify", "require", "tolerance", "name", "embed"}, exclude_none=True
        )
        # A node that the version keeps on the CPU is wrong on the device, whoever asks.
        fields["cpu"] = [*defaults.cpu, *wish.cpu]
        # What the machine says of the proof overrides a default that contradicts it.
        if wish.require == "outputs":
            fields["verify"] = "outputs"
        elif wish.verify == "load" and fields.get("require"):
            fields["require"] = "load"
        if (wish.dims or wish.shapes) and (wish.dims, wish.shapes) != (defaults.dims, defaults.shapes):
            fields |= {"dims": wish.dims, "shapes": wish.shapes, "samples": {}}  # those have the version's shapes
        chosen = Fit(wish.toolchain or DEFAULT_TOOLCHAIN, wish.target or "")
        fits, reasons = find_fits(targets, wish.machine, wish.target) if wish.machine else ([chosen], [])
        reasons += [f"The provider's own check refuses {each}." for each in wish.refused]
        builds = [checked(Build, fields | fit._asdict()) for fit in fits if fit.target not in wish.refused]
        return cls(version, builds, reasons)

    def first(self, attempt: Callable[[Build], _Result]) -> _Result:
        """What `attempt` gives for the best build that it does not refuse."""
        problems = {}
        for build in self.builds:
            try:
                return attempt(build)
            except Problem as problem:
                if problem.status != 422 and problem.code not in ("forbidden", "no_worker"):
                    raise
                problems[build.target] = problem
        # These may pass, which "nothing fits" would hide.
        if passing := [each for each in problems.values() if each.status != 422]:
            raise passing[0]
        # Something fits, so "nothing fits" would be untrue, and would let a holder fall back on less still.
        if unproven := [each for each in problems.values() if each.code == "unproven"]:
            raise unproven[0]
        if len(problems) == 1:
            raise next(iter(problems.values()))
        reasons = [*(f"{target}: {problem.detail}" for target, problem in problems.items()), *self.reasons]
        raise Problem("no_fit", f"Nothing can be built for the machine. {' '.join(reasons)}", reasons=reasons)


def resolve(
    wish: ResolveRequest, cache: Cache, submitter: Submitter, on_miss: Callable[[], None]
) -> Resolved | PendingResolve:
    """After a job has failed, the same wish goes on to the next best target."""
    candidates = Candidates.of(wish, cache, submitter.targets)

    def attempt(build: Build) -> Resolved | PendingResolve:
        found = cache.look_up(BatchRequest(builds=[build]), submitter.targets)
        if not isinstance(found, BatchRequest):
            return Resolved(**dict(found[0]), version=candidates.version)
        failure = cache.jobs.last_failure(identity_of(found), REMEMBER_FAILURE_SECONDS)
        if failure and failure.status == 422:
            raise failure
        on_miss()
        return PendingResolve(**dict(submitter.start(cache, found, {}, candidates.version)), version=candidates.version)

    return candidates.first(attempt)
