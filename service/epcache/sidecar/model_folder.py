"""One model or bundle in the shared folder: a link that only ever points to a complete, verified version."""

import contextlib
import os
import shutil
from pathlib import Path

from pydantic import Field, ValidationError

from ep_context.files import temporary_name, write_chunks
from epcache.domain.keys import digest_of
from epcache_client.bundle_wire import IndexedModel
from epcache_client.files import sha256_of, stamp_of
from epcache_client.paths import INDEX_FILE, normal_path, require_portable
from epcache_client.terminal import silent
from epcache_client.transfers import Download, save_files
from epcache_client.wire import File, OpenModel

MODEL_FILE = "model.onnx"


class InstalledModel(OpenModel):
    """The contents of `epcache.json`."""

    request: str
    """A digest of what was asked for, the machine included."""
    source: str | None = None
    """A digest of a local model's files."""
    version: str | None
    disproved: bool = False
    """This source stands in for an artifact that was wrong. The provider would repeat the fault, so use the CPU's."""
    key: str | None = None
    """This and the rest are null for a source model."""
    target: str | None = None
    provider: str | None = None
    device: str | None = None
    provider_options: dict[str, str] = {}
    models: dict[str, IndexedModel | None] | None = Field(default=None, exclude_if=lambda models: models is None)
    """Only for a bundle, whose own index this record then is too."""
    files: list[File]

    def artifacts(self) -> dict[str, list[File]]:
        """Return the files of each artifact by its key, the model first. A source has none."""
        if self.models is None:
            return {self.key: self.files} if self.key else {}
        by_path = {file.name: file for file in self.files}
        return {each.key: [by_path[path] for path in each.files] for each in self.models.values() if each}


class ModelFolder:
    def __init__(self, root: Path, name: str) -> None:
        self._link = root / name
        self._versions = root / ".versions" / name
        self._verified_stamps: object = None

    def current(self) -> InstalledModel | None:
        """Return what is installed, or None if a file is missing or wrong. Files are hashed again after a write."""
        folder = self._link.resolve()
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

    def install(self, installed: InstalledModel, fetch: Download) -> None:
        """Download a version, and move the link to it. The previous one stays, since it may be in use."""
        require_portable([INDEX_FILE, *(file.name for file in installed.files)])
        if self._link.exists() and not self._link.is_symlink():
            raise FileExistsError(f"{self._link} is in the way, and is not the sidecar's. Move it")
        previous, old = self._link.resolve(), self.current()
        folder = self._versions.resolve() / digest_of(installed.model_dump())[:32]
        if folder != previous:
            self._delete_versions_except(folder, previous)
        folder.mkdir(parents=True, exist_ok=True)
        for name in _taken_over(old, installed) if old else []:
            with contextlib.suppress(OSError):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).hardlink_to(previous / name)
        save_files(installed.files, folder, fetch, silent)
        with temporary_name(folder) as record:
            write_chunks(record, [installed.model_dump_json(indent=2).encode()])
            record.replace(folder / INDEX_FILE)
        with temporary_name(self._link.parent) as link:
            # Relative, since containers mount the folder in different places.
            link.symlink_to(os.path.relpath(folder, self._link.parent.resolve()))
            link.replace(self._link)

    def clear(self) -> None:
        """Delete the link and every version."""
        if self._link.is_symlink():
            self._link.unlink()
        self._delete_versions_except()

    def _delete_versions_except(self, *kept: Path) -> None:
        for folder in self._versions.resolve().glob("*"):
            if folder not in kept:
                shutil.rmtree(folder, ignore_errors=True)


def _taken_over(old: InstalledModel, new: InstalledModel) -> set[str]:
    """Return the paths of the old files that the new version gets links to."""
    wanted = {(file.name, file.sha256) for file in new.files}
    unchanged = [file for file in old.files if (file.name, file.sha256) in wanted]
    # Whoever read an old model through the link then looks for its old blob through it.
    blobs = [file for files in old.artifacts().values() for file in files[1:]]
    return {normal_path(file.name) for file in (*unchanged, *blobs)}
