"""Bring an artifact, or a named model's source, from the server into the local cache."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from epcache_client.api import Client, again_if_lost, checked
from epcache_client.background import Errand
from epcache_client.local_cache import LocalCache, digest_of
from epcache_client.model_wire import ModelVersion, Resolved, Wish
from epcache_client.problems import Problem
from epcache_client.wire import ACTIVE

_PATIENCE_SECONDS = 30
Refusal = Callable[[str, str, str | None], str | None]


class Fetcher:
    def __init__(self, server: str, token: str, cache: LocalCache, errand: Errand) -> None:
        self._address = (server, token)
        self._cache = cache
        self._errand = errand

    def artifact(self, fields: Mapping[str, Any], files: Mapping[str, Path], refusal: Refusal) -> dict[str, Any]:
        wish = checked(Wish, fields)
        self._reach()
        with Client(*self._address, patience=_PATIENCE_SECONDS, progress=self._progress) as client:

            def attempt() -> dict[str, Any]:
                answer = self._resolve(client, wish, files)
                while reason := refusal(answer.provider, answer.device, answer.compatibility):
                    if wish.target or answer.target in wish.refused:
                        raise Problem("no_fit", f"The artifact for {answer.target} does not fit: {reason}.")
                    wish.refused.append(answer.target)
                    answer = self._resolve(client, wish, files)
                kept = {"key", "target", "version", "provider", "device", "provider_options", "compatibility"}
                return answer.model_dump(include=kept) | self._add(client, answer)

            return again_if_lost(attempt)

    def source(self, reference: str) -> dict[str, Any]:
        self._reach()
        with Client(*self._address, patience=_PATIENCE_SECONDS) as client:
            version = client.model(reference)
            described = {"version": f"{version.name}:{version.version}", "defaults": version.defaults.model_dump()}
            return described | self._add(client, version)

    def _reach(self) -> None:
        """A server that is down at first is not waited for; one that stumbles later is."""
        with Client(*self._address, patience=0) as client:
            self._errand.asking.set()
            client.ping()
        self._errand.answered.set()

    def _resolve(self, client: Client, wish: Wish, files: Mapping[str, Path]) -> Resolved:
        with contextlib.ExitStack() as stack:
            try:
                return client.resolve(wish)
            except Problem as problem:
                if problem.code != "missing_uploads" or not files:
                    raise
            # Of the processes that start together, one uploads.
            stack.enter_context(self._cache.lock(f"upload:{digest_of(sorted(files))}"))
            return client.resolve(wish, files)

    def _add(self, client: Client, found: Resolved | ModelVersion) -> dict[str, Any]:
        files = {file.name: (file.sha256, file.size) for file in found.files}
        entry = self._cache.add(files, lambda folder: client.save(found, folder))
        return {"entry": entry, "model": found.files[0].name}

    def _progress(self, text: str) -> None:
        if text in (*ACTIVE, "prepare", "compile", "prove"):
            self._errand.handed_over.set()
