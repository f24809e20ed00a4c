"""What saving needs of a folder or a bucket. Paths are relative to it, with slashes."""

import contextlib
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from epcache_client.local.downloads import Download
from epcache_client.local.saving.file_sets import Content
from epcache_client.protocol.builds import File
from epcache_client.terminal import Show


class NewFile(NamedTuple):
    path: str
    file: File
    content: Content | None
    """None for a download."""


class Change(NamedTuple):
    """The step from one version of a result to the next."""

    record: str
    """The path of the result's record, which tells it from every other result."""
    blobs: list[NewFile]
    """Nothing refers to them yet, so they can appear at any time before the switch."""
    files: list[NewFile]
    removed: list[str]
    """These go as `files` come."""


class Transfer(Protocol):
    """One save's way into a destination."""

    def stage(self, change: Change) -> None:
        """Download and verify what is not staged yet, where no reader sees it. Raises `digest_mismatch`."""

    def switch(self, changes: Sequence[Change]) -> None:
        """Put staged changes into effect, so that old and new files of a result are never there together."""


class Destination(Protocol):
    def name_of(self, path: str) -> str:
        """Return `path` as it is shown to the user."""

    def local_path(self, path: str) -> Path | None:
        """Return where `path` is on this machine, with links resolved; None in a bucket."""

    def staged_files(self) -> list[Path]:
        """Return the files on this machine that the current save has downloaded, from which the next may copy."""

    def names_in(self, folder: str) -> list[str]:
        """Return the names of the files that lie directly in a folder."""

    def exists(self, path: str) -> bool:
        """Return whether anything has this path."""

    def is_same_file(self, one: str, other: str) -> bool:
        """Return whether two spellings name one file, as they can where case is ignored."""

    def digest(self, path: str) -> str | None:
        """Return a file's SHA-256, or None if there is no such file."""

    def modified(self, path: str) -> float | None:
        """Return when a file was last written, or None if there is no such file."""

    def read(self, path: str) -> Generator[bytes, None, None]:
        """Yield a file's bytes, or nothing if there is no such file."""

    def require_writable(self, path: str) -> None:
        """Raise if a folder is in the way of `path`, or if it is known that it cannot be replaced."""

    def write(self, path: str, content: bytes) -> None:
        """Write a small file, whole or not at all."""

    def remove(self, path: str) -> None:
        """Remove a file if it is there. One that cannot be removed stays, which is no error."""

    def retire(self, blobs: Sequence[str]) -> None:
        """Remove the blobs of models that were replaced just now, unless readers may need them for long."""

    def locked(self) -> contextlib.AbstractContextManager[None]:
        """Keep other saves out for the block, as far as the destination can."""

    def transfer(self, fetch: Download, show: Show) -> contextlib.AbstractContextManager[Transfer]:
        """Begin a save. What an interrupted one left is cleared up."""
