"""Open the cached bundle that a server has made of one model, as one session."""

import json
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from epcache_base.problems import Problem, as_problem
from epcache_client.local.cache import LocalCache
from epcache_client.protocol.layout import INDEX_FILE, SOURCE_NAME
from epcache_client.sessions.artifact_loader import ArtifactLoader, DamagedCopyError, Warn
from epcache_client.sessions.bundle_graphs import BundleGraphs
from epcache_client.sessions.configuration import Configuration
from epcache_client.sessions.records import CachedArtifact
from epcache_client.sessions.runtime import Runtime


class BucketLoader:
    """Its session holds it, and so holds `configure`, since graphs are opened long after the start."""

    def __init__(
        self, cache: LocalCache, runtime: Runtime, configuration: Configuration, warn: Warn, *, strict: bool
    ) -> None:
        self._cache = cache
        self._runtime = runtime
        self._configuration = configuration
        self._warn = warn
        self._strict = strict
        self.is_routed = False
        """Whether `load` has returned a session that opens and tests its graphs later."""

    def load(
        self, record: CachedArtifact, own_source: Callable[[], Path], on_tried: Callable[[str, str | None], None]
    ) -> tuple[Any, list[str]]:
        """Return the session, and the graphs that never run before they have passed their self-tests.

        `own_source` finds the source outside the bundle. `on_tried` gets each graph's path at its first use, and the
        code of any problem.
        """
        folder = self._cache.folder_of(record.entry)
        try:
            index = json.loads((folder / INDEX_FILE).read_bytes())
        except (OSError, ValueError):
            raise DamagedCopyError from None
        tested = [files[0] for files, *_ in record.self_tests]
        if not (described := index.get("buckets", {}).get(SOURCE_NAME)):  # the target takes free shapes
            whole = record._replace(model=SOURCE_NAME, self_test=index["models"][SOURCE_NAME].get("self_test"))
            return self._loader([]).load(whole), tested
        from epcache_client.sessions.routed_session import RoutedSession

        graphs = BundleGraphs(folder, index, self._runtime, self._configuration)
        graphs.require_loadable(described["graphs"][0]["model"])

        def open_graph(path: str) -> dict[str, Any]:
            paths = graphs.sharing_with(path)
            try:
                tried = self._tested(record, graphs, paths)
            except Problem as problem:
                on_tried(path, problem.code)
                if self._strict:
                    raise
                self._warn(problem.code, f"The source runs on the CPU in place of {path}. {problem.detail}")
                if (opened := own()) and hasattr(opened, "epcache"):
                    opened.epcache = opened.epcache._replace(problem=as_problem(problem))
                return dict.fromkeys(paths)
            on_tried(path, None)
            return tried

        session: Any = RoutedSession(
            described, record.provider, open_graph, lambda: graphs.open_source(SOURCE_NAME, own_source)
        )
        own, self.is_routed = weakref.ref(session), True
        return session, tested

    def _tested(self, record: CachedArtifact, graphs: BundleGraphs, paths: list[str]) -> dict[str, Any]:
        tests = [each for each in record.self_tests if each[0][0] in paths]
        try:
            self._loader(paths).passed_in_folder(record._replace(self_tests=tests))
            return graphs.open_together(paths)
        except Problem:
            raise
        except DamagedCopyError:
            raise Problem(
                "load_failed", "The local copy is damaged or gone. The next start fetches it again."
            ) from None
        except Exception as error:
            raise Problem("load_failed", f"{paths[0]} does not load: {error}") from None

    def _loader(self, paths: list[str]) -> ArtifactLoader:
        return ArtifactLoader(self._cache, self._runtime, self._configuration, strict=self._strict, part=sorted(paths))
