"""Replace several files of a plain folder in one step.

Each file first becomes a symbolic link through `current`, which leads to the old versions. One rename turns `current`
to the new versions, and then the links become files again. So at every moment, and after any kill, all paths give the
old version or all give the new. The folder itself stays, since it may be a mount, or hold other files.
"""

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from epcache_client.protocol.layout import RECORDS_FOLDER

# One name is enough, since the caller holds the folder's lock.
_SPARE = f"{RECORDS_FOLDER}.partial"


class LinkSwitch:
    """Its caller holds the lock of `root`."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._place = root / RECORDS_FOLDER / "switch"
        self._current = self._place / "current"

    def switch(self, files: Mapping[str, Path | None]) -> bool:
        """Give each path the content of its file, or remove it. Returns False, with nothing done, if links fail."""
        try:
            self._place.mkdir(parents=True)
            try:
                self._current.symlink_to("old")
            except OSError:
                return False
            for name, new in files.items():
                old = self._root / name
                for version, file in (("old", old if old.is_file() else None), ("new", new)):
                    if file:
                        (self._place / version / name).parent.mkdir(parents=True, exist_ok=True)
                        link_or_copy(file, self._place / version / name)
            for name in files:
                (self._root / name).parent.mkdir(parents=True, exist_ok=True)
                _replace(self._root / name, functools.partial(os.symlink, self._link_for(name)))
            _replace(self._current, functools.partial(os.symlink, "new"))
            return True
        finally:
            try:
                self.finish()
            except (KeyboardInterrupt, SystemExit):
                self.finish()
                raise

    def finish(self) -> None:
        """Turn the links of a switch into the files that they lead to, however far it got."""
        if self._place.is_symlink() or not self._place.exists():
            return
        versions = (self._place / "old", self._place / "new")
        for name in {file.relative_to(each).as_posix() for each in versions for file in each.rglob("*")}:
            path, file = self._root / name, self._current / name
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                path.with_name(_SPARE).unlink()
            if path.is_symlink() and path.readlink() == self._link_for(name):
                if file.is_file():
                    _replace(path, functools.partial(link_or_copy, file))
                else:
                    path.unlink()
        shutil.rmtree(self._place)

    def _link_for(self, name: str) -> Path:
        """Return a relative link, since containers mount the folder in different places."""
        target = self._place.resolve() / self._current.name / name
        return Path(os.path.relpath(target, (self._root / name).parent.resolve()))


def link_or_copy(source: Path, target: Path) -> None:
    """Give a file a second name, or copy it where that cannot be done."""
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        shutil.copyfile(source, target)
        with target.open("r+b") as copy:
            os.fsync(copy.fileno())


def _replace(path: Path, make: Callable[[Path], None]) -> None:
    make(spare := path.with_name(_SPARE))
    spare.replace(path)
