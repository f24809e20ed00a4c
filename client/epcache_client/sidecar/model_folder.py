"""One model or bundle in the shared folder, and its record there."""

import abc
import contextlib
import math
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import Field, ValidationError

from epcache_base.digests import digest_of
from epcache_base.files import partial_name, sha256_of
from epcache_base.paths import normal_path, require_portable
from epcache_client.local.downloads import Download
from epcache_client.local.locks import locked
from epcache_client.local.scratch_files import move
from epcache_client.local.stamps import stamp_of
from epcache_client.protocol.buckets import BucketedModel
from epcache_client.protocol.builds import File, Result
from epcache_client.protocol.bundles import BundleResult, IndexedModel, index_of
from epcache_client.protocol.layout import INDEX_FILE
from epcache_client.protocol.spec import OpenModel
from epcache_client.protocol.verification import Verified, least_of

MODEL_FILE = "model.onnx"


class InstalledModel(OpenModel):
    """The contents of `epcache.json`."""

    asked: str | None = None
    """A digest of the options that were set and of the machine. Earlier releases did not record it."""
    source: str | None = None
    """A digest of a local model's files."""
    version: str | None
    disproved: bool = False
    """This source stands in for an artifact, and the provider is known to get it wrong, so use the CPU's."""
    problem: str | None = None
    """Why the source is in place."""
    failed_files: str | None = None
    """A digest of the artifact's files that failed their self-test here, so that they are not fetched again."""
    key: str | None = None
    """This and the rest are null for a source model."""
    target: str | None = None
    provider: str | None = None
    device: str | None = None
    provider_options: dict[str, str] = {}
    verified: Verified | None = None
    """What the server and this machine's self-test have shown."""
    self_tested: bool = False
    """It has passed a self-test on this machine."""
    self_test: str | None = None
    """Its path, for one model."""
    models: dict[str, IndexedModel | None] | None = Field(default=None, exclude_if=lambda models: models is None)
    """Only for a bundle, whose own index this record then is too."""
    buckets: dict[str, BucketedModel] = Field(default={}, exclude_if=lambda buckets: not buckets)
    """As in a bundle's index."""
    files: list[File]

    @classmethod
    def of(cls, result: Result, digests: Mapping[str, str | None]) -> Self:
        """Return the record of a server's result. `digests` are its `asked` and its `source`."""
        files = [file for file in result.files_to_test() if file.name != INDEX_FILE]
        fields: dict[str, Any] = {**dict(result), **digests, "files": files}
        if isinstance(result, BundleResult):
            index = index_of(result)
            return cls.model_validate(fields | {"models": index.models, "verified": index.verified})
        verified = least_of(each.report.proof.verified for each in result.artifacts().values())
        self_test = next((each.self_test for each in result.self_tests()), None)
        return cls.model_validate(fields | {"verified": verified, "self_test": self_test})

    def artifacts(self) -> dict[str, list[File]]:
        """Return the files of each artifact by its key, the model first. A source has none."""
        if self.models is None:
            return {self.key: [file for file in self.files if file.name != self.self_test]} if self.key else {}
        by_path = {file.name: file for file in self.files}
        return {each.key: [by_path[path] for path in each.files] for each in self.models.values() if each}

    def is_like(self, other: "InstalledModel | None") -> bool:
        """Return whether `other` has the same files for the same reason, whatever has been shown of them since."""
        shown = {"verified": True, "self_tested": True, "problem": True, "models": {"__all__": {"verified"}}}
        return other is not None and self.model_dump(exclude=shown) == other.model_dump(exclude=shown)  # type: ignore[arg-type]

    def blobs(self) -> list[File]:
        """Return the files that its compiled models name."""
        return [file for files in self.artifacts().values() for file in files[1:]]

    def write_to(self, folder: Path) -> None:
        """Write this record into `folder`, whole or not at all."""
        partial = partial_name(folder)
        try:
            with partial.open("xb") as file:
                file.write(self.model_dump_json(indent=2).encode())
                file.flush()
                os.fsync(file.fileno())
            move(partial, folder / INDEX_FILE)
        finally:
            partial.unlink(missing_ok=True)


Test = Callable[[InstalledModel, Path], InstalledModel]
"""Runs a version's self-tests in its folder, and returns the record to write."""


class ModelFolder(abc.ABC):
    def __init__(self, root: Path, name: str) -> None:
        self._path = root / name
        self._versions = root / ".versions" / name
        self._verified_stamps: object = None

    def current(self) -> InstalledModel | None:
        """Return what is installed, or None if a file is missing or wrong. Files are hashed again after a write."""
        folder = self._path.resolve()
        try:
            installed = InstalledModel.model_validate_json((folder / INDEX_FILE).read_bytes())
            files = {folder / normal_path(file.name): file.sha256 for file in installed.files}
            stamps = list(map(stamp_of, files))
            if stamps != self._verified_stamps and any(sha256_of(path) != digest for path, digest in files.items()):
                return None
        except (OSError, ValidationError):
            return None
        self._verified_stamps = stamps
        return installed

    def install(self, installed: InstalledModel, fetch: Download, test: Test) -> None:
        """Download a version, and switch to it once all its files are there and have passed. Raises `unsafe_path`."""
        require_portable([INDEX_FILE, *(file.name for file in installed.files)])
        if self._path.exists() and not self._is_ours():
            raise FileExistsError(f"{self._path} is in the way, and is not the sidecar's. Move it")
        self._install(installed, fetch, test, self._versions.resolve() / digest_of(installed.model_dump())[:32])

    def seeds(self) -> list[list[Path]]:
        """Return where a download may find its bytes: in this model's versions, and in the other models."""
        others = [each for each in self._path.parent.iterdir() if not each.name.startswith(".")]
        return [[self._path, self._versions], others]

    @abc.abstractmethod
    def clear(self) -> None:
        """Take the model away."""

    def lock(self) -> contextlib.AbstractContextManager[None]:
        """Keep other sidecars from this model for the block."""
        locks = self._path.parent / ".locks"
        locks.mkdir(exist_ok=True)
        return locked(locks / self._path.name, math.inf)

    @abc.abstractmethod
    def _is_ours(self) -> bool: ...

    @abc.abstractmethod
    def _install(self, installed: InstalledModel, fetch: Download, test: Test, folder: Path) -> None:
        """Download into `folder`, which is the version's own, test it there, and switch."""

    def _delete_versions_except(self, *kept: Path) -> None:
        for folder in self._versions.resolve().glob("*"):
            if folder not in kept:
                shutil.rmtree(folder, ignore_errors=True)
