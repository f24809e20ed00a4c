"""The cache of one namespace: look a request up, hold its sources, and read what is stored."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path

from sqlalchemy import select

from epcache.config.settings import Settings
from epcache.domain import keys, proofs
from epcache.domain.agents import WithAgents, needs_agent, require_crew
from epcache.domain.bundle_layout import source_digests
from epcache.domain.errors import Outage
from epcache.domain.results import Hit, Miss, Outcomes, disproved, result_for
from epcache.domain.targets import Catalog, Plan, Targets, groups_of
from epcache.store.index.disproof_record import Faults
from epcache.store.index.pages import PageQuery
from epcache.store.index.schema import artifacts, bundle_members, bundles
from epcache.store.namespace import tasks
from epcache.store.namespace.agents import Agents
from epcache.store.namespace.artifact_list import list_artifacts
from epcache.store.namespace.artifacts import Artifacts, DamagedError, no_such_artifact
from epcache.store.namespace.bundles import Bundles
from epcache.store.namespace.disproofs import Disproofs
from epcache.store.namespace.jobs import Jobs
from epcache.store.namespace.machines import Machines
from epcache.store.namespace.models import Models
from epcache.store.namespace.releases import Releases
from epcache.store.namespace.snapshots import SnapshotDigests
from epcache.store.namespace.stored_files import Outlines, StoredFiles
from epcache.store.namespace.tasks import TaskId
from epcache.store.store import Store
from epcache_base.problems import Problem
from epcache_client.protocol.builds import BatchRequest, CompileResult, Source
from epcache_client.protocol.bundles import BundleRequest, FolderSource
from epcache_client.protocol.input_data import check_source
from epcache_client.protocol.layout import is_model
from epcache_client.protocol.listings import ArtifactSummary
from epcache_client.protocol.manifest import Actor, Manifest
from epcache_client.protocol.models import ModelVersion, ResolveRequest
from epcache_client.protocol.names import is_digest

_MAX_ARTIFACTS = 1000


def missing_uploads(digests: list[str]) -> Problem:
    """Return the problem that tells a client which files to upload."""
    detail = f"{len(digests)} of the files are not here. PUT each to /v1/uploads/SHA256, and submit again."
    return Problem("missing_uploads", detail, missing=digests)


class Cache:
    def __init__(
        self, settings: Settings, store: Store, namespace: str, actor: Actor | None = None, *, records_use: bool = True
    ) -> None:
        """`actor` is whom the records name for what is done through this object."""
        self.actor = actor
        self.records_use = records_use
        self.settings = settings
        self.store = store
        self.namespace = namespace
        self.files = StoredFiles(store, namespace)
        self.artifacts = Artifacts(store, namespace, self.files, records_use=records_use)
        self.bundles = Bundles(store, namespace, settings.keep_failed_hours * 3600, records_use=records_use)
        self.outlines = Outlines(store.database, namespace)
        self.disproofs = Disproofs(store, namespace)
        self.faults = Faults(store.database, namespace)
        self.jobs = Jobs(store, namespace, settings.callbacks_of(namespace), settings.keep_failed_hours * 3600, actor)
        self.models = Models(store, namespace, actor)
        self.releases = Releases(store.database, namespace)
        self.snapshot_digests = SnapshotDigests(store.database, namespace)
        self.machines = Machines(store.database, namespace)
        self.agents = Agents(settings, store, namespace)

    def used_by(self, actor: Actor | None) -> "Cache":
        """Return the same cache, for somebody else."""
        return Cache(self.settings, self.store, self.namespace, actor)

    def for_looking(self) -> "Cache":
        """Return the same cache, in which reading a result does not keep it from eviction."""
        return Cache(self.settings, self.store, self.namespace, self.actor, records_use=False)

    def targets(self, workers: Catalog, aliases: Mapping[str, str]) -> Targets:
        """Return the workers' targets and those of the namespace's agents, as they are for one request."""
        return Targets(WithAgents(workers, self.agents.all), aliases)

    def require_agents(self, miss: Miss) -> None:
        """Raise `no_worker` or `unproven` if a build needs an agent for which it is no use waiting."""
        groups = [plans for group in miss.groups if needs_agent(plans := list(group.values()))]
        agents = self.agents.all() if groups else []
        for plans in groups:
            require_crew(plans, agents, self.settings.agent_wait)

    def look_up(self, request: BatchRequest, targets: Targets) -> Hit | Miss:
        """Return what the index alone can answer of a request. Raises for one that cannot be built."""
        for build in request.builds:
            check_source(dict(build))
        plans = dict(enumerate(map(targets.plan, request.builds)))
        if request.share_weights and not any(plan.recipe["target"]["shares_weights"] for plan in plans.values()):
            raise Problem("cannot_share", "None of these targets can share weights. Leave share_weights out.")
        miss = Miss(list(plans.values()), request.share_weights, {}, [])
        for group in groups_of(plans, request.share_weights):
            try:
                found = self.look_up_group(list(group.values()))
            except Problem as problem:
                if len(plans) == 1 or isinstance(problem, Outage):
                    raise
                found = None  # the job reports it among the others
            if found is None:
                miss.groups.append(group)
            else:
                miss.cached.update(zip(group, found, strict=True))
        return miss if miss.groups else Hit([miss.cached[position] for position in plans])

    def look_up_group(self, group: Sequence[Plan], asked_at: datetime | None = None) -> list[CompileResult] | None:
        """Return the results of plans that are compiled together; None unless all are cached and proven as they ask.

        One that was compiled since `asked_at` counts as joined, and is new enough for a plan that forces a compile.
        """
        results = []
        for plan, request_key in zip(group, keys.request_keys(group), strict=True):
            try:
                manifest = self.artifacts.by_request(request_key)
            except DamagedError:
                return None
            if not manifest or manifest.disproved:
                return None
            is_new = asked_at is not None and manifest.created_at >= asked_at
            proof = proofs.covering_proof(manifest, plan)
            if not proof or (plan.build.force and not is_new):
                return None
            results.append(result_for(manifest, plan.build, proof, "joined" if is_new else "hit"))
        return results

    def settle(self, task: TaskId, worker: str | None, outcomes: Outcomes) -> bool:
        """End a task with its outcomes, if it is that worker's, or for None nobody's. Returns whether it was."""
        with self.store.database.write() as connection:
            if (log := tasks.remove(connection, task, worker)) is None:
                return False
            self.jobs.settle(connection, task.job, outcomes, log)
            tasks.summarise(connection, task.job, self.store.database.now())
        self.store.collector.collect()
        return True

    @contextlib.contextmanager
    def sources_of(self, request: BatchRequest | Source | FolderSource, received: Mapping[str, Path]) -> Iterator[None]:
        """Hold a request's files for the block: those `received`, by digest, and the rest from the store.

        Raises `missing_uploads` or `too_large`.
        """
        digests = request.digests()
        if len(digests) > self.settings.max_upload_files:
            raise Problem(
                "too_large", f"A request has at most {self.settings.max_upload_files:,} files (max_upload_files)."
            )
        with self.store.task() as task:
            if stored := digests - received.keys():
                self.store.hold(self.namespace, task, stored)
            if missing := sorted(filter(self.files.find_damage, stored)):
                raise missing_uploads(missing)
            self.files.put(task, {digest: received[digest] for digest in digests - stored})
            yield

    def manifest(self, key: str, *, rehash: bool = False) -> Manifest:
        """Return an artifact's manifest. Raises `not_found`, also for damage, which `rehash` looks harder for."""
        try:
            manifest = self.artifacts.get(key, rehash=rehash)
        except DamagedError as damage:
            raise damaged(damage) from None
        if manifest is None:
            raise no_such_artifact(key)
        manifest.predates_checks = manifest.pipeline < keys.PIPELINE_VERSION
        return manifest

    def describe(self, key: str) -> Manifest:
        """Return an artifact's manifest with what machines have reported of it. That is no use of the artifact."""
        manifest = self.for_looking().manifest(key)
        manifest.self_tests_passed, manifest.self_tests_failed = self.machines.self_tests(key)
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

    def digests_of(self, request: BatchRequest | BundleRequest | ResolveRequest) -> set[str]:
        """Return the digest of each file that a request names, itself or through a named model that exists."""
        if not isinstance(request, ResolveRequest):
            return request.digests()
        digests = {*request.files.values(), *request.folder.values()}
        if request.model and is_digest(request.model):
            digests.add(request.model.lower())
        elif request.model:
            with contextlib.suppress(Problem):
                digests |= self.models.get(request.model).source.digests()
        return digests

    def is_pinned(self, key: str) -> bool:
        """Return whether an artifact is pinned, by itself or with a bundle."""
        alone = select(artifacts.c.key).filter_by(namespace=self.namespace, key=key, pinned=True)
        members = select(bundle_members.c.bundle).filter_by(namespace=self.namespace, artifact=key)
        in_bundle = select(bundles.c.key).filter_by(namespace=self.namespace, pinned=True)
        with self.store.database.read() as connection:
            return bool(connection.scalar(alone) or connection.scalar(in_bundle.where(bundles.c.key.in_(members))))

    def summaries(self, wanted: PageQuery, versions: Iterable[ModelVersion] = ()) -> list[ArtifactSummary]:
        """Return a page of artifacts. With `versions`, only those of their files, whichever request compiled them."""
        sources = {each.reference: self.source_digests(each) for each in versions}
        page = list_artifacts(self.store.database, self.namespace, wanted, sources)
        containing = self.bundles.containing([each.key for each in page])
        for each in page:
            each.bundles, each.bundle_titles = list(containing[each.key]), list(containing[each.key].values())
        return page

    def artifacts_of(self, versions: Sequence[ModelVersion]) -> list[ArtifactSummary]:
        """Return the last used artifacts of these versions' files."""
        return self.summaries(PageQuery(_MAX_ARTIFACTS, by_use=True), versions)

    def source_digests(self, version: ModelVersion) -> list[str]:
        """Return the source digest of a version's model, or of each of its folder's models that has been read."""
        if version.bundle is None:
            return [keys.source_digest(version.source.model, version.source.files)]
        folder = version.source.files
        return source_digests(folder, self.outlines.get({folder[path] for path in folder if is_model(path)}))


def damaged(cause: object) -> Problem:
    """Return the problem for an artifact that cannot be read back."""
    return Problem("not_found", f"The artifact is damaged: {cause}. Compile the model again.")
