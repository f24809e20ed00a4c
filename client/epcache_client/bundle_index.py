"""Where a bundle's artifacts lie in its folder."""

import posixpath

from epcache_client.bundle_wire import BundleIndex, BundleResult, IndexedModel
from epcache_client.paths import INDEX_FILE
from epcache_client.wire import CompileResult, File, StoredFile


def index_of(result: BundleResult) -> BundleIndex:
    """Return what a bundle's `epcache.json` says."""
    models: dict[str, IndexedModel | None] = dict.fromkeys([*result.excluded, *result.failed])
    for path, each in result.models.items():
        paths = [file.name for file in files_at(path, each)]
        models[path] = IndexedModel(key=each.key, provider_options=each.provider_options, files=paths)
    return BundleIndex(
        **result.model_dump(include={"key", "target", "provider", "device", "provider_options"}),
        models=dict(sorted(models.items())),
        files=[StoredFile(**file.model_dump(exclude={"url"})) for file in result.files if file.name != INDEX_FILE],
    )


def files_at(path: str, result: CompileResult) -> list[File]:
    """Return the files of the model at `path` under their paths in the bundle."""
    folder = posixpath.dirname(path)
    return [file.model_copy(update={"name": posixpath.join(folder, file.name)}) for file in result.files]
