"""Find the copies of a server's artifact and of a name's source in the local cache, and keep them fresh."""

import atexit
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from epcache_base.problems import Problem
from epcache_client.local.cache import LocalCache
from epcache_client.local.machine_reports import anonymous
from epcache_client.local.model import LocalModel
from epcache_client.protocol.names import is_digest
from epcache_client.sessions.artifact_loader import Warn
from epcache_client.sessions.known_faults import KnownFaults, ServerMiss
from epcache_client.sessions.outbox import Outbox
from epcache_client.sessions.records import CachedArtifact, CachedSource, Moment, is_recent, refusal_key
from epcache_client.sessions.request import FetchTask, Kind, ModelRequest
from epcache_client.sessions.runtime import Runtime
from epcache_client.vendors import ANY_CPU

_RECHECK_SECONDS = 60
_RECHECK_VERSION_SECONDS = 24 * 3600
_SILENCE_SECONDS = 5

_Copy = TypeVar("_Copy", CachedArtifact, CachedSource)


class Patience(NamedTuple):
    """What the caller of `session` has said about the server."""

    strict: bool
    wait: bool
    refresh: bool
    timeout: float | None


class _Description(NamedTuple):
    machine: dict[str, Any]


class ServerCopies:
    """All that one start knows of the server's side."""

    def __init__(
        self, request: ModelRequest, cache: LocalCache, runtime: Runtime, warn: Warn, patience: Patience
    ) -> None:
        self.request = request
        self.cache = cache
        self.is_temporary = False
        """The cache could not hold the source, so one that ends with the process has taken its place."""
        self.local: LocalModel | None = None
        self.artifact: CachedArtifact | None = None
        self.miss: ServerMiss | None = None
        self.faults: KnownFaults | None = None
        """These four are known after `look_up`."""
        self._runtime = runtime
        self._warn = warn
        self._patience = patience
        self._stale_kinds: set[Kind] = set()

    def look_up(self) -> None:
        """Read what the cache knows of the server's artifact."""
        request = self.request
        # Without waiting, even a model's first digest is left to the helper.
        is_left_to_helper = not self._patience.wait and request.is_path and (request.server or request.is_folder)
        if is_left_to_helper and not self.cache.read(request.files_key, LocalModel):
            return
        self.local = request.digests(self.cache)
        key = request.artifact_key(self.local, self._runtime.identity())
        self.artifact, self.miss = self.cache.read(key, CachedArtifact), ServerMiss(self.cache, request, key)
        self.faults = KnownFaults(self.cache, request, self.local)

    def cached_artifact(self) -> CachedArtifact | None:
        """Return the artifact if its files are whole and the provider accepts it. A refusal is kept for the fetch."""
        if not (self.artifact and (record := self._usable(self.artifact))):
            return None
        self.artifact = record
        if reason := self._runtime.refusal(record.provider, record.device, record.compatibility):
            self._warn("no_fit", f"The cached artifact does not fit: {reason}. It is fetched again.")
            refusals = {**record.refusals, refusal_key(record.target, record.compatibility): reason}
            self.artifact = record._replace(refusals=refusals)
            return None
        return record

    def fetch_artifact(self) -> CachedArtifact:
        """Return the server's artifact. Raises `Problem` if it gives none, or is not waited for."""
        request, patience = self.request, self._patience
        can_fall_back = (request.is_path or self.known_source() is not None) and not patience.strict
        was_slow = is_recent(self.cache.read(request.slow_key, Moment), _RECHECK_SECONDS)
        if not patience.wait or (was_slow and can_fall_back):
            if not self._fetch_in_background("artifact"):
                raise Problem("local_cache_failed", f"The local cache {self.cache.folder} cannot be written.")
            if patience.wait:
                raise Problem("slow_server", "The server was slow a moment ago, and is asked for the next start.")
            raise Problem("not_waited_for", "The server is asked to compile it for the next start.")
        try:
            self.artifact = self._fetch_in_time(CachedArtifact, can_fall_back=can_fall_back)
        except Problem as problem:
            if self.miss and request.server:  # a helper that is slow or dead has not recorded it
                self.miss.record(problem)
            if self.faults:
                self.faults.add_from(problem)
            raise
        self.cache.reinstate(self.artifact.entry, request.server)  # this process may remember what the helper undid
        return self.artifact

    def ask_for_artifact_later(self) -> None:
        """Have the server asked once the session is open."""
        self._stale_kinds.add("artifact")

    def known_source(self) -> CachedSource | None:
        """Return the record of a name's source, whatever has become of its files."""
        return None if self.request.is_path else self.cache.read(self.request.key("source"), CachedSource)

    def why_float(self) -> str | None:
        """Return what a start from the source must say if the request, or else its version, asks for quantising."""
        named = self.known_source()
        if not (self.request.options.get("quantize") or (named and named.defaults.get("quantize"))):
            return None
        return "Only a server can quantise, so this is the float source."

    def source(self) -> CachedSource | None:
        """Return a name's source, which is fetched if need be; None for a path."""
        if self.request.is_path:
            return None
        # While artifacts load, nothing keeps the source up with its alias.
        artifact = self.cache.read(self.request.artifact_key(None, self._runtime.identity()), CachedArtifact)
        if (known := self.known_source()) and (record := self._usable(known, artifact)):
            return record
        try:
            return self._fetch(CachedSource, timeout=None, silence=self._patience.timeout)
        except Problem as problem:
            if problem.code not in ("too_large", "local_cache_failed"):
                raise
        import shutil
        import tempfile

        self.cache = LocalCache(Path(tempfile.mkdtemp(prefix="epcache-")), sys.maxsize)
        self._stale_kinds.clear()
        self.is_temporary = True
        atexit.register(shutil.rmtree, self.cache.folder, ignore_errors=True)
        return self._fetch(CachedSource, timeout=None, silence=self._patience.timeout)

    def previous_artifact(self) -> CachedArtifact | None:
        """Return the artifact of the version before, if its files are still whole."""
        key = self.request.artifact_key(None, self._runtime.identity())
        record = self.cache.read(["previous", key], CachedArtifact)
        return record if record and self.cache.is_whole(record.entry) else None

    def follow_up(self, outcome: dict[str, Any]) -> None:
        """Have stale records checked, and the start reported. Call it once the session is open, which it would slow."""
        is_report_due = self._put_report(outcome)
        if self._stale_kinds and not is_recent(self.cache.read(self._attempt_key, Moment), _RECHECK_SECONDS):
            for kind in self._stale_kinds:
                # An application that has its own model may well be offline.
                self._fetch_in_background(kind, may_be_offline=self.request.is_path)
        elif is_report_due:  # any helper sends it
            from epcache_client.sessions.helper.process import fetch_in_background

            fetch_in_background(self._task("report"))

    def _put_report(self, outcome: dict[str, Any]) -> bool:
        request = self.request
        if not (request.server and request.is_named and (machine_id := self.cache.machine_id())):
            return False
        target = None if request.target == ANY_CPU else request.target
        about = anonymous(self._machine(), request.options | {"target": target})
        return Outbox(self.cache, request).put({"id": machine_id, "model": request.model, **outcome, **about})

    def _usable(self, record: _Copy, other: CachedArtifact | None = None) -> _Copy | None:
        """Return `record` if its files are whole, or a newer one if the server must be asked first."""
        if not self.cache.is_whole(record.entry):
            if self.cache.folder_of(record.entry).exists() and not self.cache.why_withdrawn(record.entry):
                self._warn("digest_mismatch", "The local copy is damaged. It is fetched again.")
            return None
        if record.version is None and not self.request.server:
            return record
        is_behind = other and other.version != record.version and other.checked_at > record.checked_at
        if self._patience.refresh or is_behind:
            return self._refreshed(record)
        # A version's source changes only if it is deleted and pushed again, but any artifact can be disproved.
        is_settled = isinstance(record, CachedSource) and record.version == self.request.model
        if self.request.server and not is_recent(record, _RECHECK_VERSION_SECONDS if is_settled else _RECHECK_SECONDS):
            self._stale_kinds.add(_kind_of(type(record)))
        return record

    def _refreshed(self, record: _Copy) -> _Copy:
        # Only a name can have moved, so only for a name is an outage a reason to refuse the copy.
        must_know = self._patience.strict and record.version is not None
        try:
            return self._fetch_in_time(type(record), can_fall_back=not must_know)
        except Problem as problem:
            if reason := self.cache.why_withdrawn(record.entry):
                raise Problem("disproved", f"{reason} No repair could be fetched. {problem.detail}") from None
            if must_know:
                raise
            kept = f"It stays at {record.version}." if record.version else "The cached copy is used."
            self._warn(problem.code, f"{problem.detail} {kept}")
            return record

    def _fetch_in_time(self, wanted: type[_Copy], *, can_fall_back: bool) -> _Copy:
        try:
            return self._fetch(wanted, self._patience.timeout, _SILENCE_SECONDS if can_fall_back else None)
        except Problem as problem:
            if problem.code == "slow_server":
                self.cache.write(self.request.slow_key, Moment(time.time()))
            raise

    def _fetch(self, wanted: type[_Copy], timeout: float | None, silence: float | None) -> _Copy:
        from epcache_client.sessions.helper.process import fetch

        check, withdraw = self._runtime.refusal, self.cache.withdraw
        task = self._task(_kind_of(wanted))
        return wanted(*fetch(task, {"check": check, "warning": self._warn, "withdrawn": withdraw}, timeout, silence))

    def _fetch_in_background(self, kind: Kind, *, may_be_offline: bool = False) -> bool:
        """Start a helper and return True, unless the cache cannot be written, so that its work would be lost."""
        self._require_server()
        if not self.cache.write(self._attempt_key, Moment(time.time())):
            return False
        from epcache_client.sessions.helper.process import fetch_in_background

        fetch_in_background(self._task(kind)._replace(may_be_offline=may_be_offline))
        return True

    @property
    def _attempt_key(self) -> object:
        return ["attempt", self.request, self._runtime.identity()]

    def _task(self, kind: Kind) -> FetchTask:
        if kind == "source" and is_digest(self.request.model):
            raise Problem("not_found", "A digest has no source to fall back on. Give the model's path or its name.")
        self._require_server()
        place, machine = (str(self.cache.folder), self.cache.max_bytes), self._machine() if kind == "artifact" else {}
        return FetchTask(kind, self.request, *place, self._runtime.identity(), machine, self.local, self.artifact)

    def _require_server(self) -> None:
        if not self.request.server:
            raise Problem("invalid_request", "No server is named. Give its address, or set EPCACHE_SERVER.")

    def _machine(self) -> dict[str, Any]:
        """Describe this machine, which the helper cannot, since it loads no provider."""
        kind = "cpu" if self.request.target == ANY_CPU else None
        key = ["description", self._runtime.identity(), kind]
        if not (description := self.cache.read(key, _Description)):
            description = _Description(self._runtime.describe(kind))
            self.cache.write(key, description)
        return description.machine


def _kind_of(record_type: type[_Copy]) -> Kind:
    return "source" if record_type is CachedSource else "artifact"
