"""One incoming delivery: find the version, fetch it, compile it, name it, and tell the registry."""

from collections.abc import Sequence
from pathlib import Path

from typing_extensions import override

from ep_context import ModelError
from epcache.app.bundles import Bundler
from epcache.app.fleet import FleetManager
from epcache.app.submission import Submitter
from epcache.config.hooks import Rule
from epcache.domain.errors import Outage, as_problem
from epcache.hooks import names
from epcache.hooks.downloads import download_folder, download_source
from epcache.hooks.names import Publisher
from epcache.hooks.records import DownloadedSource, RegistryVersion, ReportedResult, SourceDigests
from epcache.hooks.registry import CompiledVersion, Registry, RemoteFile
from epcache.hooks.registry_updates import follow_result
from epcache.hooks.remote import should_retry
from epcache.store.index.deliveries import Deliveries, DeliveryOutcome, DeliveryRow
from epcache.store.namespace.cache import Cache
from epcache.uploads.spool import Spools
from epcache_base.digests import digest_of
from epcache_base.problems import Problem
from epcache_client.protocol.builds import AcceptedJob, BatchRequest, Build, CompileResult, Source
from epcache_client.protocol.bundles import BundleRequest, BundleResult, FolderSource, PendingBundle, folder_of_one
from epcache_client.protocol.models import BundlePublication, Defaults, Publication
from epcache_client.protocol.request_paths import check_paths
from epcache_client.protocol.spec import DEFAULT_TARGET, BundleOptions, Options, validated


def rule_digest(rule: Rule) -> str:
    """Return the digest that a delivery stores. An option that the rule does not use is left out, as a new one is."""
    unused = Options.model_fields.keys() - rule.values_of(Options).keys()
    unused |= {name for name in ("calibration", "device_source") if not getattr(rule, name)}
    if not rule.bundle:
        unused |= {"bundle", *BundleOptions.model_fields}
    as_stored = rule.model_copy(update={"share_weights": bool(rule.share_weights)})
    return digest_of(as_stored.model_dump(mode="json", exclude=unused))


class VersionImport:
    """Resumes from the delivery's row, so any process may run it, any number of times."""

    def __init__(self, row: DeliveryRow, rule: Rule, registry: Registry, cache: Cache) -> None:
        self._row, self._rule, self._registry, self._cache = row, rule, registry, cache
        self._deliveries = Deliveries(cache.store.database)
        self._name = names.model_name(rule.name, registry.event.model)
        self._rule_digest = rule_digest(rule)

    def advance(self, submitter: Submitter) -> DeliveryOutcome:
        """Do what can be done now, and tell the registry once the version has succeeded or failed.

        The outcome is `pending` while a job runs. A transient error is raised, for the caller to retry.
        """
        row = self._row
        version = RegistryVersion.model_validate(row.version) if row.version else self._registry.find()
        try:
            compiled = self._compile(version, submitter)
        except (Problem, ModelError) as error:
            if should_retry(as_problem(error)):
                raise
            return self._fail(version, as_problem(error))
        if compiled is None:
            return DeliveryOutcome("pending")
        if isinstance(compiled, Problem):
            compiled.extra.pop("log", None)
            return self._fail(version, compiled)
        self._registry.report_success(version, compiled)
        for label, result in compiled.builds:
            reported = ReportedResult(event=self._registry.event, version=version, label=label, result=result)
            if place := self._registry.place_of(reported, compiled):
                follow_result(row, self._cache, place, reported)
        return DeliveryOutcome("succeeded")

    def _fail(self, version: RegistryVersion, problem: Problem) -> DeliveryOutcome:
        try:
            self._registry.report_failure(version, problem)
        except Problem as reporting_problem:
            if should_retry(reporting_problem):  # otherwise the first cause is the one to keep
                raise
        return DeliveryOutcome("failed", problem)

    def _compile(self, version: RegistryVersion, submitter: Submitter) -> CompiledVersion | Problem | None:
        """Publish the results of the job that has ended, or those in the cache; or return why that job failed.

        Otherwise start a job, and return None.
        """
        row, cache = self._row, self._cache
        job = cache.jobs.get(row.job) if row.job else None
        if job and job.problem and job.problem.code != "workers_changed":  # that one, as in an upgrade, is tried again
            return Problem.from_document(job.problem.model_dump())
        if job and not job.problem:
            downloaded = DownloadedSource.model_validate(row.source)
            if downloaded.rule == self._rule_digest and not any(each.disproved for each in job.results):
                return self._publish(version, Source(**dict(downloaded.files)), job.results, submitter)
        builds = self._checked_builds(submitter)
        source = self._source(version)
        batch = BatchRequest(builds=[Build(**dict(options), **dict(self._to_build(source))) for options in builds])
        found = submitter.submit(cache, batch, {}, title=self._reference(version))
        submitter.count(cache, found)
        if isinstance(found, AcceptedJob):
            self._deliveries.save_progress(row, job=found.id, problem=None)
            return None
        return self._publish(version, source, found, submitter)

    def _checked_builds(self, submitter: Submitter) -> list[Options]:
        """Return the rule's builds. Raises if one cannot be built, before a download that would be for nothing."""
        builds = [options for _, options in self._rule.builds()]
        for options in builds:
            submitter.targets_of(self._cache).resolve(options)
            check_paths(options)
        return builds

    def _to_build(self, source: Source) -> Source:
        """Without `quantize`, the version only holds its calibration data, for the machines that ask for that."""
        return source if self._rule.quantize else source.model_copy(update={"calibration": {}})

    def _reference(self, version: RegistryVersion) -> str:
        return f"{self._name}:{names.segment(version.id)}"

    def _source(self, version: RegistryVersion) -> Source:
        """Store and hold the version's files. Those that an earlier delivery downloaded are used again."""
        for earlier in self._deliveries.lane_history(self._row):
            downloaded = DownloadedSource.model_validate(earlier.source)
            if downloaded.origin == self._origin(version):
                try:
                    return self._hold(version, Source(**dict(downloaded.files)), {})
                except Problem as problem:
                    if problem.code != "missing_uploads":
                        raise
                    break
        files = self._registry.files(version, self._cache.settings)
        with self._cache.store.scratch() as scratch, Spools.within(scratch) as spools:
            return self._download(version, files, spools)

    def _origin(self, version: RegistryVersion) -> str:
        return digest_of([version.place, self._rule.model, self._rule.samples, *self._rule.calibration])

    def _download(self, version: RegistryVersion, files: dict[str, RemoteFile], spools: Spools) -> Source:
        found = download_source(files, self._rule, spools, self._cache.settings)
        source = Source(**found.build(Options()).model_dump(include=set(Source.model_fields)))
        check_paths(self._publication(source, {}))
        return self._hold(version, source, found.by_digest())

    def _files_of(self, source: Source) -> Source | FolderSource:
        return source

    def _record(self, version: RegistryVersion, source: Source) -> DownloadedSource:
        return DownloadedSource(
            origin=self._origin(version), rule=self._rule_digest, files=SourceDigests(**dict(source))
        )

    def _hold(self, version: RegistryVersion, source: Source, received: dict[str, Path]) -> Source:
        record, files = self._record(version, source), self._files_of(source)
        columns = {"version": version.to_column(), "source": record.to_column(), "model": self._reference(version)}
        with self._cache.sources_of(files, received):
            self._deliveries.save_progress(self._row, files.digests(), **columns)
        return source

    def _publication(self, source: Source, defaults: dict[str, object]) -> Publication | BundlePublication:
        return Publication.model_validate(dict(source) | defaults)

    def _publish(
        self,
        version: RegistryVersion,
        source: Source,
        results: Sequence[CompileResult | BundleResult],
        submitter: Submitter,
    ) -> CompiledVersion:
        """Name the version. This comes last, so that no name or alias leads to one that does not compile."""
        variants = self._rule.builds()
        lane, fleet = self._deliveries.lane_history(self._row), FleetManager(submitter, self._cache)
        publisher = Publisher(fleet, self._cache.models, self._registry, self._row, lane)
        # The first build's options, so that a machine which names the version gets what was built here.
        defaults = variants[0][1].model_copy(update={"target": DEFAULT_TARGET}).values_of(Defaults)
        defaults["device_source"] = self._rule.device_source
        with self._cache.sources_of(self._files_of(source), {}):
            aliases = publisher.publish(self._name, version, self._publication(source, defaults))
        for result in results:
            self._cache.releases.note_result(
                self._reference(version), result.key, holds_source=bool(self._rule.buckets)
            )
        builds = [(label, result) for (label, _), result in zip(variants, results, strict=True)]
        return CompiledVersion(self._reference(version), aliases, builds, self._cache)


class BundleImport(VersionImport):
    """A version that has a bundle for each variant and target, as one model with buckets does."""

    @override
    def _compile(self, version: RegistryVersion, submitter: Submitter) -> CompiledVersion | Problem | None:
        downloaded = DownloadedSource.model_validate(self._row.source) if self._row.job else None
        if downloaded and downloaded.bundles and downloaded.rule == self._rule_digest:
            try:
                replies = [Bundler(self._cache).follow(key, job) for key, job in downloaded.bundles]
            except Outage:
                raise
            except Problem as problem:
                if problem.code not in ("workers_changed", "disproved"):
                    return problem
            else:
                return self._go_on(version, downloaded, replies, submitter)
        builds = self._checked_builds(submitter)
        source, title = self._source(version), self._reference(version)
        requests = [self._request(self._to_build(source), each) for each in builds]
        replies = [submitter.submit_bundle(self._cache, request, {}, title=title) for request in requests]
        for reply in replies:
            submitter.count(self._cache, reply)
        downloaded = self._record(version, source)
        downloaded.bundles = [(each.key, each.id if isinstance(each, PendingBundle) else None) for each in replies]
        return self._go_on(version, downloaded, replies, submitter)

    def _go_on(
        self,
        version: RegistryVersion,
        downloaded: DownloadedSource,
        replies: list[BundleResult | PendingBundle],
        submitter: Submitter,
    ) -> CompiledVersion | None:
        """Wait for the first job that has not ended, or publish the version if there is none."""
        for reply in replies:
            if isinstance(reply, PendingBundle):
                self._deliveries.save_progress(self._row, job=reply.id, source=downloaded.to_column(), problem=None)
                return None
        bundles = [each for each in replies if isinstance(each, BundleResult)]
        return self._publish(version, Source(**dict(downloaded.files)), bundles, submitter)

    def _request(self, source: Source, options: Options) -> BundleRequest:
        return folder_of_one(Build(**dict(options), **dict(source)))


class FolderImport(BundleImport):
    """A version that is a folder of models.

    A `Source` stands for the folder here: its `files` are all of them, and its `model` is a digest of those.
    """

    @override
    def _request(self, source: Source, options: Options) -> BundleRequest:
        fields = self._files_of(source).values_of(FolderSource)
        return validated(BundleRequest, options.values_of(Options) | fields | {"name": None})

    @override
    def _origin(self, version: RegistryVersion) -> str:
        return digest_of(["folder", version.place, self._rule.omit, self._rule.samples, *self._rule.calibration])

    @override
    def _download(self, version: RegistryVersion, files: dict[str, RemoteFile], spools: Spools) -> Source:
        found = download_folder(files, self._rule, spools, self._cache.settings)
        inputs = found.fields()
        # Filtered here, since a build that does not quantise is not told which files are calibration data.
        folder = validated(FolderSource, inputs).kept_files()
        del inputs["folder"]
        source = validated(Source, {"model": digest_of(folder), "files": folder, **inputs})
        return self._hold(version, source, found.by_digest())

    @override
    def _files_of(self, source: Source) -> FolderSource:
        fields = {"folder": source.files, "samples": source.samples, "calibration": source.calibration}
        return validated(FolderSource, self._rule.values_of(BundleOptions) | fields)

    @override
    def _publication(self, source: Source, defaults: dict[str, object]) -> Publication | BundlePublication:
        return BundlePublication.model_validate(self._files_of(source).values_of(FolderSource) | defaults)
