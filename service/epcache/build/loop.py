"""Compile, prove and repair a group of prepared models, by the first route that works."""

import errno
import itertools
import re
import shutil
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ep_context.compile.messages import (
    ARTIFACT_FOLDER,
    ARTIFACT_MODEL,
    EMBEDDED_FRAME,
    NO_CUTS,
    SELF_TEST_FILE,
    Built,
    CompileRequest,
    Cuts,
    Proved,
    Route,
    failure_of,
)
from ep_context.payload import Payload
from epcache.build.checks import Checks, Layout
from epcache.build.interfaces import Runner
from epcache.build.repairs import Repairs
from epcache.domain import chat, proofs
from epcache.domain.budget import Budget
from epcache.domain.keys import PIPELINE_VERSION
from epcache.domain.partitioning import Partitioning, PartitionTooLarge
from epcache.domain.results import versions_in
from epcache.domain.steps import Crash, add_to_proof
from epcache.domain.targets import is_other_graph
from epcache_base.files import sha256_of_chunks
from epcache_base.problems import Problem
from epcache_client.protocol.manifest import EmbeddedForm, Manifest
from epcache_client.protocol.reports import Phase

_SPARE_DISK_BYTES = 1 << 20
_WORTH_ANOTHER_ROUTE = ("compile_failed", "compiler_crashed", "interrupted", "load_failed", "nothing_compiled")


class Loop:
    """The policy of one task's build. It does nothing itself but through `steps` and each model's `Checks`."""

    def __init__(self, steps: Runner, budget: Budget | None) -> None:
        self._steps = steps
        self._budget = budget
        self._repairs = Repairs(steps.settings.repair_timeout)

    def compile(self, group: Sequence[Checks]) -> list[Manifest]:
        """Compile and prove each model into its artifact folder, and return the manifests.

        What is found on the way is kept, as far as the outcome allows.
        """
        try:
            manifests = self._by_first_route(group)
        except Problem as problem:
            for checks in group:
                checks.keep_known_faults()
                checks.explain(problem)
            raise
        for checks in group:
            checks.keep_known_faults()
            checks.confirm()
        return manifests

    def prove_cached(self, checks: Checks, manifest: Manifest, fetch: Callable[[], None]) -> bool:
        """Add the request's proof to a stored artifact's manifest. Returns False if it must be compiled again.

        `fetch` puts its files into the artifact folder. A shared blob that cannot be loaded here is not fetched, and
        the model is compiled alone in its place.
        """
        model, budget = checks.model, self._budget
        # Earlier releases did not record the size of the partitions.
        report, asked = manifest.report, budget.cuts(budget.partition_sizes()[0]) if budget else NO_CUTS
        cuts: Cuts = {**asked, "partition_bytes": report.partition_bytes or asked["partition_bytes"]}
        if proofs.unprovable(model.plan):  # so only a reference's comparison is lacking
            checks.measure(manifest, cuts, None)
            return True
        if checks.screen(manifest.route, cuts):
            return False
        if is_apart := bool(manifest.group) and proofs.is_proven_apart(model.plan):
            layout = _layout_of(_Attempt([checks], self._steps, manifest.route, cuts, None, self._repairs).compile()[0])
        else:
            fetch()
            layout = Layout(report.partitions, report.nodes_on_cpu, sum(file.size for file in manifest.files))
        proved = checks.prove(manifest.route, cuts, layout)
        if failure := proved["failure"]:
            self._repairs.repair_cached(checks, manifest, cuts, failure)
            return False
        # What is left of a doubt that this proof did not confirm would have every request prove again.
        accepted = [proofs.as_of_unshared(each, model.plan) if is_apart else each for each in checks.accept(proved)]
        unproven = [each for each in manifest.proofs if each.verified == "none"]
        dropped = [*proofs.doubtful(manifest, model.plan), *unproven, *accepted]
        manifest.proofs = [*(each for each in manifest.proofs if each not in dropped), *accepted]
        manifest.report.proof = proofs.strongest(manifest.proofs)
        manifest.report.startup.with_artifact_seconds = None if is_apart else proved["load_seconds"]
        checks.measure(manifest, cuts, proved)
        return True

    def _by_first_route(self, group: Sequence[Checks]) -> list[Manifest]:
        """Build by the first route that works. If none does, raise the first one's failure."""
        model, limit = group[0].model, self._steps.limit_for(self._steps.crew.compiler)
        sizes = blob_bytes(group), model.prepared["largest_weight"]
        most_at_once = chat.PARTITION_BYTES if model.plan.build.decoder_graph else None
        partitioning = Partitioning(model.plan.target, limit, self._budget, *sizes, most_at_once)
        failures = []
        for route in partitioning.routes():
            try:
                return self._cut_to_fit(group, route, partitioning)
            except Problem as problem:
                if problem.code not in _WORTH_ANOTHER_ROUTE:
                    raise
                _blame_full_disk(group)
                self._steps.log(f"The {route} route failed: {problem.detail}")
                failures.append(problem)
        raise failures[0]

    def _cut_to_fit(self, group: Sequence[Checks], route: Route, partitioning: Partitioning) -> list[Manifest]:
        """Build by one route, in smaller partitions for as long as the memory runs out."""
        attempts = partitioning.attempts()
        for checks in group:
            checks.screen(route, attempts[0].cuts)
        for attempt in attempts:
            if attempt.reason:
                self._steps.log(attempt.reason)
            try:
                return _Attempt(group, self._steps, route, attempt.cuts, attempt.reason, self._repairs).run()
            except PartitionTooLarge as problem:
                self._steps.log(f"The {problem.step} step ran out of memory.")
                failure = problem
        raise partitioning.refusal(failure, attempts[-1])


def blob_bytes(group: Sequence[Checks]) -> int:
    """Return about how large a group's blob will be."""
    return max(checks.model.prepared["sizes"]["constant_bytes"] for checks in group)


def _blame_full_disk(group: Sequence[Checks]) -> None:
    """Raise OSError if the disk is short. Compilers hide a failed write, and a blob is on disk twice for a moment."""
    if shutil.disk_usage(group[0].model.folder).free < 2 * blob_bytes(group) + _SPARE_DISK_BYTES:
        raise OSError(errno.ENOSPC, "no room for the blob")


def _require_own_files(built: Built) -> None:
    """Raise `compile_failed` if a step's answer would have the service read or write outside the step's sandbox."""
    for file in (*built["files"], *([built["embedded"]["frame"]] if built["embedded"] else [])):
        if "/" in file["name"] or file["name"] in ("", ".", "..") or not re.fullmatch("[0-9a-f]{64}", file["sha256"]):
            raise Problem("compile_failed", f"The compile step names {file['name']!r}, which is no file of its own.")


def _embedded_form(folder: Path, built: Built) -> EmbeddedForm | None:
    """Return the embedded form with its digest, if there is one."""
    if not (plan := built["embedded"]):
        return None
    paths = {file["sha256"]: folder / ARTIFACT_FOLDER / file["name"] for file in built["files"]}
    paths[plan["frame"]["sha256"]] = folder / EMBEDDED_FRAME
    parts = (Payload(paths[digest], offset, size) for digest, offset, size in plan["spans"])
    return EmbeddedForm.model_validate({**plan, "sha256": sha256_of_chunks(c for part in parts for c in part.chunks())})


def _nodes_on_cpu(built: Built) -> int:
    return sum(each["count"] for each in built["cpu_operators"])


def _layout_of(built: Built) -> Layout:
    return Layout(built["partitions"], _nodes_on_cpu(built), sum(file["size"] for file in built["files"]))


def _has_own_graph(self_test: Path) -> bool:
    """Return whether a self-test holds a copy of the artifact's graph, which names the artifact's blobs."""
    with zipfile.ZipFile(self_test) as archive:
        return ARTIFACT_MODEL in archive.namelist()


@dataclass
class _Attempt:
    """A build by one route, which compiles again after each repair."""

    group: Sequence[Checks]
    steps: Runner
    route: Route
    cuts: Cuts
    cut_reason: str | None
    repairs: Repairs

    def run(self) -> list[Manifest]:
        plans = [checks.model.plan for checks in self.group]
        if len(plans) > 1 and any(proofs.is_proven_apart(plan) or not plan.shares_blob for plan in plans):
            return self._prove_apart()
        return self._converse(self._prove_as_built())

    def _converse(self, manifests: list[Manifest]) -> list[Manifest]:
        """Prove each decoder's two graphs together, from what lies in their artifact folders."""
        for (checks, manifest), (other, its_manifest) in itertools.permutations(
            zip(self.group, manifests, strict=True), 2
        ):
            if checks.model.plan.build.decoder_graph == "prompt" and is_other_graph(
                checks.model.plan, other.model.plan
            ):
                checks.converse(other, [manifest, its_manifest], self.cuts)
        return manifests

    def _prove_apart(self) -> list[Manifest]:
        """Build and prove each model alone, and then compile a group that shares a blob with their repairs."""
        alone: dict[str, Manifest] = {}
        while True:
            for checks in self.group:
                proven = alone.get(checks.key)
                if not proven or [each.model_dump() for each in proven.report.repairs] != checks.repairs:
                    own = replace(self, group=[checks], repairs=Repairs(self.steps.settings.repair_timeout))
                    (alone[checks.key],) = own.run()
            manifests = self._converse([alone[checks.key] for checks in self.group])
            if not self.group[0].model.plan.shares_blob:
                return manifests
            before = len(self.steps.phases)
            try:
                results = self.compile()
            except Crash as crash:
                self._repair_crash(crash)
                continue
            pairs, phases = zip(self.group, results, strict=True), self.steps.phases[before:]
            return [self._shared_manifest(checks, built, alone[checks.key], phases) for checks, built in pairs]

    def _prove_as_built(self) -> list[Manifest]:
        while True:
            try:
                results = self.compile()
            except Crash as crash:
                self._repair_crash(crash)
                continue
            pairs = list(zip(self.group, results, strict=True))
            with ThreadPoolExecutor(1) as hasher:  # beside the proof, whose start keeps only one core busy
                embedded = [hasher.submit(_embedded_form, checks.model.folder, built) for checks, built in pairs]
                outcomes = [self._prove(checks, built) for checks, built in pairs]
            if not any(proved and proved["failure"] for proved in outcomes):
                rows = zip(pairs, outcomes, embedded, strict=True)
                return [self._manifest(*pair, proved, form.result()) for pair, proved, form in rows]

    def compile(self) -> list[Built]:
        recipe, before = self.group[0].model.plan.recipe, len(self.steps.phases)
        plans = [checks.model.plan_with(checks.key, checks.repairs) for checks in self.group]
        request: CompileRequest = {"recipe": recipe, "route": self.route, "models": plans, "cuts": self.cuts}
        try:
            results: list[Built] = self.steps.run("compile", request)
        except Problem as problem:
            if problem.code == "out_of_memory":
                raise PartitionTooLarge(problem.detail, **{**problem.extra, "step": "compile"}) from None
            raise
        finally:
            for checks in self.group:
                checks.phases += self.steps.phases[before:]
        for built in results:
            _require_own_files(built)
        return results

    def _repair_crash(self, crash: Crash) -> None:
        if crash.cause is None:
            raise crash
        _blame_full_disk(self.group)
        failure = failure_of("compiler_crashed", crash.detail)
        for checks in self.group:
            try:
                self.repairs.repair(checks, self.route, self.cuts, failure, self.steps.phases[-1].seconds)
                return
            except Problem as problem:
                if problem.code != crash.code or checks is self.group[-1]:
                    problem.extra |= crash.extra
                    raise

    def _prove(self, checks: Checks, built: Built) -> Proved | None:
        """Prove one result; None if nothing here can load it. A failure is recorded, and a repair found for it."""
        if proofs.unprovable(checks.model.plan):
            return None
        proved = checks.prove(self.route, self.cuts, _layout_of(built))
        if failure := proved["failure"]:
            checks.disprove(failure["description"], failure["samples"], [file["sha256"] for file in built["files"]])
            self.repairs.repair(checks, self.route, self.cuts, failure, built["compile_seconds"])
        return proved

    def _shared_manifest(self, checks: Checks, built: Built, alone: Manifest, compiling: list[Phase]) -> Manifest:
        """Return the manifest of the group's files, with all that was shown and measured of the model alone."""
        folder, records = checks.model.folder, [proofs.as_of_unshared(each, checks.model.plan) for each in alone.proofs]
        report = {
            **dict(alone.report),
            **built,
            "nodes_on_cpu": _nodes_on_cpu(built),
            "phases": [*alone.report.phases, *compiling],
            "startup": alone.report.startup.model_copy(update={"with_artifact_seconds": None}),
            "proof": records[-1],
        }
        files = self._files(checks, built, _embedded_form(folder, built))
        manifest = Manifest.model_validate({**dict(alone), **files, "report": report, "proofs": records})
        if manifest.self_test and _has_own_graph(folder / SELF_TEST_FILE):
            manifest.self_test = None
            add_to_proof(manifest.report.phases, [checks.add_self_test(manifest, self.cuts, None)])
        return manifest

    def _files(self, checks: Checks, built: Built, embedded: EmbeddedForm | None) -> dict[str, Any]:
        """Return the fields of a manifest that describe what one compile has written."""
        # A library's place on this machine means nothing on the one that opens the result.
        options = {name: Path(v).name if v.startswith("/") else v for name, v in built["provider_options"].items()}
        return {
            **built,
            "created_at": datetime.now(UTC),
            "provider_options": options,
            "group": [other.key for other in self.group if other is not checks],
            "embedded": embedded,
        }

    def _manifest(self, checks: Checks, built: Built, proved: Proved | None, embedded: EmbeddedForm | None) -> Manifest:
        model, plan, target = checks.model, checks.model.plan, checks.model.plan.target
        records = checks.accept(proved) if proved else [proofs.unprovable(plan)]
        load_seconds = proved["load_seconds"] if proved else None
        report = {
            **built,
            "nodes_on_cpu": _nodes_on_cpu(built),
            "preparation": model.prepared["changes"],
            "phases": [*model.phases, *checks.phases],
            "startup": {"with_artifact_seconds": load_seconds, "without_artifact_seconds": built["compile_seconds"]},
            "proof": records[-1],
            "versions": versions_in(target["fingerprint"]),
            "repairs": checks.repairs,
        }
        if built["is_cut_by_size"]:
            report |= {"partition_bytes": self.cuts["partition_bytes"], "cut_to_fit": self.cut_reason}
        compiler = self.steps.crew.compiler
        fields = {
            **self._files(checks, built, embedded),
            "pipeline": PIPELINE_VERSION,
            "key": checks.key,
            "target": target["name"],
            "fingerprint": target["fingerprint"],
            "platform": target["fingerprint"]["platform"],
            "toolchain": plan.build.toolchain,
            "route": self.route,
            "provider": target["provider"],
            "device": target["device"],
            "precision": plan.recipe["precision"],
            "built_by": compiler.agent.identity if compiler else None,
            "origin": model.origin,
            "source_arithmetic": model.prepared["arithmetic"],
            "report": report,
            "proofs": records,
            "disproofs": checks.disproofs,
        }
        manifest = Manifest.model_validate(fields)
        measuring = checks.measure(manifest, self.cuts, proved)
        add_to_proof(manifest.report.phases, [*measuring, checks.add_self_test(manifest, self.cuts, proved)])
        return manifest
