"""A model's folder as a link, which only ever points to a complete, verified version."""

import contextlib
import os
from pathlib import Path

from epcache_base.files import partial_name
from epcache_base.paths import normal_path
from epcache_client.local.downloads import Download, save_files
from epcache_client.sidecar.model_folder import InstalledModel, ModelFolder, Test
from epcache_client.terminal import silent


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
