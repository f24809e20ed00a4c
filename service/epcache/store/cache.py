"""The cache of one namespace: look a request up, hold its sources, and read what is stored."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from epcache.config.settings import Settings
from epcache.domain import keys, proofs
from epcache.domain.errors import Outage, Problem
from epcache.domain.results import answer, disproved
from epcache.domain.targets import Plan, Targets, groups_of
from epcache.store.artifacts import Artifacts, DamagedError, no_such_artifact
from epcache.store.disproofs import Disproofs
from epcache.store.job_records import JobRecords
from epcache.store.models import Models
from epcache.store.store import Store
from epcache.store.stored_files import StoredFiles
from epcache_client.manifest import Manifest
from epcache_client.wire import ArtifactSummary, BatchRequest, CompileResult, Source


def missing_uploads(digests: list[str]) -> Problem:
    detail = f"{len(digests)} of the files are not here. PUT each to /v1/uploads/SHA256, and submit again."
    return Problem("missing_uploads", detail, missing=digests)


class Cache:
    def __init__(self, settings: Settings, store: Store, namespace: str) -> None:
        self.settings = settings
        self.store = store
        self.namespace = namespace
        self.contents = StoredFiles(store, namespace)
        self.artifacts = Artifacts(store, namespace)
        self.disproofs = Disproofs(store, namespace)
        self.jobs = JobRecords(store, namespace, settings.callbacks_of(namespace), settings.keep_failed_hours * 3600)
        self.models = Models(store, namespace)

    def look_up(self, order: BatchRequest, targets: Targets) -> list[CompileResult] | BatchRequest:
        """The answers, if the index alone gives them all; else the order with concrete targets.

        Raises for an order that cannot be built.
        """
        plans = dict(enumerate(map(targets.plan, order.builds)))
        if order.share_weights and not any(plan.recipe["target"]["shares_weights"] for plan in plans.values()):
            raise Problem(
                "cannot_share", "None of these targets can share weights; QNN's can. Leave share_weights out."
            )
        answers: dict[int, CompileResult] = {}
        for group in groups_of(plans, order.share_weights):
            try:
                found = self.look_up_group(list(group.values()))
            except Problem as problem:
                if len(plans) == 1 or isinstance(problem, Outage):
                    raise
                found = None  # the job reports it among the others
            if found is None:
                return order.model_copy(update={"builds": [plan.build for plan in plans.values()]})
            answers |= zip(group, found, strict=True)
        return [answers[position] for position in plans]

    def look_up_group(self, group: Sequence[Plan]) -> list[CompileResult] | None:
        answers = []
        for plan, request_key in zip(group, keys.request_keys(group), strict=True):
            try:
                manifest = None if plan.build.force else self.artifacts.by_request(request_key)
            except DamagedError:
                return None
            if not manifest or manifest.disproved or not (proof := proofs.covering_proof(manifest, plan)):
                return None
            answers.append(answer(manifest, plan.build, proof, "hit"))
        return answers

    @contextlib.contextmanager
    def sources_of(self, order: BatchRequest | Source, received: Mapping[str, Path]) -> Iterator[None]:
        """Hold the order's files for the block: those `received`, by digest, and the rest from the store."""
        digests = order.digests()
        if len(digests) > self.settings.max_upload_files:
            raise Problem(
                "too_large", f"An order has at most {self.settings.max_upload_files:,} files (max_upload_files)."
            )
        with self.store.task() as task:
            if stored := digests - received.keys():
                self.store.hold(self.namespace, task, stored)
            if missing := sorted(filter(self.contents.fault, stored)):
                raise missing_uploads(missing)
            self.contents.put(task, {digest: received[digest] for digest in digests - stored})
            yield

    def manifest(self, key: str, *, rehash: bool = False) -> Manifest:
        try:
            manifest = self.artifacts.get(key, rehash=rehash)
        except DamagedError as damage:
            raise damaged(damage) from None
        if manifest is None:
            raise no_such_artifact(key)
        manifest.predates_checks = manifest.pipeline < keys.PIPELINE_VERSION
        return manifest

    def servable(self, key: str, *, rehash: bool = False) -> Manifest:
        """Return the manifest of an artifact whose files may be sent. Raises `disproved` if they may not."""
        manifest = self.manifest(key, rehash=rehash)
        if manifest.disproved:
            raise disproved(key, manifest.disproofs[-1])
        return manifest

    def check_copy(self, key: str, digests: Collection[str]) -> None:
        """Raise `disproved` if the files with these digests were shown to be wrong, be they still stored or not."""
        if disproof := self.disproofs.of_copy(key, digests):
            raise disproved(key, disproof)

    def summaries(self, limit: int, after: str, search: str = "", *, by_use: bool = False) -> list[ArtifactSummary]:
        page = self.artifacts.page(limit, after, search, by_use=by_use)
        for each in page:
            each.predates_checks = each.pipeline < keys.PIPELINE_VERSION
        return page


def damaged(cause: object) -> Problem:
    return Problem("not_found", f"The artifact is damaged: {cause}. Compile the model again.")
