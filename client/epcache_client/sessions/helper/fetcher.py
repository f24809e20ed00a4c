"""Bring an artifact, or a named model's source, from the server into the local cache. This runs in the helper."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from epcache_base.problems import Problem
from epcache_client.http.client import Client, again_if_lost, remember_sources, why_disproved
from epcache_client.local.cache import CacheRecord, digest_of
from epcache_client.local.model import LocalModel
from epcache_client.protocol.builds import AcceptedJob
from epcache_client.protocol.bundles import BundleResult, PendingBundle, index_of, self_tests_of
from epcache_client.protocol.models import ModelVersion, Resolved, ResolveRequest
from epcache_client.protocol.names import is_digest
from epcache_client.protocol.proof_gaps import least_tolerance, require_comparable
from epcache_client.protocol.spec import validated
from epcache_client.sessions.known_faults import KnownFaults, ServerMiss
from epcache_client.sessions.request import accepts_unproven, refusal_key
from epcache_client.vendors.targets import ANY_CPU

if TYPE_CHECKING:
    from epcache_client.sessions.helper.main import Helper

_RETRY_SECONDS = 30
_MAX_SEED_ENTRIES = 100
_RECORDED_FIELDS = {"key", "target", "version", "provider", "device", "provider_options", "compatibility"}
_Result = TypeVar("_Result")


class Fetcher:
    """A server that is down or busy when it is asked is not waited for. A transfer that it has begun is resumed."""

    def __init__(self, helper: "Helper") -> None:
        self._helper = helper
        self._task = helper.task
        self._request = helper.task.request
        self._cache = helper.cache
        self._client = Client(self._request.server, self._request.token, patience=_RETRY_SECONDS)
        self._client._server.waits_when_busy = False

    def close(self) -> None:
        """Close the connections."""
        self._client.close()

    def fetch(self) -> CacheRecord:
        """Download what the task asks for, and write and return its record."""
        if self._task.kind == "source":
            key, record = self._request.key("source"), self._source()
        else:
            local = self._task.local or self._request.digests(self._cache)
            key = self._request.artifact_key(local, self._task.runtime)
            miss = ServerMiss(self._cache, self._request, key)
            faults = KnownFaults(self._cache, self._request, local)
            try:
                record = self._artifact(local, faults)
            except Problem as problem:
                miss.record(problem)
                faults.add_from(problem)
                raise
            miss.clear()
            if repair := record.pop("repair"):
                faults.add(record["provider"], f"The server's artifact needed a repair, as {repair}.")
            elif set(record["proofs"].values()) == {"outputs"}:
                faults.clear(record["provider"])
            self._cache.write(["slow", self._request.server], {})
        record["checked_at"] = time.time()
        self._cache.write(key, record)
        return record

    def _source(self) -> CacheRecord:
        version = self._call_once(lambda: self._client.model(self._request.model))
        self._request.require_kind(is_folder=version.bundle is not None)
        record = {"version": f"{version.name}:{version.version}", "defaults": version.defaults.model_dump(mode="json")}
        return record | self._download(version)

    def _artifact(self, local: LocalModel | None, faults: KnownFaults) -> CacheRecord:
        source = local.source_fields() if local else {"model": self._request.model}
        target = None if self._request.target == ANY_CPU else self._request.target
        fields = {**self._request.options, **source, "machine": self._task.machine, "target": target}
        request = validated(ResolveRequest, fields)
        self._withdraw_if_disproved(faults)  # first, since a repair may take long
        try:
            return again_if_lost(lambda: self._best_fit(request, local.by_digest() if local else {}))
        except Problem as problem:
            if problem.is_rejection or problem.code == "timeout":  # the job may have disproved it before it failed
                self._withdraw_if_disproved(faults)
            raise

    def _best_fit(self, request: ResolveRequest, files: Mapping[str, Path]) -> CacheRecord:
        """Download the best artifact that the provider accepts. Its refusals are kept for helpers that cannot ask."""
        refusals = dict(self._task.cached.get("refusals", {}))
        while True:
            found = self._resolve(request, files)
            record = found.model_dump(include=_RECORDED_FIELDS)
            reason = refusals.get(refusal_key(record))
            reason = reason or self._helper.refusal(found.provider, found.device, found.compatibility)
            if not reason:
                return record | self._download_with_tests(found) | {"refusals": refusals}
            if request.target or found.target in request.refused:
                raise Problem("no_fit", f"The artifact for {found.target} does not fit: {reason}.")
            refusals[refusal_key(record)] = reason
            request.refused.append(found.target)

    def _withdraw_if_disproved(self, faults: KnownFaults) -> None:
        cached = self._task.cached
        digests = self._cache.digests_of(cached["entry"]) if "key" in cached else []
        if not digests:
            return
        copies = cached.get("copies", {cached["key"]: digests})
        reason = self._call_once(lambda: why_disproved(self._client.check_copy, copies))
        if reason:
            detail = "The cached copy is dropped, and a session that was opened from it should be opened again."
            self._helper.warn("disproved", f"{detail} {reason}")
            faults.add(cached["provider"], reason)
            withdrawal = [cached["entry"], reason, self._request.server]
            self._cache.withdraw(*withdrawal)
            self._helper.send("withdrawn", withdrawal)  # the cache may be read-only

    def _resolve(self, request: ResolveRequest, files: Mapping[str, Path]) -> Resolved | BundleResult:
        remember_sources(self._client, files.values())  # the request below names none, so that it uploads none
        try:
            reply = self._call_once(lambda: self._client.request(request))
        except Problem as problem:
            if problem.code != "missing_uploads" or not files:
                raise
            # Of the processes that start together, one uploads.
            with self._cache.lock(f"upload:{digest_of(sorted(files))}"):
                reply = self._client.request(request, files)
        self._request.require_kind(is_folder=isinstance(reply, BundleResult | PendingBundle))
        return self._client.resolve(request, files) if isinstance(reply, AcceptedJob) else reply

    def _download_with_tests(self, found: Resolved | BundleResult) -> CacheRecord:
        """Download it, and return what has been shown of it, and what this machine is to test."""
        results = found.models if isinstance(found, BundleResult) else {found.model: found}
        request = self._request
        if (request.is_path or is_digest(request.model)) and not accepts_unproven(request.options):
            require_comparable(results.values())
        record: CacheRecord = {
            "proofs": {path: each.report.proof.verified for path, each in results.items()},
            "tolerance": least_tolerance(results.values()),
            "repair": next((repair.error for each in results.values() for repair in each.report.repairs), None),
            "copies": {each.key: [file.sha256 for file in each.files] for each in results.values()},
        }
        if isinstance(found, BundleResult):
            return (
                record | {"self_tests": self_tests_of(index_of(found).models)} | self._download(found, record["copies"])
            )
        if found.self_test:
            record["self_test"] = found.self_test.name
            found = found.model_copy(update={"files": [*found.files, found.self_test]})
        return record | self._download(found, record["copies"])

    def _download(
        self, found: Resolved | BundleResult | ModelVersion, copies: Mapping[str, list[str]] = {}
    ) -> CacheRecord:
        """Fill an entry. `copies` has its artifacts' digests by key, to ask whether a withdrawal holds."""
        files = {file.name: (file.sha256, file.size) for file in found.files}
        is_withdrawn = copies and self._cache.why_withdrawn(digest_of(files))
        if is_withdrawn and not why_disproved(self._client.check_copy, copies):
            self._cache.reinstate(digest_of(files), self._request.server)
        entry = self._cache.add(files, lambda folder: self._client._save_in_place(found, folder, self._seeds))
        return {"entry": entry, "model": found.files[0].name}

    def _seeds(self) -> list[list[Path]]:
        """Return the entry that this download follows, and apart from that, the rest of the cache."""
        earlier = self._task.cached.get("entry")
        return [[self._cache.folder_of(earlier)] if earlier else [], self._cache.recent_folders()[:_MAX_SEED_ENTRIES]]

    def _call_once(self, call: Callable[[], _Result]) -> _Result:
        self._helper.send("connecting")
        self._client._server.patience = 0
        try:
            return call()
        finally:
            self._client._server.patience = _RETRY_SECONDS
            self._helper.send("responded")
