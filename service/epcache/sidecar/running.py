"""Update every listed model, and mark the folder once all are in place."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from epcache.app.backend import CacheBackend, open_backend
from epcache.config.settings import Settings
from epcache.domain.errors import Problem, listing
from epcache.sidecar.model_list import SidecarConfig
from epcache.sidecar.status_server import status_server
from epcache.sidecar.updater import ModelUpdater
from epcache_client.api import Client
from epcache_client.builtin_targets import PLUGINS
from epcache_client.model_wire import Machine
from epcache_client.pulling import probe_machine
from epcache_client.terminal import silent

_READY_FILE = ".ready"
_RETRY_SECONDS = 5

logger = logging.getLogger("epcache")


class Sidecar:
    def __init__(
        self, settings: Settings, server: str | None, root: Path, listed: SidecarConfig, *, strict: bool
    ) -> None:
        self._settings = settings
        self._server = server
        self._root = root
        self._compiling = threading.Lock()
        self._marker_lock = threading.Lock()
        self._local_backend: CacheBackend | None = None
        self._closing = contextlib.ExitStack()
        root.mkdir(parents=True, exist_ok=True)
        machine = _machine(listed.versions)
        self._updaters = {
            name: ModelUpdater(root, name, each, machine, self._update_marker, strict=strict)
            for name, each in listed.models.items()
        }
        self._update_marker()

    def status(self) -> dict[str, Any]:
        """Return whether all models are ready, and the status of each."""
        statuses = {name: updater.status().model_dump() for name, updater in self._updaters.items()}
        return {"ready": all(each["ready"] for each in statuses.values()), "models": statuses}

    def run_once(self) -> None:
        """Update each model. Raises the problem of the first that is not in place afterwards."""
        for updater in self._updaters.values():
            self._update(updater)
        for name, updater in self._updaters.items():
            if not updater.installed:
                problem = updater.problem or Problem("unavailable", "Its files changed as soon as they were written.")
                problem.detail = f"{name} is not in place. {problem.detail}"
                raise problem

    def run(self, host: str, port: int, interval: float) -> None:
        """Update each model every `interval` seconds, and answer probes, until the process ends."""
        with status_server(self.status, host, port) as server:
            for updater in self._updaters.values():
                threading.Thread(target=self._update_forever, args=(updater, interval), daemon=True).start()
            logger.info("The sidecar is at http://%s:%d", host, server.server_address[1])
            server.serve_forever()

    def close(self) -> None:
        """Close the local cache, unless a compile still uses it."""
        if not self._compiling.locked():
            self._closing.close()

    def _update_forever(self, updater: ModelUpdater, interval: float) -> None:
        while True:
            try:
                self._update(updater)
            except Exception:
                logger.exception("The update failed")
            # A model that fails to compile will fail again, but an outage ends.
            outage = not updater.installed and updater.problem and not updater.problem.is_rejection
            time.sleep(min(interval, _RETRY_SECONDS) if outage else interval)

    def _update(self, updater: ModelUpdater) -> None:
        updater.update(lambda: self._connect(retry=not updater.installed))

    @contextlib.contextmanager
    def _connect(self, *, retry: bool) -> Iterator[CacheBackend]:
        if self._server:
            with Client(self._server, patience=self._settings.retry_timeout if retry else 0) as client:
                client.ping()
                yield client
            return
        with self._compiling:  # one at a time, beside an application that needs the memory
            if not self._local_backend:
                self._local_backend = self._closing.enter_context(open_backend(self._settings, None, silent))
            yield self._local_backend

    def _update_marker(self) -> None:
        with self._marker_lock, contextlib.suppress(OSError):
            marker = self._root / _READY_FILE
            if self.status()["ready"]:
                marker.touch()
            else:
                marker.unlink(missing_ok=True)


def _machine(versions: Mapping[str, str]) -> Machine:
    machine = probe_machine()
    if unknown := versions.keys() - {"onnxruntime", *machine.providers, *PLUGINS}:
        known = listing(["onnxruntime", *PLUGINS])
        raise Problem("invalid_settings", f"In [versions], there is no {listing(sorted(unknown))}. Use {known}.")
    machine.onnxruntime = versions.get("onnxruntime", machine.onnxruntime)
    machine.providers |= {name: version for name, version in versions.items() if name != "onnxruntime"}
    for device in machine.devices:  # a container's share of the cores is not part of its hardware
        device.details = {key: value for key, value in device.details.items() if not key.startswith("RANGE_FOR")}
    return machine
