"""Compile, prove and repair a group of prepared models, by the first route that works."""

import errno
import shutil
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from ep_context.compile.messages import INCOMPARABLE, NO_CUTS, Built, CompileRequest, Cuts, Failure, Proved, Route
from epcache.domain import proofs
from epcache.domain.budget import Budget
from epcache.domain.errors import Problem
from epcache.domain.keys import PIPELINE_VERSION
from epcache.worker.checks import Checks
from epcache.worker.child import Crash, Steps
from epcache.worker.repairing import Repairs
from epcache_client.manifest import Manifest

_SPARE_DISK_BYTES = 1 << 20
_WORTH_ANOTHER_ROUTE = ("compile_failed", "compiler_crashed", "interrupted", "load_failed", "nothing_compiled")


def compile_group(group: Sequence[Checks], steps: Steps, budget: Budget | None, repairs: Repairs) -> list[Manifest]:
    """Leave each member's files in its artifact folder, proven, and return their manifests."""
    routes = group[0].member.plan.recipe["target"]["routes"]
    attempts: list[tuple[Route, Cuts]] = [(route, NO_CUTS) for route in routes]
    if budget:
        attempts = [("native", budget.cuts(size)) for size in budget.partition_sizes()]
    failures = []
    _require_disk(group, blobs=1)
    for route, cuts in attempts:
        try:
            return _Attempt(group, steps, route, cuts, repairs).run()
        except Problem as problem:
            if problem.code not in (("out_of_memory",) if budget else _WORTH_ANOTHER_ROUTE):
                raise
            # Compilers hide a failed write behind other errors, and a blob is on disk twice for a moment.
            _require_disk(group, blobs=2)
            steps.progress.write(f"The {route} route failed: {problem.detail}\n")
            failures.append(problem)
    raise failures[0]


def _require_disk(group: Sequence[Checks], blobs: int) -> None:
    largest = max((checks.member for checks in group), key=lambda member: member.source_bytes)
    if shutil.disk_usage(largest.folder).free < blobs * largest.source_bytes + _SPARE_DISK_BYTES:
        raise OSError(errno.ENOSPC, "no room for the blob")


class _Attempt:
    """A build by one route, which compiles again after each repair."""

    def __init__(self, group: Sequence[Checks], steps: Steps, route: Route, cuts: Cuts, repairs: Repairs) -> None:
        self._group = group
        self._steps = steps
        self._route = route
        self._cuts = cuts
        self._repairs = repairs

    def run(self) -> list[Manifest]:
        for checks in self._group:
            checks.screen(self._route, self._cuts)
        while True:
            try:
                results = self._compile()
            except Crash as crash:
                self._repair_crash(crash)
                continue
            pairs = list(zip(self._group, results, strict=True))
            outcomes = [self._prove(checks, built) for checks, built in pairs]
            if not any(proved and proved["failure"] for proved in outcomes):
                return [self._manifest(*pair, proved) for pair, proved in zip(pairs, outcomes, strict=True)]

    def _compile(self) -> list[Built]:
        recipe, before = self._group[0].member.plan.recipe, len(self._steps.phases)
        plans = [checks.plan for checks in self._group]
        request: CompileRequest = {"recipe": recipe, "route": self._route, "models": plans, "cuts": self._cuts}
        try:
            results: list[Built] = self._steps.run("compile", request, recipe["target"]["environment"])
        finally:
            for checks in self._group:
                checks.phases += self._steps.phases[before:]
        return results

    def _repair_crash(self, crash: Crash) -> None:
        if crash.cause is None:
            raise crash
        _require_disk(self._group, blobs=2)
        failure: Failure = {
            "code": "compiler_crashed",
            "description": crash.detail,
            "case": None,
            "samples": None,
            "output": None,
            "error": INCOMPARABLE,
        }
        for checks in self._group:
            try:
                self._repairs.repair(checks, self._route, self._cuts, failure, self._steps.phases[-1].seconds)
                return
            except Problem as problem:
                if problem.code != crash.code or checks is self._group[-1]:
                    problem.extra |= crash.extra
                    raise

    def _prove(self, checks: Checks, built: Built) -> Proved | None:
        """Return None if nothing here can load the result. A failure is recorded, and a repair found for it."""
        if proofs.unprovable(checks.member.plan, shared=len(self._group) > 1):
            return None
        proved = checks.prove(self._route, self._cuts)
        if failure := proved["failure"]:
            checks.disprove(failure["description"], failure["samples"], [file["sha256"] for file in built["files"]])
            self._repairs.repair(checks, self._route, self._cuts, failure, built["compile_seconds"])
        return proved

    def _manifest(self, checks: Checks, built: Built, proved: Proved | None) -> Manifest:
        member, plan, target = checks.member, checks.member.plan, checks.member.plan.recipe["target"]
        records = checks.accept(proved) if proved else [proofs.unprovable(plan, shared=True)]
        load_seconds = proved["load_seconds"] if proved else None
        report = {
            **built,
            "nodes_on_cpu": sum(each["count"] for each in built["cpu_operators"]),
            "preparation": member.prepared["changes"],
            "phases": [*member.phases, *checks.phases],
            "startup": {"with_artifact_seconds": load_seconds, "without_artifact_seconds": built["compile_seconds"]},
            "proof": records[-1],
            "repairs": checks.repairs,
        }
        # A library's place on this machine means nothing on the one that opens the result.
        options = {name: Path(v).name if v.startswith("/") else v for name, v in built["provider_options"].items()}
        return Manifest.model_validate(
            {
                **built,
                "pipeline": PIPELINE_VERSION,
                "key": checks.key,
                "created_at": datetime.now(UTC),
                "target": target["name"],
                "fingerprint": target["fingerprint"],
                "platform": target["fingerprint"]["platform"],
                "toolchain": plan.build.toolchain,
                "route": self._route,
                "provider": target["provider"],
                "device": target["device"],
                "precision": plan.recipe["precision"],
                "provider_options": options,
                "source_arithmetic": member.prepared["arithmetic"],
                "group": [other.key for other in self._group if other is not checks],
                "report": report,
                "proofs": records,
                "disproofs": checks.disproofs,
            }
        )
