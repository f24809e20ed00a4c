"""Write in scratch folders, put the files in place, and remove what a killed command has left.

A command holds the lock of its scratch folder, which ends with the process, however that ends. On Windows, a file that
is open can be neither replaced nor moved.
"""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import stat
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from epcache_base.files import partial_name
from epcache_client.local.locks import locked

# A virus scanner or an indexer holds a new file for a moment.
_BUSY_SECONDS = 1
_POLL_SECONDS = 0.05
# Only names that epcache makes: a random one, or that of a download which can be resumed.
_OUR_NAME = re.compile(r"\.([0-9a-f]{16}|[0-9a-f]{64})\.partial")
_RESUMABLE = re.compile(r"\.[0-9a-f]{64}\.partial")
_LOCK, _CLAIMED = ".lock", ".claimed"
_KEPT_SECONDS = 24 * 3600


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield a new folder, and delete it afterwards. If this process is killed, `remove_leftovers` does that.

    Files from a folder of `tempfile` would stay private on Windows.
    """
    folder = partial_name(parent)
    folder.mkdir()
    try:
        with claimed(folder):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def move(source: Path, target: Path) -> None:
    """Rename `source` over `target`. On Windows, raises PermissionError if either stays open."""
    _when_free(target, lambda: source.replace(target))


def require_closed(path: Path) -> None:
    """On Windows, raise PermissionError if a file stays open. A rename to itself shows that, and changes nothing."""
    _when_free(path, functools.partial(path.rename, path))


def swap_in(new_files: Mapping[Path, Path | None], scratch: Path) -> None:
    """Move each file to the path that is its key, in order, and clear a path that has None. It does all or nothing.

    What is in the way goes to `scratch` first, in reverse order, so old and new files are never there together.
    """
    found = (path if path.exists() else next(filter(Path.is_file, path.parents), None) for path in new_files)
    in_the_way = list(dict.fromkeys(filter(None, found)))
    for path in in_the_way:
        require_closed(path)
    with contextlib.ExitStack() as undo:
        for path in reversed(in_the_way):
            _when_free(path, functools.partial(path.rename, aside := partial_name(scratch)))
            undo.callback(move, aside, path)
        for path, new in new_files.items():
            if new is None:
                continue
            for folder in reversed([each for each in path.parents if not each.exists()]):
                folder.mkdir()
                undo.callback(folder.rmdir)
            move(new, path)
            undo.callback(move, path, new)
        undo.pop_all()


def _when_free(path: Path, rename: Callable[[], object]) -> None:
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            rename()
            return
        except PermissionError:
            if sys.platform != "win32":
                raise
            if time.monotonic() >= deadline:
                cause = f"{path} is open in another program, or read-only"
                raise PermissionError(f"{cause}. Close it or allow writing, and try again") from None
        time.sleep(_POLL_SECONDS)


def resumable_name(sha256: str) -> str:
    """Return the name under which the download of a file with this digest waits to be resumed."""
    return f".{hashlib.sha256(sha256.encode()).hexdigest()}.partial"


@contextlib.contextmanager
def claimed(scratch: Path) -> Iterator[None]:
    """Mark a new scratch folder as in use. On a file system that has no locks, it stays unmarked."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            held.enter_context(locked(scratch / _LOCK, 0))
            (scratch / _CLAIMED).touch()  # nobody else tries the lock before this is there
        yield


def keep_downloads(scratch: Path) -> None:
    """Move the downloads in a scratch folder out beside it, where a later save resumes them."""
    with contextlib.suppress(OSError):
        for path in scratch.iterdir():
            found = path.lstat()
            # A file with a second name has been put in place, and must never be written again.
            is_unfinished = stat.S_ISREG(found.st_mode) and found.st_size and found.st_nlink == 1
            if _RESUMABLE.fullmatch(path.name) and is_unfinished:
                path.replace(scratch.parent / path.name)


def remove_leftovers(folder: Path, saved: Collection[str] = ()) -> None:
    """Remove the scratch folders in `folder` whose commands have ended, but keep their downloads. It never fails.

    What has no lock, such as a download that can be resumed or an earlier release's file, goes once it is a day old,
    and only while no command is at work there. So, at any age, does a download whose digest is among those `saved`.
    """
    try:
        found = [folder / name for name in filter(_OUR_NAME.fullmatch, os.listdir(folder))]  # noqa: PTH208
    except OSError:
        return
    needless = set(map(resumable_name, saved))
    stale, is_busy = [], False
    for path in found:
        try:
            if _is_claimed(path):
                with locked(path / _LOCK, 0):
                    pass  # Windows cannot delete it while it is held, and an owner never comes back
                keep_downloads(path)
                _remove(path)
            elif path.name in needless or time.time() - _last_write(path) > _KEPT_SECONDS:
                stale.append(path)
        except TimeoutError:
            is_busy = True
        except OSError:
            continue
    if not is_busy:
        for path in stale:
            _remove(path)


def _is_claimed(path: Path) -> bool:
    if not (stat.S_ISDIR(path.lstat().st_mode) and (path / _CLAIMED).exists()):
        return False
    with contextlib.suppress(FileNotFoundError):
        return stat.S_ISREG((path / _LOCK).lstat().st_mode)
    return False


def _last_write(path: Path) -> float:
    inside = path.rglob("*") if stat.S_ISDIR(path.lstat().st_mode) else ()
    return max(each.lstat().st_mtime for each in (path, *inside))


def _remove(path: Path) -> None:
    """Remove a file or a folder. A link is never followed."""
    with contextlib.suppress(OSError):
        if stat.S_ISDIR(path.lstat().st_mode):
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()
