"""Update every listed model, and mark the folder once all are in place."""

import contextlib
import importlib.util
import json
import logging
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from epcache_base.plugins import this_platform
from epcache_base.problems import Problem, listing
from epcache_client.http.cache_client import CacheClient
from epcache_client.http.client import Client, resolve_memory
from epcache_client.local.machine_reports import machine_id
from epcache_client.local.requests import probe_machine
from epcache_client.protocol.models import Machine
from epcache_client.sidecar.model_list import SidecarConfig
from epcache_client.sidecar.status_server import status_server
from epcache_client.sidecar.updater import ModelUpdater
from epcache_client.vendors import VENDORS

_READY_FILE = ".ready"
_RETRY_SECONDS = 5
_OF_THE_PLUGIN = ("compatibility", "version")

logger = logging.getLogger("epcache")


Connect = Callable[[bool], contextlib.AbstractContextManager[CacheClient]]
"""Opens the cache for one update. It is told whether an outage is worth retrying."""


class SidecarFlags(NamedTuple):
    output: Path
    strict: bool
    once: bool
    interval: float
    host: str
    port: int
    json: bool


def run_sidecar(connect: Connect, listed: SidecarConfig, flags: SidecarFlags) -> None:
    """Do what the `sidecar` command of either program does."""
    sidecar = Sidecar(connect, flags.output, listed, strict=flags.strict)
    if flags.once:
        sidecar.run_once()
    else:
        sidecar.run(flags.host, flags.port, flags.interval)
    if flags.json:
        print(json.dumps(sidecar.status(), indent=2))


def through_server(server: str | None, patience: float, output: Path) -> Connect:
    """Return the way to a server. The machine's id is kept in the `output` folder."""
    resolved = resolve_memory()

    @contextlib.contextmanager
    def connect(retry: bool) -> Iterator[CacheClient]:
        own_id = machine_id(output, output / ".locks")
        with Client(server, patience=patience if retry else 0, machine_id=own_id) as client:
            client._resolved = resolved  # so that each look at a model is not counted as another hit
            client.ping()
            yield client

    return connect


class Sidecar:
    def __init__(self, connect: Connect, root: Path, listed: SidecarConfig, *, strict: bool) -> None:
        self._connect = connect
        self._root = root
        self._marker_lock = threading.Lock()
        root.mkdir(parents=True, exist_ok=True)
        machine = _machine(listed)
        has_own_runtime = bool(importlib.util.find_spec("onnxruntime")) and not listed.versions
        self._updaters = {
            name: ModelUpdater(
                root, name, each, machine, self._update_marker, strict=strict, has_own_runtime=has_own_runtime
            )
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
        updater.update(lambda: self._connect(not updater.installed))

    def _update_marker(self) -> None:
        with self._marker_lock, contextlib.suppress(OSError):
            marker = self._root / _READY_FILE
            if self.status()["ready"]:
                marker.touch()
            else:
                marker.unlink(missing_ok=True)


def _machine(listed: SidecarConfig) -> Machine | None:
    """Describe the application's machine. With no ONNX Runtime, the list does; None leaves the versions open."""
    versions = listed.versions
    if importlib.util.find_spec("onnxruntime"):
        machine = probe_machine()
    elif untargeted := [name for name, entry in listed.models.items() if not entry.target]:
        cause = "There is no ONNX Runtime to describe this machine. Install it with its plugins"
        raise Problem("target_unavailable", f"{cause}, or name a --target for {listing(untargeted)}.")
    elif not versions:
        return None
    elif "onnxruntime" in versions:
        machine = Machine(onnxruntime=versions["onnxruntime"], platform=this_platform(), providers={})
    else:
        raise Problem("invalid_settings", "There is no ONNX Runtime here, so [versions] needs `onnxruntime` too.")
    if unknown := versions.keys() - {"onnxruntime", *machine.providers, *VENDORS}:
        known = listing(["onnxruntime", *VENDORS])
        raise Problem("invalid_settings", f"In [versions], there is no {listing(sorted(unknown))}. Use {known}.")
    machine.onnxruntime = versions.get("onnxruntime", machine.onnxruntime)
    other_plugins = dict(versions.items() - machine.providers.items())
    other_plugins.pop("onnxruntime", None)
    machine.providers |= other_plugins
    for device in machine.devices:
        if device.provider in other_plugins:  # these describe the sidecar's own plugin, and would overrule the list
            device.details = {key: value for key, value in device.details.items() if key not in _OF_THE_PLUGIN}
        # A container's share of the cores is not part of its hardware.
        device.details = {key: value for key, value in device.details.items() if not key.startswith("RANGE_FOR")}
    return machine
