"""Open the models of a compiled folder, for libraries that take a ready session."""

import json
import os
from pathlib import Path
from typing import Any

from epcache_base.problems import Problem, listing
from epcache_client.protocol.layout import INDEX_FILE, index_beside
from epcache_client.sessions.configuration import Configure
from epcache_client.sessions.runtime import CPU, Runtime
from epcache_client.vendors.interface import ProviderChoice


def open_model(model: str | os.PathLike[str], *, configure: Configure | None = None) -> Any:
    """Return an `onnxruntime.InferenceSession` of a model in a compiled folder, on the device that it was built for.

    The provider and its options come from the `NAME.epcache.json` that `pull` wrote beside `model`, or else from the
    nearest `epcache.json` above it. A model that was carried over as its source, or that has no such file, opens on
    the CPU provider. `configure` gets the `SessionOptions` first.

    Raises `Problem`: `no_model`, `invalid_bundle`, `target_unavailable` or `load_failed`.
    """
    # Resolved once, so that the index and the model are of one version even if a link to the folder is switched.
    path = Path(model).parent.resolve() / Path(model).name
    if not path.is_file():
        beside = listing(sorted(each.name for each in path.parent.glob("*.onnx")))
        raise Problem("no_model", f"{model} is not a file. The models in its folder are: {beside}.")
    target, choice = _built_for(path)
    runtime = Runtime(choice.provider if choice else CPU)
    if choice and runtime.device_for(choice.provider, choice.device) is None:
        cause = " ".join(runtime.plugin_errors) or f"{choice.provider} has no {choice.device} device here."
        advice = "Install its plugin, or compile the folder for this machine."
        raise Problem("target_unavailable", f"{model} is compiled for {target}. {cause} {advice}")
    configuration = runtime.configuration(configure)
    try:
        return runtime.open(path, choice, configuration.for_artifact() if choice else configuration.for_source({}))
    except Exception as error:
        facts = f"is compiled for {target}" if choice else f"is not listed as compiled in any {INDEX_FILE} above it"
        raise Problem("load_failed", f"{model} {facts}, and does not load here: {error}") from None


def _built_for(model: Path) -> tuple[str, ProviderChoice] | tuple[None, None]:
    """Return the target of a compiled model and how to open it."""
    places = (model.with_name(index_beside(model.name)), *(folder / INDEX_FILE for folder in model.parents))
    file = next(filter(Path.is_file, places), None)
    if file is None:
        return None, None
    try:
        index = json.loads(file.read_bytes())
        if "models" in index:
            entry = index["models"].get(model.relative_to(file.parent).as_posix())
        else:  # of one model, from `pull` or the sidecar
            entry = index if index["key"] else None
        if entry is None:
            return None, None
        return index["target"], ProviderChoice(index["provider"], index["device"], dict(entry["provider_options"]))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        detail = f"{file} cannot be read as a compiled folder's index ({error!r}). Compile the folder again."
        raise Problem("invalid_bundle", detail) from None
