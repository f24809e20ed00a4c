"""Open one session, or find one folder: from the local cache, from the server, or from the source."""

import atexit
import contextlib
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from epcache_client.artifact_loader import ArtifactLoader, DamagedCopyError, Warn
from epcache_client.builtin_targets import ANY_CPU, provider_for
from epcache_client.local_cache import CacheRecord, LocalCache
from epcache_client.local_model import LocalModel
from epcache_client.model_request import FetchTask, ModelRequest, refusal_key
from epcache_client.names import is_digest
from epcache_client.problems import Problem, causes_of
from epcache_client.runtime import Configure, Runtime

_RECHECK_SECONDS = 60
_RECHECK_VERSION_SECONDS = 24 * 3600
_SILENCE_SECONDS = 5
_Opened = TypeVar("_Opened")
_WRONG_OUTPUT_CODES = {"disproved", "output_mismatch"}
"""The provider would repeat the fault if it compiled the source."""


class SessionLoader:
    """A traceback can keep it in a cycle, so it never holds `configure`, which may lead to the session."""

    def __init__(
        self,
        request: ModelRequest,
        cache: LocalCache,
        warn: Warn,
        *,
        strict: bool,
        refresh: bool,
        timeout: float | None,
    ) -> None:
        self._request = request
        self._cache = cache
        self.warn = warn
        self.is_strict, self._refresh, self._timeout = strict, refresh, timeout
        self._named_provider = provider_for(request.target or "", request.options.get("precision"))
        self._runtime = Runtime(self._named_provider.provider if self._named_provider else None)
        self._local: LocalModel | None = None
        self._cached: CacheRecord = {}
        """The artifact's record when this start began."""
        self._stale_kind: str | None = None

    def from_artifact(self, configure: Configure | None, *, wait: bool) -> tuple[Any, CacheRecord]:
        """Return a session of the artifact, and its record. Raises `Problem` if there is none to be had."""
        loader = ArtifactLoader(self._cache, self._runtime, configure, self.warn, strict=self.is_strict)
        return self._from_compiled(loader.load, wait=wait)

    def folder_from_bundle(self, *, wait: bool) -> tuple[Path, CacheRecord]:
        """Return the bundle's folder, and its record. Raises `Problem` if there is none to be had."""
        return self._from_compiled(lambda record: self._cache.folder_of(record["entry"]), wait=wait)

    def folder_from_source(self, cause: Problem) -> tuple[Path, CacheRecord]:
        """Return the source's folder. Its origin is `cpu` if the provider cannot be trusted with it."""
        record = {} if self._request.is_path else self._named_source()
        folder = self._cache.folder_of(record["entry"]) if record else Path(self._request.model)
        return folder, record | {"origin": "cpu" if self._needs_cpu(cause, record) else "source"}

    def _from_compiled(self, load: Callable[[CacheRecord], _Opened], *, wait: bool) -> tuple[_Opened, CacheRecord]:
        request = self._request
        self._require_device()
        # Without waiting, even a model's first digest is left to the helper.
        if wait or not request.is_path or self._cache.read(request.files_key):
            self._local = request.digests(self._cache)
            self._cached = self._cache.read(request.artifact_key(self._local, self._runtime.identity()))
        record = self._usable("artifact", self._cached)
        if record and self._fits(record):
            with contextlib.suppress(DamagedCopyError):
                return load(record), record | {"origin": "cache"}
        has_source = request.is_path or bool(self._cache.read(request.key("source")))
        can_fall_back = has_source and not self.is_strict
        was_slow = self._cache.read(["slow", request.server]).get("until", 0) > time.time()
        if not wait or (was_slow and can_fall_back):
            if not self._fetch_in_background("artifact"):
                raise Problem("local_cache_failed", f"The local cache {self._cache.folder} cannot be written.")
            if wait:
                raise Problem("slow_server", "The server was slow a moment ago, and is asked for the next start.")
            raise Problem("not_waited_for", "The server is asked to compile it for the next start.")
        record = self._fetch_in_time("artifact", can_fall_back=can_fall_back)
        try:
            return load(record), record | {"origin": "server"}
        except DamagedCopyError:
            raise Problem("load_failed", "The local copy changed as soon as it was written.") from None

    def from_source(self, configure: Configure | None, cause: Problem) -> tuple[Any, CacheRecord]:
        """Compile as ONNX Runtime would by itself, or run on the CPU if the provider cannot be trusted with it."""
        options, record = self._request.options, {}
        path, dims = Path(self._request.model), options.get("dims", {})
        if not self._request.is_path:
            record = self._named_source()
            path = self._cache.folder_of(record["entry"]) / record["model"]
            if not dims and "shapes" not in options:
                dims = record["defaults"]["dims"]
        choice = self._named_provider or self._runtime.best(options.get("precision"))
        if not self._needs_cpu(cause, record) and choice and self._runtime.device_for(choice.provider, choice.device):
            choice = choice._replace(options=choice.options | options.get("options", {}))
            try:
                return self._runtime.open(path, choice, dims, configure), record | {"origin": "source"}
            except Exception as error:
                self.warn("compile_failed", f"{choice.provider} fails on it too, so it runs on the CPU: {error}")
        return self._runtime.open(path, None, dims, configure), record | {"origin": "cpu"}

    def recheck_in_background(self) -> None:
        """Have a stale record checked for the next start. Call it once the session is open, which it would slow."""
        if self._stale_kind and not _is_recent(self._cache.read(self._attempt_key), _RECHECK_SECONDS):
            # An application that has its own model may well be offline.
            self._fetch_in_background(self._stale_kind, may_be_offline=self._request.is_path)

    def _needs_cpu(self, cause: Problem, named_source: CacheRecord) -> bool:
        is_wrong = causes_of(cause) & _WRONG_OUTPUT_CODES or self._why_withdrawn(self._cached)
        return bool(is_wrong) or _has_safeguards(named_source.get("defaults", {}) | self._request.options)

    def _require_device(self) -> None:
        named = self._named_provider
        if named and not self._runtime.device_for(named.provider, named.device):
            detail = f"{named.provider} has no {named.device} device here."
        elif not (self._request.target or self._runtime.best(None)):
            detail = "No plugin provider has a device here."
        else:
            return
        hint = self._runtime.plugin_errors or ["A provider needs its package, and OpenVINO's needs Intel hardware."]
        raise Problem("target_unavailable", " ".join([detail, *hint]))

    def _fits(self, record: CacheRecord) -> bool:
        """Put an artifact to the provider's check, and keep a refusal for the next fetch."""
        reason = self._runtime.refusal(record["provider"], record["device"], record["compatibility"])
        if reason:
            self.warn("no_fit", f"The cached artifact does not fit: {reason}. It is fetched again.")
            self._cached["refusals"] = record.get("refusals", {}) | {refusal_key(record): reason}
        return not reason

    def _named_source(self) -> CacheRecord:
        # While artifacts load, nothing keeps the source up with its alias.
        artifact = self._cache.read(self._request.artifact_key(None, self._runtime.identity()))
        if record := self._usable("source", self._cache.read(self._request.key("source")), artifact):
            return record
        try:
            return self._fetch("source", timeout=None, silence=self._timeout)
        except Problem as problem:
            if problem.code not in ("too_large", "local_cache_failed"):
                raise
        import shutil
        import tempfile

        self._cache = LocalCache(Path(tempfile.mkdtemp(prefix="epcache-")), sys.maxsize)
        self._stale_kind = None
        atexit.register(shutil.rmtree, self._cache.folder, ignore_errors=True)
        return self._fetch("source", timeout=None, silence=self._timeout)

    def _usable(self, kind: str, record: CacheRecord, other: CacheRecord | None = None) -> CacheRecord:
        """Return `record` if its files are whole, or a newer one if the server must be asked first; otherwise {}."""
        if not record:
            return {}
        if not self._cache.is_whole(record["entry"]):
            if self._cache.folder_of(record["entry"]).exists() and not self._why_withdrawn(record):
                self.warn("digest_mismatch", "The local copy is damaged. It is fetched again.")
            return {}
        if record["version"] is None and not self._request.server:
            return record
        is_behind = other and other["version"] != record["version"] and other["checked_at"] > record["checked_at"]
        if self._refresh or is_behind:
            return self._refreshed(kind, record)
        # A version's source changes only if it is deleted and pushed again, but any artifact can be disproved.
        is_settled = kind == "source" and record["version"] == self._request.model
        if self._request.server and not _is_recent(
            record, _RECHECK_VERSION_SECONDS if is_settled else _RECHECK_SECONDS
        ):
            self._stale_kind = kind
        return record

    def _refreshed(self, kind: str, record: CacheRecord) -> CacheRecord:
        # Only a name can have moved, so only for a name is an outage a reason to refuse the copy.
        must_know = self.is_strict and record["version"] is not None
        try:
            return self._fetch_in_time(kind, can_fall_back=not must_know)
        except Problem as problem:
            if reason := self._why_withdrawn(record):
                raise Problem("disproved", f"{reason} No repair could be fetched. {problem.detail}") from None
            if must_know:
                raise
            kept = f"It stays at {record['version']}." if record["version"] else "The cached copy is used."
            self.warn(problem.code, f"{problem.detail} {kept}")
            return record

    def _why_withdrawn(self, record: CacheRecord) -> str | None:
        return self._cache.why_withdrawn(record["entry"]) if "entry" in record else None

    def _fetch_in_time(self, kind: str, *, can_fall_back: bool) -> CacheRecord:
        try:
            return self._fetch(kind, self._timeout, _SILENCE_SECONDS if can_fall_back else None)
        except Problem as problem:
            if problem.code == "slow_server":
                self._cache.write(["slow", self._request.server], {"until": time.time() + _RECHECK_SECONDS})
            raise

    def _fetch(self, kind: str, timeout: float | None, silence: float | None) -> CacheRecord:
        from epcache_client.helper_process import fetch

        check, withdraw = self._runtime.refusal, self._cache.withdraw
        return fetch(self._task(kind), {"check": check, "warning": self.warn, "withdrawn": withdraw}, timeout, silence)

    def _fetch_in_background(self, kind: str, *, may_be_offline: bool = False) -> bool:
        """Start a helper and return True, unless the cache cannot be written, so that its work would be lost."""
        self._require_server()
        if not self._cache.write(self._attempt_key, {"checked_at": time.time()}):
            return False
        from epcache_client.helper_process import fetch_in_background

        fetch_in_background(self._task(kind)._replace(may_be_offline=may_be_offline))
        return True

    @property
    def _attempt_key(self) -> object:
        return ["attempt", self._request, self._runtime.identity()]

    def _task(self, kind: str) -> FetchTask:
        if kind == "source" and is_digest(self._request.model):
            raise Problem("not_found", "A digest has no source to fall back on. Give the model's path or its name.")
        self._require_server()
        cache, machine = self._cache, self._machine() if kind == "artifact" else {}
        runtime = self._runtime.identity()
        return FetchTask(
            kind, self._request, str(cache.folder), cache.max_bytes, runtime, machine, self._local, self._cached
        )

    def _require_server(self) -> None:
        if not self._request.server:
            raise Problem("invalid_request", "No server is named. Give its address, or set EPCACHE_SERVER.")

    def _machine(self) -> dict[str, Any]:
        """Describe this machine, which the helper cannot, since it loads no provider."""
        kind = "cpu" if self._request.target == ANY_CPU else None
        key = ["machine", self._runtime.identity(), kind]
        machine = self._cache.read(key)
        if not machine:
            machine = self._runtime.describe(kind)
            self._cache.write(key, machine)
        return machine


def _is_recent(record: CacheRecord, seconds: float) -> bool:
    return bool(abs(time.time() - record.get("checked_at", 0)) <= seconds)


def _has_safeguards(options: dict[str, Any]) -> bool:
    """Return whether the options ask for what a provider cannot do by itself: leave nodes alone, or prove outputs."""
    return bool(options.get("cpu")) or options.get("require") == "outputs"
