"""Bring an artifact, or a named model's source, from the server into the local cache. This runs in the helper."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

from epcache_base.digests import digest_of
from epcache_base.problems import Code, Problem
from epcache_client.http.cache_client import again_if_lost, download_with, why_disproved
from epcache_client.http.client import Client
from epcache_client.local.cache import LocalCache
from epcache_client.local.downloads import save_files
from epcache_client.local.input_files import Uploads
from epcache_client.local.model import LocalModel
from epcache_client.protocol.builds import AcceptedJob, File, Result
from epcache_client.protocol.models import Defaults, ModelVersion, ResolveRequest
from epcache_client.protocol.names import is_digest
from epcache_client.protocol.proof_gaps import least_tolerance, require_comparable
from epcache_client.protocol.spec import validated
from epcache_client.sessions.artifact_loader import has_worked
from epcache_client.sessions.known_faults import KnownFaults, ServerMiss
from epcache_client.sessions.records import CachedArtifact, CachedSource, refusal_key
from epcache_client.sessions.request import FetchTask, accepts_unproven
from epcache_client.terminal import silent
from epcache_client.vendors import ANY_CPU

_RETRY_SECONDS = 30
_MAX_SEED_ENTRIES = 100
_RECORDED_FIELDS = {"key", "target", "version", "provider", "device", "provider_options", "compatibility"}
_Result = TypeVar("_Result")


class Application(Protocol):
    """The application for which a helper fetches, whether or not it still waits."""

    def send(self, event: str, value: object = None) -> bool:
        """Tell it of an event."""

    def warn(self, code: Code, detail: str) -> None:
        """Have it log a warning."""

    def refusal(self, provider: str, device: str, compatibility: str | None) -> str | None:
        """Return what its provider has against an artifact."""


class Fetcher:
    """A server that is down or busy when it is asked is not waited for. A transfer that it has begun is resumed."""

    def __init__(self, task: FetchTask, cache: LocalCache, application: Application) -> None:
        self._task = task
        self._request = task.request
        self._cache = cache
        self._application = application
        machine_id = cache.machine_id() if self._request.is_named else None
        self._client = Client(self._request.server, self._request.token, patience=_RETRY_SECONDS, machine_id=machine_id)
        if task.cached and cache.digests_of(task.cached.entry):
            self._client._cached_key = task.cached.key
        if self._request.is_path:
            self._client._title = Path(self._request.model).name
        self._client._server.waits_when_busy = False

    def close(self) -> None:
        """Close the connections."""
        self._client.close()

    def fetch(self) -> CachedArtifact | CachedSource:
        """Download what the task asks for, and write and return its record."""
        return self._source() if self._task.kind == "source" else self._artifact()

    def _source(self) -> CachedSource:
        version = self._call_once(lambda: self._client.model(self._request.model))
        self._request.require_kind(is_folder=version.bundle is not None)
        entry, defaults = self._download(version, version.require_files()), version.defaults.values_of(Defaults)
        record = CachedSource(entry, version.files[0].name, version.reference, defaults, time.time())
        self._cache.write(self._request.key("source"), record)
        return record

    def _artifact(self) -> CachedArtifact:
        local = self._task.local or self._request.digests(self._cache)
        key = self._request.artifact_key(local, self._task.runtime)
        miss, faults = ServerMiss(self._cache, self._request, key), KnownFaults(self._cache, self._request, local)
        try:
            result, record = self._best_unless_disproved(local, faults)
        except Problem as problem:
            miss.record(problem)
            faults.add_from(problem)
            raise
        miss.clear()
        reports = [each.report for each in result.artifacts().values()]
        if repair := next((repair for report in reports for repair in report.repairs), None):
            faults.add(result.provider, f"The server's artifact needed a repair, as {repair.error}.")
        elif all(report.proof.verified == "outputs" for report in reports):
            faults.clear(result.provider)
        self._cache.forget(self._request.slow_key)
        if (cached := self._task.cached) and cached.version != record.version:
            self._keep_as_previous(key, cached)
        self._cache.write(key, record)
        return record

    def _keep_as_previous(self, key: object, cached: CachedArtifact) -> None:
        """Keep the last version that has worked here, for a device on which the new one fails."""
        if has_worked(self._cache, self._task.runtime, cached):
            self._cache.write(["previous", key], cached)

    def _best_unless_disproved(self, local: LocalModel | None, faults: KnownFaults) -> tuple[Result, CachedArtifact]:
        source = local.source_fields() if local else {"model": self._request.model}
        target = None if self._request.target == ANY_CPU else self._request.target
        fields = {**self._request.options, **source, "machine": self._task.machine, "target": target}
        request = validated(ResolveRequest, fields)
        self._withdraw_if_disproved(faults)  # first, since a repair may take long
        uploads = local.uploads() if local else Uploads({})
        try:
            return again_if_lost(lambda: uploads.send(lambda files: self._best_fit(request, files)))
        except Problem as problem:
            if problem.is_rejection or problem.code == "timeout":  # the job may have disproved it before it failed
                self._withdraw_if_disproved(faults)
            raise

    def _best_fit(self, request: ResolveRequest, files: Mapping[str, Path]) -> tuple[Result, CachedArtifact]:
        """Download the best artifact that the provider accepts. Its refusals are kept for helpers that cannot ask."""
        refusals = dict(self._task.cached.refusals) if self._task.cached else {}
        while True:
            found = self._resolve(request, files)
            name = refusal_key(found.target, found.compatibility)
            reason = refusals.get(name) or self._application.refusal(found.provider, found.device, found.compatibility)
            if not reason:
                return found, self._download_with_tests(found)._replace(refusals=refusals)
            if request.target or found.target in request.refused:
                raise Problem("no_fit", f"The artifact for {found.target} does not fit: {reason}.")
            refusals[name] = reason
            request.refused.append(found.target)

    def _withdraw_if_disproved(self, faults: KnownFaults) -> None:
        cached = self._task.cached
        if not (cached and cached.key and (digests := self._cache.digests_of(cached.entry))):
            return
        copies = cached.copies or {cached.key: digests}
        reason = self._call_once(lambda: why_disproved(self._client.check_copy, copies))
        if reason:
            detail = "The cached copy is dropped, and a session that was opened from it should be opened again."
            self._application.warn("disproved", f"{detail} {reason}")
            faults.add(cached.provider, reason)
            withdrawal = [cached.entry, reason, self._request.server]
            self._cache.withdraw(*withdrawal)
            self._application.send("withdrawn", withdrawal)  # the cache may be read-only

    def _resolve(self, request: ResolveRequest, files: Mapping[str, Path]) -> Result:
        self._client._remember(files.values())  # the request below names none, so that it uploads none
        try:
            reply = self._call_once(lambda: self._client.request(request))
        except Problem as problem:
            if problem.code != "missing_uploads" or not files:
                raise
            # Of the processes that start together, one uploads.
            with self._cache.lock(f"upload:{digest_of(sorted(files))}"):
                reply = self._client.request(request, files)
        self._request.require_kind(is_folder=reply.kind == "bundle" and not self._is_one_model())
        return self._client.resolve(request, files) if isinstance(reply, AcceptedJob) else reply

    def _is_one_model(self) -> bool:
        """Return whether a session's model is a single one, which comes as a bundle if it has buckets."""
        request = self._request
        if request.is_folder:
            return False
        return request.is_path or is_digest(request.model) or self._client.model(request.model).bundle is None

    def _download_with_tests(self, found: Result) -> CachedArtifact:
        """Download it, and return what has been shown of it, and what this machine is to test."""
        request, artifacts, tests = self._request, found.artifacts(), found.self_tests()
        if (request.is_path or is_digest(request.model)) and not accepts_unproven(request.options):
            require_comparable(found)
        copies = {each.key: [file.sha256 for file in each.files] for each in artifacts.values()}
        return CachedArtifact(
            **found.model_dump(include=_RECORDED_FIELDS),
            entry=self._download(found, found.files_to_test(), copies),
            model=found.files[0].name,
            checked_at=time.time(),
            proofs={path: each.report.proof.verified for path, each in artifacts.items()},
            tolerance=least_tolerance(found),
            self_test=tests[0].self_test if tests and found.kind != "bundle" else None,
            self_tests=tests if found.kind == "bundle" else [],
            copies=copies,
        )

    def _download(
        self, found: Result | ModelVersion, files: Sequence[File], copies: Mapping[str, list[str]] = {}
    ) -> str:
        """Return a filled entry. `copies` has its artifacts' digests by key, to ask whether a withdrawal holds."""
        contents = {file.name: (file.sha256, file.size) for file in files}
        is_withdrawn = copies and self._cache.why_withdrawn(digest_of(contents))
        if is_withdrawn and not why_disproved(self._client.check_copy, copies):
            self._cache.reinstate(digest_of(contents), self._request.server)

        def fill(folder: Path) -> None:
            download_with(
                self._client, lambda fetch: save_files(files, folder, fetch, silent), self._seeds, lambda: found
            )

        return self._cache.add(contents, fill)

    def _seeds(self) -> list[list[Path]]:
        """Return the entry that this download follows, and apart from that, the rest of the cache."""
        earlier = [self._cache.folder_of(self._task.cached.entry)] if self._task.cached else []
        return [earlier, self._cache.recent_folders()[:_MAX_SEED_ENTRIES]]

    def _call_once(self, call: Callable[[], _Result]) -> _Result:
        self._application.send("connecting")
        self._client._server.patience = 0
        try:
            return call()
        finally:
            self._client._server.patience = _RETRY_SECONDS
            self._application.send("responded")
