"""What clients send and get back for a folder of models."""

import posixpath
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Self

from pydantic import Field

from epcache_client.protocol.builds import (
    AcceptedJob,
    CacheState,
    CompileResult,
    File,
    Files,
    OpenModel,
    ProblemDocument,
    StoredFile,
)
from epcache_client.protocol.layout import INDEX_FILE
from epcache_client.protocol.patterns import without
from epcache_client.protocol.spec import BundleOptions, Options
from epcache_client.protocol.verification import Verified, least_of


def _if_known() -> Any:
    """Return a field that is written only if it is set, so that an earlier release's index keeps its bytes."""
    return Field(default=None, exclude_if=lambda value: value is None)


class FolderSource(BundleOptions):
    """A folder's files, by the SHA-256 under which they were uploaded."""

    folder: Files = Field(min_length=1)
    """Every file, by its path."""
    samples: Files = {}
    """Inputs for the proofs. One that is named `PATTERN:NAME` is for some models only."""

    def kept_files(self) -> dict[str, str]:
        """Return the files that are not omitted."""
        return without(self.folder, self.omit)

    def digests(self) -> set[str]:
        """Return the SHA-256 of every file that is needed."""
        return {*self.kept_files().values(), *self.samples.values()}


class BundleRequest(FolderSource, Options):
    """One folder for one target. In `dims`, `shapes` and `cpu`, a name `PATTERN:NAME` is for some models only."""

    unsupported_options = {"name": "the models of a folder keep their paths"}


class IndexedModel(OpenModel):
    key: str
    provider_options: dict[str, str]
    files: list[str]
    """The paths of the model and its blobs."""
    verified: Verified | None = _if_known()
    """What the server has shown and, in a sidecar's folder, that machine. Earlier releases did not record it."""
    self_test: str | None = _if_known()
    """Its path."""


class BundleIndex(OpenModel):
    """The contents of `epcache.json`, which tells an application how to open the folder that it lies in."""

    format: int = 1
    key: str
    target: str
    provider: str
    device: str
    provider_options: dict[str, str]
    verified: Verified | None = _if_known()
    """The least of the models'."""
    models: dict[str, IndexedModel | None]
    """By path. Null for one that is still its source."""
    files: list[StoredFile]


class BundleResult(OpenModel):
    key: str
    cache: CacheState
    """`hit` only if every model was cached."""
    target: str
    platform: str
    provider: str
    device: str
    provider_options: dict[str, str]
    compatibility: str | None
    models: dict[str, CompileResult]
    """Those that are compiled, by path."""
    excluded: list[str]
    failed: dict[str, ProblemDocument]
    """These and the excluded models are carried over as they are."""
    verified: dict[str, Verified] = {}
    """What the server had shown of each model when the bundle was put together. Earlier releases did not record it."""
    files: list[File]
    """Saved under their names, which are paths, these are the ready folder. `epcache.json` is the first."""
    url: str
    tar: str
    version: str | None = None
    """`NAME:VERSION`, for a named bundle."""

    def joined(self) -> Self:
        """Return the result as it is for a request that waited on another's job."""
        models = {
            path: each.model_copy(update={"cache": "joined"}) if each.cache == "miss" else each
            for path, each in self.models.items()
        }
        return self.model_copy(update={"models": models, "cache": "hit" if self.cache == "hit" else "joined"})


class PendingBundle(AcceptedJob):
    bundle: str
    """Once the job has ended, this address has the bundle, or says which models failed."""
    key: str
    version: str | None = None

    def adopt_bundle(self, result: BundleResult) -> BundleResult:
        """Return what the address gave, as it is for this request."""
        return (result.joined() if self.cache == "joined" else result).model_copy(update={"version": self.version})


class BundleSummary(OpenModel):
    key: str
    title: str
    """The named model, or the paths of the models."""
    target: str
    artifacts: list[str]
    used_at: datetime
    pinned: bool


class BundleList(OpenModel):
    bundles: list[BundleSummary]
    """In the order of their keys."""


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
