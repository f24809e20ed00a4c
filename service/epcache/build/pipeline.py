"""From builds whose files are stored to their results: prepare, look again, compile, prove, publish."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from pathlib import Path

from ep_context.compile.backends import vendor_for
from ep_context.compile.messages import ARTIFACT_FOLDER, EMBEDDED_FRAME, SELF_TEST_FILE
from epcache.build.checks import Checks
from epcache.build.findings import StoredFindings
from epcache.build.loop import Loop, blob_bytes
from epcache.build.prepared_model import PreparedModel
from epcache.build.quantisations import Quantisations
from epcache.build.shared_preparations import SharedPreparations
from epcache.domain import differences, keys, proofs
from epcache.domain.admission import CrowdedOutError, Share
from epcache.domain.budget import Budget, budget_of, prepared_heap
from epcache.domain.errors import Outage
from epcache.domain.partitioning import PartitionTooLarge
from epcache.domain.quantisation import within_budget
from epcache.domain.results import Outcomes, result_for
from epcache.domain.targets import Plan, groups_of
from epcache.steps.child import Steps
from epcache.steps.progress import Progress
from epcache.steps.relay import relay_for
from epcache.steps.toolchains import Toolchains
from epcache.store.blobs import disk_space
from epcache.store.index.usage import COMPILE_PEAK_BYTES, COMPILE_SECONDS, record_compile
from epcache.store.namespace.artifacts import DamagedError
from epcache.store.namespace.cache import Cache
from epcache.store.retention.eviction import evict
from epcache_base.problems import Problem
from epcache_client.protocol.builds import Build, CacheState, CompileResult
from epcache_client.protocol.manifest import Manifest
from epcache_client.protocol.reports import Proof
from epcache_client.protocol.spec import DEFAULT_MODEL_NAME, DEFAULT_TOOLCHAIN


class Pipeline:
    def __init__(
        self,
        cache: Cache,
        progress: Progress,
        share: Share,
        preparations: SharedPreparations,
        asked_at: datetime,
        title: str | None = None,
    ) -> None:
        """`title` is for the artifacts of builds that have no name of their own."""
        self._cache = cache
        self._title = title
        self._artifacts = cache.artifacts
        self._progress = progress
        self._share = share
        self._preparations = preparations
        self._asked_at = asked_at

    def run(self, plans: Mapping[int, Plan], share_weights: bool, earlier_keys: Collection[str]) -> Outcomes:
        """Return the result or the problem of each plan, and then evict what the store has no room for.

        These results are spared, and so are the same job's `earlier_keys`. An outage is raised.
        """
        outcomes: Outcomes = {}
        for group in groups_of(plans, share_weights):
            together = list(group.values())
            try:
                results = self._cache.look_up_group(together, self._asked_at) or self._run_group(together)
                outcomes.update(zip(group, results, strict=True))
            except Outage:
                raise
            except Problem as problem:
                self._progress.write(f"Failed: {problem.detail}\n")
                outcomes.update(dict.fromkeys(group, problem))
        own = [each.key for each in outcomes.values() if isinstance(each, CompileResult)]
        evict(self._cache.store, self._cache.settings, self._asked_at.timestamp(), {*own, *earlier_keys})
        return outcomes

    def _run_group(self, group: Sequence[Plan]) -> list[CompileResult]:
        return within_budget(lambda share_of_budget: self._with_room(group, share_of_budget), self._progress.write)

    def _with_room(self, group: Sequence[Plan], share_of_budget: float) -> list[CompileResult]:
        try:
            return self._attempt(group, share_of_budget)
        except CrowdedOutError:
            self._progress.write("The jobs together passed worker_memory, so this one starts again alone.\n")
        self._share.grow_to(self._cache.settings.worker_memory)
        return self._attempt(group, share_of_budget)

    def _attempt(self, group: Sequence[Plan], share_of_budget: float) -> list[CompileResult]:
        settings, build = self._cache.settings, group[0].build
        budget = budget_of(group[0].target, build)
        heap_limit = min(settings.compile_memory, settings.worker_memory, *([budget.child] if budget else []))
        with contextlib.ExitStack() as stack:
            relay = stack.enter_context(relay_for(self._cache, group, self._progress))
            if relay and budget:
                relay.budgeted_heap = budget.child
            scratch = stack.enter_context(self._cache.store.scratch())
            name = DEFAULT_TOOLCHAIN if relay and relay.crew.compiler else build.toolchain
            toolchain = Toolchains(settings.data_dir).get(name)
            private = stack.enter_context(self._cache.store.scratch()) if toolchain.platform else None
            steps = Steps(settings, toolchain, scratch, self._progress, heap_limit, bool(budget), relay, private)
            steps.share = self._share
            stack.callback(steps.close)
            steps.warm_for(group[0].target)
            try:
                return self._build(group, steps, budget, Quantisations(self._cache, steps, share_of_budget))
            except Problem as problem:
                is_own = not (relay and isinstance(problem, PartitionTooLarge))  # or an agent's limit was lower
                if problem.code == "out_of_memory" and budget and heap_limit == budget.child and is_own:
                    raise budget.exceeded(self._progress.phase or "compile") from None
                raise

    def _build(
        self, group: Sequence[Plan], steps: Steps, budget: Budget | None, quantisations: Quantisations
    ) -> list[CompileResult]:
        models = [
            PreparedModel.prepare(plan, steps.folder / str(position), steps, self._cache.files, self._preparations)
            for position, plan in enumerate(group)
        ]
        for model in models:
            target = model.plan.target
            vendor_for(target["provider"]).check(
                target, {}, "quantised" if model.plan.build.quantize else model.prepared["arithmetic"]
            )
        self._share.grow_to(sum(prepared_heap(m.plan.target, m.plan.build, m.prepared["sizes"]) for m in models))
        artifact_keys = keys.artifact_keys(group, [model.prepared["digest"] for model in models])
        distinct = dict(sorted(zip(artifact_keys, models, strict=True), key=lambda pair: pair[0]))
        steps.progress.persist(lambda: self._link_sources(models, artifact_keys))

        # Requests whose models differ only in how they were saved meet here, and the later ones find the result.
        lock = f"key:{self._cache.namespace}:{min(distinct)}"
        with self._cache.store.locks.hold(lock, lambda: steps.progress.wait_for(lock)):
            stored, miss_reason = self._find(distinct)
            checks = {
                key: Checks(model, key, steps, StoredFindings(self._cache, key, model, steps), stored.get(key))
                for key, model in distinct.items()
            }
            loop, manifests = Loop(steps, budget), dict(stored)
            is_forced = any(plan.build.force for plan in group)
            if is_forced and any(manifest.created_at < self._asked_at for manifest in stored.values()):
                manifests, miss_reason = {}, "The request forced a compile."
            elif len(stored) < len(distinct):
                manifests = {}
            elif not all(
                self._passes_proof(distinct[key], checks[key], stored[key], loop, quantisations) for key in stored
            ):
                manifests, miss_reason = {}, "The cached result was disproved."
            cache: CacheState = (
                "joined" if any(each.created_at >= self._asked_at for each in manifests.values()) else "hit"
            )
            reasons = dict.fromkeys(distinct, miss_reason)
            if not manifests:
                for key, each in checks.items():
                    each.require_device_if_awaited()
                    quantisations.apply(distinct[key], key, None if is_forced else stored.get(key))
                relatives = {key: self._relatives_of(model) for key, model in distinct.items() if not miss_reason}
                disk_space.reserve(steps.folder, blob_bytes(list(checks.values())), steps.progress.check)
                built = loop.compile(list(checks.values()))
                if not miss_reason:
                    reasons = {each.key: differences.miss_reason(each, relatives[each.key]) for each in built}
                manifests, cache = self._publish(distinct, built, steps), "miss"
            for each in checks.values():
                each.settle()
            steps.progress.persist(lambda: self._remember(models, artifact_keys, quantisations.keys))
        return [
            result_for(manifests[key], plan.build, self._proof_for(manifests[key], plan), cache, reasons[key])
            for plan, key in zip(group, artifact_keys, strict=True)
        ]

    def _link_sources(self, models: Sequence[PreparedModel], artifact_keys: list[str]) -> None:
        for model, key in zip(models, artifact_keys, strict=True):
            files = [model.plan.build.model, *model.files_read.values()]
            self._cache.faults.link(key, model.plan.target["provider"], files)

    def _find(self, wanted: Mapping[str, PreparedModel]) -> tuple[dict[str, Manifest], str | None]:
        """Return the stored artifacts, and why one that had been cached is not among them."""
        try:
            found = {key: manifest for key in wanted if (manifest := self._artifacts.get(key))}
            if any(manifest.disproved for manifest in found.values()):
                return {}, "The cached result was disproved."
            for key, manifest in found.items():
                # Or a proof would blame the compiler for what happened to the disk.
                if not proofs.matching_proof(manifest, wanted[key].plan):
                    self._artifacts.get(key, rehash=True)
        except DamagedError as damage:
            return {}, f"The cached result was damaged: {damage}."
        return found, None

    def _relatives_of(self, model: PreparedModel) -> list[Manifest]:
        title = self._title_of(model.plan.build)
        if title and DEFAULT_MODEL_NAME in title.split(", "):  # every nameless upload has that one
            title = None
        return self._artifacts.relatives(model.origin, title, model.plan.target["name"])

    def _publish(
        self, models: Mapping[str, PreparedModel], manifests: list[Manifest], steps: Steps
    ) -> dict[str, Manifest]:
        steps.progress.enter("publish")
        files: dict[str, Path] = {}
        for manifest in manifests:
            folder = models[manifest.key].folder
            files |= {file.sha256: folder / ARTIFACT_FOLDER / file.name for file in manifest.files}
            files |= {file.sha256: folder / file.name for file in manifest.companions}
            if manifest.self_test:
                files[manifest.self_test.sha256] = folder / SELF_TEST_FILE
            if manifest.embedded:
                files[manifest.embedded.frame.sha256] = folder / EMBEDDED_FRAME

        def store() -> None:
            self._cache.files.put(steps.folder.name, files, replace=True)
            self._artifacts.publish(manifests, {key: self._title_of(each.plan.build) for key, each in models.items()})

        steps.progress.persist(store)
        compiling = [phase for phase in steps.phases if phase.name == "compile"][-1]
        measured = {
            COMPILE_SECONDS: compiling.seconds,
            COMPILE_PEAK_BYTES: max(p.peak_heap_bytes for p in steps.phases),
        }
        steps.progress.persist(lambda: record_compile(self._cache.store.database, manifests[0].target, measured))
        return {manifest.key: manifest for manifest in manifests}

    def _title_of(self, build: Build) -> str | None:
        return self._title if build.name in (None, DEFAULT_MODEL_NAME) else build.name

    def _remember(self, models: Sequence[PreparedModel], artifact_keys: list[str], more: dict[str, str]) -> None:
        group, read = [model.plan for model in models], [model.files_read for model in models]
        # Also under the files that were read, which is all that the command sends.
        request_keys = keys.request_keys(group) + keys.request_keys(group, read)
        sources = ([plan.build.model, *files.values()] for plan, files in zip(group, read, strict=True))
        self._artifacts.link_requests(
            dict(zip(request_keys, artifact_keys * 2, strict=True)) | more,
            dict(zip(artifact_keys, sources, strict=True)),
        )
        self._artifacts.link_sources(
            (keys.source_digest(model.plan.build.model, files), key)
            for model, key in zip(models, artifact_keys, strict=True)
            for files in (model.plan.build.files, model.files_read)
        )

    def _passes_proof(
        self, model: PreparedModel, checks: Checks, manifest: Manifest, loop: Loop, quantisations: Quantisations
    ) -> bool:
        """Run the proof that the request asks for on the stored files, if they lack it. False if they fail it."""
        if proofs.matching_proof(manifest, checks.model.plan):
            return True
        quantisations.apply(model, manifest.key, manifest)
        passes = loop.prove_cached(checks, manifest, lambda: self._fetch(manifest, checks.model.folder))
        if passes:
            self._artifacts.amend(manifest)
        return passes

    def _fetch(self, manifest: Manifest, model_folder: Path) -> None:
        cache, folder, scratch = self._cache, model_folder / ARTIFACT_FOLDER, model_folder.parent
        folder.mkdir()
        cache.store.hold(cache.namespace, scratch.name, [file.sha256 for file in manifest.files])
        if not cache.files.are_linked:
            disk_space.reserve(scratch, sum(file.size for file in manifest.files), self._progress.check)
        if not all(cache.files.fetch(file.sha256, folder / file.name) for file in manifest.files):
            raise Problem("unavailable", "The artifact was evicted while it was being proven. Ask for it again.")

    @staticmethod
    def _proof_for(manifest: Manifest, plan: Plan) -> Proof:
        proof = proofs.matching_proof(manifest, plan) or manifest.report.proof
        return proofs.require_tolerance(proof, plan, manifest.source_arithmetic)
