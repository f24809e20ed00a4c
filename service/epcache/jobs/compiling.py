"""Compile and prove a group of prepared models, by the first route that works."""

import errno
import shutil
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from ep_context.compile.messages import Built, CompileRequest, Route
from ep_context.compile.options import provider_options
from epcache.jobs.budget import Budget
from epcache.jobs.child import Steps
from epcache.jobs.member import Member
from epcache.keys import PIPELINE_VERSION
from epcache.problems import Problem
from epcache_client.manifest import Manifest

_SPARE_DISK_BYTES = 1 << 20
_WORTH_ANOTHER_ROUTE = ("compile_failed", "compiler_crashed", "load_failed", "nothing_compiled")


def compile_group(members: Mapping[str, Member], steps: Steps, budget: Budget | None) -> list[Manifest]:
    """Leaves each member's files in its artifact folder. `members` are by key."""
    routes = next(iter(members.values())).plan.recipe["target"]["routes"]
    attempts: list[tuple[Route, int | None]] = [(route, None) for route in routes]
    if budget:
        attempts = [("native", size) for size in budget.partition_sizes()]
    failures = []
    _require_disk(members, blobs=1)
    for route, partition_bytes in attempts:
        try:
            return _attempt(members, steps, route, partition_bytes, budget)
        except Problem as problem:
            if problem.code not in (("out_of_memory",) if budget else _WORTH_ANOTHER_ROUTE):
                raise
            # Compilers hide a failed write behind other errors, and a blob is on disk twice for a moment.
            _require_disk(members, blobs=2)
            steps.progress.write(f"The {route} route failed: {problem.detail}\n")
            failures.append(problem)
    raise failures[0]


def _require_disk(members: Mapping[str, Member], blobs: int) -> None:
    largest = max(members.values(), key=lambda member: member.source_bytes)
    if shutil.disk_usage(largest.folder).free < blobs * largest.source_bytes + _SPARE_DISK_BYTES:
        raise OSError(errno.ENOSPC, "no room for the blob")


def _attempt(
    members: Mapping[str, Member], steps: Steps, route: Route, partition_bytes: int | None, budget: Budget | None
) -> list[Manifest]:
    recipe = next(iter(members.values())).plan.recipe
    request: CompileRequest = {
        "recipe": recipe,
        "route": route,
        "keys": {str(member.folder): key for key, member in members.items()},
        "partition_bytes": partition_bytes,
        "weight_room": budget.weight_room if budget else None,
    }
    results: list[Built] = steps.run("compile", request, recipe["target"]["environment"])
    compile_phase = steps.phases[-1]
    manifests = []
    for (key, member), built in zip(members.items(), results, strict=True):
        before = len(steps.phases)
        proof, load_seconds = member.prove(steps, shared=len(members) > 1)
        report = {
            **built,
            "nodes_on_cpu": sum(each["count"] for each in built["cpu_operators"]),
            "preparation": member.prepared["changes"],
            "phases": [*member.phases, compile_phase, *steps.phases[before:]],
            "startup": {"with_artifact_seconds": load_seconds, "without_artifact_seconds": built["compile_seconds"]},
            "proof": proof,
        }
        own = {"key": key, "group": sorted(members.keys() - {key}), "report": report, "proofs": [proof]}
        manifests.append(Manifest.model_validate({**built, **_provenance(member), "route": route, **own}))
    return manifests


def _provenance(member: Member) -> dict[str, object]:
    plan, target = member.plan, member.plan.recipe["target"]
    options = provider_options(plan.recipe)
    return {
        "pipeline": PIPELINE_VERSION,
        "created_at": datetime.now(UTC),
        "target": target["name"],
        "fingerprint": target["fingerprint"],
        "platform": target["fingerprint"]["platform"],
        "toolchain": plan.build.toolchain,
        "provider": target["provider"],
        "device": target["device"],
        "precision": plan.recipe["precision"],
        # A library's place on this machine means nothing on the one that opens the result.
        "provider_options": {name: Path(v).name if v.startswith("/") else v for name, v in options.items()},
        "source_arithmetic": member.prepared["arithmetic"],
    }
