"""The two forms of a model's folder.

It is a link, which only ever points to a complete version. On Windows it is a plain folder, since a link needs a
privilege there, and a folder with an open file cannot be moved.
"""

import contextlib
import os
import shutil
import threading
from pathlib import Path

from epcache_base.files import partial_name
from epcache_base.paths import normal_path
from epcache_client.local.downloads import Download, is_saved, save_files
from epcache_client.local.scratch_files import scratch_folder, swap_in
from epcache_client.protocol.layout import INDEX_FILE
from epcache_client.sidecar.model_folder import InstalledModel, ModelFolder, Test
from epcache_client.terminal import silent

_MARKER = ".sidecar"


class LinkedFolder(ModelFolder):
    """The version before stays until the next switch, since it may be in use."""

    def clear(self) -> None:
        """Delete the link and every version."""
        if self._is_ours():
            self._path.unlink()
        self._delete_versions_except()

    def _is_ours(self) -> bool:
        return self._path.is_symlink()

    def _install(self, installed: InstalledModel, fetch: Download, test: Test, folder: Path) -> None:
        previous, old = self._path.resolve(), self.current()
        if folder != previous:
            self._delete_versions_except(folder, previous)
        folder.mkdir(parents=True, exist_ok=True)
        for name in _taken_over(old, installed) if old else []:
            with contextlib.suppress(OSError):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).hardlink_to(previous / name)
        save_files(installed.files, folder, fetch, silent)
        test(installed, folder).write_to(folder)
        link = partial_name(self._path.parent)
        try:
            # Relative, since containers mount the folder in different places.
            link.symlink_to(os.path.relpath(folder, self._path.parent.resolve()))
            link.replace(self._path)
        finally:
            link.unlink(missing_ok=True)


def _taken_over(old: InstalledModel, new: InstalledModel) -> set[str]:
    """Return the paths of the old files that the new version gets links to."""
    wanted = {(file.name, file.sha256) for file in new.files}
    unchanged = [file for file in old.files if (file.name, file.sha256) in wanted]
    # Whoever read an old model through the link then looks for its old blob through it.
    return {normal_path(file.name) for file in (*unchanged, *old.blobs())}


class PlainFolder(ModelFolder):
    """The folder stays, and its changed files are swapped. While it has an index, it is one whole version.

    A blob is named by its content, so a running session is not in the way of the next version.
    """

    def __init__(self, root: Path, name: str) -> None:
        super().__init__(root, name)
        self._switching = threading.Lock()

    def current(self) -> InstalledModel | None:
        """Return what is installed. A probe neither sees a switch nor holds a file against it."""
        with self._switching:
            return super().current()

    def clear(self) -> None:
        """Delete every file that is not in use. Without any one of them, the model is not in place."""
        if self._is_ours():
            with self._switching:
                self._delete_files_except(set())
        self._delete_versions_except()

    def _is_ours(self) -> bool:
        return (self._path / _MARKER).exists() or (self._path.is_dir() and not any(self._path.iterdir()))

    def _install(self, installed: InstalledModel, fetch: Download, test: Test, folder: Path) -> None:
        old = self.current()
        self._delete_versions_except(folder)
        folder.mkdir(parents=True, exist_ok=True)
        changed = [file for file in installed.files if not is_saved(file, self._path)]
        # They stay here if the switch fails, so the next try downloads nothing.
        save_files(changed, folder, fetch, silent)
        for name in (normal_path(file.name) for file in installed.files if file not in changed):
            _lend(self._path / name, folder / name)  # so that the test has the whole version
        test(installed, folder).write_to(folder)
        self._path.mkdir(exist_ok=True)
        (self._path / _MARKER).touch()
        names = [*(normal_path(file.name) for file in reversed(changed)), INDEX_FILE]
        # Whoever has just read an old model then looks for its old blob.
        kept = [INDEX_FILE, *(normal_path(file.name) for file in (*installed.files, *(old.blobs() if old else [])))]
        with scratch_folder(self._versions) as scratch, self._switching:
            swap_in({self._path / name: folder / name for name in names}, scratch)
            self._delete_files_except({self._path / name for name in kept})
        self._delete_versions_except()

    def _delete_files_except(self, kept: set[Path]) -> None:
        """Delete the other files and the empty folders. One that is in use goes at a later switch."""
        for path in sorted(set(self._path.rglob("*")) - kept - {self._path / _MARKER}, reverse=True):
            with contextlib.suppress(OSError):
                path.rmdir() if path.is_dir() else path.unlink()


def _lend(file: Path, to: Path) -> None:
    to.parent.mkdir(parents=True, exist_ok=True)
    to.unlink(missing_ok=True)
    try:
        to.hardlink_to(file)
    except OSError:  # FAT has no links
        shutil.copyfile(file, to)
