"""What the server and the command both do with a data folder."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from epcache.downloads import Download
from epcache.jobs.pipeline import Pipeline
from epcache.manifest import Manifest
from epcache.problems import Problem
from epcache.settings import Settings
from epcache.store.artifacts import Artifacts, DamagedError
from epcache.store.job_records import JobRecords
from epcache.store.store import DEFAULT_NAMESPACE, Store
from epcache.targets import Targets
from epcache.wire import Order


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.namespace = DEFAULT_NAMESPACE
        self.store = Store(settings.data_dir)
        self.targets = Targets(settings, self.store)
        self.pipeline = Pipeline(settings, self.store, self.targets, self.namespace)
        self.jobs = JobRecords(self.store, self.namespace)
        self.store.sweep()

    @contextlib.contextmanager
    def sources_of(self, order: Order, received: Mapping[str, Path]) -> Iterator[None]:
        """Hold the order's files for the block: those `received`, by digest, and the rest from the store."""
        digests = order.digests()
        with self.store.scratch() as scratch:
            self.store.hold_for_now(self.namespace, scratch, digests)
            self.store.put(self.namespace, scratch, {digest: received[digest] for digest in digests & received.keys()})
            if missing := sorted(each for each in digests if self.store.blobs.size(self.namespace, each) is None):
                raise Problem(
                    "missing_uploads",
                    f"{len(missing)} of the files are not here. PUT each to /v1/uploads/SHA256, and submit again.",
                    missing=missing,
                )
            yield

    def manifest(self, key: str) -> Manifest:
        try:
            manifest = Artifacts(self.store, self.namespace).get(key)
        except DamagedError as damage:
            raise Problem("not_found", f"The artifact is damaged: {damage}. Compile the model again.") from None
        if manifest is None:
            raise Problem("not_found", f"There is no artifact with the key {key!r}. Compile the model first.")
        return manifest

    @contextlib.contextmanager
    def read(self, download: Download, start: int, end: int) -> Iterator[Iterator[bytes]]:
        """Every blob is opened first, so that a forced compile cannot take one away half way."""
        with contextlib.ExitStack() as stack:
            try:
                readers = {
                    digest: stack.enter_context(contextlib.closing(self.store.blobs.open(self.namespace, digest)))
                    for digest in download.digests()
                }
            except FileNotFoundError:
                raise Problem("not_found", "The artifact has just been replaced. Ask for it again.") from None
            yield download.chunks(readers, start, end)

    def close(self) -> None:
        self.store.close()
