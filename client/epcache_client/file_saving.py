"""Write a result's files into a user's folder, and remove what killed commands left there."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from epcache_client.leftovers import remove_leftovers, resumable_name
from epcache_client.paths import relative_path, require_portable
from epcache_client.replacing import scratch_folder
from epcache_client.terminal import Show
from epcache_client.transfers import Download, save_files
from epcache_client.wire import File


def save_and_tidy(files: Sequence[File], folder: Path, fetch: Download, show: Show) -> None:
    """Do as `save_files` does. Leftovers go first, to make room, except the downloads that this one resumes."""
    require_portable(file.name for file in files)
    parents = {file.name: (folder / relative_path(file.name)).parent for file in files}
    for file in files:
        with contextlib.suppress(OSError):  # so that no command takes it for abandoned
            os.utime(parents[file.name] / resumable_name(file.sha256))
    for parent in set(parents.values()):
        remove_leftovers(parent)

    with contextlib.ExitStack() as current:

        def fetch_claimed(file: File, offset: int) -> Iterator[bytes]:
            # A download has no lock, as several commands may write it. This folder's lock shows that one is running.
            current.close()
            current.enter_context(scratch_folder(parents[file.name]))
            return fetch(file, offset)

        save_files(files, folder, fetch_claimed, show)
    digests = {file.sha256 for file in files}
    for parent in set(parents.values()):
        remove_leftovers(parent, digests)
