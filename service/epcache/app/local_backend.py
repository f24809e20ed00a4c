"""Compile with no server, on the same cache."""

import contextlib
import functools
import os
import posixpath
import pwd
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar, cast
from urllib.parse import unquote

from ep_context import Payload
from epcache.app.bundles import Bundler
from epcache.app.local_builds import run_builds
from epcache.app.service import Service
from epcache.config.settings import Settings
from epcache.domain.candidates import REMEMBER_REJECTION_SECONDS, Candidates, candidates_for
from epcache.domain.downloads import blob_download, file_download
from epcache.domain.errors import as_problem
from epcache.domain.results import Hit, all_or_raise
from epcache.domain.targets import Targets
from epcache.store.namespace.artifact_list import ArtifactQuery
from epcache.store.namespace.reader import read
from epcache.uploads.spool import Spools, UploadLimits, check_digest
from epcache_base.problems import Problem
from epcache_client.protocol.builds import ArtifactSummary, BatchRequest, Build, CompileResult, File, Source, TargetList
from epcache_client.protocol.bundles import BundleRequest, BundleResult, BundleSummary, FolderSource
from epcache_client.protocol.manifest import Actor, DisproofHistory, Manifest
from epcache_client.protocol.models import BundlePublication, ModelVersion, Publication, Resolved, ResolveRequest
from epcache_client.protocol.names import split_reference
from epcache_client.terminal import Show, counted

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _with_faults(method: _Method) -> _Method:
    """Have the refusals of a method, whose first argument is a request, say what is known against its models."""

    @functools.wraps(method)
    def adding_faults(self: "LocalBackend", request: Any, *more: Any, **named: Any) -> Any:
        try:
            return method(self, request, *more, **named)
        except Problem as error:
            problem = as_problem(error)
            self._cache.faults.add_to(problem, self._cache.digests_of(request))
            raise problem from None

    return cast(_Method, adding_faults)


class LocalBackend:
    """Its methods do what those of `epcache_client.Client` do."""

    def __init__(self, settings: Settings, show: Show) -> None:
        self._service = Service(settings)
        self._cache = self._service.cache(settings.namespace, Actor(kind="user", name=_user_name()))
        self._bundler = Bundler(self._cache)
        self._show = show
        self._failures: dict[str, tuple[Problem, float]] = {}

    @property
    def _targets(self) -> Targets:
        return self._cache.targets(self._service.local_catalog, self._cache.settings.aliases)

    def targets(self, toolchain: str) -> TargetList:
        return self._targets.describe(toolchain)

    @_with_faults
    def build(self, batch: BatchRequest, files: Mapping[str, Path]) -> list[CompileResult]:
        asked_at = self._begin()
        found = self._cache.look_up(batch, self._targets)
        if isinstance(found, Hit):
            return found.results
        with self._holding(batch, files):
            outcomes = run_builds(self._cache, found, asked_at, self._show)
        return all_or_raise([plan.build for plan in found.plans], outcomes)

    @_with_faults
    def build_bundle(self, request: BundleRequest, files: Mapping[str, Path], title: str | None = None) -> BundleResult:
        asked_at = self._begin()
        if cached := self._bundler.look_up(request, self._targets):
            return cached
        with self._holding(request, files), self._bundler.planning(request, {}, self._targets) as plan:
            found = self._cache.look_up(plan.batch, self._targets)
            if isinstance(found, Hit):
                return self._bundler.assemble(plan, dict(enumerate(found.results)), title)
            return self._bundler.assemble(plan, run_builds(self._cache, found, asked_at, self._show), title)

    @_with_faults
    def resolve(self, wanted: ResolveRequest, files: Mapping[str, Path]) -> Resolved | BundleResult:
        candidates = self._candidates(wanted)

        def attempt(build: Build | BundleRequest) -> CompileResult | BundleResult:
            # A sidecar asks again and again.
            failure, until = self._failures.get(asked := build.model_dump_json(), (None, 0))
            if failure and until > time.monotonic():
                raise failure
            try:
                if isinstance(build, BundleRequest):
                    return self.build_bundle(build, files, candidates.version)
                return self.build(BatchRequest(builds=[build]), files)[0]
            except Problem as problem:
                if problem.is_rejection:
                    self._failures[asked] = (problem, time.monotonic() + REMEMBER_REJECTION_SECONDS)
                raise

        return _of_version(candidates.first(attempt), candidates.version)

    @_with_faults
    def request(self, wanted: ResolveRequest, files: Mapping[str, Path]) -> Resolved | BundleResult | None:
        """Return the result if it is cached, and never compile."""

        def look_up(build: Build | BundleRequest) -> CompileResult | BundleResult | None:
            if isinstance(build, BundleRequest):
                return self._bundler.look_up(build, self._targets)
            found = self._cache.look_up(BatchRequest(builds=[build]), self._targets)
            return found.results[0] if isinstance(found, Hit) else None

        candidates = self._candidates(wanted)
        found = candidates.first(look_up)
        return _of_version(found, candidates.version) if found else None

    def download(self, file: File, offset: int = 0) -> Iterator[bytes]:
        download = blob_download(file)
        if artifact := re.match("/v1/artifacts/([^/]+)/([^/]+)/", file.url):
            name = unquote(posixpath.basename(file.url))
            download = file_download(self._cache.servable(artifact[1]), name, embed=artifact[2] == "embedded")
        elif bundle := re.match("/v1/bundles/([^/]+)/", file.url):
            download = self._bundler.download(bundle[1], file.name)
        with read(self._cache, download, range(offset, download.size)) as chunks:
            yield from chunks

    def bundle(self, key: str) -> BundleResult:
        return self._bundler.get(key)

    def bundles(self) -> Iterator[BundleSummary]:
        after = ""
        while page := self._bundler.page(1000, after):
            yield from page
            after = page[-1].key

    def check_bundle(self, key: str) -> None:
        self._bundler.get(key, rehash=True)

    def pin_bundle(self, key: str, pinned: bool) -> None:
        self._cache.bundles.pin(key, pinned)

    def delete_bundle(self, key: str) -> None:
        self._cache.bundles.delete(key)

    def manifest(self, key: str) -> Manifest:
        return self._cache.manifest(key, is_use=False)

    def check(self, key: str) -> None:
        self._cache.servable(key, rehash=True)

    def check_copy(self, key: str, digests: Iterable[str]) -> None:
        self._cache.check_copy(key, list(digests))

    def disproofs(self, key: str) -> DisproofHistory:
        return self._cache.disproofs.history(key)

    def reinstate(self, key: str, *, every: bool = False) -> DisproofHistory:
        return self._cache.disproofs.reinstate(key, self._cache.actor, every=every)

    def artifacts(self) -> Iterator[ArtifactSummary]:
        after = ""
        while page := self._cache.summaries(ArtifactQuery(1000, after)):
            yield from page
            after = page[-1].key

    def pin(self, key: str, pinned: bool) -> None:
        self._cache.artifacts.pin(key, pinned)

    def delete(self, key: str) -> None:
        self._cache.bundles.delete_artifact(key)

    def publish(
        self, reference: str, publication: Publication | BundlePublication, files: Mapping[str, Path]
    ) -> ModelVersion:
        with self._holding(publication, files):
            return self._cache.models.publish(*split_reference(reference), publication)

    def point(self, alias: str, version: str) -> ModelVersion:
        return self._cache.models.point(*split_reference(alias), version)

    def model(self, reference: str) -> ModelVersion:
        return self._cache.models.get(reference)

    def models(self, name: str | None) -> Iterator[ModelVersion]:
        after = None
        while page := self._cache.models.page(1000, after, name):
            yield from page
            after = f"{page[-1].name}:{page[-1].version}"

    def delete_model(self, reference: str) -> None:
        self._cache.models.delete(reference)

    def close(self) -> None:
        self._service.close()

    def _begin(self) -> datetime:
        """Return the time at which a request is made."""
        self._show("looking in the cache")
        return datetime.fromtimestamp(self._cache.store.database.now(), UTC)

    def _candidates(self, request: ResolveRequest) -> Candidates:
        return candidates_for(request, self._cache.models.for_building(request.model), self._targets)

    @contextlib.contextmanager
    def _holding(self, wanted: BatchRequest | Source | FolderSource, files: Mapping[str, Path]) -> Iterator[None]:
        cache = self._cache
        UploadLimits(cache.settings, "The model").charge(sum(path.stat().st_size for path in files.values()))
        with cache.store.scratch() as scratch, Spools.within(scratch) as spools:
            cache.store.hold(cache.namespace, scratch.name, wanted.digests())
            # Copies, since a link would change along with the user's file.
            for digest in filter(functools.partial(cache.files.find_damage, rehash=True), files):
                payload = Payload(files[digest])
                copy = spools.copy(counted(payload.chunks(), self._show, "storing", payload.size))
                check_digest(digest, copy.digest)
                cache.files.put(scratch.name, {digest: copy.path})
            yield


def _user_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # as in a container
        return str(os.getuid())


def _of_version(result: CompileResult | BundleResult, version: str | None) -> Resolved | BundleResult:
    if isinstance(result, BundleResult):
        return result.model_copy(update={"version": version})
    return Resolved(**dict(result), version=version)
