"""Compile a source once into the local cache, and remember what came of it. Its lock comes before the cache's own."""

import math
import time
from typing import Any, NamedTuple

from epcache_base.digests import digest_of
from epcache_base.problems import Problem, as_problem
from epcache_client.local.cache import LocalCache
from epcache_client.local.model import LocalModel
from epcache_client.protocol.verification import Verified
from epcache_client.sessions.artifact_loader import ArtifactLoader, DamagedCopyError, Warn
from epcache_client.sessions.configuration import Configuration
from epcache_client.sessions.records import CachedArtifact
from epcache_client.sessions.runtime import PREFERS_RECOMPILATION, UNSUPPORTED, Runtime
from epcache_client.sessions.source.source import Source
from epcache_client.sessions.source.uncached import Opened, open_source

_VERSION = 2
"""Raise it when the same source gives another result or another verdict."""
_MODEL_NAME = "model_ctx.onnx"
_LOCK_SECONDS = 1800
_RETRY_SECONDS, _BACKOFF = 600, 6
_MAX_UNFINISHED = 2
"""One unfinished compile is most likely a user who closed the application."""
_FINAL_CODES = {"already_compiled", "nothing_compiled", "output_mismatch", "unproven"}
_CPU_CODES = {"compile_failed", "compiler_crashed", "output_mismatch", "unproven"}
"""Of a verdict. An artifact's own `unproven` only says which of its outputs were not compared."""


class _Outcome(NamedTuple):
    """An artifact, with its `entry`; a verdict, with the `problem` that left none; or a compile that has begun."""

    entry: str | None = None
    compatibility: str | None = None
    rating: str | None = None
    """What the provider's check said of the artifact when it was new."""
    verified: Verified = "load"
    problem: dict[str, Any] | None = None
    until: float | None = None
    max_bytes: int | None = None
    """These two say when a verdict ends: at that time, or once the cache is larger than this."""
    source_verified: Verified | None = None
    """What the check of the source on the provider has shown, under a verdict."""
    failures: int = 0
    unfinished: int = 0


class LocalBuild:
    def __init__(
        self, cache: LocalCache, runtime: Runtime, source: Source, files: LocalModel, effects: list[object]
    ) -> None:
        if source.choice is None:
            raise ValueError("the CPU provider compiles nothing")
        self._choice = source.choice
        self._cache = cache
        self._runtime = runtime
        self._source = source
        self._files = files
        how: list[object] = [source.choice, source.dims, source.shapes, source.compares, source.tolerance, effects]
        how += [source.ranges, source.fix, source.allows_unproven]
        self._key = ["local build", _VERSION, files.model, files.files, runtime.identity(), how]
        self._record = cache.read(self._key, _Outcome) or _Outcome()

    def is_settled(self) -> bool:
        """Return whether `open` needs no compile: there is an artifact, or it is known to run on the CPU."""
        entry, problem = self._record.entry, self._record.problem
        return self._is_current() and bool(entry or (problem and problem["code"] in _CPU_CODES))

    def open(self, configuration: Configuration, warn: Warn, *, may_compile: bool) -> Opened:
        """Open the artifact, which one process compiles if it is missing, or else the source.

        A problem is logged when it is found, and again at each start that it keeps on the CPU.
        """
        known = self._record.problem
        opened = self._open_recorded(configuration, "cache") if self._is_current() else None
        if not opened and may_compile:
            opened = self._compile_and_open(configuration)
        opened = opened or self._open_source(configuration, None)
        if opened.problem and (opened.origin == "cpu" or opened.problem.document() != known):
            warn(opened.problem.code, opened.problem.detail)
        return opened

    def _is_current(self) -> bool:
        record = self._record
        if record.entry:
            # A provider that objects even to a new result would object to the next one too.
            rating = self._rating(record.compatibility)
            is_outdated = rating in (UNSUPPORTED, PREFERS_RECOMPILATION) and rating != record.rating
            return not is_outdated and self._cache.is_whole(record.entry)
        has_more_room = record.max_bytes is not None and self._cache.max_bytes > record.max_bytes
        return bool(record.problem) and time.time() < (record.until or math.inf) and not has_more_room

    def _rating(self, compatibility: str | None) -> str | None:
        return self._runtime.rating(self._choice.provider, self._choice.device, compatibility)

    def _open_recorded(self, configuration: Configuration, origin: str) -> Opened | None:
        """Open the artifact, or the source as the verdict says. Return None if a new compile may help."""
        record = self._record
        problem = Problem.from_document(record.problem) if record.problem else None
        if not record.entry:
            return self._open_source(configuration, problem)
        artifact = CachedArtifact(record.entry, _MODEL_NAME, *self._choice)
        loader = ArtifactLoader(self._cache, self._runtime, configuration, strict=False)
        try:
            return Opened(loader.load(artifact), origin, problem, record.verified)
        except DamagedCopyError:
            return None
        except Problem as failure:
            problem = as_problem(failure)
        if not loader.is_known_to_load(artifact):
            if not record.failures:  # a driver may have changed in a way that the identity does not show
                self._record = record._replace(failures=1)
                return None
            self._replace(self._verdict(problem))
        return self._open_source(configuration, problem)

    def _open_source(self, configuration: Configuration, problem: Problem | None) -> Opened:
        """Open the source. What the provider makes of it is checked once, since the verdict keeps the outcome."""
        source = self._source._replace(choice=None) if problem and problem.code in _CPU_CODES else self._source
        checked = self._record.source_verified
        opened = open_source(self._runtime, source._replace(compares=False) if checked else source, configuration)
        if opened.origin == "cpu" and opened.problem and not self._record.entry:
            failures = self._record.failures or 1  # the compile that failed before this is the same failure
            self._replace(self._verdict(opened.problem, failures))
        elif opened.origin == "source" and checked:
            opened = opened._replace(verified=checked)
        elif opened.origin == "source" and self._record.problem:
            self._record = self._record._replace(source_verified=opened.verified)
            self._cache.write(self._key, self._record)
        cause = problem if problem and problem.code != "already_compiled" else None
        return opened._replace(
            problem=(opened.problem or cause) if opened.origin == "cpu" else (cause or opened.problem)
        )

    def _compile_and_open(self, configuration: Configuration) -> Opened | None:
        try:
            origin = self._compile_once(configuration)
        except OSError as error:
            record = self._record
            if (
                record.entry
                and self._rating(record.compatibility) == PREFERS_RECOMPILATION
                and self._cache.is_whole(record.entry)
            ):
                return self._open_recorded(configuration, "cache")
            problem = Problem("local_cache_failed", f"What is compiled here cannot be kept: {error}.")
        except Problem as failure:
            problem = as_problem(failure)
        else:
            return self._open_recorded(configuration, origin)
        return self._open_source(configuration, problem)

    def _compile_once(self, configuration: Configuration) -> str:
        """Bring the record up to date, and return the origin: `cache` if another process has done that meanwhile."""
        with self._cache.lock(f"compile:{digest_of(self._key)}", _LOCK_SECONDS):
            latest = self._cache.read(self._key, _Outcome) or _Outcome()
            if not latest.entry or latest.entry != self._record.entry:
                self._record = latest
                if self._is_current():
                    return "cache"
            unfinished, failures = self._record.unfinished, self._record.failures
            if unfinished >= _MAX_UNFINISHED:
                detail = "Earlier processes ended while they compiled it, so it runs on the CPU for a while."
                self._replace(self._verdict(Problem("compiler_crashed", detail))._replace(unfinished=unfinished - 1))
                return "cpu"
            if not self._replace(_Outcome(unfinished=unfinished + 1, failures=failures)):
                raise PermissionError(f"{self._cache.folder} cannot be written")
            outcome = _Outcome(failures=failures)
            try:
                outcome = self._compile(configuration)
            finally:
                self._replace(outcome)
            return "source"

    def _compile(self, configuration: Configuration) -> _Outcome:
        """Return the record of a new artifact, or the verdict. Raises `invalid_model` if the source changes."""
        try:
            from epcache_client.sessions.source.compile import LocalCompile

            job = LocalCompile(self._runtime, self._source, self._choice, configuration)
            entry = self._cache.add_new(lambda folder: job.write_to(folder / _MODEL_NAME), keep=self._source.entry)
            rating, gap = self._rating(job.compatibility), job.gap.document() if job.gap else None
            record = _Outcome(entry, job.compatibility, rating, job.verified, gap, failures=self._record.failures)
        except Exception as error:  # whatever it is, the source may still open
            record = self._verdict(as_problem(error))
        if not self._files.is_unchanged():
            self._record = record  # so that its entry is discarded
            raise Problem("invalid_model", "The model changed while it was compiled, so the result is not kept.")
        return record

    def _verdict(self, problem: Problem, failures: int | None = None) -> _Outcome:
        """Return the record of a failure. One that may pass holds for a time, which grows with each repeat."""
        max_bytes = self._cache.max_bytes if problem.code == "too_large" else None
        verdict = _Outcome(problem=problem.document(), max_bytes=max_bytes)
        if problem.code in _FINAL_CODES:
            return verdict
        failures = failures or self._record.failures + 1
        return verdict._replace(failures=failures, until=time.time() + _RETRY_SECONDS * _BACKOFF ** (failures - 1))

    def _replace(self, record: _Outcome) -> bool:
        """Store `record` and delete the artifact of the one before. Return whether the cache could be written."""
        if not self._cache.write(self._key, record):
            return False
        if self._record.entry:
            self._cache.discard(self._record.entry)
        self._record = record
        return True
