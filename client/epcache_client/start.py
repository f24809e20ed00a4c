"""One start of an application: from the local cache, from the server, or from the source."""

import atexit
import contextlib
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from epcache_client.background import BackgroundFetch
from epcache_client.builtin_targets import ANY_CPU, provider_for
from epcache_client.loading import DamagedCopyError, Loader
from epcache_client.local_cache import CacheRecord, LocalCache
from epcache_client.local_model import LocalModel
from epcache_client.names import is_digest
from epcache_client.problems import Problem
from epcache_client.runtime import Configure, Runtime

_RECHECK_SECONDS = 60
_RECHECK_VERSION_SECONDS = 24 * 3600
_ANSWER_SECONDS = 5
_WRONG = ("disproved", "output_mismatch")
"""The provider would repeat the fault if it compiled the source."""


@dataclass(frozen=True)
class Request:
    model: Path | str
    server: str
    token: str
    target: str | None
    choices: dict[str, Any]
    """Further fields of the wish."""
    strict: bool
    wait: bool
    refresh: bool
    timeout: float | None


class SessionLoader:
    """It lives on in threads and cycles, so it never keeps `configure`, which may lead to the session."""

    def __init__(self, request: Request, cache: LocalCache, warn: Callable[[Problem], None]) -> None:
        self._request = request
        self._cache = cache
        self._warn = warn
        self._named_place = provider_for(request.target or "", request.choices.get("precision"))
        self._runtime = Runtime(self._named_place.provider if self._named_place else None)
        self._slow = ["slow", request.server]
        self._machine: dict[str, Any] = {}
        self._read: LocalModel | None = None
        self._stale: Callable[[BackgroundFetch], CacheRecord] | None = None
        self._held: CacheRecord = {}
        """What the cache said of the artifact when this start began."""

    def from_artifact(self, configure: Configure | None) -> tuple[Any, CacheRecord]:
        request = self._request
        self._require_device()
        if not (request.wait or isinstance(request.model, str) or self._cache.note(["files", str(request.model)])):
            raise self._leave_to_the_server()  # without waiting for the model's digest
        self._held = self._cache.note(self._about)
        note = self._cached(self._held, self._fetch_artifact)
        if note and (reason := self._runtime.refusal(note["provider"], note["device"], note["compatibility"])):
            self._warn(Problem("no_fit", f"The cached artifact no longer fits: {reason}. It is fetched again."))
            note = {}
        loader = Loader(self._cache, self._runtime, configure, self._warn, strict=request.strict)
        with contextlib.suppress(DamagedCopyError):
            if note:
                return loader.load(note), note | {"origin": "cache"}
        if not request.wait or (self._cache.note(self._slow).get("until", 0) > time.time() and self._can_do_without):
            raise self._leave_to_the_server()
        note = self._wait_for(self._fetch_artifact, impatient=self._can_do_without)
        try:
            return loader.load(note), note | {"origin": "server"}
        except DamagedCopyError:
            raise Problem("load_failed", "The local copy changed as soon as it was written.") from None

    def from_source(self, configure: Configure | None, cause: Problem) -> tuple[Any, CacheRecord]:
        """Compile as ONNX Runtime would by itself, or run on the CPU if the provider cannot be trusted with it."""
        request, note = self._request, {}
        path, dims = request.model, request.choices.get("dims", {})
        needs_cpu = cause.code in _WRONG or bool(self._why_withdrawn(self._held)) or _has_safeguards(request.choices)
        if isinstance(path, str):
            note = self._named_source()
            path = self._cache.folder_of(note["entry"]) / note["model"]
            dims = dims if dims or "shapes" in request.choices else note["defaults"]["dims"]
            needs_cpu |= _has_safeguards(note["defaults"] | request.choices)
        where = None if needs_cpu else self._named_place or self._runtime.best(request.choices.get("precision"))
        if where and self._runtime.device_for(where.provider, where.device):
            where = where._replace(options=where.options | request.choices.get("options", {}))
            try:
                return self._runtime.open(path, where, dims, configure), note | {"origin": "source"}
            except Exception as error:
                self._warn(
                    Problem("compile_failed", f"{where.provider} fails on it too, so it runs on the CPU: {error}")
                )
        return self._runtime.open(path, None, dims, configure), note | {"origin": "cpu"}

    def _require_device(self) -> None:
        where = self._named_place
        if where and not self._runtime.device_for(where.provider, where.device):
            detail = f"{where.provider} has no {where.device} device here."
        elif not (self._request.target or self._runtime.best(None)):
            detail = "No plugin provider has a device here."
        else:
            return
        hint = self._runtime.faults or ["A provider needs its package, and OpenVINO's needs Intel hardware."]
        raise Problem("target_unavailable", " ".join([detail, *hint]))

    def _named_source(self) -> CacheRecord:
        # While artifacts load, nothing keeps the source up with its alias.
        newer = self._cache.note(self._about)
        if note := self._cached(self._cache.note(self._about_source), self._fetch_source, newer):
            return note
        try:
            return BackgroundFetch(self._fetch_source).result(None, self._request.timeout)
        except Problem as problem:
            if problem.code not in ("too_large", "local_cache_failed"):
                raise
        import shutil
        import tempfile

        atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="epcache-"), ignore_errors=True)
        self._cache = LocalCache(Path(folder), sys.maxsize)
        return BackgroundFetch(self._fetch_source).result(None, self._request.timeout)

    def _cached(
        self, note: CacheRecord, fetch: Callable[[BackgroundFetch], CacheRecord], other: CacheRecord | None = None
    ) -> CacheRecord:
        """Return `note` if its files are whole. The next start will know if they were replaced or disproved since."""
        request = self._request
        if not (note and self._cache.is_whole(note["entry"])):
            if note and self._cache.folder_of(note["entry"]).exists() and not self._why_withdrawn(note):
                self._warn(Problem("digest_mismatch", "The local copy is damaged. It is fetched again."))
            return {}
        if note["version"] is None and not request.server:
            return note
        behind = other and other["version"] != note["version"] and other["checked_at"] > note["checked_at"]
        # A version's source changes only if it is deleted and pushed again, but any artifact can be disproved.
        is_settled = note["version"] == request.model and "key" not in note
        fresh_for = _RECHECK_VERSION_SECONDS if is_settled else _RECHECK_SECONDS
        # Only a name can have moved, so only for a name is an outage a reason to refuse the copy.
        must_know = request.strict and note["version"] is not None
        if request.refresh or behind:
            try:
                return self._wait_for(fetch, impatient=not must_know)
            except Problem as problem:
                if reason := self._why_withdrawn(note):
                    raise Problem("disproved", f"{reason} No repair could be fetched. {problem.detail}") from None
                if must_know:
                    raise
                kept = f"It stays at {note['version']}." if note["version"] else "The cached copy is used."
                self._warn(Problem(problem.code, f"{problem.detail} {kept}"))
        elif abs(time.time() - note["checked_at"]) > fresh_for:
            self._stale = fetch
        return note

    def _why_withdrawn(self, note: CacheRecord) -> str | None:
        return self._cache.why_withdrawn(note["entry"]) if "entry" in note else None

    def recheck_in_background(self) -> None:
        """Ask the server for the next start. Call it once the session is open, which it would otherwise slow down."""
        if self._stale:
            # An application that has its own model may well be offline.
            self._in_background(self._stale, may_be_offline=isinstance(self._request.model, Path))

    def _wait_for(self, fetch: Callable[[BackgroundFetch], CacheRecord], *, impatient: bool) -> CacheRecord:
        self._describe_machine()
        try:
            return BackgroundFetch(fetch).result(self._request.timeout, _ANSWER_SECONDS if impatient else None)
        except Problem as problem:
            if problem.code == "slow_server":
                self._cache.write_note(self._slow, {"until": time.time() + _RECHECK_SECONDS})
            raise

    def _leave_to_the_server(self) -> Problem:
        self._require_server()
        self._in_background(self._fetch_artifact)
        if self._request.wait:
            return Problem("slow_server", "The server was slow a moment ago, and is asked for the next start.")
        return Problem("not_waited_for", "The server is asked to compile it for the next start.")

    def _in_background(self, fetch: Callable[[BackgroundFetch], CacheRecord], *, may_be_offline: bool = False) -> None:
        def work(errand: BackgroundFetch) -> CacheRecord:
            try:
                return fetch(errand)
            except Problem as problem:
                if not (may_be_offline and problem.code == "unavailable"):
                    self._warn(Problem(problem.code, f"Nothing was fetched for the next start. {problem.detail}"))
                raise

        self._describe_machine()
        BackgroundFetch(work, outlasts=True)

    def _fetch_artifact(self, errand: BackgroundFetch) -> CacheRecord:
        request, local = self._request, self._local
        wish = {"model": local.model, "files": local.files} if local else {"model": request.model}
        wish |= {
            **request.choices,
            "machine": self._machine,
            "target": None if request.target == ANY_CPU else request.target,
        }
        # First, since a repair may take longer than this process lives.
        self._withdraw_if_disproved(errand)
        try:
            note = self._fetcher(errand).artifact(wish, local.by_digest() if local else {}, self._runtime.refusal)
        except Problem as problem:
            if problem.is_rejection:  # the job that failed may have disproved it
                self._withdraw_if_disproved(errand)
            raise
        self._cache.write_note(self._slow, {})
        return self._remember(self._about, note)

    def _withdraw_if_disproved(self, errand: BackgroundFetch) -> None:
        held = self._held
        if "key" in held and (reason := self._fetcher(errand).withdraw_if_disproved(held["key"], held["entry"])):
            detail = "The cached copy is dropped, and a session that was opened from it should be opened again."
            self._warn(Problem("disproved", f"{detail} {reason}"))

    def _fetch_source(self, errand: BackgroundFetch) -> CacheRecord:
        if is_digest(reference := str(self._request.model)):
            raise Problem("not_found", "A digest has no source to fall back on. Give the model's path or its name.")
        return self._remember(self._about_source, self._fetcher(errand).source(reference))

    def _fetcher(self, errand: BackgroundFetch) -> Any:
        self._require_server()
        from epcache_client.fetching import Fetcher

        return Fetcher(self._request.server, self._request.token, self._cache, errand)

    def _require_server(self) -> None:
        if not self._request.server:
            raise Problem("invalid_request", "No server is named. Give its address, or set EPCACHE_SERVER.")

    def _remember(self, about: object, note: CacheRecord) -> CacheRecord:
        self._cache.write_note(about, note := note | {"checked_at": time.time()})
        return note

    @property
    def _can_do_without(self) -> bool:
        has_source = isinstance(self._request.model, Path) or bool(self._cache.note(self._about_source))
        return has_source and not self._request.strict

    @property
    def _about(self) -> object:
        model = [self._local.model, self._local.files] if self._local else self._about_source
        return ["artifact", model, self._runtime.identity(), self._request.target, self._request.choices]

    @property
    def _about_source(self) -> object:
        # A name means something only in one namespace of one server.
        return ["source", self._request.server, self._request.token, self._request.model]

    @property
    def _local(self) -> LocalModel | None:
        # Python 3.11's cached_property has one lock for all instances, which would be held while a model is hashed.
        if self._read is None and isinstance(self._request.model, Path):
            self._read = self._digests_of(self._request.model)
        return self._read

    def _digests_of(self, path: Path) -> LocalModel:
        about = ["files", str(path)]
        with contextlib.suppress(TypeError):
            if (known := LocalModel(**self._cache.note(about))).is_unchanged():
                return known
        self._cache.write_note(about, (read := LocalModel.read(path))._asdict())
        return read

    def _describe_machine(self) -> None:
        """It runs the provider, which a thread must not be doing when the process ends."""
        kind = "cpu" if self._request.target == ANY_CPU else None
        about = ["machine", self._runtime.identity(), kind]
        self._machine = self._machine or self._cache.note(about)
        if not self._machine:
            self._machine = self._runtime.describe(kind)
            self._cache.write_note(about, self._machine)


def _has_safeguards(choices: dict[str, Any]) -> bool:
    """A provider that compiles by itself cannot be told which nodes to leave alone, and proves nothing."""
    return bool(choices.get("cpu")) or choices.get("require") == "outputs"
