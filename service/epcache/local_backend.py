"""Compile with no server, on the same cache."""

import contextlib
import functools
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path

from ep_context import Payload
from epcache.downloads import blob_download, file_download
from epcache.intake.spool import Allowance, Spools, check_digest
from epcache.jobs.pipeline import Pipeline, all_or_raise
from epcache.jobs.progress import Progress
from epcache.problems import Problem
from epcache.reading import read
from epcache.resolution import REMEMBER_FAILURE_SECONDS, Candidates
from epcache.service import Service
from epcache.settings import Settings
from epcache.store.job_records import Outcomes
from epcache.targets import Targets
from epcache_client.model_wire import ModelVersion, Publication, Resolved, Wish
from epcache_client.names import split_reference
from epcache_client.terminal import Show, counted
from epcache_client.wire import Answer, ArtifactSummary, Build, File, Order, Source, TargetList


class _ShownProgress(Progress):
    def __init__(self, show: Show) -> None:
        super().__init__()
        self._show = show

    def enter(self, phase: str) -> None:
        super().enter(phase)
        self._show(phase)


class Local:
    def __init__(self, settings: Settings, show: Show) -> None:
        self._service = Service(settings)
        self._cache = self._service.cache(settings.namespace)
        self._targets = Targets(self._service.local_catalog, settings.aliases)
        self._show = show
        self._failures: dict[str, tuple[Problem, float]] = {}

    def targets(self, toolchain: str) -> TargetList:
        return self._targets.describe(toolchain)

    def build(self, order: Order, files: Mapping[str, Path]) -> list[Answer]:
        cache, store = self._cache, self._cache.store
        asked_at = datetime.fromtimestamp(store.database.now(), UTC)
        self._show("looking in the cache")
        found = cache.look_up(order, self._targets)
        if not isinstance(found, Order):
            return found
        with self._holding(found, files):
            outcomes: Outcomes = {}
            Pipeline(cache, self._service.local_catalog, _ShownProgress(self._show), asked_at).run(found, outcomes)
            return all_or_raise(found, outcomes)

    def resolve(self, wish: Wish, files: Mapping[str, Path]) -> Resolved:
        def attempt(build: Build) -> Answer:
            # A sidecar asks again and again.
            failure, until = self._failures.get(asked := build.model_dump_json(), (None, 0))
            if failure and until > time.monotonic():
                raise failure
            try:
                return self.build(Order(builds=[build]), files)[0]
            except Problem as problem:
                if problem.status == 422:
                    self._failures[asked] = (problem, time.monotonic() + REMEMBER_FAILURE_SECONDS)
                raise

        candidates = Candidates.of(wish, self._cache, self._targets)
        return Resolved(**dict(candidates.first(attempt)), version=candidates.version)

    def request(self, wish: Wish, files: Mapping[str, Path]) -> Resolved | None:
        candidates = Candidates.of(wish, self._cache, self._targets)
        found = candidates.first(lambda build: self._cache.look_up(Order(builds=[build]), self._targets))
        return None if isinstance(found, Order) else Resolved(**dict(found[0]), version=candidates.version)

    def download(self, file: File, offset: int = 0) -> Iterator[bytes]:
        download = blob_download(file)
        if artifact := re.match("/v1/artifacts/([^/]+)/([^/]+)/", file.url):
            download = file_download(self._cache.servable(artifact[1]), file.name, embed=artifact[2] == "embedded")
        with read(self._cache, download, range(offset, download.size)) as chunks:
            yield from chunks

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

    @contextlib.contextmanager
    def _holding(self, wanted: Order | Source, files: Mapping[str, Path]) -> Iterator[None]:
        cache = self._cache
        Allowance(cache.settings, "The model").charge(sum(path.stat().st_size for path in files.values()))
        with cache.store.scratch() as scratch, Spools.within(scratch) as spools:
            cache.store.hold(cache.namespace, scratch.name, wanted.digests())
            # Copies, since a link would change along with the user's file.
            for digest in filter(functools.partial(cache.contents.fault, rehash=True), files):
                payload = Payload(files[digest])
                copy = spools.copy(counted(payload.chunks(), self._show, "storing", payload.size))
                check_digest(digest, copy.digest)
                cache.contents.put(scratch.name, {digest: copy.path})
            yield
