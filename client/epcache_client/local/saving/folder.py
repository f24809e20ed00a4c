"""A folder on this machine as the place where results are saved."""

# ruff: noqa: D102 (`Destination` has its methods' docstrings)

import contextlib
import errno
import math
import os
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path

from epcache_base.files import chunks_of, partial_name, sha256_of
from epcache_base.problems import Problem
from epcache_client.local.downloads import Download, download_into
from epcache_client.local.locks import locked
from epcache_client.local.saving.destination import Change, Destination, NewFile, Transfer
from epcache_client.local.saving.link_switch import LinkSwitch, link_or_copy
from epcache_client.local.scratch_files import (
    keep_downloads,
    move,
    remove_leftovers,
    require_closed,
    resumable_name,
    scratch_folder,
    swap_in,
)
from epcache_client.local.stamps import stamp_of
from epcache_client.protocol.layout import RECORDS_FOLDER
from epcache_client.terminal import Show

GRACE_SECONDS = 1.0
"""The time that a program which has just read a replaced model gets to open its blob."""


class Folder(Destination):
    def __init__(self, root: Path, *, links_equal_files: bool = False) -> None:
        """Files that are linked change together, so that is only for a folder that nobody edits."""
        self._root = root
        self._links_equal_files = links_equal_files
        self._digests: dict[str, tuple[list[int], str]] = {}
        self._staged: dict[str, Path] = {}

    def name_of(self, path: str) -> str:
        return str(self._root / path)

    def local_path(self, path: str) -> Path:
        return Path(os.path.realpath(self._root / path))

    def staged_files(self) -> list[Path]:
        return list(self._staged.values())

    def names_in(self, folder: str) -> list[str]:
        place = self._root / folder
        return sorted(each.name for each in place.iterdir() if each.is_file()) if place.is_dir() else []

    def exists(self, path: str) -> bool:
        return os.path.lexists(self._root / path)

    def is_same_file(self, one: str, other: str) -> bool:
        with contextlib.suppress(OSError):
            return (self._root / one).samefile(self._root / other)
        return False

    def digest(self, path: str) -> str | None:
        file = self._root / path
        if not file.is_file():
            return None
        stamp = stamp_of(file)
        if path not in self._digests or self._digests[path][0] != stamp:
            self._digests[path] = stamp, sha256_of(file)
        return self._digests[path][1]

    def modified(self, path: str) -> float | None:
        return file.stat().st_mtime if (file := self._root / path).is_file() else None

    def read(self, path: str) -> Generator[bytes, None, None]:
        if (file := self._root / path).is_file():
            yield from chunks_of(file, 0, file.stat().st_size)

    def require_writable(self, path: str) -> None:
        file = self._root / path
        existing = next(folder for folder in file.absolute().parents if os.path.lexists(folder))
        if file.is_dir() or not existing.is_dir():
            obstacle = file if file.is_dir() else existing
            raise Problem("invalid_request", f"{file} cannot be written: {obstacle} is in the way.")
        if sys.platform == "win32" and file.exists():
            require_closed(file)

    def write(self, path: str, content: bytes) -> None:
        with scratch_folder(self._root) as scratch:
            _put(_written(scratch / "file", content), self._root / path)

    def remove(self, path: str) -> None:
        with contextlib.suppress(OSError):  # such as a blob that a session has open on Windows
            (self._root / path).unlink(missing_ok=True)
        _remove_empty_parents(self._root, path)

    def retire(self, blobs: Sequence[str]) -> None:
        time.sleep(GRACE_SECONDS)
        for path in blobs:
            self.remove(path)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with _lock_on(self._root):
            LinkSwitch(self._root).finish()
            yield

    @contextlib.contextmanager
    def transfer(self, fetch: Download, show: Show) -> Iterator[Transfer]:
        self.require_writable(f"{RECORDS_FOLDER}/record")
        made = [each for each in (self._root, *self._root.parents) if not each.exists()]
        self._root.mkdir(parents=True, exist_ok=True)
        try:
            # First, to make room. An earlier release staged a new folder's files in the nearest one that existed.
            for folder in (self._root, (made[-1] if made else self._root.absolute()).parent):
                remove_leftovers(folder)
            with scratch_folder(self._root) as scratch:
                try:
                    self._staged = {}
                    find_equal = self._known_file if self._links_equal_files else None
                    yield _Transfer(self._root, scratch, self._staged, find_equal, fetch, show)
                except BaseException as error:
                    if _is_worth_resuming(error):
                        keep_downloads(scratch)
                    raise
            remove_leftovers(self._root, [digest for _, digest in self._digests.values()])
        except BaseException:
            with contextlib.suppress(OSError):
                for folder in made:
                    folder.rmdir()
            raise

    def _known_file(self, digest: str) -> Path | None:
        """Return a file of the folder to which a new one with this content may be linked."""
        equal = (path for path, (_, known) in list(self._digests.items()) if known == digest)
        return next((self._root / path for path in equal if self.digest(path) == digest), None)


class _Transfer:
    """Stages files in a scratch folder. A download there has the name under which it can be resumed."""

    def __init__(
        self,
        root: Path,
        scratch: Path,
        staged: dict[str, Path],
        find_equal: Callable[[str], Path | None] | None,
        fetch: Download,
        show: Show,
    ) -> None:
        """With `find_equal`, a file whose content is staged or is found already becomes a hard link."""
        self._root, self._scratch, self._staged, self._fetch, self._show = root, scratch, staged, fetch, show
        self._find_equal = find_equal

    def stage(self, change: Change) -> None:
        for folder in {(self._root / new.path).parent for new in (*change.blobs, *change.files)} - {self._root}:
            remove_leftovers(folder)
        for new in (*change.blobs, *change.files):
            if new.path not in self._staged:
                self._staged[new.path] = self._staged_file(new)

    def switch(self, changes: Sequence[Change]) -> None:
        for path in dict.fromkeys(new.path for change in changes for new in change.blobs):  # models may share one
            _put(self._staged[path], self._root / path)
        removed = [path for change in changes for path in change.removed]
        files = {new.path: self._staged[new.path] for change in changes for new in change.files}
        steps: dict[str, Path | None] = {**dict.fromkeys(removed), **files}
        if len(files) == 1 and not removed:
            ((path, file),) = files.items()
            _put(file, self._root / path)
        elif steps and (sys.platform == "win32" or not LinkSwitch(self._root).switch(steps)):
            swap_in({self._root / path: file for path, file in steps.items()}, self._scratch)
        for path in removed:
            _remove_empty_parents(self._root, path)

    def _staged_file(self, new: NewFile) -> Path:
        if isinstance(new.content, Path):
            return new.content
        if new.content is not None:
            return _written(partial_name(self._scratch), new.content)
        staged = self._scratch / resumable_name(new.file.sha256)
        is_staged = staged in self._staged.values()  # another path has the same content
        if self._find_equal and (equal := staged if is_staged else self._find_equal(new.file.sha256)):
            link_or_copy(equal, link := partial_name(self._scratch))
            return link
        if is_staged:
            staged = partial_name(self._scratch)
        else:
            with contextlib.suppress(OSError):  # moved here, so that no other save writes into it
                (self._root / staged.name).rename(staged)
        download_into(staged, new.file, self._fetch, self._show)
        return staged


def _is_worth_resuming(error: BaseException) -> bool:
    if isinstance(error, Problem):
        return error.is_transient and error.code not in ("digest_mismatch", "disk_full")
    return not isinstance(error, Exception)  # a signal


def _written(file: Path, content: bytes) -> Path:
    with file.open("xb") as output:
        output.write(content)
        output.flush()
        os.fsync(output.fileno())
    return file


def _put(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        move(file, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with scratch_folder(target.parent) as scratch:  # a subfolder is on another disk
            link_or_copy(file, scratch / "file")
            move(scratch / "file", target)


def _remove_empty_parents(root: Path, path: str) -> None:
    with contextlib.suppress(OSError):
        for folder in Path(path).parents[:-1]:
            (root / folder).rmdir()


@contextlib.contextmanager
def _lock_on(folder: Path) -> Iterator[None]:
    """Wait for a folder's lock, which leaves no file behind. A file system that has no locks goes without."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                held.callback(_remove_unless_open, file := folder / f"{RECORDS_FOLDER}.partial")
                held.enter_context(locked(file, math.inf))
            else:
                import fcntl

                held.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child may have the descriptor too
        yield


def _remove_unless_open(file: Path) -> None:
    with contextlib.suppress(OSError):
        file.unlink()
