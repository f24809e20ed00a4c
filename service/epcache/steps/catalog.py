"""Which targets this machine can build."""

import contextlib
import fnmatch
import threading

from ep_context.compile.backends import traits_of
from ep_context.compile.messages import Probed, Target
from epcache.config.settings import Settings
from epcache.domain.targets import merge
from epcache.steps.child import Steps
from epcache.steps.progress import Progress
from epcache.steps.toolchains import Toolchain, Toolchains
from epcache.store.store import Store
from epcache_base.problems import Problem
from epcache_client.protocol.spec import DEFAULT_TOOLCHAIN


class LocalCatalog:
    """Asks each toolchain once, in a child, since only the vendors' libraries know."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._toolchains = Toolchains(settings.data_dir)
        self._probed: dict[tuple[str, float, str | None], Probed] = {}
        self._probing = threading.RLock()

    def toolchains(self) -> list[str]:
        """Return the toolchains' names, the default first."""
        return self._toolchains.names()

    def offer(self, toolchain: str, wanted: str | None = None) -> Probed:
        """Return a toolchain's usable targets. If one is `wanted` by name, only its library is probed."""
        declared = {} if self._toolchains.get(toolchain).platform else self._settings.targets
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
        settings, default = self._settings, self._toolchains.get(DEFAULT_TOOLCHAIN)
        request: dict[str, object] = {
            "declared": declared and (declared, settings.targets[declared].model_dump()),
            "default": None if toolchain.for_steps.name == default.name else self._probe(default, None),
        }
        if toolchain.platform:
            request["windows_folder"] = str(toolchain.folder)
        try:
            with (
                self._store.scratch() as folder,
                contextlib.closing(Steps(settings, toolchain, folder, Progress(), settings.compile_memory)) as steps,
            ):
                probed: Probed = steps.run("probe", request)
        except Problem as problem:
            cause = f"{problem.detail.split('. ')[0]}: {problem.extra.get('log', '').strip()[-300:]}"
            if declared is None:
                raise Problem("unavailable", f"The toolchain {toolchain.name!r} does not work. {cause}") from None
            return {"targets": [], "unavailable": {declared: cause}, "aliases": {}}
        for target in probed["targets"]:
            if settings.emulator and target["prover"] == "provider":
                target["prover"] = "emulator"
        return probed

    def _usable(self, probed: Probed) -> Probed:
        """Return the targets and the routes that the settings allow, and why the other targets are unavailable."""
        targets, unavailable = list[Target](), dict(probed["unavailable"])
        for target in probed["targets"]:
            name, setting = target["name"], traits_of(target).route_setting
            chosen = getattr(self._settings, setting) if setting else "auto"
            routes = [route for route in target["routes"] if chosen in ("auto", route)]
            if not routes:
                unavailable[name] = f"{setting} is {chosen!r}, and that route does not run on this machine"
            elif not any(fnmatch.fnmatchcase(name, pattern) for pattern in self._settings.worker_targets):
                unavailable[name] = "it is not among the worker_targets"
            elif name not in unavailable:
                targets.append({**target, "routes": routes})
        return {"targets": targets, "unavailable": unavailable, "aliases": probed["aliases"]}
