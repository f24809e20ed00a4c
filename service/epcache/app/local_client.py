"""Compile with no server, on the same cache."""

import contextlib
import functools
import os
import posixpath
import pwd
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast
from urllib.parse import unquote

from ep_context import Payload
from epcache.app.bundles import Bundler
from epcache.app.fleet import FleetManager
from epcache.app.local_builds import LocalSubmitter
from epcache.app.service import Service
from epcache.config.settings import Settings
from epcache.domain.downloads import blob_download, form_download
from epcache.store.index.pages import PageQuery
from epcache.store.namespace.reader import read
from epcache.uploads.spool import Spools, UploadLimits, check_digest
from epcache_base.problems import Problem
from epcache_client.http.deltas.download import SeedGroups
from epcache_client.local.downloads import Download
from epcache_client.protocol.builds import BatchRequest, CompileResult, File, Result
from epcache_client.protocol.bundles import BundleRequest, BundleResult, BundleSummary
from epcache_client.protocol.fleet import AliasMove, Coverage, FleetStatus, ModelSettings
from epcache_client.protocol.input_data import check_source
from epcache_client.protocol.listings import ArtifactSummary, TargetList
from epcache_client.protocol.manifest import Actor, DisproofHistory, Manifest
from epcache_client.protocol.models import AliasTarget, BundlePublication, ModelVersion, Publication, ResolveRequest
from epcache_client.protocol.names import split_reference
from epcache_client.protocol.spec import validated
from epcache_client.terminal import Show, counted, silent


class _NotCachedError(Exception):
    pass


class LocalClient:
    """Its methods do what those of `epcache_client.Client` do."""

    def __init__(self, settings: Settings, show: Show) -> None:
        self._service = Service(settings)
        self._cache = self._service.cache(settings.namespace, Actor(kind="user", name=_user_name()))
        self._bundler = Bundler(self._cache)
        self._show = show
        self._submitter = LocalSubmitter(self._service, show)
        self._fleet = FleetManager(self._submitter, self._cache)

    def targets(self, toolchain: str) -> TargetList:
        return self._submitter.targets_of(self._cache).describe(toolchain)

    def build(self, batch: BatchRequest, files: Mapping[str, Path]) -> list[CompileResult]:
        with self._answering(batch, files) as on_miss:
            return cast(list[CompileResult], self._submitter.submit(self._cache, batch, {}, on_miss))

    def build_bundle(self, request: BundleRequest, files: Mapping[str, Path]) -> BundleResult:
        with self._answering(request, files) as on_miss:
            return cast(BundleResult, self._submitter.submit_bundle(self._cache, request, {}, on_miss))

    def resolve(self, request: ResolveRequest, files: Mapping[str, Path]) -> Result:
        with self._answering(request, files) as on_miss:
            return cast(Result, self._submitter.resolve(self._cache, request, on_miss))

    def request(self, request: ResolveRequest, files: Mapping[str, Path]) -> Result | None:
        """Return the result if it is cached, and never compile."""

        def refuse() -> None:
            raise _NotCachedError

        with contextlib.suppress(_NotCachedError), self._answering(request, files):
            return cast(Result, self._submitter.resolve(self._cache, request, refuse))
        return None

    def download(self, file: File, offset: int = 0) -> Iterator[bytes]:
        download = blob_download(file)
        if artifact := re.match("/v1/artifacts/([^/]+)/([^/]+)/", file.url):
            name = unquote(posixpath.basename(file.url))
            download = form_download(self._cache.servable(artifact[1]), artifact[2], name)
        elif bundle := re.match("/v1/bundles/([^/]+)/files/(.*)", file.url):
            download = self._bundler.download(bundle[1], unquote(bundle[2]))
        with read(self._cache, download, range(offset, download.size)) as chunks:
            yield from chunks

    def _transfer(self, write: Callable[[Download], None], _: SeedGroups) -> None:
        write(self.download)

    def bundle(self, key: str) -> BundleResult:
        return self._bundler.get(key)

    def bundles(self) -> Iterator[BundleSummary]:
        after = ""
        while page := self._bundler.page(PageQuery(1000, after)):
            yield from page
            after = page[-1].key

    def check_bundle(self, key: str) -> None:
        self._bundler.get(key, rehash=True)

    def pin_bundle(self, key: str, pinned: bool) -> None:
        self._cache.bundles.pin(key, pinned)

    def delete_bundle(self, key: str) -> None:
        self._cache.bundles.delete(key)

    def manifest(self, key: str) -> Manifest:
        return self._cache.describe(key)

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
        while page := self._cache.summaries(PageQuery(1000, after)):
            yield from page
            after = page[-1].key

    def pin(self, key: str, pinned: bool) -> None:
        self._cache.artifacts.pin(key, pinned)

    def delete(self, key: str) -> None:
        self._cache.bundles.delete_artifact(key)

    def publish(
        self, reference: str, publication: Publication | BundlePublication, files: Mapping[str, Path]
    ) -> ModelVersion:
        check_source(dict(publication), is_version=True)
        with self._holding(files), self._cache.sources_of(publication, {}):
            return self._fleet.publish(*split_reference(reference), publication)

    def point(self, alias: str, version: str, **terms: Any) -> ModelVersion:
        return self._fleet.point(*split_reference(alias), validated(AliasTarget, {"version": version, **terms}))

    def alias_history(self, alias: str) -> list[AliasMove]:
        return self._cache.releases.history(alias)

    def fleet(self, name: str | None) -> FleetStatus:
        return self._fleet.status(name)

    def build_for_fleet(self, reference: str) -> list[Coverage]:
        return self._fleet.build(reference)

    def configure_model(self, name: str, *, build_for_fleet: bool) -> ModelSettings:
        return self._fleet.configure(name, ModelSettings(build_for_fleet=build_for_fleet))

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
    def _answering(
        self, request: BatchRequest | BundleRequest | ResolveRequest, files: Mapping[str, Path]
    ) -> Iterator[Callable[[], None]]:
        """Yield the function that stores the files for a miss. A refusal says what is known against the models."""
        self._show("looking in the cache")
        with contextlib.ExitStack() as held:
            try:
                yield functools.cache(lambda: held.enter_context(self._holding(files)))
            except Problem as problem:
                self._cache.faults.add_to(problem, self._cache.digests_of(request))
                raise

    @contextlib.contextmanager
    def _holding(self, files: Mapping[str, Path]) -> Iterator[None]:
        cache = self._cache
        UploadLimits(cache.settings, "The model").charge(sum(path.stat().st_size for path in files.values()))
        with cache.store.scratch() as scratch, Spools.within(scratch) as spools:
            cache.store.hold(cache.namespace, scratch.name, set(files))
            # Copies, since a link would change along with the user's file.
            for digest in filter(functools.partial(cache.files.find_damage, rehash=True), files):
                payload = Payload(files[digest])
                copy = spools.copy(counted(payload.chunks(), self._show, "storing", payload.size))
                check_digest(digest, copy.digest)
                cache.files.put(scratch.name, {digest: copy.path})
            yield


class SidecarCache:
    """Opens the cache when a sidecar with no server first needs it, and lends it to one update at a time."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._compiling = threading.Lock()
        self._client: LocalClient | None = None

    @contextlib.contextmanager
    def connect(self, _retry: bool) -> Iterator[LocalClient]:
        with self._compiling:  # one at a time, beside an application that needs the memory
            self._client = self._client or LocalClient(self._settings, silent)
            yield self._client

    def close(self) -> None:
        if self._client and not self._compiling.locked():
            self._client.close()


def _user_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # as in a container
        return str(os.getuid())
