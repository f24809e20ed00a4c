"""Find the weight files that a model names."""

from pathlib import Path

from epcache_client.onnx_file import external_locations
from epcache_client.paths import in_one_hub_cache, relative_path
from epcache_client.problems import Problem


def weight_files(model: Path, folder: Path | None = None) -> dict[str, Path]:
    """Return a model's weight files, by the path that it has for each. Raises `missing_weights` and `unsafe_path`.

    They are in `folder`, or beside it. A file that is no model has none, and the server says what is wrong with it.
    """
    return {relative_path(location): _find(model, folder, location) for location in sorted(external_locations(model))}


def _find(model: Path, folder: Path | None, location: str) -> Path:
    """Find a weight file. A link may lead only where ONNX Runtime lets it, or within the model's Hub cache.

    Otherwise any file could be uploaded.
    """
    base = folder or model.parent
    allowed = [folder.resolve()] if folder else [base.resolve(), model.resolve().parent]
    for path in (base / relative_path(location), base / location):
        if path.is_file():
            if not (any(map(path.resolve().is_relative_to, allowed)) or in_one_hub_cache(model, path)):
                detail = f"The path {location!r} is a link that leaves the model's folder. Copy the file in."
                raise Problem("unsafe_path", detail)
            return path
    place = f"in {folder}" if folder else f"beside {model}"
    raise Problem("missing_weights", f"The model keeps weights in {location!r}, which is not {place}.")
