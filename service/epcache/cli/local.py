"""Compile with no server, on the same cache."""

import functools
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path

from ep_context import Payload
from epcache.cli.terminal import Show, counted
from epcache.downloads import file_download
from epcache.intake.spool import Allowance, Spools, check_digest
from epcache.jobs.pipeline import Pipeline, all_or_raise
from epcache.jobs.progress import Progress
from epcache.reading import read
from epcache.service import Service
from epcache.settings import Settings
from epcache.store.job_records import Outcomes
from epcache.targets import Targets
from epcache_client.wire import Answer, ArtifactSummary, File, Order, TargetList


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

    def targets(self, toolchain: str) -> TargetList:
        return self._targets.describe(toolchain)

    def build(self, order: Order, files: Mapping[str, Path]) -> list[Answer]:
        cache, store = self._cache, self._cache.store
        asked_at = datetime.fromtimestamp(store.database.now(), UTC)
        self._show("looking in the cache")
        found = cache.look_up(order, self._targets)
        if not isinstance(found, Order):
            return found
        Allowance(cache.settings, "The model").charge(sum(path.stat().st_size for path in files.values()))
        with store.scratch() as scratch, Spools.within(scratch) as spools:
            store.hold(cache.namespace, scratch.name, list(files))
            # Copies, since a link would change along with the user's file.
            for digest in filter(functools.partial(cache.contents.fault, rehash=True), files):
                payload = Payload(files[digest])
                copy = spools.copy(counted(payload.chunks(), self._show, "storing", payload.size))
                check_digest(digest, copy.digest)
                cache.contents.put(scratch.name, {digest: copy.path})
            outcomes: Outcomes = {}
            Pipeline(cache, self._service.local_catalog, _ShownProgress(self._show), asked_at).run(found, outcomes)
            return all_or_raise(found, outcomes)

    def download(self, answer: Answer, file: File) -> Iterator[bytes]:
        embed = file.url.startswith(f"{answer.manifest}/embedded/")
        download = file_download(self._cache.manifest(answer.key), file.name, embed)
        with read(self._cache, download, range(download.size)) as chunks:
            yield from chunks

    def check(self, answer: Answer) -> None:
        self._cache.manifest(answer.key, rehash=True)

    def artifacts(self) -> Iterator[ArtifactSummary]:
        after = ""
        while page := self._cache.artifacts.page(1000, after):
            yield from page
            after = page[-1].key

    def pin(self, key: str, pinned: bool) -> None:
        self._cache.artifacts.pin(key, pinned)

    def delete(self, key: str) -> None:
        self._cache.artifacts.delete(key)

    def close(self) -> None:
        self._service.close()
