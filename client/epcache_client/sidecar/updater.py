"""Keep one model or folder up to date."""

import contextlib
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

from epcache_base.digests import digest_of
from epcache_base.files import chunks_of
from epcache_base.problems import Problem, as_problem, causes_of, fault_in
from epcache_client.http.cache_client import CacheClient, again_if_lost, download_with, why_disproved
from epcache_client.http.client import Client
from epcache_client.local.downloads import Download
from epcache_client.local.input_files import Uploads
from epcache_client.local.machine_reports import ARTIFACT_FAILURES
from epcache_client.local.model import LocalModel, is_path
from epcache_client.local.requests import read_wanted, resolve_request
from epcache_client.protocol.builds import File, Result
from epcache_client.protocol.layout import INDEX_FILE, source_layout
from epcache_client.protocol.models import Machine, ResolveRequest
from epcache_client.protocol.names import is_digest
from epcache_client.protocol.proof_gaps import (
    least_tolerance,
    proof_warnings,
    require_comparable,
)
from epcache_client.protocol.spec import OpenModel
from epcache_client.sessions.request import accepts_unproven
from epcache_client.sidecar.folders import LinkedFolder, PlainFolder
from epcache_client.sidecar.model_folder import MODEL_FILE, InstalledModel
from epcache_client.sidecar.model_list import ModelEntry
from epcache_client.sidecar.reporter import Reporter
from epcache_client.sidecar.self_tests import self_tested
from epcache_client.vendors import provider_for

_COMPILE_FAILURES = {"nothing_compiled", "compile_failed", "compiler_crashed", "load_failed", "output_mismatch"}
_UNUSABLE = ("load_failed", "output_mismatch", "unproven")
_RELOAD_SECONDS = 600
_UNTIL_REPAIRED = "Its source is in place until there is a repair. Run it on the CPU provider."
_Reply = TypeVar("_Reply")

logger = logging.getLogger("epcache")


class ModelStatus(OpenModel):
    ready: bool
    placed: InstalledModel | None
    problem: dict[str, object] | None
    """Why the last update installed nothing."""


class ModelUpdater:
    """Calls `on_change` after each update, and during one as soon as a disproved artifact is withdrawn."""

    def __init__(
        self,
        root: Path,
        name: str,
        entry: ModelEntry,
        machine: Machine | None,
        on_change: Callable[[], None],
        *,
        strict: bool,
        has_own_runtime: bool,
    ) -> None:
        """`has_own_runtime` says that the application's ONNX Runtime and plugins are like this process's."""
        self._has_own_runtime = has_own_runtime
        self._name = name
        self._entry = entry
        self._machine = machine
        self._on_change = on_change
        self._strict = strict
        self._folder = (PlainFolder if sys.platform == "win32" else LinkedFolder)(root, name)
        self._request_digest = digest_of([each and each.model_dump(exclude_defaults=True) for each in (entry, machine)])
        self._local: LocalModel | None = None
        self._last_warning: str | None = None
        self._unusable: dict[str, tuple[float, Problem]] = {}
        """For the last artifact that failed its self-test: when to try again, and why it failed."""
        self._reporter = Reporter()
        self._offered: Result | None = None
        self._refusal: Problem | None = None
        """These two are the server's answer in the last update."""
        self.problem: Problem | None = None
        self.installed = self._current()

    def status(self) -> ModelStatus:
        """Return what is installed now, and the problem of the last update."""
        problem = self.problem.document() if self.problem else None
        installed = self._current()
        return ModelStatus(ready=bool(installed), placed=installed, problem=problem)

    def update(self, connect: Callable[[], AbstractContextManager[CacheClient]]) -> None:
        """Install the current artifact. After an error, kept in `problem`, the old one stays unless disproved."""
        self.installed, problem = self._current(), None
        try:
            with connect() as client, self._reporting(client), self._folder.lock():
                again_if_lost(lambda: self._update(client))
        except Problem as error:
            problem = error
        except OSError as error:
            problem = Problem("unavailable", f"A file cannot be used: {error}.")
        self.problem = problem
        self.installed = self._current()
        state = "What is in place stays" if self.installed else "It is not in place"
        warning = f"{state}. {problem.detail}" if problem else None
        if problem and warning != self._last_warning:
            logger.warning("%s", warning, extra={"model": self._name, "code": problem.code})
        self._last_warning = warning
        self._on_change()

    @contextlib.contextmanager
    def _reporting(self, client: CacheClient) -> Iterator[None]:
        """Tell a server how the block has ended."""
        self._offered = self._refusal = None
        if not isinstance(client, Client):
            yield
            return
        client._cached_key = self.installed.key if self.installed else None
        try:
            yield
        except Problem as problem:
            self._refusal = self._refusal or problem
            raise
        finally:
            if client.machine_id and not (is_path(self._entry.model) or is_digest(self._entry.model)):
                self._on_change()  # first, so that the application does not wait for the report
                self._reporter.send(client, self._request(), self._current(), self._refusal, self._offered)

    @property
    def _digests(self) -> dict[str, Any]:
        source = digest_of(self._local.identity()) if self._local else None
        return {"asked": self._request_digest, "source": source}

    @property
    def _providers(self) -> list[str | None]:
        """Those that the application may give a source to. None stands for any."""
        if named := provider_for(self._entry.target or "", None):
            return [named.provider]
        return [*self._machine.providers] if self._machine else [None]

    def _current(self) -> InstalledModel | None:
        installed = self._folder.current()
        if not installed or (self._strict and not installed.key):
            return None
        # A record that does not say what was asked must be renewed, unless the server cannot be reached.
        is_offline = bool(self.problem and self.problem.status >= 500)
        return installed if installed.asked == self._request_digest or (not installed.asked and is_offline) else None

    def _ask(self, send: Callable[[ResolveRequest, Mapping[str, Path]], _Reply]) -> _Reply:
        """Call `send` with the request, and the files that the server may ask for."""
        entry = self._entry
        if not (self._local and self._local.is_unchanged()):
            self._local = read_wanted(entry.model, entry.omit, entry.calibration, self._local)
        request, uploads = self._request(), self._local.uploads() if self._local else Uploads({})
        return uploads.send(lambda files: send(request, files))

    def _request(self) -> ResolveRequest:
        options = self._entry.model_dump(exclude={"model", "calibration"}) | {"name": MODEL_FILE}
        return resolve_request(self._local or self._entry.model, self._machine, options)

    def _update(self, client: CacheClient) -> None:
        # First, since the wait for a repair can be long.
        self._withdraw_if_disproved(client)
        try:
            result = self._ask(client.resolve)
        except Problem as problem:
            self._refusal = problem
            if problem.is_rejection:  # the job that failed may have disproved it
                self._withdraw_if_disproved(client)
            self._fall_back_on_source(client, problem)
        else:
            self._offered = result
            self._install_artifact(client, result)

    def _fall_back_on_source(self, client: CacheClient, problem: Problem) -> None:
        """Install the source if no target fits or the first compile failed. Otherwise raise `problem`."""
        artifact = self.installed if self.installed and self.installed.key else None
        causes = causes_of(problem)
        if problem.extra.get("comparable") is False and not (self._strict or artifact):
            self._install_for_cpu(client, problem)
            return
        if self._strict or not (
            problem.code == "no_fit" or (causes <= {*_COMPILE_FAILURES, "not_built"} and not artifact)
        ):
            raise problem
        source = self._source(client, problem)
        was_disproved = bool(self.installed and self.installed.disproved and self.installed.files == source.files)
        fault = next(filter(None, (fault_in(problem, provider) for provider in self._providers)), None)
        source.disproved = was_disproved or bool(fault)
        source.problem = problem.detail if not fault or fault in problem.detail else f"{problem.detail} {fault}"
        # An artifact of the same version stays, though the server may have moved on to another runtime.
        if not artifact or (artifact.version, artifact.source) != (source.version, source.source):
            use = "run on the CPU provider" if source.disproved else "compile"
            self._install(client, source, f"Its source is in place, for the application to {use}. {problem.detail}")

    def _withdraw_if_disproved(self, client: CacheClient) -> None:
        # Also one that was installed for another request, since the application would open it all the same.
        installed = self._folder.current()
        if not (installed and installed.key):
            return
        copies = {key: [file.sha256 for file in files] for key, files in installed.artifacts().items()}
        reason = why_disproved(client.check_copy, copies)
        if not reason:
            return
        logger.warning("It is withdrawn. %s", reason, extra={"model": self._name, "code": "disproved"})
        try:
            self._install_replacement(client)
        finally:
            if self._folder.current() == installed:
                self._folder.clear()
            self.installed = self._current()
            self._on_change()

    def _install_replacement(self, client: CacheClient) -> None:
        """Install the repair if it is cached, or else the source. If neither can be had, do nothing."""
        with contextlib.suppress(Problem):
            result = self._ask(client.request)
            if isinstance(result, Result):
                self._install_artifact(client, result)
                return
        if not self._strict:
            with contextlib.suppress(Problem):
                source = self._source(client)
                source.disproved, source.problem = True, _UNTIL_REPAIRED
                self._install(client, source, _UNTIL_REPAIRED)

    def _install_artifact(self, client: CacheClient, result: Result) -> None:
        installed, least = InstalledModel.of(result, self._digests), least_tolerance(result)
        digest = digest_of([[file.sha256 for file in installed.files], installed.version, least])
        current = self._current()
        if current and current.failed_files == digest:
            raise Problem("output_mismatch", current.problem or "The artifact has failed its self-test.")
        if current and (unusable := self._unusable.get(digest)) and time.time() < unusable[0]:
            raise as_problem(unusable[1])
        try:
            if not (installed.version or accepts_unproven(self._entry.model_dump())):
                require_comparable(result)
            for warning in [] if installed.is_like(current) else proof_warnings(result, self._entry.require):
                logger.warning("%s", warning, extra={"model": self._name, "code": "unproven"})
            self._install(client, installed, "In place", result)
        except Problem as problem:
            if problem.code in ARTIFACT_FAILURES:  # it may load later, whereas wrong outputs are for good
                pause = _RELOAD_SECONDS if problem.code == "load_failed" else math.inf
                self._unusable = {digest: (time.time() + pause, as_problem(problem))}
            if problem.code in _UNUSABLE and not self._strict:
                self._install_for_cpu(client, problem, digest if problem.code == "output_mismatch" else None)
            raise

    def _install_for_cpu(self, client: CacheClient, problem: Problem, failed_files: str | None = None) -> None:
        marks = {"disproved": True, "problem": problem.detail, "failed_files": failed_files}
        message = "Its source is in place, for the application to run on the CPU provider."
        self._install(client, self._source(client, problem).model_copy(update=marks), message)

    def _source(self, client: CacheClient, cause: Problem | None = None) -> InstalledModel:
        """Return the source's record. If the token may not have it, raise the `cause` for which it was wanted."""
        if not self._local:
            named = client.model(self._entry.model)
            if cause and not named.files:
                raise cause
            version = named.reference
            return InstalledModel(version=version, files=named.require_files(), **self._digests)
        paths = self._local.by_digest()
        layout = {path: digest for path, digest in self._local.files.items() if path != INDEX_FILE}
        if self._local.model:
            layout = source_layout(self._local.model, self._local.files)
        files = [File(name=name, size=paths[each].stat().st_size, sha256=each, url="") for name, each in layout.items()]
        return InstalledModel(version=None, files=files, **self._digests)

    def _install(
        self, client: CacheClient, installed: InstalledModel, message: str, result: Result | None = None
    ) -> None:
        """Switch to `installed`, unless it is in place. `result` is the server's, and None for a source."""
        if installed.is_like(self._folder.current()):
            return

        def test(record: InstalledModel, folder: Path) -> InstalledModel:
            return self_tested(record, folder, result) if result and self._has_own_runtime else record

        def install(fetch: Download) -> None:
            self._folder.install(installed, fetch, test)

        if self._local and not installed.key:  # a source that is on this machine
            paths = self._local.by_digest()
            install(lambda file, offset: chunks_of(paths[file.sha256], offset, file.size - offset))
        else:
            download_with(client, install, self._folder.seeds, lambda: result)
        fields = {"model": self._name, "version": installed.version, "target": installed.target}
        logger.info("%s", message, extra=fields)
