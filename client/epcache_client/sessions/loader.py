"""Open one session, or find one folder: from the local cache, from the server, or from the source."""

import atexit
import contextlib
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from epcache_base.problems import Problem, as_problem, fault_in
from epcache_client.local.cache import CacheRecord, LocalCache
from epcache_client.local.model import LocalModel
from epcache_client.protocol.names import is_digest
from epcache_client.protocol.verification import least_of
from epcache_client.sessions.artifact_loader import ArtifactLoader, DamagedCopyError, Warn
from epcache_client.sessions.configuration import Configuration
from epcache_client.sessions.known_faults import KnownFaults, ServerMiss
from epcache_client.sessions.request import FetchTask, ModelRequest, accepts_unproven, refusal_key
from epcache_client.sessions.runtime import Runtime
from epcache_client.sessions.source.build import LocalBuild
from epcache_client.sessions.source.source import Source, open_source
from epcache_client.vendors.targets import ANY_CPU, provider_for

_RECHECK_SECONDS = 60
_RECHECK_VERSION_SECONDS = 24 * 3600
_SILENCE_SECONDS = 5
_ON_CPU = "It runs on the CPU, for what is known against it on this provider:"
_Opened = TypeVar("_Opened")
_Load = Callable[[CacheRecord], tuple[_Opened, CacheRecord]]
"""Opens what a record names, and adds what has been shown of it."""


class NotAskedError(Exception):
    """No server is named, or a local result stands in while it is asked in the background. Nothing has failed."""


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
        run_time_options: Mapping[str, str] = {},
    ) -> None:
        self._request = request
        self._cache = cache
        self.warn = warn
        self.is_strict, self._refresh, self._timeout = strict, refresh, timeout
        self._named_provider = provider_for(request.target or "", request.options.get("precision"))
        self.runtime = Runtime(self._named_provider.provider if self._named_provider else None, run_time_options)
        self._local: LocalModel | None = None
        self._cached: CacheRecord = {}
        """The artifact's record when this start began."""
        self._miss: ServerMiss | None = None
        self._faults: KnownFaults | None = None
        self._stale_kinds: set[str] = set()
        self._is_temporary = False
        """The cache could not hold the source, so one that ends with the process has taken its place."""

    def from_artifact(self, configuration: Configuration, *, wait: bool) -> tuple[Any, CacheRecord]:
        """Return a session of the server's artifact, and its record. Raises `Problem` or NotAskedError."""
        try:
            self._request = self._request._replace(weights_folder=configuration.effects().weights_folder)
        except Exception as error:
            raise Problem("load_failed", f"`configure` fails: {error!r}.") from None
        self._look_up(wait=wait)
        self._require_own_weights()
        loader = ArtifactLoader(self._cache, self.runtime, configuration, strict=self.is_strict)

        def load(record: CacheRecord) -> tuple[Any, CacheRecord]:
            return loader.load(record), self._shown(record, [record["model"]] if record.get("self_test") else [])

        if found := self._from_cache(load):
            return found
        if self._can_do_without_server(configuration):
            if self._request.server:
                self._stale_kinds.add("artifact")
            raise NotAskedError
        return self._from_server(load, wait=wait)

    def from_source(
        self, configuration: Configuration, cause: Problem | None, *, wait: bool
    ) -> tuple[Any, CacheRecord]:
        """Open what the provider makes of the source, or run on the CPU if the provider cannot be trusted with it."""
        named = {} if self._request.is_path else self._named_source()
        if configuration.has_worked:
            self._recall_faults(cause)
        source = self._source(named, cause)
        source.constants()  # raises now, since no way of opening it would do what was asked
        if not configuration.has_worked:  # then nothing was looked up, and there may be a disproof
            source = source._replace(choice=None)
        # Without `wait`, nothing is spent on a local result while the server may yet bring its own.
        may_compile = wait or not self._request.server or bool(self._miss and self._miss.is_recorded())
        build = self._local_build(source, configuration) if may_compile or self._miss else None
        if build:
            opened = build.open(configuration, self.warn, may_compile=may_compile)
        else:
            opened = open_source(self.runtime, source, configuration)
            if opened.problem:
                self.warn(opened.problem.code, opened.problem.detail)
            elif source.choice and (obstacle := configuration.effects().obstacle):
                self.warn("option_not_allowed", f"It is compiled at every start, since `configure` uses {obstacle}.")
        return opened.session, named | {"origin": opened.origin, "problem": opened.problem, "verified": opened.verified}

    def folder_from_bundle(self, *, wait: bool) -> tuple[Path, CacheRecord]:
        """Return the bundle's folder, and its record. Raises `Problem` if there is none to be had."""
        self._look_up(wait=wait)
        loader = ArtifactLoader(self._cache, self.runtime, self.runtime.configuration(None), strict=self.is_strict)

        def load(record: CacheRecord) -> tuple[Path, CacheRecord]:
            return self._folder_of(record), self._shown(record, loader.passed_in_folder(record))

        return self._from_cache(load) or self._from_server(load, wait=wait)

    def folder_from_source(self, cause: Problem | None) -> tuple[Path, CacheRecord]:
        """Return the source's folder. Its origin is `cpu` if the provider cannot be trusted with it."""
        record = {} if self._request.is_path else self._named_source()
        folder = self._folder_of(record) if record else Path(self._request.model)
        on_cpu = self._needs_cpu(cause, record)
        return folder, record | {"origin": "cpu" if on_cpu else "source", "verified": "outputs" if on_cpu else "none"}

    def why_fallen_back(self, cause: Problem | None, source: CacheRecord) -> Problem | None:
        """Return the problem of a start from the source: this start's `cause`, or else the server's last."""
        cause = cause or (self._miss.problem() if self._miss and self._request.server else None)
        own: Problem | None = source.get("problem")
        fault = self._known_fault(cause) if source["origin"] == "cpu" else None
        if not cause:
            return own or (Problem("output_mismatch", f"{_ON_CPU} {fault}") if fault else None)
        cause = as_problem(cause)
        if fault and fault not in cause.detail:
            cause.detail += f" {_ON_CPU} {fault}"
        elif own and source["origin"] == "cpu":
            cause.detail += f" {own.detail}"
        return cause

    def recheck_in_background(self) -> None:
        """Have stale records checked for the next start. Call it once the session is open, which it would slow."""
        if self._stale_kinds and not _is_recent(self._cache.read(self._attempt_key), _RECHECK_SECONDS):
            for kind in self._stale_kinds:
                # An application that has its own model may well be offline.
                self._fetch_in_background(kind, may_be_offline=self._request.is_path)

    def _folder_of(self, record: CacheRecord) -> Path:
        return self._cache.folder_of(record["entry"])

    def _recall_faults(self, cause: Problem | None) -> None:
        """Before a provider gets the source, find what is known against it, and add a failed self-test to that."""
        if not self._faults:  # a start that does not wait has hashed nothing yet, which takes less than a compile
            with contextlib.suppress(Problem, OSError):
                self._require_device()
                self._faults = KnownFaults(self._cache, self._request, self._request.digests(self._cache))
        if self._faults and cause and cause.code == "output_mismatch" and "provider" in self._cached:
            self._faults.add(self._cached["provider"], cause.detail)

    def _shown(self, record: CacheRecord, passed: list[str]) -> CacheRecord:
        """Return what the server's proofs and the self-tests that have `passed` show, with a problem if little."""
        if "proofs" not in record:  # an earlier release fetched it, and kept no proof
            problem = Problem("unproven", "An earlier release has fetched it, with no self-test. A server renews it.")
            return {"verified": "load", "problem": None if record["device"] == "cpu" else problem}
        verified = least_of("outputs" if path in passed else each for path, each in record["proofs"].items())
        if verified == "outputs":
            return {"verified": verified}
        problem = Problem("unproven", "No output of it has been compared with the source's, on the server or here.")
        self.warn(problem.code, problem.detail)
        return {"verified": verified if self._request.is_folder else "load", "problem": problem}

    def _look_up(self, *, wait: bool) -> None:
        """Read what the cache knows of the server's artifact."""
        request = self._request
        self._require_device()
        # Without waiting, even a model's first digest is left to the helper.
        is_left_to_helper = not wait and request.is_path and (request.server or request.is_folder)
        if is_left_to_helper and not self._cache.read(request.files_key):
            return
        self._local = request.digests(self._cache)
        key = request.artifact_key(self._local, self.runtime.identity())
        self._cached, self._miss = self._cache.read(key), ServerMiss(self._cache, request, key)
        self._faults = KnownFaults(self._cache, request, self._local)
        if not self._cached:
            self._cached = self._cache.read(request.artifact_key(self._local, self.runtime.identity(as_released=True)))
            if self._cached:
                self._cache.write(key, self._cached)

    def _require_own_weights(self) -> None:
        """Refuse a name's artifact if `configure` points at other weights than those that it was built from."""
        request = self._request
        if request.weights_folder and not request.is_path and not is_digest(request.model):
            source = self._source(self._named_source(), None)
            if self._digests(source, "").files != self._digests(source, request.weights_folder).files:
                detail = f"The weights in {request.weights_folder}, which `configure` names, are not the version's."
                raise Problem("invalid_weights", detail)

    def _from_cache(self, load: _Load[_Opened]) -> tuple[_Opened, CacheRecord] | None:
        record = self._usable("artifact", self._cached)
        self._cached = record or self._cached
        if record and self._fits(record):
            try:
                opened, shown = load(record)
                return opened, record | shown | {"origin": "cache"}
            except DamagedCopyError:
                self.warn("digest_mismatch", "The local copy is damaged or gone. It is fetched again.")
        return None

    def _from_server(self, load: _Load[_Opened], *, wait: bool) -> tuple[_Opened, CacheRecord]:
        request = self._request
        has_source = request.is_path or bool(self._cache.read(request.key("source")))
        can_fall_back = has_source and not self.is_strict
        was_slow = self._cache.read(["slow", request.server]).get("until", 0) > time.time()
        if not wait or (was_slow and can_fall_back):
            if not self._fetch_in_background("artifact"):
                raise Problem("local_cache_failed", f"The local cache {self._cache.folder} cannot be written.")
            if wait:
                raise Problem("slow_server", "The server was slow a moment ago, and is asked for the next start.")
            raise Problem("not_waited_for", "The server is asked to compile it for the next start.")
        try:
            record = self._fetch_in_time("artifact", can_fall_back=can_fall_back)
        except Problem as problem:
            if self._miss and request.server:  # a helper that is slow or dead has not recorded it
                self._miss.record(problem)
            if self._faults:
                self._faults.add_from(problem)
            raise
        self._cached = record
        self._cache.reinstate(record["entry"], request.server)  # this process may remember what the helper has undone
        try:
            opened, shown = load(record)
        except DamagedCopyError:
            raise Problem("load_failed", "The local copy changed as soon as it was written.") from None
        return opened, record | shown | {"origin": "server"}

    def _can_do_without_server(self, configuration: Configuration) -> bool:
        """Return whether no server is named, or this one has failed before and a local result stands in."""
        request = self._request
        named = {} if request.is_path else self._cache.read(request.key("source"))
        if self.is_strict or not (request.is_path or named) or self._needs_cpu(None, named):
            return False
        if not request.server:
            return True
        if self._refresh or not (self._miss and self._miss.is_recorded()):
            return False
        build = self._local_build(self._source(named, None), configuration)
        return bool(build and build.is_settled())

    def _source(self, named: CacheRecord, cause: Problem | None) -> Source:
        """Return the source and how to compile it. `named` is the record of a name's source."""
        options, defaults = self._request.options, named.get("defaults", {})
        sizes = options if options.keys() & {"dims", "shapes"} else defaults
        choice = self._named_provider or self.runtime.best(options.get("precision"))
        if choice and self.runtime.device_for(choice.provider, choice.device) and not self._needs_cpu(cause, named):
            choice = choice._replace(options=choice.options | options.get("options", {}))
        else:
            choice = None
        return Source(
            path=self._folder_of(named) / named["model"] if named else Path(self._request.model),
            entry=named.get("entry"),
            choice=choice,
            dims=sizes.get("dims", {}),
            shapes=sizes.get("shapes", {}),
            compares=options.get("verify") != "load",
            tolerance=(defaults | options).get("tolerance"),
            ranges=defaults.get("ranges", {}) | options.get("ranges", {}),
            fix=defaults.get("fix", {}) | options.get("fix", {}),
            allows_unproven=accepts_unproven({**defaults, "verify": None} | options),
        )

    def _local_build(self, source: Source, configuration: Configuration) -> LocalBuild | None:
        """Return the source's place in the local cache; None if it runs on the CPU, or nothing of it can be kept."""
        if source.choice is None or self._is_temporary or (effects := configuration.effects()).obstacle:
            return None
        try:
            files = self._local or self._digests(source, effects.weights_folder)
        except (Problem, OSError):  # ONNX Runtime will say what is wrong with the files
            return None
        return LocalBuild(self._cache, self.runtime, source, files, effects.key)

    def _digests(self, source: Source, weights_folder: str) -> LocalModel:
        request = self._request._replace(model=str(source.path), is_path=True, weights_folder=weights_folder)
        return request.path_digests(self._cache)

    def _needs_cpu(self, cause: Problem | None, named_source: CacheRecord) -> bool:
        options = named_source.get("defaults", {}) | self._request.options
        return bool(self._known_fault(cause)) or _has_safeguards(options)

    def _known_fault(self, cause: Problem | None) -> str | None:
        """Return what the provider is known to get wrong in the source, which no local compile would repair."""
        choice = self._named_provider or self.runtime.best(None)
        if choice is None:
            return None
        is_wrong = self._miss and self._miss.had_wrong_outputs()
        return (
            (fault_in(cause, choice.provider) if cause else None)
            or (self._faults.on(choice.provider) if self._faults else None)
            or self._why_withdrawn(self._cached)
            or ("A server has found its outputs wrong." if is_wrong else None)
        )

    def _require_device(self) -> None:
        named = self._named_provider
        if named and not self.runtime.device_for(named.provider, named.device):
            detail = f"{named.provider} has no {named.device} device here."
        elif not (self._request.target or self.runtime.best(None)):
            detail = "No plugin provider has a device here."
        else:
            return
        hint = self.runtime.plugin_errors or ["A provider needs its package, and OpenVINO's needs Intel hardware."]
        raise Problem("target_unavailable", " ".join([detail, *hint]))

    def _fits(self, record: CacheRecord) -> bool:
        """Put an artifact to the provider's check, and keep a refusal for the next fetch."""
        reason = self.runtime.refusal(record["provider"], record["device"], record["compatibility"])
        if reason:
            self.warn("no_fit", f"The cached artifact does not fit: {reason}. It is fetched again.")
            self._cached["refusals"] = record.get("refusals", {}) | {refusal_key(record): reason}
        return not reason

    def _named_source(self) -> CacheRecord:
        # While artifacts load, nothing keeps the source up with its alias.
        artifact = self._cache.read(self._request.artifact_key(None, self.runtime.identity()))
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
        self._stale_kinds.clear()
        self._is_temporary = True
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
            self._stale_kinds.add(kind)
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
        from epcache_client.sessions.helper.process import fetch

        check, withdraw = self.runtime.refusal, self._cache.withdraw
        return fetch(self._task(kind), {"check": check, "warning": self.warn, "withdrawn": withdraw}, timeout, silence)

    def _fetch_in_background(self, kind: str, *, may_be_offline: bool = False) -> bool:
        """Start a helper and return True, unless the cache cannot be written, so that its work would be lost."""
        self._require_server()
        if not self._cache.write(self._attempt_key, {"checked_at": time.time()}):
            return False
        from epcache_client.sessions.helper.process import fetch_in_background

        fetch_in_background(self._task(kind)._replace(may_be_offline=may_be_offline))
        return True

    @property
    def _attempt_key(self) -> object:
        return ["attempt", self._request, self.runtime.identity()]

    def _task(self, kind: str) -> FetchTask:
        if kind == "source" and is_digest(self._request.model):
            raise Problem("not_found", "A digest has no source to fall back on. Give the model's path or its name.")
        self._require_server()
        cache, machine = self._cache, self._machine() if kind == "artifact" else {}
        runtime = self.runtime.identity()
        return FetchTask(
            kind, self._request, str(cache.folder), cache.max_bytes, runtime, machine, self._local, self._cached
        )

    def _require_server(self) -> None:
        if not self._request.server:
            raise Problem("invalid_request", "No server is named. Give its address, or set EPCACHE_SERVER.")

    def _machine(self) -> dict[str, Any]:
        """Describe this machine, which the helper cannot, since it loads no provider."""
        kind = "cpu" if self._request.target == ANY_CPU else None
        # Under "machine", earlier releases have descriptions with no compatibility strings.
        key = ["machine 2", self.runtime.identity(), kind]
        machine = self._cache.read(key)
        if not machine:
            machine = self.runtime.describe(kind)
            self._cache.write(key, machine)
        return machine


def _is_recent(record: CacheRecord, seconds: float) -> bool:
    return bool(abs(time.time() - record.get("checked_at", 0)) <= seconds)


def _has_safeguards(options: dict[str, Any]) -> bool:
    """Return whether the options ask for what a provider cannot do by itself: leave nodes alone, or prove outputs."""
    return bool(options.get("cpu")) or options.get("require") == "outputs"
