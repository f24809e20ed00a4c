"""Open the models of a compiled folder, for libraries that take a ready session."""

import functools
import json
import os
from pathlib import Path
from typing import Any

from epcache_base.problems import Problem, listing
from epcache_client.protocol.layout import INDEX_FILE, index_beside
from epcache_client.sessions.bundle_graphs import BundleGraphs
from epcache_client.sessions.configuration import Configure
from epcache_client.sessions.runtime import CPU, Runtime
from epcache_client.vendors.interface import ProviderChoice


def open_model(model: str | os.PathLike[str], *, configure: Configure | None = None) -> Any:
    """Return an `onnxruntime.InferenceSession` of a model in a compiled folder, on the device that it was built for.

    The provider and its options come from the `NAME.epcache.json` that `pull` wrote beside `model`, or else from the
    nearest `epcache.json` above it. A model that was carried over as its source, or that has no such file, opens on
    the CPU provider. `configure` gets the `SessionOptions` first. The source of a model with buckets opens as one
    session, which pads each input to the smallest graph that takes it.

    Raises `Problem`: `no_model`, `invalid_bundle`, `target_unavailable` or `load_failed`.
    """
    # Resolved once, so that the index and the model are of one version even if a link to the folder is switched.
    path = Path(model).parent.resolve() / Path(model).name
    if not path.is_file():
        beside = listing(sorted(each.name for each in path.parent.glob("*.onnx")))
        raise Problem("no_model", f"{model} is not a file. The models in its folder are: {beside}.")
    file, index = _index_for(path)
    name = path.relative_to(file.parent).as_posix() if file else path.name
    try:
        routing = index.get("buckets", {}).get(name)
        choice = _choice_for(index, routing["graphs"][0]["model"] if routing else name)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _unreadable(file, error) from None
    runtime, target = Runtime(choice.provider if choice else CPU), index.get("target")
    if choice and runtime.device_for(choice.provider, choice.device) is None:
        cause = " ".join(runtime.plugin_errors) or f"{choice.provider} has no {choice.device} device here."
        advice = "Install its plugin, or compile the folder for this machine."
        raise Problem("target_unavailable", f"{model} is compiled for {target}. {cause} {advice}")
    configuration = runtime.configuration(configure)
    if file and choice and "models" in index:
        graphs = BundleGraphs(file.parent, index, runtime, configuration)
        graphs.require_loadable(routing["graphs"][0]["model"] if routing else name)
        if routing:
            from epcache_client.sessions.routed_session import RoutedSession

            open_graph = functools.partial(_open_graph, graphs, file.parent, index)
            return RoutedSession(routing, choice.provider, open_graph, lambda: graphs.open_source(name))
    try:
        return runtime.open(path, choice, configuration.for_artifact() if choice else configuration.for_source({}))
    except Exception as error:
        facts = f"is compiled for {target}" if choice else f"is not listed as compiled in any {INDEX_FILE} above it"
        raise Problem("load_failed", f"{model} {facts}, and does not load here: {error}") from None


def _open_graph(graphs: BundleGraphs, folder: Path, index: dict[str, Any], path: str) -> dict[str, Any]:
    """Open a bucket. No server has run a shared blob, so its graphs have to pass their self-tests here."""
    from epcache_client.sessions.self_tests import check_session

    try:
        opened = graphs.open_together(graphs.sharing_with(path))
    except Exception as error:
        detail = f"{folder / path} is compiled for {index['target']}, and does not load here: {error}"
        raise Problem("load_failed", detail) from None
    for name, session in opened.items():
        if len(opened) > 1 and (self_test := index["models"][name].get("self_test")):
            check_session(session, folder / self_test, index["device"])
    return opened


def _index_for(model: Path) -> tuple[Path | None, dict[str, Any]]:
    """Return the file that says how to open a model, and what it holds."""
    places = (model.with_name(index_beside(model.name)), *(folder / INDEX_FILE for folder in model.parents))
    if (file := next(filter(Path.is_file, places), None)) is None:
        return None, {"key": None}
    try:
        return file, json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise _unreadable(file, error) from None


def _choice_for(index: dict[str, Any], name: str) -> ProviderChoice | None:
    """Return how to open a compiled model; None for one that is not listed as such."""
    # Without `models`, it is of one model, from `pull` or the sidecar.
    entry = index["models"].get(name) if "models" in index else index if index["key"] else None
    if entry is None:
        return None
    return ProviderChoice(index["provider"], index["device"], dict(entry["provider_options"]))


def _unreadable(file: Path | None, error: Exception) -> Problem:
    detail = f"{file} cannot be read as a compiled folder's index ({error!r}). Compile the folder again."
    return Problem("invalid_bundle", detail)
