"""From an order whose files are stored to its answers: prepare, look again, compile, prove, publish."""

import shutil
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

from ep_context.steps.messages import ARTIFACT_FOLDER, EMBEDDED_FRAME
from epcache import keys, proofs
from epcache.answers import answer
from epcache.jobs.budget import Budget
from epcache.jobs.child import Steps
from epcache.jobs.compiling import compile_group
from epcache.jobs.member import Member
from epcache.jobs.progress import Progress
from epcache.manifest import Manifest
from epcache.problems import Problem
from epcache.settings import Settings
from epcache.store.artifacts import Artifacts, DamagedError
from epcache.store.store import Store
from epcache.targets import Plan, Targets, groups_of
from epcache.wire import DEFAULT_MODEL_NAME, Answer, Cache, Order, Proof


class Pipeline:
    def __init__(self, settings: Settings, store: Store, targets: Targets, namespace: str) -> None:
        self._settings = settings
        self._store = store
        self._targets = targets
        self._namespace = namespace
        self._artifacts = Artifacts(store, namespace)

    def cached(self, order: Order) -> list[Answer] | None:
        """The answers, if the index alone gives them all. Raises for an order that cannot be built."""
        plans = [self._targets.plan(build) for build in order.builds]
        answers: dict[int, Answer] = {}
        for positions in groups_of(plans, order.share_weights):
            try:
                answers |= zip(positions, self._cached_group([plans[each] for each in positions]) or [], strict=False)
            except Problem:
                if len(plans) == 1:
                    raise
        return [answers[position] for position in range(len(plans))] if len(answers) == len(plans) else None

    def run(self, order: Order, progress: Progress, asked_at: datetime) -> list[Answer]:
        """One build's failure does not stop the others of a matrix."""
        plans = [self._targets.plan(build) for build in order.builds]
        outcomes: dict[int, Answer | Problem] = {}
        for positions in groups_of(plans, order.share_weights):
            group = [plans[position] for position in positions]
            try:
                answers = self._cached_group(group) or self._run_group(group, progress, asked_at)
                outcomes |= zip(positions, answers, strict=True)
            except Problem as problem:
                if len(plans) == 1 or problem.code == "cancelled":
                    raise
                progress.write(f"Failed: {problem.detail}\n")
                outcomes |= dict.fromkeys(positions, problem)
        return _all_or_raise(order, [outcomes[position] for position in range(len(plans))])

    def _cached_group(self, group: Sequence[Plan]) -> list[Answer] | None:
        answers = []
        for plan, request_key in zip(group, keys.request_keys(group), strict=True):
            if plan.build.memory_budget:
                Budget(plan.build.memory_budget)
            try:
                manifest = None if plan.build.force else self._artifacts.by_request(request_key)
            except DamagedError:
                return None
            if not (manifest and (proof := proofs.covering_proof(manifest, plan))):
                return None
            answers.append(answer(manifest, plan.build, proof, "hit"))
        return answers

    def _run_group(self, group: Sequence[Plan], progress: Progress, asked_at: datetime) -> list[Answer]:
        budget = Budget(total) if (total := group[0].build.memory_budget) else None
        heap_limit = min(self._settings.compile_memory, budget.child) if budget else self._settings.compile_memory
        with self._store.scratch() as scratch:
            steps = Steps(self._settings, group[0].toolchain, scratch, progress, heap_limit)
            try:
                return self._build(group, steps, budget, asked_at)
            except Problem as problem:
                if problem.code == "out_of_memory" and budget and heap_limit == budget.child:
                    raise budget.exceeded(progress.phase or "compile") from None
                raise

    def _build(self, group: Sequence[Plan], steps: Steps, budget: Budget | None, asked_at: datetime) -> list[Answer]:
        members = [
            Member.prepare(plan, steps.folder / str(position), steps, self._store.blobs, self._namespace)
            for position, plan in enumerate(group)
        ]
        artifact_keys = keys.artifact_keys(group, [member.prepared["digest"] for member in members])
        distinct = dict(sorted(zip(artifact_keys, members, strict=True), key=lambda pair: pair[0]))

        def wait() -> None:
            if steps.progress.phase != "wait":
                steps.progress.enter("wait")
            steps.progress.check()

        # Requests that differ only in name, form or proof meet here, and the later ones find the result.
        with self._store.locks.hold(f"{self._namespace}:{min(distinct)}", wait):
            not_before = asked_at if any(plan.build.force for plan in group) else None
            manifests, miss_reason = self._find(distinct, not_before)
            cache: Cache = "joined" if any(each.created_at >= asked_at for each in manifests.values()) else "hit"
            if not manifests:
                manifests, cache = self._publish(distinct, compile_group(distinct, steps, budget), steps), "miss"
            self._remember(members, artifact_keys)
            proven = [
                self._prove(member, manifests[key], steps) for member, key in zip(members, artifact_keys, strict=True)
            ]
        return [
            answer(manifests[key], plan.build, proof, cache, miss_reason)
            for plan, key, proof in zip(group, artifact_keys, proven, strict=True)
        ]

    def _find(
        self, wanted: Mapping[str, Member], not_before: datetime | None
    ) -> tuple[dict[str, Manifest], str | None]:
        """All of the artifacts or none, and why none if some had been cached."""
        try:
            found = {key: manifest for key in wanted if (manifest := self._artifacts.get(key))}
            for key, manifest in found.items():
                # Or a proof would blame the compiler for what happened to the disk.
                if not proofs.covering_proof(manifest, wanted[key].plan):
                    self._artifacts.check_contents(manifest)
        except DamagedError as damage:
            return {}, f"The cached result was damaged: {damage}."
        if not_before and any(manifest.created_at < not_before for manifest in found.values()):
            return {}, "The request forced a compile."
        return (found if len(found) == len(wanted) else {}), None

    def _publish(self, members: Mapping[str, Member], manifests: list[Manifest], steps: Steps) -> dict[str, Manifest]:
        steps.progress.enter("publish")
        files: dict[str, Path] = {}
        for manifest in manifests:
            folder = members[manifest.key].folder
            files |= {file.sha256: folder / ARTIFACT_FOLDER / file.name for file in manifest.files}
            if manifest.embedded:
                files[manifest.embedded.frame.sha256] = folder / EMBEDDED_FRAME
        self._store.put(self._namespace, steps.folder, files)
        for manifest in manifests:
            manifest.created_at = datetime.now(UTC)
        self._artifacts.publish(manifests)
        return {manifest.key: manifest for manifest in manifests}

    def _remember(self, members: Sequence[Member], artifact_keys: list[str]) -> None:
        group, read = [member.plan for member in members], [member.files_read for member in members]
        # Also under the files that were read, which is all that the command sends.
        request_keys = keys.request_keys(group) + keys.request_keys(group, read)
        sources = ([plan.build.model, *files.values()] for plan, files in zip(group, read, strict=True))
        self._artifacts.remember(
            dict(zip(request_keys, artifact_keys * 2, strict=True)), dict(zip(artifact_keys, sources, strict=True))
        )

    def _prove(self, member: Member, manifest: Manifest, steps: Steps) -> Proof:
        """The proof that the member asks for: a stored one, or one that is run now on the stored files."""
        if proof := proofs.covering_proof(manifest, member.plan):
            return proof
        folder = member.folder / ARTIFACT_FOLDER
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for file in manifest.files:
            self._store.blobs.fetch(self._namespace, file.sha256, folder / file.name)
        proof, load_seconds = member.prove(steps, shared=bool(manifest.group))
        manifest.proofs.append(proof)
        manifest.report.proof = proofs.strongest(manifest.proofs)
        manifest.report.startup.with_artifact_seconds = load_seconds
        self._artifacts.amend(manifest)
        return proof


def _all_or_raise(order: Order, outcomes: list[Answer | Problem]) -> list[Answer]:
    answers = [outcome for outcome in outcomes if isinstance(outcome, Answer)]
    failures = [
        {"build": position, "target": build.target, "name": build.name or DEFAULT_MODEL_NAME, **outcome.document()}
        for position, (build, outcome) in enumerate(zip(order.builds, outcomes, strict=True))
        if isinstance(outcome, Problem)
    ]
    if failures:
        causes = " ".join(f"{each['name']} for {each['target']}: {each['detail']}" for each in failures)
        detail = f"{len(failures)} of {len(outcomes)} builds failed; the others are cached. {causes}"
        raise Problem("matrix_failed", detail, failures=failures)
    return answers
