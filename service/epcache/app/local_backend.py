"""Compile with no server, on the same cache."""

import contextlib
import functools
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path

from typing_extensions import override

from ep_context import Payload
from epcache.app.service import Service
from epcache.config.settings import Settings
from epcache.domain.candidates import REMEMBER_REJECTION_SECONDS, Candidates, candidates_for
from epcache.domain.downloads import blob_download, file_download
from epcache.domain.errors import Problem
from epcache.domain.results import Hit, all_or_raise
from epcache.domain.targets import Targets
from epcache.store.reading import read
from epcache.uploads.spool import Spools, UploadLimits, check_digest
from epcache.worker.pipeline import Pipeline
from epcache.worker.progress import Progress
from epcache_client.manifest import Manifest
from epcache_client.model_wire import ModelVersion, Publication, Resolved, ResolveRequest
from epcache_client.names import split_reference
from epcache_client.terminal import Show, counted
from epcache_client.wire import ArtifactSummary, BatchRequest, Build, CompileResult, File, Source, TargetList


class _ShownProgress(Progress):
    def __init__(self, show: Show) -> None:
        super().__init__()
        self._show = show

    @override
    def enter(self, phase: str) -> None:
        super().enter(phase)
        self._show(phase)


class LocalBackend:
    """Its methods do what those of `epcache_client.Client` do."""

    def __init__(self, settings: Settings, show: Show) -> None:
        self._service = Service(settings)
        self._cache = self._service.cache(settings.namespace)
        self._targets = Targets(self._service.local_catalog, settings.aliases)
        self._show = show
        self._failures: dict[str, tuple[Problem, float]] = {}

    def targets(self, toolchain: str) -> TargetList:
        return self._targets.describe(toolchain)

    def build(self, batch: BatchRequest, files: Mapping[str, Path]) -> list[CompileResult]:
        cache, store = self._cache, self._cache.store
        asked_at = datetime.fromtimestamp(store.database.now(), UTC)
        self._show("looking in the cache")
        found = cache.look_up(batch, self._targets)
        if isinstance(found, Hit):
            return found.results
        plans = {position: plan for group in found.groups for position, plan in group.items()}
        with self._holding(batch, files):
            pipeline = Pipeline(cache, _ShownProgress(self._show), asked_at)
            outcomes = pipeline.run(plans, batch.share_weights, [each.key for each in found.cached.values()])
        return all_or_raise([plan.build for plan in found.plans], {**found.cached, **outcomes})

    def resolve(self, wanted: ResolveRequest, files: Mapping[str, Path]) -> Resolved:
        def attempt(build: Build) -> CompileResult:
            # A sidecar asks again and again.
            failure, until = self._failures.get(asked := build.model_dump_json(), (None, 0))
            if failure and until > time.monotonic():
                raise failure
            try:
                return self.build(BatchRequest(builds=[build]), files)[0]
            except Problem as problem:
                if problem.is_rejection:
                    self._failures[asked] = (problem, time.monotonic() + REMEMBER_REJECTION_SECONDS)
                raise

        candidates = self._candidates(wanted)
        return Resolved(**dict(candidates.first(attempt)), version=candidates.version)

    def request(self, wanted: ResolveRequest, files: Mapping[str, Path]) -> Resolved | None:
        """Return the result if it is cached, and never compile."""
        candidates = self._candidates(wanted)
        found = candidates.first(lambda build: self._cache.look_up(BatchRequest(builds=[build]), self._targets))
        return Resolved(**dict(found.results[0]), version=candidates.version) if isinstance(found, Hit) else None

    def download(self, file: File, offset: int = 0) -> Iterator[bytes]:
        download = blob_download(file)
        if artifact := re.match("/v1/artifacts/([^/]+)/([^/]+)/", file.url):
            download = file_download(self._cache.servable(artifact[1]), file.name, embed=artifact[2] == "embedded")
        with read(self._cache, download, range(offset, download.size)) as chunks:
            yield from chunks

    def manifest(self, key: str) -> Manifest:
        return self._cache.manifest(key)

    def check(self, key: str) -> None:
        self._cache.servable(key, rehash=True)

    def check_copy(self, key: str, digests: Iterable[str]) -> None:
        self._cache.check_copy(key, list(digests))

    def artifacts(self) -> Iterator[ArtifactSummary]:
        after = ""
        while page := self._cache.summaries(1000, after):
            yield from page
            after = page[-1].key

    def pin(self, key: str, pinned: bool) -> None:
        self._cache.artifacts.pin(key, pinned)

    def delete(self, key: str) -> None:
        self._cache.artifacts.delete(key)

    def publish(self, reference: str, publication: Publication, files: Mapping[str, Path]) -> ModelVersion:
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

    def _candidates(self, request: ResolveRequest) -> Candidates:
        return candidates_for(request, self._cache.models.for_building(request.model), self._targets)

    @contextlib.contextmanager
    def _holding(self, wanted: BatchRequest | Source, files: Mapping[str, Path]) -> Iterator[None]:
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
