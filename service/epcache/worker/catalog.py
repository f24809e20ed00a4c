"""Which targets this machine can build."""

import fnmatch
import threading

from ep_context.compile.backends.openvino import PROVIDER as OPENVINO
from ep_context.compile.messages import Probed
from epcache.config.settings import Settings
from epcache.domain.catalog import merge
from epcache.domain.errors import Problem
from epcache.store.store import Store
from epcache.worker.child import Steps
from epcache.worker.progress import Progress
from epcache.worker.toolchains import Toolchain, Toolchains
from epcache_client.spec import DEFAULT_TARGET, DEFAULT_TOOLCHAIN


class LocalCatalog:
    """Asks each toolchain once, in a child, since only the vendors' libraries know."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._toolchains = Toolchains(settings.data_dir)
        self._probed: dict[tuple[str, float, str | None], Probed] = {}
        self._probing = threading.RLock()

    def toolchains(self) -> list[str]:
        return self._toolchains.names()

    def offer(self, toolchain: str, wanted: str | None = None) -> Probed:
        declared = self._settings.targets
        sources = [None, *declared] if wanted is None else [wanted if wanted in declared else None]
        return merge(self._usable(self._probe(self._toolchains.get(toolchain), source)) for source in sources)

    def _probe(self, toolchain: Toolchain, declared: str | None) -> Probed:
        key = (toolchain.name, toolchain.created_at, declared)
        if key not in self._probed:
            with self._probing:
                if key not in self._probed:
                    self._probed[key] = self._run_probe(toolchain, declared)
        return self._probed[key]

    def _run_probe(self, toolchain: Toolchain, declared: str | None) -> Probed:
        settings = self._settings
        request = {
            "declared": declared and (declared, settings.targets[declared].model_dump()),
            "instruction_set": "" if toolchain.name == DEFAULT_TOOLCHAIN else self._instruction_set(),
        }
        try:
            with self._store.scratch() as folder:
                probed: Probed = Steps(settings, toolchain, folder, Progress(), settings.compile_memory).run(
                    "probe", request
                )
        except Problem as problem:
            cause = f"{problem.detail.split('. ')[0]}: {problem.extra.get('log', '').strip()[-300:]}"
            if declared is None:
                raise Problem("unavailable", f"The toolchain {toolchain.name!r} does not work. {cause}") from None
            return {"targets": [], "unavailable": {declared: cause}, "aliases": {}}
        for target in probed["targets"]:
            if settings.emulator and target["prover"] == "provider":
                target["prover"] = "emulator"
            if target["provider"] == OPENVINO and target["device"] == "cpu" and settings.openvino_route != "auto":
                target["routes"] = [route for route in target["routes"] if route == settings.openvino_route]
        return probed

    def _usable(self, probed: Probed) -> Probed:
        unavailable = dict(probed["unavailable"])
        for target in probed["targets"]:
            if not target["routes"]:
                route = self._settings.openvino_route
                unavailable[target["name"]] = (
                    f"openvino_route is {route!r}, and that route does not run on this machine"
                )
            elif not any(fnmatch.fnmatchcase(target["name"], each) for each in self._settings.worker_targets):
                unavailable[target["name"]] = "it is not among the worker_targets"
        targets = [target for target in probed["targets"] if target["name"] not in unavailable]
        return {"targets": targets, "unavailable": unavailable, "aliases": probed["aliases"]}

    def _instruction_set(self) -> str:
        probed = self._probe(self._toolchains.get(DEFAULT_TOOLCHAIN), None)
        own = probed["aliases"].get(DEFAULT_TARGET)
        return next((target["fingerprint"]["isa"] for target in probed["targets"] if target["name"] == own), "")
