"""Answer a request from the cache, or have it built. A server and a command follow the same rules."""

import abc
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from epcache.app.bundles import Bundler
from epcache.app.service import Service
from epcache.domain import keys
from epcache.domain.buckets import require_single_graphs
from epcache.domain.bundle_results import failures_in, require_usable
from epcache.domain.candidates import candidates_for
from epcache.domain.chat import require_decoder
from epcache.domain.results import Hit, Miss, Outcomes, all_or_raise, for_machine
from epcache.domain.targets import Targets
from epcache.store.index.usage import Amounts, amounts_of
from epcache.store.namespace.cache import Cache
from epcache_base.problems import Problem
from epcache_client.protocol.builds import AcceptedJob, BatchRequest, Build, CompileResult, Result
from epcache_client.protocol.bundles import BundleRequest, BundleResult, PendingBundle
from epcache_client.protocol.models import ResolveRequest


class Submitter(abc.ABC):
    """A subclass builds what is missing, by a job or at once. `on_miss` is called first, and may raise to forbid it."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def targets_of(self, cache: Cache) -> Targets:
        """Return the targets that one request in this namespace can name."""
        return cache.targets(self._service.local_catalog, cache.settings.aliases)

    def count(self, cache: Cache, outcome: Sequence[Result] | Result | AcceptedJob) -> None:
        """Count the builds of a request that was answered, unless it started a job, which counts its own."""
        usage = self._service.usage
        if not isinstance(outcome, AcceptedJob):
            usage.add(cache.namespace, amounts_of_hit([outcome] if isinstance(outcome, Result) else outcome))
        elif outcome.cache == "joined":
            hits = cache.jobs.hits_so_far(outcome.id)
            usage.add(cache.namespace, {**amounts_of(hits), "joined": len(outcome.order.builds) - len(hits)})

    def submit(
        self,
        cache: Cache,
        request: BatchRequest,
        received: Mapping[str, Path],
        on_miss: Callable[[], None] = lambda: None,
        title: str | None = None,
    ) -> list[CompileResult] | AcceptedJob:
        """Return the results, or the job that builds them. `received` are files that came along, by digest."""
        require_single_graphs(request.builds)
        for build in request.builds:
            require_decoder(build)
        found = cache.look_up(request, self.targets_of(cache))
        if isinstance(found, Hit):
            return found.results
        on_miss()
        return self._build_all(cache, found, received, title)

    def submit_bundle(
        self,
        cache: Cache,
        request: BundleRequest,
        received: Mapping[str, Path],
        on_miss: Callable[[], None] = lambda: None,
        title: str | None = None,
        *,
        remember_rejection: bool = False,
    ) -> BundleResult | PendingBundle:
        """Return a folder's bundle, or the job that compiles those of its models that are not cached.

        A bundle makes its files readable, so `on_miss` is also called for a new one whose models are cached.
        """
        bundler, targets = Bundler(cache), self.targets_of(cache)
        if cached := bundler.look_up(request, targets):
            return cached
        on_miss()
        with bundler.planning(request, received, targets) as plan:
            found = cache.look_up(plan.batch, targets)
            if isinstance(found, Hit):
                return bundler.assemble(plan, dict(enumerate(found.results)), title)
            if remember_rejection and (rejection := self._recent_rejection(cache, found)):
                require_usable(failures_in(rejection, plan.layout), plan.layout)
            built = self._build(cache, found, {}, title)
            if isinstance(built, AcceptedJob):
                return bundler.wait_for(plan, built, title)
            return bundler.assemble(plan, built, title)

    def resolve(
        self, cache: Cache, request: ResolveRequest, on_miss: Callable[[], None], title: str | None = None
    ) -> Result | AcceptedJob:
        """Return the best artifact or bundle that a machine can load, or the job that builds it.

        For a while after a build has rejected the model, the same request goes on to the next best target.
        `title` is for a model that has no name.
        """
        targets = self.targets_of(cache)
        candidates = candidates_for(request, cache.models.for_building(request.model), targets)
        version = candidates.version

        def note(key: str, *, holds_source: bool = False) -> None:
            if version and cache.records_use:
                cache.releases.note_result(version, key, holds_source=holds_source)

        def attempt(build: Build | BundleRequest) -> Result | AcceptedJob:
            if isinstance(build, BundleRequest):
                bundle = self.submit_bundle(cache, build, {}, on_miss, version or title, remember_rejection=True)
                note(bundle.key, holds_source=bool(build.buckets))
                return bundle
            found = cache.look_up(BatchRequest(builds=[build]), targets)
            if isinstance(found, Hit):
                if version:
                    cache.artifacts.link_hit(keys.source_digest(build.model, build.files), found.results[0].key)
                note(found.results[0].key)
                return found.results[0]
            if rejection := self._recent_rejection(cache, found):
                raise rejection
            on_miss()
            built = self._build_all(cache, found, {}, version or title)
            note(keys.request_keys(found.plans)[0])
            return built if isinstance(built, AcceptedJob) else built[0]

        best = candidates.first(attempt)
        if isinstance(best, AcceptedJob):
            return best.model_copy(update={"version": version})
        return for_machine(best, request.machine).for_version(version)

    def _build_all(
        self, cache: Cache, miss: Miss, received: Mapping[str, Path], title: str | None
    ) -> list[CompileResult] | AcceptedJob:
        built = self._build(cache, miss, received, title)
        return built if isinstance(built, AcceptedJob) else all_or_raise([plan.build for plan in miss.plans], built)

    @abc.abstractmethod
    def _build(
        self, cache: Cache, miss: Miss, received: Mapping[str, Path], title: str | None
    ) -> Outcomes | AcceptedJob:
        """Build what is missing and return every outcome, or else return the job that does."""

    @abc.abstractmethod
    def _recent_rejection(self, cache: Cache, miss: Miss) -> Problem | None:
        """Return the problem of the same builds, if they were rejected a short while ago."""


def amounts_of_hit(hit: Sequence[Result]) -> Amounts:
    """Return what an answer from the cache adds to the figures."""
    return amounts_of([artifact for each in hit for artifact in each.artifacts().values()])
