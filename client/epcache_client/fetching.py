"""Bring an artifact, or a named model's source, from the server into the local cache."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from epcache_client.api import Client, again_if_lost, why_disproved
from epcache_client.background import BackgroundFetch
from epcache_client.local_cache import LocalCache, digest_of
from epcache_client.model_wire import ModelVersion, Resolved, ResolveRequest
from epcache_client.problems import Problem
from epcache_client.spec import validated

_PATIENCE_SECONDS = 30
_KEPT = {"key", "target", "version", "provider", "device", "provider_options", "compatibility"}
_Result = TypeVar("_Result")
Refusal = Callable[[str, str, str | None], str | None]


class Fetcher:
    """A server that is down or busy when it is asked is not waited for. A transfer that it has begun is resumed."""

    def __init__(self, server: str, token: str, cache: LocalCache, errand: BackgroundFetch) -> None:
        self._address = (server, token)
        self._cache = cache
        self._errand = errand

    def artifact(self, fields: Mapping[str, Any], files: Mapping[str, Path], refusal: Refusal) -> dict[str, Any]:
        wish = validated(ResolveRequest, fields)

        def attempt() -> dict[str, Any]:
            answer = self._resolve(wish, files)
            while reason := refusal(answer.provider, answer.device, answer.compatibility):
                if wish.target or answer.target in wish.refused:
                    raise Problem("no_fit", f"The artifact for {answer.target} does not fit: {reason}.")
                wish.refused.append(answer.target)
                answer = self._resolve(wish, files)
            return answer.model_dump(include=_KEPT) | self._add(answer)

        return again_if_lost(attempt)

    def withdraw_if_disproved(self, key: str, entry: str) -> str | None:
        """Ask the server about a copy in the local cache. If it is wrong, drop it and return why."""
        digests = self._cache.digests_of(entry)
        reason = self._ask(lambda client: why_disproved(client.check_copy, key, digests)) if digests else None
        if reason:
            self._cache.withdraw(entry, reason)
        return reason

    def source(self, reference: str) -> dict[str, Any]:
        version = self._ask(lambda client: client.model(reference))
        described = {"version": f"{version.name}:{version.version}", "defaults": version.defaults.model_dump()}
        return described | self._add(version)

    def _resolve(self, wish: ResolveRequest, files: Mapping[str, Path]) -> Resolved:
        try:
            reply = self._ask(lambda client: client.request(wish))
        except Problem as problem:
            if problem.code != "missing_uploads" or not files:
                raise
            # Of the processes that start together, one uploads.
            with self._cache.lock(f"upload:{digest_of(sorted(files))}"), self._patient() as client:
                reply = client.request(wish, files)
        if isinstance(reply, Resolved):
            return reply
        self._errand.handed_over.set()
        with self._patient() as client:
            return client.resolve(wish, files)

    def _ask(self, question: Callable[[Client], _Result]) -> _Result:
        with Client(*self._address, patience=0) as client:
            self._errand.asking.set()
            try:
                return question(client)
            finally:
                self._errand.answered.set()

    @contextlib.contextmanager
    def _patient(self) -> Iterator[Client]:
        with Client(*self._address, patience=_PATIENCE_SECONDS) as client:
            client._server.waits_when_busy = False
            yield client

    def _add(self, found: Resolved | ModelVersion) -> dict[str, Any]:
        files = {file.name: (file.sha256, file.size) for file in found.files}
        with self._patient() as client:
            entry = self._cache.add(files, lambda folder: client.save(found, folder))
        return {"entry": entry, "model": found.files[0].name}
