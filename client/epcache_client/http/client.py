"""The typed client for the HTTP API."""

import os
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel

from epcache_base.digests import digest_of
from epcache_base.problems import Problem
from epcache_client.http import transfers
from epcache_client.http.cache_client import save_answers, save_quantised
from epcache_client.http.connection import Connection, parse
from epcache_client.http.deltas.download import SeedGroups, save_with_deltas
from epcache_client.local.downloads import Download
from epcache_client.local.input_files import Place, Places
from epcache_client.local.requests import build_request, bundle_request, publication_of
from epcache_client.local.saving.folder import Folder
from epcache_client.protocol.builds import (
    CACHED_HEADER,
    COUNTED_REFUSALS,
    MACHINE_HEADER,
    REPEAT_HEADER,
    TITLE_HEADER,
    AcceptedJob,
    BatchRequest,
    BatchResult,
    CompileResult,
    File,
    Job,
    JobList,
    Resolved,
    Result,
    Status,
)
from epcache_client.protocol.bundles import BundleList, BundleRequest, BundleResult, BundleSummary, PendingBundle
from epcache_client.protocol.fleet import (
    AliasHistory,
    AliasMove,
    Coverage,
    CoverageList,
    FleetStatus,
    MachineReport,
    ModelSettings,
)
from epcache_client.protocol.listings import (
    ArtifactList,
    ArtifactSummary,
    Delivery,
    DeliveryList,
    TargetList,
    WorkerInfo,
    WorkerList,
)
from epcache_client.protocol.manifest import DisproofHistory, Manifest
from epcache_client.protocol.models import (
    AliasTarget,
    BundlePublication,
    ModelList,
    ModelVersion,
    Publication,
    ResolveRequest,
)
from epcache_client.protocol.names import split_reference
from epcache_client.protocol.request_paths import check_paths
from epcache_client.protocol.spec import DEFAULT_TOOLCHAIN, validated
from epcache_client.terminal import silent

_PAGE = 500
_MAX_REMEMBERED_PATHS = _MAX_REMEMBERED_REQUESTS = 1000
_Result = TypeVar("_Result")
_RESOLVE_REPLIES: dict[tuple[int, str], type[Result | AcceptedJob]] = {
    (200, "artifact"): Resolved,
    (200, "bundle"): BundleResult,
    (202, "artifact"): AcceptedJob,
    (202, "bundle"): PendingBundle,
}


class Client:
    """Every method raises `Problem`. Transient errors are retried until `patience` seconds have brought no progress.

    `server` and `token` default to EPCACHE_SERVER and EPCACHE_TOKEN. `progress` is told what is going on. A
    `machine_id` puts the client on its side of a rollout.
    """

    def __init__(
        self,
        server: str | None = None,
        token: str | None = None,
        *,
        patience: float = 60,
        progress: Callable[[str], None] = silent,
        machine_id: str | None = None,
    ) -> None:
        if not (server := (server or os.environ.get("EPCACHE_SERVER", "")).strip()):
            raise Problem("invalid_request", "No server is named. Give its address, or set EPCACHE_SERVER.")
        token = os.environ.get("EPCACHE_TOKEN", "") if token is None else token
        self._server = Connection(server, token.strip(), patience, progress)
        self.machine_id = machine_id
        self._of_machine = {MACHINE_HEADER: machine_id} if machine_id else {}
        self._cached_key: str | None = None
        self._title: str | None = None
        # Downloads copy from both: the files of recent requests, and those that were saved.
        self._sources: list[Path] = []
        self._saved: list[Path] = []
        self._resolved = resolve_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections."""
        self._server.close()

    def ping(self, timeout: float = 5) -> None:
        """Raise `Problem` unless the server can take work."""
        self._server.send("GET", "/readyz", timeout=timeout)

    def targets(self, toolchain: str = DEFAULT_TOOLCHAIN) -> TargetList:
        """Return the targets of a toolchain, and why the others cannot be built."""
        return self._server.get(TargetList, "/v1/targets", toolchain=toolchain)

    def workers(self) -> list[WorkerInfo]:
        """Return the workers."""
        return self._server.get(WorkerList, "/v1/workers").workers

    def compile(
        self,
        model: Place,
        *,
        samples: Places = None,
        calibration: Places = None,
        reference: Place | None = None,
        **options: Any,
    ) -> CompileResult:
        """Compile an .onnx with its weight files.

        `samples` and `calibration` are each an .npz, a folder, a tar or a zip, or a list of those. `reference` is the
        float .onnx that the model was quantised from, and `options` are the fields of `Build`.
        """
        build, uploads = build_request(model, {"samples": samples, "calibration": calibration}, reference, options)
        return uploads.send(lambda files: self.build(BatchRequest(builds=[build]), files))[0]

    def build(self, order: BatchRequest, files: Mapping[str, Path] | None = None) -> list[CompileResult]:
        """Run a batch and return its results. `files` are by digest, and only those that the server lacks are read."""

        def attempt() -> list[CompileResult]:
            reply = self.submit(order, files)
            return reply.adopt(self.wait(reply.id)) if isinstance(reply, AcceptedJob) else reply

        # A job, too, can find that a stored file is damaged.
        return transfers.with_uploads(self._server, attempt, files or {})

    def submit(self, order: BatchRequest, files: Mapping[str, Path] | None = None) -> list[CompileResult] | AcceptedJob:
        """Return a batch's results if all are cached, or else the job that builds them."""
        return self._post("/v1/matrix", order, files, _batch_reply)

    def compile_bundle(
        self, folder: Place, *, samples: Places = None, calibration: Places = None, **options: Any
    ) -> BundleResult:
        """Compile every model of a folder.

        `samples` and `calibration` are as for `compile`, and may be `PATTERN:PATH`. `options` are the fields of
        `BundleRequest`.
        """
        request, uploads = bundle_request(folder, {"samples": samples, "calibration": calibration}, options)
        return uploads.send(lambda files: self.build_bundle(request, files))

    def build_bundle(self, request: BundleRequest, files: Mapping[str, Path] | None = None) -> BundleResult:
        """Wait for a folder's bundle, and return it. `files` are as for `build`."""
        return transfers.with_uploads(
            self._server, lambda: self.wait_for_bundle(self.submit_bundle(request, files)), files or {}
        )

    def submit_bundle(
        self, request: BundleRequest, files: Mapping[str, Path] | None = None
    ) -> BundleResult | PendingBundle:
        """Return a folder's bundle if it is cached, or else the job that compiles its models."""
        return self._post("/v1/bundles", request, files, _bundle_reply)

    def wait_for_bundle(self, reply: BundleResult | PendingBundle) -> BundleResult:
        """Return the bundle that `submit_bundle` replied with, once its job has ended."""
        found = reply
        while isinstance(found, PendingBundle):
            ended = self.wait(found.id)
            if ended.problem and ended.problem.status >= 500:  # asking for the bundle would be retried in vain
                found.adopt(ended)
            found = self._server.call("GET", _bundle_path(found.key), _bundle_reply, params={"job": found.id})
        return reply.adopt_bundle(found) if isinstance(reply, PendingBundle) else found

    def resolve(self, wish: ResolveRequest, files: Mapping[str, Path] | None = None) -> Result:
        """Wait for the best artifact that the request's machine can load, and return it. For a folder, its bundle."""
        return transfers.with_uploads(self._server, lambda: self._resolve(wish, files), files or {})

    def _resolve(self, request: ResolveRequest, files: Mapping[str, Path] | None) -> Result:
        tried = set()
        while True:
            reply = self.request(request, files)
            if not isinstance(reply, AcceptedJob):
                return reply
            try:
                if isinstance(reply, PendingBundle):
                    return self._for_machine(self.wait_for_bundle(reply), request)
                return self._for_machine(reply.adopt(self.wait(reply.id))[0].for_version(reply.version), request)
            except Problem as problem:
                # The server remembers a rejection, and goes on to the next best target. A `timeout` is none, so asking
                # again would only start the same job.
                if not problem.is_rejection or reply.order.builds[0].target in tried:
                    raise
                tried.add(reply.order.builds[0].target)

    def _for_machine(self, built: Result, request: ResolveRequest) -> Result:
        """Ask again if the worker's system was another, since only a hit has the machine's own provider options."""
        if request.machine and request.machine.platform != built.platform:
            hit = self.request(request.model_copy(update={"force": False}))
            if not isinstance(hit, AcceptedJob) and hit.key == built.key:
                return hit.model_copy(update={"cache": built.cache})
        return built

    def request(self, wish: ResolveRequest, files: Mapping[str, Path] | None = None) -> Result | AcceptedJob:
        """Return the best artifact or bundle for the request's machine if it is cached, or else its job."""
        # A machine asks again as it follows a job or an alias, and that is not another build in the server's figures.
        asked = digest_of(wish.model_dump(mode="json", exclude={"force"}))
        headers = self._of_machine | ({CACHED_HEADER: self._cached_key} if self._cached_key else {})
        if self._title:
            headers[TITLE_HEADER] = quote(self._title, errors="replace")
        if asked in self._resolved:
            return self._post("/v1/resolve", wish, files, _resolve_reply, headers | {REPEAT_HEADER: "true"})
        try:
            reply = self._post("/v1/resolve", wish, files, _resolve_reply, headers)
        except Problem as problem:
            if problem.code in COUNTED_REFUSALS:
                self._resolved.append(asked)
            raise
        self._resolved.append(asked)
        return reply

    def save(self, answer: Result | ModelVersion, folder: Place) -> Path:
        """Write an artifact, a bundle or a version's source into `folder`. Returns the path of the model or the folder.

        It replaces the earlier version there as a whole, and removes the files that only that needed. It raises
        `invalid_request` rather than replace a file that epcache did not write. A later call resumes a download that
        was cut off, and mends what a killed process left. A model from `resolve` gets `NAME.epcache.json` beside it.

        What the folder's files already hold is copied and not downloaded. So is what this client has lately saved
        elsewhere, and what the sources of its recent requests hold.
        """
        # One version's source may replace another's, also after it was compiled.
        sources = set() if isinstance(answer, ModelVersion) else {path.resolve() for path in self._sources}
        save_answers(self, [("", answer)], Folder(Path(folder)), sources, self._server.show)
        self._saved = _most_recent((Path(folder, file.name) for file in answer.files), self._saved)
        is_folder = answer.bundle is not None if isinstance(answer, ModelVersion) else answer.kind == "bundle"
        return Path(folder) if is_folder else Path(folder, answer.files[0].name)

    def save_quantized(self, result: Result, folder: Place) -> list[Path]:
        """Write the ONNX model that epcache has quantised into `folder`, or each of a bundle's, as `save` would.

        Returns the path of each, which is `NAME_quantized.onnx`. Raises `invalid_request` if there is none.
        """
        sources = {path.resolve() for path in self._sources}
        paths = save_quantised(self, result, Folder(Path(folder)), sources, self._server.show)
        return [Path(folder, path) for path in paths]

    def download(self, file: File, offset: int = 0) -> Iterator[bytes]:
        """Yield a file's bytes from `offset` on. The caller checks the digest."""
        return transfers.download(self._server, file, offset)

    def push(
        self, model: Place, reference: str, *, samples: Places = None, calibration: Places = None, **fields: Any
    ) -> ModelVersion:
        """Upload a model or folder as `NAME:VERSION`. `fields` are `aliases` and its defaults, as in `Publication`."""
        split_reference(reference)
        publication, uploads = publication_of(model, {"samples": samples, "calibration": calibration}, fields)
        return uploads.send(lambda files: self.publish(reference, publication, files))

    def publish(
        self, reference: str, publication: Publication | BundlePublication, files: Mapping[str, Path]
    ) -> ModelVersion:
        """Create `NAME:VERSION` from digests. Of `files`, by digest, those that the server lacks are uploaded."""
        check_paths(publication)
        self._remember(files.values())
        path, body = (
            f"/v1/models/{_checked_reference(reference)}",
            publication.model_dump(mode="json", exclude_defaults=True),
        )
        return transfers.with_uploads(
            self._server, lambda: self._server.request(ModelVersion, "PUT", path, json=body), files
        )

    def point(self, alias: str, version: str, **terms: Any) -> ModelVersion:
        """Make `NAME:ALIAS` stand for `version`. `terms` are `percent`, `force`, `max_failures` and `min_machines`."""
        body = validated(AliasTarget, {"version": version, **terms}).model_dump(exclude_unset=True)
        return self._server.request(ModelVersion, "PUT", f"/v1/aliases/{_checked_reference(alias)}", json=body)

    def alias_history(self, alias: str) -> list[AliasMove]:
        """Return the moves of `NAME:ALIAS`, the newest first."""
        return self._server.get(AliasHistory, f"/v1/aliases/{_checked_reference(alias)}").moves

    def fleet(self, name: str | None = None) -> FleetStatus:
        """Return what the machines have reported, on one model or on all."""
        return self._server.get(FleetStatus, "/v1/fleet", model=name)

    def build_for_fleet(self, reference: str) -> list[Coverage]:
        """Build a version for every kind of machine that has reported on its model, and return what each now gets."""
        path, tried = f"/v1/fleet/builds/{_checked_reference(reference)}", set[str | None]()
        while True:
            kinds, has_rejection = self._server.request(CoverageList, "POST", path).kinds, False
            for each in kinds:
                if each.job and (problem := self.wait(each.job).problem):
                    each.state, each.detail = "refused", problem.detail
                    has_rejection |= (
                        Problem.from_document(problem.model_dump()).is_rejection and each.target not in tried
                    )
                elif each.job:
                    each.state = "built"
            # The server remembers a rejection, and goes on to the next best target.
            if not has_rejection:
                return kinds
            tried.update(each.target for each in kinds)

    def configure_model(self, name: str, *, build_for_fleet: bool) -> ModelSettings:
        """Replace a model's settings."""
        path = f"/v1/fleet/settings/{_checked_reference(name)}"
        return self._server.request(ModelSettings, "PUT", path, json={"build_for_fleet": build_for_fleet})

    def report(self, report: MachineReport) -> None:
        """Say how a named model has started on a machine. It is tried once."""
        with self._server.stream("POST", "/v1/reports", content=report.model_dump_json(exclude_none=True), timeout=3):
            pass

    def model(self, reference: str) -> ModelVersion:
        """Return the version that `NAME:TAG` stands for."""
        path = f"/v1/models/{_checked_reference(reference)}"
        return self._server.request(ModelVersion, "GET", path, headers=self._of_machine)

    def models(self, name: str | None = None) -> Iterator[ModelVersion]:
        """Yield the versions of one model, or of all."""
        after = None
        while page := self._server.get(ModelList, "/v1/models", name=name, limit=_PAGE, after=after).models:
            yield from page
            after = f"{page[-1].name}:{page[-1].version}"

    def delete_model(self, reference: str) -> None:
        """Delete an alias, or a version that no alias points to."""
        self._server.send("DELETE", f"/v1/models/{_checked_reference(reference)}")

    def jobs(self, status: Status | None = None) -> Iterator[Job]:
        """Yield the jobs, newest first."""
        before = None
        while page := self._server.get(JobList, "/v1/jobs", status=status, before=before).jobs:
            yield from page
            before = page[-1].id

    def job(self, job_id: str) -> Job:
        """Return a job as it is now."""
        return self._server.get(Job, f"/v1/jobs/{_path_segment(job_id)}")

    def wait(self, job_id: str) -> Job:
        """Wait until a job has ended, and return it. A failed job is returned, not raised."""
        return self._server.retry(lambda: self._follow(_path_segment(job_id)))

    def log(self, job_id: str) -> str:
        """Return a job's log."""
        return self._server.call("GET", f"/v1/jobs/{_path_segment(job_id)}/log", lambda response: response.text)

    def cancel(self, job_id: str) -> Job:
        """Cancel a job and return it."""
        return self._server.request(Job, "POST", f"/v1/jobs/{_path_segment(job_id)}/cancel")

    def deliveries(self) -> Iterator[Delivery]:
        """Yield the hooks' deliveries, newest first."""
        before = None
        while page := self._server.get(DeliveryList, "/v1/deliveries", before=before).deliveries:
            yield from page
            before = page[-1].id

    def retry(self, delivery_id: str) -> Delivery:
        """Have a delivery tried again, and return it."""
        return self._server.request(Delivery, "POST", f"/v1/deliveries/{_path_segment(delivery_id)}/retry")

    def artifacts(self) -> Iterator[ArtifactSummary]:
        """Yield the artifacts, in the order of their keys."""
        after = None
        while page := self._server.get(ArtifactList, "/v1/artifacts", limit=_PAGE, after=after).artifacts:
            yield from page
            after = page[-1].key

    def manifest(self, key: str) -> Manifest:
        """Return an artifact's manifest."""
        return self._server.get(Manifest, f"/v1/artifacts/{_path_segment(key)}")

    def check(self, key: str) -> None:
        """Have the stored files hashed again, so that a damaged artifact is rebuilt when it is next asked for."""
        self._server.send("POST", f"/v1/artifacts/{_path_segment(key)}/check")

    def check_copy(self, key: str, digests: Iterable[str]) -> None:
        """Raise `disproved` if a copy of an artifact, given by the SHA-256 of each file, was shown to be wrong."""
        self._server.send("GET", f"/v1/artifacts/{_path_segment(key)}/copy", params={"sha256": list(digests)})

    def disproofs(self, key: str) -> DisproofHistory:
        """Return a key's disproofs and reinstatements, with who caused each, even if its artifact is gone."""
        return self._server.get(DisproofHistory, f"/v1/artifacts/{_path_segment(key)}/disproofs")

    def reinstate(self, key: str, *, every: bool = False) -> DisproofHistory:
        """Undo the disproofs of a key's latest build that has any, or with `every`, of all. It needs `admin`."""
        path = f"/v1/artifacts/{_path_segment(key)}/reinstate"
        return self._server.request(DisproofHistory, "POST", path, params={"every": every})

    def pin(self, key: str, pinned: bool = True) -> None:
        """Keep an artifact from eviction, or with `pinned=False` allow it again."""
        self._server.send("PUT" if pinned else "DELETE", f"/v1/artifacts/{_path_segment(key)}/pin")

    def delete(self, key: str) -> None:
        """Delete an artifact."""
        self._server.send("DELETE", f"/v1/artifacts/{_path_segment(key)}")

    def bundle(self, key: str) -> BundleResult:
        """Return a bundle with the files that it has now. One that is being compiled is waited for."""
        return self.wait_for_bundle(self._server.call("GET", _bundle_path(key), _bundle_reply))

    def bundles(self) -> Iterator[BundleSummary]:
        """Yield the bundles, in the order of their keys."""
        after = None
        while page := self._server.get(BundleList, "/v1/bundles", limit=_PAGE, after=after).bundles:
            yield from page
            after = page[-1].key

    def check_bundle(self, key: str) -> None:
        """Have a bundle's stored files hashed again, as `check` does."""
        self._server.send("POST", f"{_bundle_path(key)}/check")

    def pin_bundle(self, key: str, pinned: bool = True) -> None:
        """Keep a bundle and all its artifacts from eviction, or with `pinned=False` allow it again."""
        self._server.send("PUT" if pinned else "DELETE", f"{_bundle_path(key)}/pin")

    def delete_bundle(self, key: str) -> None:
        """Delete a bundle with its artifacts, except those that are pinned or part of another."""
        self._server.send("DELETE", _bundle_path(key))

    def _remember(self, sources: Collection[Path]) -> None:
        """Let later downloads copy from these files and folders."""
        self._sources = _most_recent(sources, self._sources)

    def _transfer(self, write: Callable[[Download], None], seeds: SeedGroups) -> None:
        save_with_deltas(self._server, lambda: [self._sources, *seeds(), self._saved], self.download, write)

    def _post(
        self,
        path: str,
        body: BaseModel,
        files: Mapping[str, Path] | None,
        read: Callable[[httpx.Response], _Result],
        headers: Mapping[str, str] = {},
    ) -> _Result:
        def post() -> _Result:
            self._server.show("looking in the cache")
            return self._server.call("POST", path, read, params={"wait": False}, json=fields, headers=headers)

        check_paths(body)
        self._remember((files or {}).values())
        # Without the defaults, which a server that lacks an option would refuse.
        fields = body.model_dump(mode="json", exclude_defaults=True)
        return transfers.with_uploads(self._server, post, files or {})

    def _follow(self, job_id: str) -> Job:
        seen = set[str | None]()
        # The server speaks every ten seconds, so a longer silence is a dead connection.
        with self._server.stream("GET", f"/v1/jobs/{job_id}/events", timeout=45) as response:
            for line in _lines(response):
                self._server.made_progress()
                if line.startswith(b"data:"):
                    job = parse(Job, line.removeprefix(b"data:"))
                    seen.add(job.phase)
                    # A phase can begin and end between two looks at the job.
                    for phase in (
                        phase for each in job.results if each.cache == "miss" for phase in each.report.phases
                    ):
                        if phase.name not in seen:
                            seen.add(phase.name)
                            self._server.show(f"{phase.name} took {phase.seconds:.2f} s")
                    self._server.show(job.phase or job.status)
                    if job.finished_at:
                        return job
        raise Problem("unavailable", f"The server stopped reporting on the job, which is kept: /v1/jobs/{job_id}.")


def resolve_memory() -> deque[str]:
    """Return a place for the digests of the latest resolve requests that were answered."""
    return deque(maxlen=_MAX_REMEMBERED_REQUESTS)


def _most_recent(new: Iterable[Path], earlier: Sequence[Path]) -> list[Path]:
    return list(dict.fromkeys([*(Path(path).absolute() for path in new), *earlier]))[:_MAX_REMEMBERED_PATHS]


def _batch_reply(response: httpx.Response) -> list[CompileResult] | AcceptedJob:
    if response.status_code == 202:
        return parse(AcceptedJob, response.content)
    return parse(BatchResult, response.content).results


def _bundle_reply(response: httpx.Response) -> BundleResult | PendingBundle:
    if response.status_code == 202:
        return parse(PendingBundle, response.content)
    return parse(BundleResult, response.content)


def _resolve_reply(response: httpx.Response) -> Result | AcceptedJob:
    kind = parse(_Tagged, response.content).kind
    if (reply_type := _RESOLVE_REPLIES.get((response.status_code, kind))) is None:
        raise Problem("invalid_request", f"The server answers with a {kind!r}. Upgrade this client to read that.")
    return parse(reply_type, response.content)


class _Tagged(BaseModel):
    kind: str = "artifact"


def _bundle_path(key: str) -> str:
    return f"/v1/bundles/{_path_segment(key)}"


def _checked_reference(reference: str) -> str:
    split_reference(reference)
    return reference


def _path_segment(text: str) -> str:
    return quote(text, safe="").replace(".", "%2E")


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """Yield whole lines. httpx's own would also break at U+2028, which a name may hold, and yield a cut-off line."""
    rest = b""
    for chunk in response.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines
