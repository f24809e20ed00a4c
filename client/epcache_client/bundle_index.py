"""Where a bundle's artifacts lie in its folder."""

import posixpath
from collections.abc import Mapping

from epcache_client.bundle_wire import BundleIndex, BundleResult, IndexedModel
from epcache_client.paths import INDEX_FILE
from epcache_client.verification import least_of
from epcache_client.wire import CompileResult, File, StoredFile


def index_of(result: BundleResult) -> BundleIndex:
    """Return what a bundle's `epcache.json` says."""
    models: dict[str, IndexedModel | None] = dict.fromkeys([*result.excluded, *result.failed])
    for path, each in result.models.items():
        paths = [file.name for file in files_at(path, each)]
        verified, self_test = result.verified.get(path), self_test_at(path, each)
        models[path] = IndexedModel(
            key=each.key,
            provider_options=each.provider_options,
            files=paths,
            verified=verified,
            self_test=self_test.name if self_test else None,
        )
    return BundleIndex(
        **result.model_dump(include={"key", "target", "provider", "device", "provider_options"}),
        verified=least_of(result.verified.values()) if result.verified else None,
        models=dict(sorted(models.items())),
        files=[StoredFile(**file.model_dump(exclude={"url"})) for file in result.files if file.name != INDEX_FILE],
    )


def files_at(path: str, result: CompileResult) -> list[File]:
    """Return the files of the model at `path` under their paths in the bundle."""
    folder = posixpath.dirname(path)
    return [file.model_copy(update={"name": posixpath.join(folder, file.name)}) for file in result.files]


def self_test_at(path: str, result: CompileResult) -> File | None:
    """Return the self-test of the model at `path` under its path in the bundle."""
    if not (file := result.self_test):
        return None
    return File(
        name=posixpath.join(posixpath.dirname(path), file.name), size=file.size, sha256=file.sha256, url=file.url
    )


def self_tests_of(models: Mapping[str, IndexedModel | None]) -> list[list[object]]:
    """Return the fields of a `FolderTest` for each model that has a self-test."""
    return [[each.files, each.self_test, each.provider_options] for each in models.values() if each and each.self_test]
