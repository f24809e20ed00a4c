"""Put files in place, also on Windows, where one that is open can be neither replaced nor moved."""

import contextlib
import functools
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from epcache_base.files import partial_name
from epcache_client.local.leftovers import claimed

# A virus scanner or an indexer holds a new file for a moment.
_BUSY_SECONDS = 1
_POLL_SECONDS = 0.05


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
