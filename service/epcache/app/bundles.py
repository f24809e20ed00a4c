"""Look a folder up, and put its bundle together once its models are compiled."""

import contextlib
import posixpath
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from epcache.domain import chat
from epcache.domain.bundle_layout import BundleLayout, BundlePlan, Outline, chat_configs, models_of, plan_bundle
from epcache.domain.bundle_results import (
    BundleContents,
    bundle_result,
    by_model,
    failures_in,
    require_usable,
)
from epcache.domain.downloads import Download, blob_download, file_download
from epcache.domain.errors import Outage
from epcache.domain.genai import rewrite_genai_config
from epcache.domain.results import Hit, Outcomes, result_for
from epcache.domain.targets import Targets
from epcache.store.index.pages import PageQuery
from epcache.store.namespace.artifacts import DamagedError
from epcache.store.namespace.bundles import StoredBundle, no_such_bundle
from epcache.store.namespace.cache import Cache, missing_uploads
from epcache.store.namespace.reader import read
from epcache.uploads.outlines import read_outlines
from epcache.uploads.spool import Spools
from epcache_base.problems import Problem, listing
from epcache_client.protocol.builds import (
    ACTIVE,
    AcceptedJob,
    Build,
    CacheState,
    CompileResult,
    Job,
    ProblemDocument,
    StoredFile,
)
from epcache_client.protocol.bundles import BundleRequest, BundleResult, BundleSummary, PendingBundle, index_file
from epcache_client.protocol.layout import GENAI_CONFIG, INDEX_FILE
from epcache_client.protocol.manifest import Manifest

_MAX_CONFIG_BYTES = 1 << 20
_Value = TypeVar("_Value")


class Bundler:
    """A bundle's job is an ordinary one. Whoever first looks at the bundle after that job's end puts it together."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def known_plan(self, request: BundleRequest, targets: Targets) -> BundlePlan | None:
        """Return a request's plan, if none of its models has to be read for that. Raises if it cannot be built."""
        digests = set(models_of(request).values())
        targets.resolve(request)
        outlines = self._known_outlines(digests, request)
        configs = chat_configs(request, targets)
        if len(outlines) < len(digests) or any(map(self._cache.files.find_damage, configs.values())):
            return None
        return plan_bundle(request, outlines, targets, self._read_configs(configs))

    def look_up(self, request: BundleRequest, targets: Targets) -> BundleResult | None:
        """Return the bundle if the index alone can answer the request. Raises for one that cannot be built."""
        plan = self.known_plan(request, targets)  # with `force` too, so that a refusal precedes any upload
        if request.force or not plan:
            return None
        stored = self.catch_up(plan.key)
        if not (stored and stored.contents and self._has_files(stored.contents)):
            return None
        builds = dict(zip(plan.layout.chosen, plan.batch.builds, strict=True))
        wanted = stored.contents.artifacts
        found = self._cache.look_up(
            plan.batch.model_copy(update={"builds": [builds[each] for each in wanted]}), targets
        )
        if not isinstance(found, Hit) or [each.key for each in found.results] != list(wanted.values()):
            return None
        return bundle_result(plan.key, plan.layout, stored.contents, dict(zip(wanted, found.results, strict=True)))

    @contextlib.contextmanager
    def planning(self, request: BundleRequest, received: Mapping[str, Path], targets: Targets) -> Iterator[BundlePlan]:
        """Yield the plan of a request, and hold its files for the block. Raises `missing_uploads`."""
        digests = set(models_of(request).values())
        outlines = self._known_outlines(digests, request)
        # Before the store takes these files over, from where they might have to be downloaded again.
        outlines |= self._outline(
            {digest: received[digest] for digest in (digests & received.keys()) - outlines.keys()}
        )
        with self._cache.sources_of(request, received):
            outlines |= self._outline_stored(digests - outlines.keys())
            self._cache.outlines.put({digest: each for digest, each in outlines.items() if each.is_final})
            yield plan_bundle(request, outlines, targets, self._read_configs(chat_configs(request, targets)))

    def assemble(self, plan: BundlePlan, outcomes: Outcomes, title: str | None) -> BundleResult:
        """Store and return the bundle of builds that needed no job. Raises `bundle_failed`."""
        by_path = {path: outcomes[position] for position, path in enumerate(plan.layout.chosen)}
        failures = by_model({path: each for path, each in by_path.items() if isinstance(each, Problem)}, plan.layout)
        results = {
            path: each
            for path, each in by_path.items()
            if isinstance(each, CompileResult) and plan.layout.sources[path] not in failures
        }
        require_usable(failures, plan.layout)
        self._cache.bundles.add(plan, title)
        with self._abandoning(plan.key, plan.layout, None):
            contents = self._complete(plan.key, plan.layout, results, failures, None)
        return bundle_result(plan.key, plan.layout, contents, results)

    def wait_for(self, plan: BundlePlan, job: AcceptedJob, title: str | None) -> PendingBundle:
        """Record that the bundle is to be made of this job's results."""
        self._cache.bundles.add(plan, title, job.id)
        return _pending(plan.key, job, job.cache)

    def follow(self, key: str, job_id: str | None = None) -> BundleResult | PendingBundle:
        """Return a bundle, or the job that it waits for. With `job_id`, as that job left it, or that job's problem."""
        stored = self._cache.bundles.get(key)
        if stored and not stored.contents:
            job_id = job_id or stored.job
        if not (stored and job_id):
            return self.get(key)
        job = self._cache.jobs.get(job_id)
        if job.status in ACTIVE:
            return _pending(key, job, "joined")
        if job.id == stored.job:
            stored = self._take_results(stored, job)
        results, _ = self._results_of(job, stored.layout)
        if stored.contents and stored.contents.artifacts == {path: each.key for path, each in results.items()}:
            return bundle_result(key, stored.layout, stored.contents, results)
        return self.follow(key)  # another job has taken this one's place

    def get(self, key: str, *, rehash: bool = False) -> BundleResult:
        """Return a bundle that is whole. Raises `not_found`, or `disproved` if one of its artifacts is."""
        stored = self.catch_up(key)
        if not (stored and stored.contents and self._has_files(stored.contents, rehash=rehash)):
            raise no_such_bundle(key)
        results = {
            path: _result(self._cache.manifest(artifact, rehash=rehash), path, stored.layout, "hit")
            for path, artifact in stored.contents.artifacts.items()
        }
        return bundle_result(key, stored.layout, stored.contents, results)

    def page(self, wanted: PageQuery) -> list[BundleSummary]:
        """Return a page of bundles, including those whose job has only just ended."""
        for key in self._cache.bundles.with_ended_job():
            self.catch_up(key)
        return self._cache.bundles.page(wanted)

    def download(self, key: str, path: str) -> Download:
        """Return one file of a bundle. Raises `not_found`."""
        if file := self._cache.bundles.plain_files(key).get(path):
            if fault := self._cache.files.find_damage(file.sha256):
                raise Problem("not_found", f"The bundle's stored file {path!r} {fault}. Ask for its folder again.")
            return blob_download(file)
        files = self.downloads(self.get(key))
        if path not in files:
            raise Problem("not_found", f"The bundle has no file {path!r}, only {listing(files)}.")
        return files[path]

    def downloads(self, bundle: BundleResult) -> dict[str, Download]:
        """Return every file of a bundle, by path. Raises `not_found` if an artifact has been replaced since."""
        found = {file.name: blob_download(file) for file in bundle.files}
        found[INDEX_FILE] = Download([index_file(bundle)], bundle.files[0].sha256)
        for path, result in bundle.models.items():
            manifest = self._cache.servable(result.key)
            is_embedded = bool(manifest.embedded and manifest.embedded.sha256 == result.files[0].sha256)
            found[path] = file_download(manifest, result.model, is_embedded)
            if found[path].etag != result.files[0].sha256:
                raise Problem(
                    "not_found", f"The artifact of {path!r} has just been replaced. Ask for the bundle again."
                )
        return found

    def catch_up(self, key: str) -> StoredBundle | None:
        """Return a bundle's record, after it has taken the results of a job that has ended."""
        stored = self._cache.bundles.get(key)
        if not (stored and stored.job):
            return stored
        try:
            with self._abandoning(key, stored.layout, stored.job):
                job = self._cache.jobs.get(stored.job)
            return stored if job.status in ACTIVE else self._take_results(stored, job)
        except Outage:
            raise
        except Problem:  # it is told to those who ask with the job's id
            return stored._replace(job=None)

    def _take_results(self, stored: StoredBundle, job: Job) -> StoredBundle:
        with self._abandoning(stored.key, stored.layout, job.id):
            results, failures = self._results_of(job, stored.layout)
            contents = self._complete(stored.key, stored.layout, results, failures, job.id)
        return stored._replace(contents=contents, job=None)

    def _results_of(self, job: Job, layout: BundleLayout) -> tuple[dict[str, CompileResult], dict[str, Problem]]:
        """Return the results and the failures of a job that has ended, by path. Raises if they make no bundle."""
        if not job.problem:
            accepted = AcceptedJob(**dict(job), cache="miss")
            return dict(zip(layout.chosen, accepted.adopt(job), strict=False)), {}
        failures = failures_in(Problem.from_document(job.problem.model_dump()), layout)
        require_usable(failures, layout)
        # A job that failed keeps no results, but they are cached.
        results = {}
        for path in (each for each in layout.chosen if layout.sources[each] not in failures):
            manifest = None
            with contextlib.suppress(DamagedError):
                manifest = self._cache.artifacts.by_request(layout.request_key(path))
            if manifest is None:
                raise Problem("not_found", f"The artifact of {path!r} has been evicted. Ask for the folder again.")
            results[path] = _result(manifest, path, layout, "miss" if manifest.created_at >= job.created_at else "hit")
        return results, failures

    def _complete(
        self,
        key: str,
        layout: BundleLayout,
        results: Mapping[str, CompileResult],
        failures: Mapping[str, Problem],
        job_id: str | None,
    ) -> BundleContents:
        with self._cache.store.scratch() as scratch, Spools.within(scratch) as spools:
            files = {path: self._stored_file(path, digest) for path, digest in layout.carried(results).items()}
            pipelines = {}
            for graph, result in results.items():
                if pipeline := chat.pipeline_in(result.report.preparation):
                    pipelines[layout.sources[graph]] = pipeline
                    self._add_companions(files, layout.sources[graph], self._cache.manifest(result.key))
            for path in [each for each in files if chat.is_config(each) and _below(each, results)]:
                config = self._read_config(files[path])
                for filename, pipeline in _below(path, pipelines).items():
                    config = chat.pipeline_config(config, filename, pipeline)
                written = spools.copy([rewrite_genai_config(config, _below(path, results))])
                self._cache.files.put(scratch.name, {written.digest: written.path})
                files[path] = StoredFile(name=path, size=written.size, sha256=written.digest)
            contents = BundleContents(
                artifacts={path: results[path].key for path in sorted(results)},
                failed={path: _brief(problem) for path, problem in failures.items()},
                verified={path: results[path].report.proof.verified for path in sorted(results)},
                files=[files[path] for path in sorted(files)],
            )
            self._cache.bundles.complete(key, layout, contents, job_id)
        return contents

    @contextlib.contextmanager
    def _abandoning(self, key: str, layout: BundleLayout, job_id: str | None) -> Iterator[None]:
        try:
            yield
        except Problem as problem:
            if not isinstance(problem, Outage):
                self._cache.bundles.abandon(key, layout, job_id)
            raise

    def _stored_file(self, path: str, digest: str) -> StoredFile:
        if (size := self._cache.files.size(digest)) is None:
            raise missing_uploads([digest])
        return StoredFile(name=path, size=size, sha256=digest)

    @staticmethod
    def _add_companions(files: dict[str, StoredFile], decoder: str, prompt_graph: Manifest) -> None:
        for file in prompt_graph.companions:
            path = chat.companion_path(decoder, file.name)
            if files.setdefault(path, file.model_copy(update={"name": path})).sha256 != file.sha256:
                raise Problem(
                    "invalid_bundle", f"A stage of {decoder!r} is saved as {path!r}, which is taken. Rename it."
                )

    def _read_configs(self, digests: Mapping[str, str]) -> dict[str, bytes]:
        return {path: self._read_config(self._stored_file(path, digest)) for path, digest in digests.items()}

    def _read_config(self, file: StoredFile) -> bytes:
        if file.size > _MAX_CONFIG_BYTES:
            raise Problem(
                "invalid_bundle", f"{file.name!r} has more than {_MAX_CONFIG_BYTES:,} bytes. Is it the config?"
            )
        with read(self._cache, blob_download(file), range(file.size)) as chunks:
            return b"".join(chunks)

    def _has_files(self, contents: BundleContents, *, rehash: bool = False) -> bool:
        faults = [self._cache.files.find_damage(file.sha256, rehash=rehash) for file in contents.files]
        return not any(faults)

    def _known_outlines(self, digests: set[str], request: BundleRequest) -> dict[str, Outline]:
        return {digest: each for digest, each in self._cache.outlines.get(digests).items() if each.answers(request)}

    def _outline(self, models: Mapping[str, Path]) -> dict[str, Outline]:
        found = read_outlines(list(models.values()), self._cache.settings) if models else []
        return dict(zip(models, found, strict=True))

    def _outline_stored(self, digests: set[str]) -> dict[str, Outline]:
        if not digests:
            return {}
        with self._cache.store.scratch() as scratch:
            if lost := sorted(digest for digest in digests if not self._cache.files.fetch(digest, scratch / digest)):
                raise missing_uploads(lost)
            return self._outline({digest: scratch / digest for digest in digests})


def _pending(key: str, job: Job, cache: CacheState) -> PendingBundle:
    own = {"kind": "bundle", "cache": cache, "key": key, "bundle": f"/v1/bundles/{key}?job={job.id}"}
    return PendingBundle.model_validate(dict(job) | own)


def _result(manifest: Manifest, path: str, layout: BundleLayout, cache: CacheState) -> CompileResult:
    delivery = {"name": posixpath.basename(path), "embed": layout.embed, "options": layout.run_time_options}
    build = Build.model_validate({"model": layout.folder[layout.sources[path]], **delivery})
    return result_for(manifest, build, manifest.report.proof, cache)


def _below(config: str, by_path: Mapping[str, _Value]) -> dict[str, _Value]:
    """Return what lies in a config's folder, by its path from there."""
    prefix = config.removesuffix(GENAI_CONFIG)
    return {path.removeprefix(prefix): each for path, each in by_path.items() if path.startswith(prefix)}


def _brief(problem: Problem) -> ProblemDocument:
    return ProblemDocument.model_validate({key: value for key, value in problem.document().items() if key != "log"})
