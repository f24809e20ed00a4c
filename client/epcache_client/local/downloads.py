"""Write downloads into a folder, so that a dropped connection costs little and a wrong file never appears."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from epcache_base.files import sha256_of
from epcache_base.paths import relative_path, require_portable
from epcache_base.problems import Problem
from epcache_base.writeback import start_writeback
from epcache_client.local.scratch_files import move, resumable_name, scratch_folder
from epcache_client.protocol.builds import File
from epcache_client.terminal import Show, counted

_STEP_BYTES = 4 << 20

Download = Callable[[File, int], Iterator[bytes]]
"""A file's bytes from an offset on."""


def save_files(files: Sequence[File], folder: Path, fetch: Download, show: Show) -> None:
    """Write the files that one of epcache's own folders lacks. Raises `digest_mismatch` and `unsafe_path`.

    The model comes first in `files`, and is written last, so a failure leaves an earlier result usable.
    """
    require_portable(file.name for file in files)
    for file in reversed(files):
        if not is_saved(file, folder):
            path = folder / relative_path(file.name)
            path.parent.mkdir(parents=True, exist_ok=True)
            _save(file, path, fetch, show)


def is_saved(file: File, folder: Path) -> bool:
    """Return whether `folder` has this file, with the right content."""
    path = folder / relative_path(file.name)
    return path.is_file() and path.stat().st_size == file.size and sha256_of(path) == file.sha256


def download_into(partial: Path, file: File, fetch: Download, show: Show) -> None:
    """Download the rest of a file of which `partial` may have the start. Raises `digest_mismatch`, and deletes it."""
    # Not for appending: two processes that save one file then write the same bytes to the same places.
    with open(partial, "r+b", opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o666)) as output:
        digest, writer = hashlib.file_digest(output, "sha256"), _EagerWriter(output)
        for chunk in counted(fetch(file, output.tell()), show, f"saving {file.name}", file.size, output.tell()):
            digest.update(chunk)
            writer.write(chunk)
        output.flush()
        os.fsync(output.fileno())
    if digest.hexdigest() != file.sha256:
        partial.unlink(missing_ok=True)
        raise Problem("digest_mismatch", f"{file.name} arrived with the wrong digest, though the stored file is right.")


def _save(file: File, path: Path, fetch: Download, show: Show) -> None:
    """Download one file. What has arrived stays under a name of its own, where a later process finds it."""
    partial = path.with_name(resumable_name(file.sha256))
    download_into(partial, file, fetch, show)
    try:
        _put_in_place(partial, path)
    except (FileNotFoundError, PermissionError):
        if not (path.is_file() and sha256_of(path) == file.sha256):  # or another process was first
            raise


def _put_in_place(partial: Path, path: Path) -> None:
    try:
        move(partial, path)
    except PermissionError:
        # On Windows, another process that still writes the same file holds it.
        with scratch_folder(path.parent) as scratch:
            move(shutil.copyfile(partial, scratch / "copy"), path)
        with contextlib.suppress(OSError):
            partial.unlink()


class _EagerWriter:
    """Has the disk write a download while it arrives, so that the fsync at its end has little left to wait for."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._position = self._handed_over = file.tell()

    def write(self, data: bytes) -> None:
        """Write `data`, and every few MiB start the disk on what has gathered."""
        self._position += self._file.write(data)
        if self._position - self._handed_over >= _STEP_BYTES:
            span = (self._handed_over, self._position - self._handed_over)
            start_writeback(self._file.fileno(), *span)
            self._handed_over = self._position
