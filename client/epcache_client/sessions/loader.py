"""Open one session, or find one folder: from the server's artifact where that can be had, or else from the source."""

import contextlib
import functools
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from epcache_base.problems import Problem, as_problem, fault_in
from epcache_client.local.cache import LocalCache
from epcache_client.local.model import LocalModel
from epcache_client.protocol.layout import INDEX_FILE
from epcache_client.protocol.names import is_digest
from epcache_client.sessions.artifact_loader import ArtifactLoader, DamagedCopyError, Warn
from epcache_client.sessions.configuration import Configuration
from epcache_client.sessions.known_faults import KnownFaults
from epcache_client.sessions.origin import Origin, origin_of
from epcache_client.sessions.outcome import Outcome
from epcache_client.sessions.records import CachedArtifact, CachedSource
from epcache_client.sessions.request import ModelRequest, accepts_unproven
from epcache_client.sessions.runtime import Runtime
from epcache_client.sessions.server_copies import Patience, ServerCopies
from epcache_client.sessions.source.build import LocalBuild
from epcache_client.sessions.source.source import Source
from epcache_client.sessions.source.uncached import open_source
from epcache_client.vendors import VENDORS, provider_for

_ON_CPU = "It runs on the CPU, for what is known against it on this provider:"

_Opened = TypeVar("_Opened")
_Load = Callable[[CachedArtifact], tuple[_Opened, list[str]]]
"""Opens an artifact, and says which of its models have passed their self-tests."""


class _NotAskedError(Exception):
    """No server is named, or a local result stands in while it is asked in the background. Nothing has failed."""


def _has_buckets(options: Mapping[str, Any], defaults: Mapping[str, Any]) -> bool:
    inherited = defaults.get("buckets", {}).keys() - options.get("dims", {}).keys()
    return bool(options.get("buckets") or (inherited and not options.get("shapes")))


class SessionLoader:
    """A traceback can keep it in a cycle, so it never holds `configure`, which may lead to the session."""

    def __init__(
        self,
        request: ModelRequest,
        cache: LocalCache,
        warn: Warn,
        patience: Patience,
        run_time_options: Mapping[str, str] = {},
    ) -> None:
        self._warn = warn
        self._patience = patience
        self._named_provider = provider_for(request.target or "", request.options.get("precision"))
        self.runtime = Runtime(self._named_provider.provider if self._named_provider else None, run_time_options)
        self._copies = ServerCopies(request, cache, self.runtime, warn, patience)
        self._outcome = Outcome(cache, self.runtime)
        self._reported: dict[str, Any] = {}
        self._is_tested_later = False

    def session(self, configuration: Configuration) -> tuple[Any, Origin]:
        """Return an `InferenceSession`, and where it came from."""
        return self._start(
            lambda: self._session_of_artifact(configuration),
            lambda cause: self._session_of_source(configuration, cause),
            lambda record: self._load_session(configuration, record),
        )

    def folder(self) -> tuple[Path, Origin]:
        """Return the folder of a bundle or of its source, and where it came from."""
        return self._start(self._folder_of_bundle, self._folder_of_source, self._load_folder)

    @property
    def _request(self) -> ModelRequest:
        return self._copies.request

    def _start(
        self,
        from_artifact: Callable[[], tuple[_Opened, Origin]],
        from_source: Callable[[Problem | None], tuple[_Opened, Origin]],
        load: _Load[_Opened],
    ) -> tuple[_Opened, Origin]:
        """Return what `_open` does, and have the server told how that went."""
        if self._patience.strict and not self._patience.wait:
            raise Problem("invalid_request", "strict=True never opens the source, so it has to wait.")
        try:
            opened, origin = self._open(from_artifact, from_source, load)
        except Problem as problem:
            self._follow_up(Origin("none", None, None, None, problem, "none"))
            raise
        self._follow_up(origin)
        return opened, origin

    def _follow_up(self, origin: Origin) -> None:
        self._reported = {name: getattr(origin, name) for name in ("origin", "key", "target", "version")}
        self._reported["problem"] = origin.problem and origin.problem.code
        # If no process or thread can be started, or the machine cannot be described, the result is still good.
        with contextlib.suppress(Exception):
            self._copies.follow_up(self._reported | self._outcome.fields())

    def _on_graph_tried(self, record: CachedArtifact, path: str, code: str | None) -> None:
        with contextlib.suppress(Exception):
            if self._copies.artifact and self._copies.artifact.entry == record.entry:  # and not the previous version
                self._outcome.note_graphs(record, {path: code})
                self._copies.follow_up(self._reported | self._outcome.fields())

    def _open(
        self,
        from_artifact: Callable[[], tuple[_Opened, Origin]],
        from_source: Callable[[Problem | None], tuple[_Opened, Origin]],
        load: _Load[_Opened],
    ) -> tuple[_Opened, Origin]:
        """Return what `from_artifact` opens or, unless the start is strict, what `from_source` does in its place."""
        is_strict = self._patience.strict
        found, problem = None, None
        try:
            found = from_artifact()
        except _NotAskedError:
            pass
        except Exception as error:
            if is_strict and isinstance(error, Problem):
                raise
            problem = as_problem(error)
            if is_strict:
                raise problem from error
            self._warn(problem.code, f"It starts without a server's artifact. {problem.detail}")
        if found:
            return found
        started = time.monotonic()
        try:
            opened, origin = from_source(problem)
        except OSError as failure:
            raise as_problem(failure) from failure
        except Problem as failure:
            is_withheld = failure.code == "forbidden" and problem and problem.code != "forbidden"
            if not (problem and (is_withheld or (self._outcome.has_failed and failure.is_transient))):
                raise
            problem.detail += f" {failure.detail}"
            return self._from_previous(load, problem)
        self._outcome.load_seconds = time.monotonic() - started
        return opened, origin._replace(problem=self._why_fallen_back(problem, origin))

    def _from_previous(self, load: _Load[_Opened], cause: Problem) -> tuple[_Opened, Origin]:
        """Open the version that worked before, where the source cannot be had. Without one, raise `cause`."""
        if record := self._copies.previous_artifact():
            with contextlib.suppress(Problem, DamagedCopyError):
                opened, passed = load(record)
                return opened, self._origin("cache", record, passed)._replace(problem=cause)
        raise as_problem(cause) from None

    def _tried(self, load: _Load[_Opened], record: CachedArtifact) -> tuple[_Opened, list[str]]:
        """Load the server's artifact, and note for the report how that went."""
        started = time.monotonic()
        try:
            opened, passed = load(record)
        except Problem as problem:
            self._outcome.note_problem(record, problem)
            raise
        self._outcome.load_seconds = time.monotonic() - started
        if self._is_tested_later:
            self._outcome.note_graphs(record, {})
        elif passed:
            self._outcome.note_pass(record)
        return opened, passed

    def _session_of_artifact(self, configuration: Configuration) -> tuple[Any, Origin]:
        try:
            self._copies.request = self._request._replace(weights_folder=configuration.effects().weights_folder)
        except Exception as error:
            raise Problem("load_failed", f"`configure` fails: {error!r}.") from None
        self._require_device()
        self._copies.look_up()
        self._require_own_weights()
        load = functools.partial(self._load_session, configuration)
        if found := self._from_cache(load):
            return found
        if self._can_do_without_server(configuration):
            if self._request.server:
                self._copies.ask_for_artifact_later()
            raise _NotAskedError
        return self._from_server(load)

    def _load_session(self, configuration: Configuration, record: CachedArtifact) -> tuple[Any, list[str]]:
        cache, strict = self._copies.cache, self._patience.strict
        if record.model == INDEX_FILE:  # a model with buckets comes as a bundle
            from epcache_client.sessions.bucket_loader import BucketLoader

            buckets = BucketLoader(cache, self.runtime, configuration, self._warn, strict=strict)
            on_tried = functools.partial(self._on_graph_tried, record)
            opened = buckets.load(record, lambda: self._path_of(self._copies.source()), on_tried)
            self._is_tested_later = buckets.is_routed
            return opened
        session = ArtifactLoader(cache, self.runtime, configuration, strict=strict).load(record)
        return session, [record.model] if record.self_test else []

    def _folder_of_bundle(self) -> tuple[Path, Origin]:
        self._require_device()
        self._copies.look_up()
        return self._from_cache(self._load_folder) or self._from_server(self._load_folder)

    def _load_folder(self, record: CachedArtifact) -> tuple[Path, list[str]]:
        cache = self._copies.cache
        loader = ArtifactLoader(cache, self.runtime, self.runtime.configuration(None), strict=self._patience.strict)
        return cache.folder_of(record.entry), loader.passed_in_folder(record)

    def _from_cache(self, load: _Load[_Opened]) -> tuple[_Opened, Origin] | None:
        if record := self._copies.cached_artifact():
            try:
                opened, passed = self._tried(load, record)
                return opened, self._origin("cache", record, passed)
            except DamagedCopyError:
                self._warn("digest_mismatch", "The local copy is damaged or gone. It is fetched again.")
        return None

    def _from_server(self, load: _Load[_Opened]) -> tuple[_Opened, Origin]:
        record = self._copies.fetch_artifact()
        try:
            opened, passed = self._tried(load, record)
        except DamagedCopyError:
            raise Problem("load_failed", "The local copy changed as soon as it was written.") from None
        return opened, self._origin("server", record, passed)

    def _origin(self, place: str, record: CachedArtifact, passed: list[str]) -> Origin:
        return origin_of(place, record, passed, self._warn, is_folder=self._request.is_folder)

    def _require_device(self) -> None:
        named = self._named_provider
        if named and not self.runtime.device_for(named.provider, named.device):
            detail = f"{named.provider} has no {named.device} device here."
        elif not (self._request.target or self.runtime.best(None)):
            detail = "No plugin provider has a device here."
        else:
            return
        vendors = [each for each in VENDORS.values() if not named or each.provider == named.provider]
        hints = [f"{each.provider} needs the package {each.distribution}. {each.needs}" for each in vendors]
        raise Problem("target_unavailable", " ".join([detail, *(self.runtime.plugin_errors or hints)]))

    def _require_own_weights(self) -> None:
        """Refuse a name's artifact if `configure` points at other weights than those that it was built from."""
        request = self._request
        if request.weights_folder and not request.is_path and not is_digest(request.model):
            source = self._source(self._copies.source(), None)
            if self._digests(source, "").files != self._digests(source, request.weights_folder).files:
                detail = f"The weights in {request.weights_folder}, which `configure` names, are not the version's."
                raise Problem("invalid_weights", detail)

    def _can_do_without_server(self, configuration: Configuration) -> bool:
        """Return whether no server is named, or this one has failed before and a local result stands in."""
        named, miss = self._copies.known_source(), self._copies.miss
        if self._patience.strict or not (self._request.is_path or named) or self._needs_cpu(None, named):
            return False
        if not self._request.server:
            return not self._copies.why_float()
        if self._patience.refresh or not (miss and miss.is_recorded()):
            return False
        build = self._local_build(self._source(named, None), configuration)
        return bool(build and build.is_settled())

    def _session_of_source(self, configuration: Configuration, cause: Problem | None) -> tuple[Any, Origin]:
        """Open what the provider makes of the source, or run on the CPU if the provider cannot be trusted with it."""
        named, miss = self._copies.source(), self._copies.miss
        if configuration.has_worked:
            self._recall_faults(cause)
        source = self._source(named, cause)
        source.constants()  # raises now, since no way of opening it would do what was asked
        if not configuration.has_worked:  # then nothing was looked up, and there may be a disproof
            source = source._replace(choice=None)
        # Without `wait`, nothing is spent on a local result while the server may yet bring its own.
        may_compile = self._patience.wait or not self._request.server or bool(miss and miss.is_recorded())
        build = self._local_build(source, configuration) if may_compile or miss else None
        if build:
            opened = build.open(configuration, self._warn, may_compile=may_compile)
        else:
            opened = open_source(self.runtime, source, configuration)
            if opened.problem:
                self._warn(opened.problem.code, opened.problem.detail)
            elif source.choice and (obstacle := configuration.effects().obstacle):
                self._warn("option_not_allowed", f"It is compiled at every start, since `configure` uses {obstacle}.")
        version = named.version if named else None
        return opened.session, Origin(opened.origin, None, None, version, opened.problem, opened.verified)

    def _folder_of_source(self, cause: Problem | None) -> tuple[Path, Origin]:
        """Return the source's folder. Its origin is `cpu` if the provider cannot be trusted with it."""
        named = self._copies.source()
        folder = self._copies.cache.folder_of(named.entry) if named else Path(self._request.model)
        origin = Origin("source", None, None, named.version if named else None, None, "none")
        return folder, origin._replace(origin="cpu", verified="outputs") if self._needs_cpu(cause, named) else origin

    def _why_fallen_back(self, cause: Problem | None, source: Origin) -> Problem | None:
        """Return the problem of a start from the source: this start's `cause`, or else the server's last."""
        miss = self._copies.miss
        cause = cause or (miss.problem() if miss and self._request.server else None)
        fault = self._known_fault(cause) if source.origin == "cpu" else None
        if not cause:
            return source.problem or (Problem("output_mismatch", f"{_ON_CPU} {fault}") if fault else None)
        cause = as_problem(cause)
        if is_float := self._copies.why_float():
            cause.detail += f" {is_float}"
        if fault and fault not in cause.detail:
            cause.detail += f" {_ON_CPU} {fault}"
        elif source.problem and source.origin == "cpu":
            cause.detail += f" {source.problem.detail}"
        return cause

    def _recall_faults(self, cause: Problem | None) -> None:
        """Before a provider gets the source, find what is known against it, and add a failed self-test to that."""
        copies = self._copies
        if not copies.faults:  # a start that does not wait has hashed nothing yet, which takes less than a compile
            with contextlib.suppress(Problem, OSError):
                self._require_device()
                local = self._request._replace(calibration=()).digests(copies.cache)
                copies.faults = KnownFaults(copies.cache, self._request, local)
        if copies.faults and copies.artifact and cause and cause.code == "output_mismatch":
            copies.faults.add(copies.artifact.provider, cause.detail)

    def _source(self, named: CachedSource | None, cause: Problem | None) -> Source:
        """Return the source and how to compile it."""
        options, defaults = self._request.options, dict(named.defaults) if named else {}
        sizes = options if options.keys() & {"dims", "shapes"} else defaults
        if _has_buckets(options, defaults):  # the application may then send any size
            sizes = {}
        choice = self._named_provider or self.runtime.best(options.get("precision"))
        if choice and self.runtime.device_for(choice.provider, choice.device) and not self._needs_cpu(cause, named):
            choice = choice._replace(options=choice.options | options.get("options", {}))
        else:
            choice = None
        return Source(
            path=self._path_of(named),
            entry=named.entry if named else None,
            choice=choice,
            dims=sizes.get("dims", {}),
            shapes=sizes.get("shapes", {}),
            compares=options.get("verify") != "load",
            tolerance=(defaults | options).get("tolerance"),
            ranges=defaults.get("ranges", {}) | options.get("ranges", {}),
            fix=defaults.get("fix", {}) | options.get("fix", {}),
            allows_unproven=accepts_unproven({**defaults, "verify": None} | options),
        )

    def _path_of(self, named: CachedSource | None) -> Path:
        return self._copies.cache.folder_of(named.entry) / named.model if named else Path(self._request.model)

    def _local_build(self, source: Source, configuration: Configuration) -> LocalBuild | None:
        """Return the source's place in the local cache; None if it runs on the CPU, or nothing of it can be kept."""
        if source.choice is None or self._copies.is_temporary or (effects := configuration.effects()).obstacle:
            return None
        try:
            files = self._copies.local or self._digests(source, effects.weights_folder)
        except (Problem, OSError):  # ONNX Runtime will say what is wrong with the files
            return None
        return LocalBuild(self._copies.cache, self.runtime, source, files, effects.key)

    def _digests(self, source: Source, weights_folder: str) -> LocalModel:
        request = self._request._replace(model=str(source.path), is_path=True, weights_folder=weights_folder)
        return request.path_digests(self._copies.cache)

    def _needs_cpu(self, cause: Problem | None, named: CachedSource | None) -> bool:
        options = {**(named.defaults if named else {}), **self._request.options}
        # A provider cannot by itself leave nodes alone, or prove outputs.
        return bool(self._known_fault(cause) or options.get("cpu") or options.get("require") == "outputs")

    def _known_fault(self, cause: Problem | None) -> str | None:
        """Return what the provider is known to get wrong in the source, which no local compile would repair."""
        copies, choice = self._copies, self._named_provider or self.runtime.best(None)
        if choice is None:
            return None
        return (
            (fault_in(cause, choice.provider) if cause else None)
            or (copies.faults.on(choice.provider) if copies.faults else None)
            or (copies.cache.why_withdrawn(copies.artifact.entry) if copies.artifact else None)
            or ("A server has found its outputs wrong." if copies.miss and copies.miss.had_wrong_outputs() else None)
        )
