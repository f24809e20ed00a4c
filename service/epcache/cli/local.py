"""Compile with no server, on the same cache."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path

from ep_context import Payload
from epcache.cli.terminal import Show, counted
from epcache.downloads import file_download
from epcache.intake.spool import Allowance, Spools, check_digest
from epcache.jobs.progress import Progress
from epcache.service import Service
from epcache.settings import Settings
from epcache.wire import Answer, File, Order, TargetList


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
        self._show = show

    def targets(self, toolchain: str) -> TargetList:
        return self._service.targets.describe(toolchain)

    def build(self, order: Order, files: Mapping[str, Path]) -> list[Answer]:
        service, store, asked_at = self._service, self._service.store, datetime.now(UTC)
        self._show("looking in the cache")
        if answers := service.pipeline.cached(order):
            return answers
        Allowance(service.settings, "The model").charge(sum(path.stat().st_size for path in files.values()))
        with store.scratch() as scratch, Spools.within(scratch) as spools:
            store.hold_for_now(service.namespace, scratch, files)
            # Copies, since a link would change along with the user's file.
            for digest, path in files.items():
                if store.blobs.size(service.namespace, digest) != (payload := Payload(path)).size:
                    copy = spools.copy(counted(payload.chunks(), self._show, "storing", payload.size))
                    check_digest(digest, copy.digest)
                    store.put(service.namespace, scratch, {digest: copy.path})
            return service.pipeline.run(order, _ShownProgress(self._show), asked_at)

    def download(self, answer: Answer, file: File) -> Iterator[bytes]:
        embed = file.url.startswith(f"{answer.manifest}/embedded/")
        download = file_download(self._service.manifest(answer.key), file.name, embed)
        with self._service.read(download, 0, download.size) as chunks:
            yield from chunks

    def close(self) -> None:
        self._service.close()
