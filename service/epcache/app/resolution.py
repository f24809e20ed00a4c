"""From a machine's wish to the best artifact that it can load, or the job that builds one."""

from collections.abc import Callable

from epcache.app.submission import Submitter, identity_of
from epcache.domain.candidates import REMEMBER_REJECTION_SECONDS, Candidates, candidates_for
from epcache.domain.targets import Targets
from epcache.store.cache import Cache
from epcache_client.model_wire import PendingResolve, Resolved, ResolveRequest
from epcache_client.names import is_digest
from epcache_client.wire import BatchRequest, Build


def find_candidates(request: ResolveRequest, cache: Cache, targets: Targets) -> Candidates:
    """Return the builds that could answer `request`. Raises `not_found` for an unknown name."""
    return candidates_for(request, None if is_digest(request.model) else cache.models.get(request.model), targets)


def resolve(
    wish: ResolveRequest, cache: Cache, submitter: Submitter, on_miss: Callable[[], None]
) -> Resolved | PendingResolve:
    """After a job has failed, the same wish goes on to the next best target."""
    candidates = find_candidates(wish, cache, submitter.targets)

    def attempt(build: Build) -> Resolved | PendingResolve:
        found = cache.look_up(BatchRequest(builds=[build]), submitter.targets)
        if not isinstance(found, BatchRequest):
            return Resolved(**dict(found[0]), version=candidates.version)
        failure = cache.jobs.last_failure(identity_of(found), REMEMBER_REJECTION_SECONDS)
        if failure and failure.is_rejection:
            raise failure
        on_miss()
        return PendingResolve(**dict(submitter.start(cache, found, {}, candidates.version)), version=candidates.version)

    return candidates.first(attempt)
