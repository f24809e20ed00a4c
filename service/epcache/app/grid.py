"""What a device would get of each version for each target. The code that resolves says so, and nothing is built."""

import contextlib
from typing import Annotated, Literal, cast

from pydantic import Field

from epcache.app.bundles import Bundler
from epcache.app.devices import source_in_bundle
from epcache.app.fleet import not_built
from epcache.app.submission import Submitter
from epcache.domain.candidates import candidates_for
from epcache.domain.errors import Outage
from epcache.domain.results import Miss
from epcache.store.index.records import identity_of
from epcache.store.namespace.cache import Cache
from epcache_base.problems import Problem
from epcache_client.protocol.builds import BatchRequest, Job, Kind, Result
from epcache_client.protocol.bundles import BundleRequest
from epcache_client.protocol.models import ModelVersion, Reference, ResolveRequest
from epcache_client.protocol.spec import OpenModel, Size, StrictModel
from epcache_client.protocol.verification import Verified, least_of

_MAX_TARGETS = 64


class GridRequest(StrictModel):
    models: list[Reference] = Field(min_length=1, max_length=25)
    """Each is `NAME:TAG`."""
    targets: list[Annotated[str, Field(min_length=1)]] = Field(default=[], max_length=_MAX_TARGETS)
    """Those that any of the versions was tried for are added."""
    dims: dict[str, Size] = {}
    shapes: dict[str, list[Size]] = {}
    """What the devices ask for. By default, each version's own."""


class Cell(OpenModel):
    state: Literal["built", "building", "failed", "refused", "not_built"]
    """`failed` is of its last job, which may have been cancelled. A `refused` request would start no job."""
    kind: Kind | None = None
    key: str | None = None
    verified: Verified | None = None
    """The least of its models'."""
    emulated: bool = False
    """Whether an emulator ran any of those proofs."""
    compute_share: float | None = None
    """The least of its models'."""
    failed: list[str] = []
    """The models of a folder that are carried over, since they could not be compiled."""
    job: str | None = None
    phase: str | None = None
    code: str | None = None
    detail: str | None = None
    """These two say why a device gets nothing."""


class Grid(OpenModel):
    targets: list[str]
    cells: dict[str, dict[str, Cell]]
    """By the request's `models`, and then by target."""


class GridReader:
    def __init__(self, submitter: Submitter, cache: Cache) -> None:
        self._submitter = submitter
        self._cache = cache.for_looking()

    def read(self, request: GridRequest) -> Grid:
        """Return a cell for each version and target. Raises `not_found` for a version that there is not."""
        versions = {reference: self._cache.models.get(reference) for reference in request.models}
        targets = list(dict.fromkeys([*request.targets, *sorted(self._tried(list(versions.values())))]))[:_MAX_TARGETS]
        cells: dict[str, dict[str, Cell]] = {reference: {} for reference in versions}
        for reference, version in versions.items():
            for target in targets:
                wanted = ResolveRequest(model=reference, target=target, dims=request.dims, shapes=request.shapes)
                cells[reference][target] = self._cell(version, wanted)
        return Grid(targets=targets, cells=cells)

    def _tried(self, versions: list[ModelVersion]) -> set[str]:
        titles = [each.reference for each in versions]
        return {each.target for each in self._cache.artifacts_of(versions)} | self._cache.jobs.targets_of(titles)

    def _cell(self, version: ModelVersion, wanted: ResolveRequest) -> Cell:
        def on_miss() -> None:
            raise not_built(str(wanted.model))

        try:
            found = self._submitter.resolve(self._cache, wanted, on_miss)
        except Outage:
            raise
        except Problem as problem:
            return _without_result(problem, self._last_job(wanted))
        return _with_result(version, cast(Result, found))  # a job starts only after `on_miss`

    def _last_job(self, wanted: ResolveRequest) -> Job | None:
        """Return the last job of exactly this request, whoever asked, and under whichever version's name."""
        cache, targets = self._cache, self._submitter.targets_of(self._cache)
        with contextlib.suppress(Problem):  # resolving has met the same
            (build,) = candidates_for(wanted, cache.models.for_building(wanted.model), targets).builds
            if not isinstance(build, BundleRequest):
                batch = BatchRequest(builds=[build])
            elif plan := Bundler(cache).known_plan(build, targets):
                batch = plan.batch
            else:
                return None
            if isinstance(miss := cache.look_up(batch, targets), Miss):
                return cache.jobs.latest(identity_of(miss))
        return None


def _with_result(version: ModelVersion, found: Result) -> Cell:
    reports = [each.report for each in found.artifacts().values()]
    cell = Cell(
        state="built",
        kind=found.kind,
        key=found.key,
        verified=least_of([each.proof.verified for each in reports]),
        emulated=any(each.proof.by == "emulator" for each in reports),
        compute_share=min((each.compute_share for each in reports if each.compute_share is not None), default=None),
        failed=list(found.failures()),
    )
    if found.routings() and not version.device_source:
        refusal = source_in_bundle(version.reference)
        cell.code, cell.detail = refusal.code, refusal.detail
    return cell


def _without_result(problem: Problem, job: Job | None) -> Cell:
    if job and not job.finished_at:
        return Cell(state="building", job=job.id, phase=job.phase or job.status)
    if job and job.problem:
        return Cell(state="failed", job=job.id, code=job.problem.code, detail=job.problem.detail)
    if problem.code == "not_built":
        return Cell(state="not_built")
    return Cell(state="refused", code=problem.code, detail=problem.detail)
