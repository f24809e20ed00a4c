"""Tell what a killed command left in a folder from what a running one is writing, and remove it.

A command writes in a scratch folder whose lock it holds. The lock ends with the process, however that ends.
"""

import contextlib
import hashlib
import os
import re
import shutil
import stat
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from epcache_client.local.locks import locked

# Only names that epcache makes: a random one, or that of a download which can be resumed.
_OUR_NAME = re.compile(r"\.([0-9a-f]{16}|[0-9a-f]{64})\.partial")
_RESUMABLE = re.compile(r"\.[0-9a-f]{64}\.partial")
_LOCK, _CLAIMED = ".lock", ".claimed"
_KEPT_SECONDS = 24 * 3600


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
