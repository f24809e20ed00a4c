"""Keep one model up to date."""

import contextlib
import functools
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from epcache.app.backend import CacheBackend
from epcache.domain.errors import Problem
from epcache.domain.keys import digest_of
from epcache.sidecar.model_list import Wanted
from epcache.sidecar.shelf import MODEL, Placed, Shelf
from epcache.store.locks import FileLocks
from epcache_client.api import again_if_lost, why_disproved
from epcache_client.files import chunks_of
from epcache_client.local_model import LocalModel, is_path
from epcache_client.model_wire import Machine, Resolved, ResolveRequest
from epcache_client.paths import source_layout
from epcache_client.proof_gaps import warning_for
from epcache_client.pulling import resolve_request
from epcache_client.transfers import Download
from epcache_client.wire import File, OpenModel

_ONLY_THE_SOURCE = ("nothing_compiled", "compile_failed", "compiler_crashed", "load_failed", "output_mismatch")

logger = logging.getLogger("epcache")


class State(OpenModel):
    ready: bool
    placed: Placed | None
    problem: dict[str, object] | None
    """Why the last look brought nothing new."""


class Keeper:
    def __init__(
        self,
        root: Path,
        name: str,
        wanted: Wanted,
        machine: Machine,
        on_withdrawal: Callable[[], None],
        *,
        strict: bool,
    ) -> None:
        self._name = name
        self._wanted = wanted
        self._machine = machine
        self._on_withdrawal = on_withdrawal
        self._strict = strict
        self._shelf = Shelf(root, name)
        self._locks = FileLocks(root / ".lock")
        self._request = digest_of([wanted.model_dump(), machine.model_dump()])
        self._local: LocalModel | None = None
        self._said: object = None
        self.problem: Problem | None = None
        self.placed = self._in_place()

    def state(self) -> State:
        problem = self.problem.document() if self.problem else None
        placed = self._in_place()
        return State(ready=bool(placed), placed=placed, problem=problem)

    def update(self, connect: Callable[[], AbstractContextManager[CacheBackend]]) -> None:
        """Whatever fails, what is in place stays, unless it was disproved."""
        self.placed, problem = self._in_place(), None
        try:
            with self._locks.hold(self._name), connect() as backend:
                again_if_lost(lambda: self._update(backend))
        except Problem as error:
            problem = error
        except OSError as error:
            problem = Problem("unavailable", f"A file cannot be used: {error}.")
        self.placed, self.problem = self._in_place(), problem
        said = problem and f"{'What is in place stays' if self.placed else 'It is not in place'}. {problem.detail}"
        if problem and said != self._said:
            logger.warning("%s", said, extra={"model": self._name, "code": problem.code})
        self._said = said

    @property
    def _asked(self) -> dict[str, Any]:
        return {"request": self._request, "source": self._local and digest_of([self._local.model, self._local.files])}

    def _in_place(self) -> Placed | None:
        placed = self._shelf.current()
        return placed if placed and placed.request == self._request and (placed.key or not self._strict) else None

    def _ask(self) -> tuple[ResolveRequest, dict[str, Path]]:
        """Return the request, and the files that the server may ask for."""
        if is_path(self._wanted.model) and not (self._local and self._local.is_unchanged()):
            self._local = LocalModel.read(Path(self._wanted.model))
        choices = self._wanted.model_dump(exclude={"model"}) | {"name": MODEL}
        wish = resolve_request(self._local or self._wanted.model, self._machine, choices)
        return wish, self._local.by_digest() if self._local else {}

    def _update(self, backend: CacheBackend) -> None:
        # First, since the wait for a repair can be long.
        self._withdraw_if_disproved(backend)
        try:
            answer = backend.resolve(*self._ask())
        except Problem as problem:
            if problem.is_rejection:  # the job that failed may have disproved it
                self._withdraw_if_disproved(backend)
            artifact = self.placed if self.placed and self.placed.key else None
            if self._strict or not (problem.code == "no_fit" or (problem.code in _ONLY_THE_SOURCE and not artifact)):
                raise
            source, fetch = self._source(backend)
            was_wrong = bool(self.placed and self.placed.disproved and self.placed.files == source.files)
            source.disproved = was_wrong or problem.code == "output_mismatch"
            # A server that has moved on to another runtime takes nothing away.
            if not artifact or (artifact.version, artifact.source) != (source.version, source.source):
                use = "run on the CPU provider" if source.disproved else "compile"
                self._put(source, fetch, f"Its source is in place, for the application to {use}. {problem.detail}")
            return
        self._put_artifact(backend, answer)

    def _withdraw_if_disproved(self, backend: CacheBackend) -> None:
        # Also one that was placed for another request, since the application would open it all the same.
        placed = self._shelf.current()
        if not (placed and placed.key):
            return
        if not (reason := why_disproved(backend.check_copy, placed.key, [file.sha256 for file in placed.files])):
            return
        logger.warning("It is withdrawn. %s", reason, extra={"model": self._name, "code": "disproved"})
        try:
            self._put_stand_in(backend)
        finally:
            if self._shelf.current() == placed:
                self._shelf.clear()
            self.placed = self._in_place()
            self._on_withdrawal()

    def _put_stand_in(self, backend: CacheBackend) -> None:
        """Put the repair if it is cached, or else the source. If neither can be had, the update goes on without."""
        with contextlib.suppress(Problem):
            if isinstance(answer := backend.request(*self._ask()), Resolved):
                self._put_artifact(backend, answer)
                return
        if not self._strict:
            with contextlib.suppress(Problem):
                source, fetch = self._source(backend)
                source.disproved = True
                self._put(source, fetch, "Its source is in place until there is a repair. Run it on the CPU provider.")

    def _put_artifact(self, backend: CacheBackend, answer: Resolved) -> None:
        placed = Placed.model_validate(dict(answer) | self._asked)
        if placed != self._shelf.current() and (warning := warning_for(answer, self._wanted.require)):
            logger.warning("%s", warning, extra={"model": self._name, "code": "unproven"})
        try:
            self._put(placed, backend.download, "In place")
        except Problem as problem:
            if problem.code == "digest_mismatch":
                backend.check(answer.key)
            raise

    def _source(self, backend: CacheBackend) -> tuple[Placed, Download]:
        described = functools.partial(Placed, **self._asked)
        if not (local := self._local):
            named = backend.model(self._wanted.model)
            return described(version=f"{named.name}:{named.version}", files=named.files), backend.download
        paths = local.by_digest()
        digests = source_layout(local.model, local.files)
        files = [
            File(name=name, size=paths[each].stat().st_size, sha256=each, url="") for name, each in digests.items()
        ]
        return described(version=None, files=files), lambda file, at: chunks_of(paths[file.sha256], at, file.size - at)

    def _put(self, placed: Placed, fetch: Download, message: str) -> None:
        if placed != self._shelf.current():
            self._shelf.put(placed, fetch)
            logger.info("%s", message, extra={"model": self._name, "version": placed.version, "target": placed.target})
