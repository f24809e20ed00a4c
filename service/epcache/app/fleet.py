"""What the fleet runs and lacks, and releases that leave no machine without an artifact."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

from epcache.app.service import Service
from epcache.app.submission import Submitter
from epcache.domain.errors import Outage
from epcache.domain.machine_kinds import describe
from epcache.store.namespace import machines
from epcache.store.namespace.cache import Cache
from epcache_base.problems import Problem
from epcache_client.protocol.builds import AcceptedJob, Result
from epcache_client.protocol.fleet import Coverage, FleetRow, FleetStatus, ModelSettings, Rollout
from epcache_client.protocol.models import AliasTarget, BundlePublication, ModelVersion, Publication, ResolveRequest
from epcache_client.protocol.names import LATEST, split_reference
from epcache_client.protocol.spec import BuildSpec, validated

_MAX_GAPS_CHECKED, _KINDS_NAMED, _TASKS_AT_ONCE = 200, 8, 20
_RETRY_SECONDS = 600

logger = logging.getLogger("epcache")


class FleetManager:
    def __init__(self, submitter: Submitter, cache: Cache) -> None:
        self._submitter = submitter
        self._cache = cache

    def status(self, name: str | None) -> FleetStatus:
        """Return who runs what, of one model or of all. Raises `not_found` for a model that there is not."""
        cache = self._cache
        name = cache.models.get(split_reference(name)[0]).name if name else None
        outcomes, rollouts = cache.machines.outcomes(name), []
        for alias in cache.releases.aliases(name):
            if alias.terms:
                tried, failures = cache.machines.tried(alias)
                names = {"alias": alias.alias, "version": alias.candidate, "previous": alias.version}
                fields = {field: f"{alias.name}:{tag}" for field, tag in names.items()}
                rollouts.append(
                    Rollout.model_validate({**fields, **dict(alias.terms), "machines": tried, "failures": failures})
                )
        rows, gaps = [_fleet_row(each) for each in outcomes], self._gaps(outcomes, rollouts)
        return FleetStatus(machines=cache.machines.count(name), rows=rows, gaps=gaps, rollouts=rollouts)

    def build(self, reference: str) -> list[Coverage]:
        """Build a version for every kind of machine that has reported on its model."""
        version = self._cache.models.get(reference).reference
        kinds = self._cache.machines.kinds(split_reference(version)[0])
        return [self._coverage(version, each.request, each.machines, build=True) for each in kinds]

    def configure(self, name: str, settings: ModelSettings) -> ModelSettings:
        """Replace a model's settings, and act on them for its newest version and for those of its aliases."""
        newest = self._cache.models.get(f"{name}:{LATEST}")
        self._cache.machines.configure(name, settings)
        released = {
            version for each in self._cache.releases.aliases(name) for version in (each.version, each.candidate)
        }
        self._cache.machines.plan_builds(name, {newest.version, *filter(None, released)})
        return settings

    def publish(self, name: str, version: str, publication: Publication | BundlePublication) -> ModelVersion:
        """Name files that are stored and held. If its aliases may not move, the version stays and none moves."""
        cache = self._cache
        self._keep_served_defaults(name, version, publication)
        guarded = [alias for alias in publication.aliases if cache.machines.kinds(name, alias)]
        published = cache.models.publish(
            name, version, publication.model_copy(update={"aliases": []}) if guarded else publication
        )
        cache.machines.plan_builds(name, [version])
        for alias in guarded:
            self._require_built(name, alias, version, f"{name}:{version} is stored, but")
        return cache.models.publish(name, version, publication) if guarded else published

    def point(self, name: str, alias: str, target: AliasTarget) -> ModelVersion:
        """Make or move an alias. Unless forced, raises `not_built` if its machines would have no artifact."""
        version = self._cache.models.get(f"{name}:{target.version}").version
        if not target.force and target.percent:
            self._require_built(name, alias, version, "The alias stays, since")
        return self._cache.models.point(name, alias, target.model_copy(update={"version": version}))

    def follow_up(self, task: Any) -> None:
        """Do a task of `machines.due_tasks`: start a build, or have an agent prove what has failed on a device."""
        version = f"{task.name}:{task.version}"
        if not task.failed_key:
            self._resolve(version, task.request, build=True)
        elif getattr(self._resolve(version, task.request), "key", None) == task.failed_key:
            self._resolve(version, task.request | {"require_device": True, "verify": "outputs"}, build=True)

    def _keep_served_defaults(self, name: str, version: str, publication: Publication | BundlePublication) -> None:
        """Raise `version_exists` if a push would change the builds that machines on an alias depend on."""
        cache = self._cache
        aliases = [each.alias for each in cache.releases.aliases(name) if version in (each.version, each.candidate)]
        if any(cache.machines.kinds(name, alias) for alias in aliases):
            served = cache.models.get(f"{name}:{version}").defaults.values_of(BuildSpec)
            if served != publication.values_of(BuildSpec):
                detail = f"Machines get {name}:{version} as it is built with {served or 'no options'}."
                raise Problem("version_exists", f"{detail} Give the same options, or push a new version.")

    def _require_built(self, name: str, alias: str, version: str, outcome: str) -> None:
        kinds = self._cache.machines.kinds(name, alias)
        current = next((each.version for each in self._cache.releases.aliases(name) if each.alias == alias), None)
        if current == version:
            return
        gaps = []
        for kind in kinds:
            new = self._coverage(f"{name}:{version}", kind.request, kind.machines)
            # Machines that nothing can be built for, now or before, lose nothing.
            is_loss = new.state == "refused" and self._coverage(f"{name}:{alias}", kind.request, 0).state == "built"
            if new.state == "not_built" or is_loss:
                gaps.append(new)
        if gaps:
            listed = "; ".join(map(_gap_text, gaps[:_KINDS_NAMED])) + "; and more" * (len(gaps) > _KINDS_NAMED)
            raise Problem(
                "not_built",
                f"{outcome} version {version} is not built for these machines on {name}:{alias}: {listed}. Run "
                f"`epcache model build {name}:{version}` and move the alias then, or force the move.",
                gaps=[each.model_dump() for each in gaps],
            )

    def _gaps(self, outcomes: Any, rollouts: list[Rollout]) -> list[Coverage]:
        asking, requests = Counter[tuple[str, str]](), {}
        candidates = {each.alias: [each.version] for each in rollouts}
        for row in (each for each in outcomes if each.request is not None):
            requests[row.kind], asked = row.request, f"{row.name}:{row.tag}"
            for reference in (asked, *candidates.get(asked, [])):
                asking[reference, row.kind] += row.machines
        found: dict[tuple[str, str], Coverage] = {}
        for (reference, kind), count in asking.most_common(_MAX_GAPS_CHECKED):
            coverage = self._coverage(self._version_of(reference), requests[kind], 0)
            found.setdefault((coverage.version, kind), coverage).machines += count
        return [each for each in found.values() if each.state != "built"]

    def _version_of(self, reference: str) -> str:
        try:
            return self._cache.models.get(reference).reference
        except Problem as problem:
            if problem.code != "not_found":
                raise
        return reference

    def _coverage(self, version: str, request: Mapping[str, Any], count: int, *, build: bool = False) -> Coverage:
        """Ask as that kind of machine would."""
        known = {**dict(describe(request)), "version": version, "machines": count}
        try:
            found = self._resolve(version, request, build=build)
        except Outage:
            raise
        except Problem as problem:
            if problem.code == "not_built":
                return Coverage(**known, state="not_built")
            return Coverage(**known, state="refused", detail=problem.detail)
        if isinstance(found, AcceptedJob):
            return Coverage(**known, state="building", target=found.order.builds[0].target, job=found.id)
        return Coverage(**known, state="built", target=found.target)

    def _resolve(self, version: str, request: Mapping[str, Any], *, build: bool = False) -> Result | AcceptedJob:
        def on_miss() -> None:
            if not build:
                raise not_built(version)

        return self._submitter.resolve(self._cache, validated(ResolveRequest, {**request, "model": version}), on_miss)


def not_built(version: str) -> Problem:
    """Return the miss of a machine that may not compile."""
    return Problem("not_built", f"{version} is not built for this machine. `epcache model build {version}` builds it.")


def run_due_tasks(service: Service, submitter: Submitter) -> None:
    """Start the builds and the proofs that reports have asked for. Any process may, since equal jobs are joined."""
    database = service.store.database
    with database.read() as connection:
        tasks = machines.due_tasks(connection, database.now(), _TASKS_AT_ONCE)
    for task in tasks:
        due_at = None
        try:
            FleetManager(submitter, service.cache(task.namespace)).follow_up(task)
        except Problem as problem:
            # An agent or a toolchain may yet come.
            if problem.is_transient or problem.code in ("no_fit", "unproven"):
                due_at = database.now() + _RETRY_SECONDS
            logger.info("Not started for the fleet: %s", problem.detail, extra={"model": f"{task.name}:{task.version}"})
        with database.write() as connection:
            machines.reschedule(connection, task, due_at)


def _gap_text(gap: Coverage) -> str:
    plugins = ", ".join(f"{provider} {version}" for provider, version in gap.plugins.items())
    asked = gap.options.get("target")
    text = (
        f"{gap.machines:,} with {gap.hardware}" + f" ({plugins})" * bool(plugins) + f" asking for {asked}" * bool(asked)
    )
    return f"{text}: {gap.detail.rstrip('.')}" if gap.detail else text


def _fleet_row(row: Any) -> FleetRow:
    fields = {**row._asdict(), **dict(describe(row.request)), "model": f"{row.name}:{row.tag}"}
    for column in ("version", "failed_version"):
        fields[column] = fields[column] and f"{row.name}:{fields[column]}"
    return FleetRow.model_validate(fields)
