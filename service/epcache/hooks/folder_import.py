"""The import of a version that is a folder of models. Each variant and target has a bundle, and a job of its own."""

from typing_extensions import override

from epcache.app.bundles import Bundler
from epcache.app.submission import Submitter
from epcache.domain.errors import Outage
from epcache.domain.keys import digest_of
from epcache.hooks.downloads import download_folder
from epcache.hooks.records import DownloadedSource, RegistryVersion
from epcache.hooks.registry import CompiledVersion, RemoteFile
from epcache.hooks.version_import import VersionImport
from epcache.uploads.spool import Spools
from epcache_base.problems import Problem
from epcache_client.protocol.builds import Source
from epcache_client.protocol.bundles import BundleRequest, BundleResult, FolderSource, PendingBundle
from epcache_client.protocol.models import BundlePublication, Publication
from epcache_client.protocol.spec import BundleOptions, Options, validated


class FolderImport(VersionImport):
    """A `Source` stands for the folder here: its `files` are all of them, and its `model` is a digest of those."""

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
                return self._go_on(version, downloaded, replies)
        builds = self._checked_builds(submitter)
        source, title = self._source(version), self._reference(version)
        fields = self._files_of(source).values_of(FolderSource)
        requests = [validated(BundleRequest, each.values_of(Options) | fields | {"name": None}) for each in builds]
        replies = [submitter.submit_bundle(self._cache, request, {}, title=title) for request in requests]
        for reply in replies:
            submitter.count(self._cache, reply)
        downloaded = self._record(version, source)
        downloaded.bundles = [(each.key, each.id if isinstance(each, PendingBundle) else None) for each in replies]
        return self._go_on(version, downloaded, replies)

    def _go_on(
        self, version: RegistryVersion, downloaded: DownloadedSource, replies: list[BundleResult | PendingBundle]
    ) -> CompiledVersion | None:
        """Wait for the first job that has not ended, or publish the version if there is none."""
        for reply in replies:
            if isinstance(reply, PendingBundle):
                self._deliveries.save_progress(self._row, job=reply.id, source=downloaded.to_column(), problem=None)
                return None
        bundles = [each for each in replies if isinstance(each, BundleResult)]
        return self._publish(version, Source(**dict(downloaded.files)), bundles)

    @override
    def _origin(self, version: RegistryVersion) -> str:
        return digest_of(["folder", version.place, self._rule.omit, self._rule.samples])

    @override
    def _download(self, version: RegistryVersion, files: dict[str, RemoteFile], spools: Spools) -> Source:
        found = download_folder(files, self._rule, spools, self._cache.settings)
        folder, samples = found.fields()["folder"], found.fields()["samples"]
        source = validated(Source, {"model": digest_of(folder), "files": folder, "samples": samples})
        return self._hold(version, source, found.by_digest())

    @override
    def _files_of(self, source: Source) -> FolderSource:
        fields = {"folder": source.files, "samples": source.samples}
        return validated(FolderSource, self._rule.values_of(BundleOptions) | fields)

    @override
    def _publication(self, source: Source, defaults: dict[str, object]) -> Publication | BundlePublication:
        return BundlePublication.model_validate(self._files_of(source).values_of(FolderSource) | defaults)
