"""Open the variant of a package that suits this machine, or else its source on the CPU provider."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from epcache_base.plugins import PREFERENCE
from epcache_base.problems import Problem, as_problem, listing
from epcache_client.local.cache import LocalCache
from epcache_client.protocol.layout import INDEX_FILE, SOURCE_NAME
from epcache_client.sessions.artifact_loader import ArtifactLoader, DamagedCopyError, Warn
from epcache_client.sessions.configuration import Configure
from epcache_client.sessions.origin import Origin, origin_of
from epcache_client.sessions.packages import Package, PackageCache
from epcache_client.sessions.records import CachedArtifact
from epcache_client.sessions.runtime import PREFERS_RECOMPILATION, Runtime
from epcache_client.vendors import ANY_CPU, provider_for, vendor_named

_Opened = TypeVar("_Opened")


class _Hardware(NamedTuple):
    fields: Mapping[str, Any]


class PackageLoader:
    def __init__(
        self, package: Package, cache: LocalCache, runtime: Runtime, target: str | None, warn: Warn, *, strict: bool
    ) -> None:
        self._package = package
        self._cache = PackageCache(cache, package)
        self._runtime = runtime
        self._target = target
        self._warn = warn
        self._strict = strict

    def session(self, configure: Configure | None, tolerance: float) -> tuple[Any, Origin]:
        """Return an `InferenceSession`, and where it came from."""
        cache, runtime, configuration = self._cache, self._runtime, self._runtime.configuration(configure)

        def load(record: CachedArtifact) -> tuple[Any, list[str]]:
            if record.model != INDEX_FILE:
                session = ArtifactLoader(cache, runtime, configuration, strict=self._strict).load(record)
                return session, [record.model] if record.self_test else []
            from epcache_client.sessions.bucket_loader import BucketLoader

            source = cache.folder_of(record.entry) / SOURCE_NAME
            buckets = BucketLoader(cache, runtime, configuration, self._warn, strict=self._strict)
            return buckets.load(record, lambda: source, lambda *_: None)

        def open_source(folder: Path) -> Any:
            return runtime.open(folder / SOURCE_NAME, None, runtime.configuration(configure).for_source({}))

        return self._open(load, open_source, tolerance, is_folder=False)

    def folder(self, tolerance: float) -> tuple[Path, Origin]:
        """Return the folder of a variant, and where it came from."""
        loader = ArtifactLoader(self._cache, self._runtime, self._runtime.configuration(None), strict=self._strict)

        def load(record: CachedArtifact) -> tuple[Path, list[str]]:
            return self._cache.folder_of(record.entry), loader.passed_in_folder(record)

        return self._open(load, Path, tolerance, is_folder=True)

    def _open(
        self,
        load: Callable[[CachedArtifact], tuple[_Opened, list[str]]],
        open_source: Callable[[Path], _Opened],
        tolerance: float,
        *,
        is_folder: bool,
    ) -> tuple[_Opened, Origin]:
        package, unfit, failures = self._package, [*self._package.unreadable], list[Problem]()
        for record in self._fitting(unfit):
            try:
                self._require_whole(record.entry)
                opened, passed = load(record._replace(tolerance=tolerance))
            except (Problem, DamagedCopyError) as error:
                is_known = isinstance(error, Problem)
                failures.append(as_problem(error) if is_known else Problem("digest_mismatch", "Its files are damaged."))
                failures[-1].detail = f"{record.target}: {failures[-1].detail}"
                continue
            if failures:
                self._warn(failures[0].code, f"It starts from {record.target}. {failures[0].detail}")
            origin = origin_of("package", record, passed, self._warn, is_folder=is_folder)
            return opened, origin._replace(problem=origin.problem or next(iter(failures), None))
        causes = " ".join([*(each.detail for each in failures), *unfit])
        problem = Problem(failures[0].code if failures else "no_fit", f"No compiled variant works here. {causes}")
        if self._strict or not package.source:
            problem.detail += "" if package.source else " There is no source to fall back on."
            raise as_problem(problem)
        self._require_whole(package.source)
        self._warn(problem.code, f"It runs on the CPU. {problem.detail}")
        origin = Origin("cpu", None, None, package.version, problem, "outputs")
        return open_source(self._cache.folder_of(package.source)), origin

    def _require_whole(self, entry: str) -> None:
        if damage := self._cache.damage(entry):
            raise Problem("digest_mismatch", f"{damage}. Save or install the folder again.")

    def _fitting(self, unfit: list[str]) -> list[CachedArtifact]:
        """Return the variants that may load here, best first, and add to `unfit` why the others will not."""
        runtime, ranked = self._runtime, []
        for record in self._wanted(unfit):
            rating = runtime.rating(record.provider, record.device, record.compatibility)
            why_not, distance = runtime.refusal(record.provider, record.device, record.compatibility), None
            if not why_not and runtime.is_emulated(record.choice) and not self._target:
                why_not = "only an emulator could run it, which is slower than the CPU; name the target to have that"
            if not why_not and (distance := self._distance(record)) is None:
                why_not = f"it is for another {record.device.upper()}"
            if why_not:
                unfit.append(f"{record.target}: {why_not}.")
            else:
                ranked.append(((PREFERENCE.index(record.device), rating == PREFERS_RECOMPILATION, distance), record))
        unfit += runtime.plugin_errors
        return [record for _, record in sorted(ranked, key=lambda each: each[0])]

    def _wanted(self, unfit: list[str]) -> list[CachedArtifact]:
        variants, any_cpu = self._package.variants, provider_for(ANY_CPU, None) if self._target == ANY_CPU else None
        wanted = [
            each
            for each in variants
            if self._target in (None, each.target) or (any_cpu and any_cpu[:2] == each.choice[:2])
        ]
        if not wanted:
            unfit.append(f"It has no {self._target!r}, only {listing(str(each.target) for each in variants)}.")
        return wanted

    def _distance(self, record: CachedArtifact) -> int | None:
        """Return how far a variant is from this hardware, where the provider's own check cannot be asked."""
        vendor, runtime = vendor_named(record.provider), self._runtime
        if vendor.can_rate_blobs or runtime.is_emulated(record.choice):
            return 0
        key = ["hardware", runtime.identity(), record.provider, record.device]
        if not (known := self._cache.read(key, _Hardware)):  # which takes a compile to find out
            known = _Hardware(runtime.lasting_facts(runtime.device_for(record.provider, record.device)))
            self._cache.write(key, known)
        return vendor.distance(record.provider_options, known.fields)
