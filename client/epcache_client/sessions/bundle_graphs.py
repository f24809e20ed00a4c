"""Open the models of a bundle by its `epcache.json`: those that share a blob together, and a source on the CPU."""

import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from epcache_base.problems import Problem
from epcache_client.sessions.configuration import Configuration
from epcache_client.sessions.runtime import Runtime
from epcache_client.sessions.source.source import Source
from epcache_client.sessions.source.uncached import open_source
from epcache_client.vendors.interface import ProviderChoice

_sharing = threading.Lock()
"""The provider has one pool of loaded graphs for the whole process."""


class BundleGraphs:
    def __init__(self, folder: Path, index: Mapping[str, Any], runtime: Runtime, configuration: Configuration) -> None:
        self._folder = folder
        self._index = index
        self._runtime = runtime
        self._configuration = configuration

    def choice(self, path: str) -> ProviderChoice:
        """Return how to open a compiled model."""
        index = self._index
        return ProviderChoice(index["provider"], index["device"], dict(index["models"][path]["provider_options"]))

    def sharing_with(self, path: str) -> list[str]:
        """Return the models that have this one's blob, and itself."""
        models = {name: each for name, each in self._index["models"].items() if each}
        own = {file for file in models[path]["files"][1:] if file.endswith(".bin")}
        # Two copies of one model are one artifact, whose blob holds only that.
        others = (
            name for name, each in models.items() if each["key"] != models[path]["key"] and own & {*each["files"]}
        )
        return [path, *others]

    def require_loadable(self, path: str) -> None:
        """Raise `load_failed` for a shared blob in an emulator, which would crash the process."""
        if self.sharing_with(path)[1:] and self._runtime.is_emulated(self.choice(path)):
            raise Problem(
                "load_failed",
                f"{path} shares its blob with other graphs, and this machine has only the emulator, which cannot load "
                "such a blob. Compile it with --no-share-weights (share_weights=False).",
            )

    def open_together(self, paths: list[str]) -> dict[str, Any]:
        """Open models that share a blob, which is loaded once.

        The first session loads every graph of the blob, and leaves the others in a pool for later sessions to take.
        While any is left there, the blob cannot be loaded again. So all are taken at once.
        """
        keys = {self._index["models"][path]["key"]: path for path in paths}
        if len(keys) == 1:
            return dict.fromkeys(paths, self._open(paths[0], {}))
        opened: dict[str, Any] = {}
        with _sharing:
            for key, path in keys.items():
                is_last = len(opened) == len(keys) - 1
                session = self._open(
                    path, {"ep.share_ep_contexts": "1", "ep.stop_share_ep_contexts": str(int(is_last))}
                )
                session.blob_owner = next(iter(opened.values()), None)  # which has to outlive it
                opened[key] = session
        return {path: opened[self._index["models"][path]["key"]] for path in paths}

    def open_source(self, path: str, other_copy: Callable[[], Path] | None = None) -> Any:
        """Open the source of a model with buckets, on the CPU provider and with its free shapes.

        `other_copy` finds it elsewhere, if the bundle has been evicted since the session began.
        """
        file = other_copy() if other_copy and not (self._folder / path).exists() else self._folder / path
        fix = self._index["buckets"][path]["fix"]
        source = Source(file, None, None, {}, {}, compares=False, tolerance=None, ranges={}, fix=fix)
        try:
            return open_source(self._runtime, source, self._configuration).session
        except Exception as error:
            raise Problem(
                "load_failed", f"No graph takes these inputs, and {source.path} does not load: {error}"
            ) from None

    def _open(self, path: str, entries: Mapping[str, str]) -> Any:
        options = self._configuration.for_artifact()
        for name, value in entries.items():
            options.add_session_config_entry(name, value)
        return self._runtime.open(self._folder / path, self.choice(path), options)
