"""Compile a source once into the local cache, and remember what came of it.

A build's record is one of three: an artifact, with its `entry`; a verdict, with the `problem` for which there is no
artifact; or the mark of a compile that has begun. The build's lock is taken before those of the cache.
"""

import math
import time

from epcache_base.problems import Problem, as_problem
from epcache_client.local.cache import CacheRecord, LocalCache, digest_of
from epcache_client.local.model import LocalModel
from epcache_client.sessions.artifact_loader import ArtifactLoader, DamagedCopyError, Warn
from epcache_client.sessions.configuration import Configuration
from epcache_client.sessions.runtime import PREFERS_RECOMPILATION, UNSUPPORTED, Runtime
from epcache_client.sessions.source.source import Opened, Source, open_source

_VERSION = 2
"""Raise it when the same source gives another result or another verdict."""
_LOCK_SECONDS = 1800
_RETRY_SECONDS, _BACKOFF = 600, 6
_MAX_UNFINISHED = 2
"""One unfinished compile is most likely a user who closed the application."""
_FINAL_CODES = {"already_compiled", "nothing_compiled", "output_mismatch", "unproven"}
_CPU_CODES = {"compile_failed", "compiler_crashed", "output_mismatch", "unproven"}
"""Of a verdict. An artifact's own `unproven` only says which of its outputs were not compared."""


class LocalBuild:
    def __init__(
        self, cache: LocalCache, runtime: Runtime, source: Source, files: LocalModel, effects: list[object]
    ) -> None:
        self._cache = cache
        self._runtime = runtime
        self._source = source
        self._files = files
        how: list[object] = [source.choice, source.dims, source.shapes, source.compares, source.tolerance, effects]
        how += [source.ranges, source.fix, source.allows_unproven]
        self._key = ["local build", _VERSION, files.model, files.files, runtime.identity(), how]
        self._record = cache.read(self._key)

    def is_settled(self) -> bool:
        """Return whether `open` needs no compile: there is an artifact, or it is known to run on the CPU."""
        return self._is_current() and ("entry" in self._record or self._record["problem"]["code"] in _CPU_CODES)

    def open(self, configuration: Configuration, warn: Warn, *, may_compile: bool) -> Opened:
        """Open the artifact, which one process compiles if it is missing, or else the source.

        A problem is logged when it is found, and again at each start that it keeps on the CPU.
        """
        known = self._record.get("problem")
        opened = self._open_recorded(configuration, "cache") if self._is_current() else None
        if not opened and may_compile:
            opened = self._compile_and_open(configuration)
        opened = opened or self._open_source(configuration, None)
        if opened.problem and (opened.origin == "cpu" or opened.problem.document() != known):
            warn(opened.problem.code, opened.problem.detail)
        return opened

    def _is_current(self) -> bool:
        record = self._record
        if "entry" in record:
            # A provider that objects even to a new result would object to the next one too.
            rating = self._rating(record)
            is_outdated = rating in (UNSUPPORTED, PREFERS_RECOMPILATION) and rating != record["rating"]
            return not is_outdated and self._cache.is_whole(record["entry"])
        has_more_room = self._cache.max_bytes > record.get("max_bytes", math.inf)
        return "problem" in record and time.time() < record.get("until", math.inf) and not has_more_room

    def _rating(self, record: CacheRecord) -> str | None:
        return self._runtime.rating(record["provider"], record["device"], record["compatibility"])

    def _open_recorded(self, configuration: Configuration, origin: str) -> Opened | None:
        """Open the artifact, or the source as the verdict says. Return None if a new compile may help."""
        record = self._record
        problem = Problem.from_document(record["problem"]) if "problem" in record else None
        if "entry" not in record:
            return self._open_source(configuration, problem)
        loader = ArtifactLoader(self._cache, self._runtime, configuration, strict=False)
        try:
            return Opened(loader.load(record), origin, problem, record["verified"])
        except DamagedCopyError:
            return None
        except Problem as failure:
            problem = as_problem(failure)
        if not loader.is_known_to_load(record):
            if not record["failures"]:  # a driver may have changed in a way that the identity does not show
                self._record = record | {"failures": 1}
                return None
            self._replace(self._verdict(problem))
        return self._open_source(configuration, problem)

    def _open_source(self, configuration: Configuration, problem: Problem | None) -> Opened:
        """Open the source. What the provider makes of it is checked once, since the verdict keeps the outcome."""
        source = self._source._replace(choice=None) if problem and problem.code in _CPU_CODES else self._source
        checked = self._record.get("source_verified")
        opened = open_source(self._runtime, source._replace(compares=False) if checked else source, configuration)
        if opened.origin == "cpu" and opened.problem and "entry" not in self._record:
            failures = self._record.get("failures", 1)  # the compile that failed before this is the same failure
            self._replace(self._verdict(opened.problem, failures))
        elif opened.origin == "source" and checked:
            opened = opened._replace(verified=checked)
        elif opened.origin == "source" and "problem" in self._record:
            self._record |= {"source_verified": opened.verified}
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
                "entry" in record
                and self._rating(record) == PREFERS_RECOMPILATION
                and self._cache.is_whole(record["entry"])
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
            latest = self._cache.read(self._key)
            if "entry" not in latest or latest["entry"] != self._record.get("entry"):
                self._record = latest
                if self._is_current():
                    return "cache"
            unfinished, failures = self._record.get("unfinished", 0), self._record.get("failures", 0)
            if unfinished >= _MAX_UNFINISHED:
                detail = "Earlier processes ended while they compiled it, so it runs on the CPU for a while."
                self._replace(self._verdict(Problem("compiler_crashed", detail)) | {"unfinished": unfinished - 1})
                return "cpu"
            if not self._replace({"unfinished": unfinished + 1, "failures": failures}):
                raise PermissionError(f"{self._cache.folder} cannot be written")
            outcome = {"failures": failures}
            try:
                outcome = self._compile(configuration)
            finally:
                self._replace(outcome)
            return "source"

    def _compile(self, configuration: Configuration) -> CacheRecord:
        """Return the record of a new artifact, or the verdict. Raises `invalid_model` if the source changes."""
        try:
            from epcache_client.sessions.source.compile import LocalCompile

            job = LocalCompile(self._runtime, self._source, configuration)
            entry = self._cache.add_new(job.write_to, keep=self._source.entry)
            record = job.record | {"entry": entry, "failures": self._record["failures"]}
            record["rating"] = self._rating(record)
        except Exception as error:  # whatever it is, the source may still open
            record = self._verdict(as_problem(error))
        if not self._files.is_unchanged():
            self._record = record  # so that its entry is discarded
            raise Problem("invalid_model", "The model changed while it was compiled, so the result is not kept.")
        return record

    def _verdict(self, problem: Problem, failures: int | None = None) -> CacheRecord:
        """Return the record of a failure. One that may pass holds for a time, which grows with each repeat."""
        verdict: CacheRecord = {"problem": problem.document()}
        if problem.code not in _FINAL_CODES:
            failures = failures or self._record.get("failures", 0) + 1
            verdict |= {"failures": failures, "until": time.time() + _RETRY_SECONDS * _BACKOFF ** (failures - 1)}
        return verdict | ({"max_bytes": self._cache.max_bytes} if problem.code == "too_large" else {})

    def _replace(self, record: CacheRecord) -> bool:
        """Store `record` and delete the artifact of the one before. Return whether the cache could be written."""
        if not self._cache.write(self._key, record):
            return False
        if "entry" in self._record:
            self._cache.discard(self._record["entry"])
        self._record = record
        return True
