"""Run the keepers, and mark the folder once every model is in place."""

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
from epcache.sidecar.keeper import Keeper
from epcache.sidecar.model_list import SidecarConfig
from epcache.sidecar.status_server import status_server
from epcache_client.api import Client
from epcache_client.builtin_targets import PLUGINS
from epcache_client.model_wire import Machine
from epcache_client.pulling import probe_machine
from epcache_client.terminal import silent

READY = ".ready"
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
        self._marking = threading.Lock()
        self._own: CacheBackend | None = None
        self._closing = contextlib.ExitStack()
        root.mkdir(parents=True, exist_ok=True)
        machine = _machine(listed.versions)
        self._keepers = {
            name: Keeper(root, name, each, machine, self._mark, strict=strict) for name, each in listed.models.items()
        }
        self._mark()

    def status(self) -> dict[str, Any]:
        states = {name: keeper.state().model_dump() for name, keeper in self._keepers.items()}
        return {"ready": all(each["ready"] for each in states.values()), "models": states}

    def once(self) -> None:
        """Raises the problem of the first model that is not in place afterwards."""
        for keeper in self._keepers.values():
            self._update(keeper)
        for name, keeper in self._keepers.items():
            if not keeper.placed:
                problem = keeper.problem or Problem("unavailable", "Its files changed as soon as they were written.")
                problem.detail = f"{name} is not in place. {problem.detail}"
                raise problem

    def run(self, host: str, port: int, interval: float) -> None:
        with status_server(self.status, host, port) as server:
            for keeper in self._keepers.values():
                threading.Thread(target=self._keep, args=(keeper, interval), daemon=True).start()
            logger.info("The sidecar is at http://%s:%d", host, server.server_address[1])
            server.serve_forever()

    def close(self) -> None:
        if not self._compiling.locked():
            self._closing.close()

    def _keep(self, keeper: Keeper, interval: float) -> None:
        while True:
            try:
                self._update(keeper)
            except Exception:
                logger.exception("The update failed")
            # A model that fails to compile will fail again, but an outage passes.
            outage = not keeper.placed and keeper.problem and not keeper.problem.is_rejection
            time.sleep(min(interval, _RETRY_SECONDS) if outage else interval)

    def _update(self, keeper: Keeper) -> None:
        keeper.update(lambda: self._connect(patient=not keeper.placed))
        self._mark()

    @contextlib.contextmanager
    def _connect(self, *, patient: bool) -> Iterator[CacheBackend]:
        if self._server:
            with Client(self._server, patience=self._settings.retry_timeout if patient else 0) as client:
                client.ping()
                yield client
            return
        with self._compiling:  # one at a time, beside an application that needs the memory
            self._own = self._own or self._closing.enter_context(open_backend(self._settings, None, silent))
            yield self._own

    def _mark(self) -> None:
        with self._marking, contextlib.suppress(OSError):
            marker = self._root / READY
            marker.touch() if self.status()["ready"] else marker.unlink(missing_ok=True)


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
