"""The bounded cache on an application's machine, which any number of processes share.

`entries/ID/` holds one model's files, and is whole once it has its `.record`. `notes/` holds the other records, as
JSON by the digest of their key. Each kind of record is a named tuple. A field that is added to one needs a default, so
that what is stored can still be read. Reading takes no lock and needs no right to write.
"""

import contextlib
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

from epcache_base.digests import digest_of
from epcache_base.files import partial_name, sha256_of
from epcache_base.problems import Problem
from epcache_client.local.locks import locked
from epcache_client.local.machine_reports import machine_id
from epcache_client.local.stamps import stamp_of
from epcache_client.terminal import size

_RECORD, _RESERVED = ".record", ".reserved"
_MAX_RECORDS = 2000
_FOR_EVER = 10**6
_withdrawn: dict[str, str] = {}
"""Why entries were withdrawn, for a cache that cannot be written."""

Files = Mapping[str, tuple[str, int]]
"""By name, the SHA-256 and the size."""


_Record = TypeVar("_Record", bound=NamedTuple)


class _Contents(NamedTuple):
    files: Files
    stamps: dict[str, list[int]]


class _Reservation(NamedTuple):
    bytes: int


class _Withdrawal(NamedTuple):
    reason: str
    server: str | None = None
    lasting: bool = True


class _Lasting(NamedTuple):
    lasting: bool
    """A record in which this is true keeps something wrong from running, so it is never dropped to make room."""


class LocalCache:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder = folder
        self.max_bytes = max_bytes
        self._root = folder / "v1"

    def read(self, key: object, kind: type[_Record]) -> _Record | None:
        """Return the record under `key`; None if it is missing or damaged."""
        return _read(self._note(key), kind)

    def write(self, key: object, record: NamedTuple) -> bool:
        """Store a record, and return whether that worked. A record only saves work, so a failure is no error."""
        with contextlib.suppress(OSError):
            _write(self._note(key), record)
            return True
        return False

    def forget(self, key: object) -> None:
        """Delete the record under `key`, if there is one and the cache can be written."""
        with contextlib.suppress(OSError):
            self._note(key).unlink()

    def machine_id(self) -> str | None:
        """Return the id under which this cache's applications report; None if they do not."""
        return machine_id(self._root, self._root / "locks")

    def folder_of(self, entry: str) -> Path:
        """Return the folder of an entry's files."""
        return self._root / "entries" / entry

    def recent_folders(self) -> list[Path]:
        """Return the folders of all entries, whole or not, the last used first."""
        return sorted(self._root.glob("entries/*"), key=_used_at, reverse=True)

    def is_whole(self, entry: str, *, rehash: bool = False) -> bool:
        """Return whether an entry's files are intact, and count that as a use.

        A file is hashed with `rehash`, or if it was written or copied since its last check.
        """
        if self.why_withdrawn(entry):
            return False
        folder = self.folder_of(entry)
        if not (record := _read(folder / _RECORD, _Contents)):
            return False
        try:
            stamps = {name: stamp_of(folder / name) for name in record.files}
            for name, (digest, _) in record.files.items():
                if (rehash or stamps[name] != record.stamps[name]) and sha256_of(folder / name) != digest:
                    with contextlib.suppress(OSError):
                        (folder / _RECORD).unlink()
                    return False
        except (OSError, LookupError, ValueError, TypeError, AttributeError):
            return False
        with contextlib.suppress(OSError):
            if stamps != record.stamps:
                _write(folder / _RECORD, record._replace(stamps=stamps))
            os.utime(folder)
        return True

    def add(self, files: Files, save: Callable[[Path], object]) -> str:
        """Return the entry that holds `files`. If it is missing, one process calls `save` to fill and check its folder.

        Raises `too_large` if there is no room, and `disproved` for files that were withdrawn.
        """
        entry = digest_of(files)
        if reason := self.why_withdrawn(entry):
            raise Problem("disproved", reason)
        with self.lock(entry):
            if not self.is_whole(entry):
                folder = self.folder_of(entry)
                self._reserve(folder, sum(length for _, length in files.values()))
                save(folder)
                _write(folder / _RECORD, _Contents(files, {name: stamp_of(folder / name) for name in files}))
        return entry

    def add_new(self, make: Callable[[Path], object], keep: str | None) -> str:
        """Return a new entry with the files that `make` writes into its folder. A failure leaves nothing behind.

        Their size is known only afterwards, so room is made then, but never by dropping the entry `keep`. They are
        not moved, since Windows cannot move what a provider still has open. Raises `too_large`.
        """
        entry = os.urandom(32).hex()
        folder = self.folder_of(entry)
        with self.lock(entry), contextlib.ExitStack() as undo:
            undo.callback(self.discard, entry)
            self._reserve(folder, 0, keep)  # which also clears what a killed process left
            make(folder)
            paths = (path for path in folder.rglob("*") if path.is_file() and path.name != _RESERVED)
            stamps = {path.relative_to(folder).as_posix(): stamp_of(path) for path in paths}
            files = {name: (sha256_of(folder / name), (folder / name).stat().st_size) for name in stamps}
            self._reserve(folder, sum(length for _, length in files.values()), keep)
            _write(folder / _RECORD, _Contents(files, stamps))
            undo.pop_all()
        return entry

    def discard(self, entry: str) -> None:
        """Delete an entry. Files that Windows holds open stay until room is next made."""
        import shutil

        with contextlib.suppress(OSError):
            (self.folder_of(entry) / _RECORD).unlink(missing_ok=True)
        shutil.rmtree(self.folder_of(entry), ignore_errors=True)

    def digests_of(self, entry: str) -> list[str]:
        """Return the SHA-256 of each of an entry's files; none if it is gone."""
        contents = _read(self.folder_of(entry) / _RECORD, _Contents)
        return [digest for digest, _ in contents.files.values()] if contents else []

    def withdraw(self, entry: str, reason: str, server: str) -> None:
        """Delete an entry that `server` has shown to be wrong, and take the same files in again only on its word."""
        _withdrawn[entry] = reason
        self.write(["withdrawn", entry], _Withdrawal(reason, server))
        self.discard(entry)

    def reinstate(self, entry: str, server: str) -> None:
        """Undo a withdrawal, if it was this server's. Another may simply not know."""
        withdrawal = self.read(["withdrawn", entry], _Withdrawal)
        if not withdrawal or withdrawal.server in (None, server):
            _withdrawn.pop(entry, None)
            self.forget(["withdrawn", entry])

    def why_withdrawn(self, entry: str) -> str | None:
        """Return why an entry was withdrawn; None if it was not."""
        withdrawal = self.read(["withdrawn", entry], _Withdrawal)
        return withdrawal.reason if withdrawal else _withdrawn.get(entry)

    def lock(self, name: str, seconds: float = _FOR_EVER) -> contextlib.AbstractContextManager[None]:
        """Return a lock between processes, for `KIND:NAME` or an entry. It raises TimeoutError after `seconds`."""
        (self._root / "locks").mkdir(parents=True, exist_ok=True)
        kind, _, rest = name.rpartition(":")
        return locked(self._root / "locks" / f"{kind}{digest_of(rest)[:3]}", seconds)

    def _note(self, key: object) -> Path:
        return self._root / "notes" / digest_of(key)

    def _reserve(self, own: Path, needed: int, keep: str | None = None) -> None:
        """Drop the entries that were used least recently, until `needed` bytes fit beside the entry `keep`."""
        import shutil

        kept = _reserved(self.folder_of(keep)) if keep else 0
        if needed + kept > self.max_bytes:
            detail = f"The model takes {size(needed + kept)}, and the local cache holds {size(self.max_bytes)}"
            raise Problem("too_large", f"{detail} (max_cache_bytes).")
        with self.lock("room:"):
            own.mkdir(parents=True, exist_ok=True)
            others = sorted((each for each in own.parent.iterdir() if each != own), key=_used_at)
            sizes = {each: _reserved(each) for each in others}
            excess = sum(sizes.values()) + needed - self.max_bytes
            for folder in others:
                # One that is being written is locked; on Windows, one that is in use cannot be deleted.
                with contextlib.suppress(OSError):
                    if folder.name != keep and (excess > 0 or not sizes[folder]):
                        with self.lock(folder.name, 0):
                            (folder / _RECORD).unlink(missing_ok=True)
                            shutil.rmtree(folder)
                        excess -= sizes[folder]
            if excess > 0:
                raise Problem("too_large", "The local cache is full of models that are in use (max_cache_bytes).")
            _write(own / _RESERVED, _Reservation(needed))
            for file in sorted(self._root.glob("notes/*"), key=_used_at)[:-_MAX_RECORDS]:
                if _read(file, _Lasting) != _Lasting(True):
                    file.unlink(missing_ok=True)


def _used_at(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except FileNotFoundError:
        return 0


def _reserved(folder: Path) -> int:
    reservation = _read(folder / _RESERVED, _Reservation)
    return reservation.bytes if reservation else 0


def _read(path: Path, kind: type[_Record]) -> _Record | None:
    make: Callable[..., _Record] = kind
    try:
        stored = dict(json.loads(path.read_bytes()))
        return make(**{name: stored[name] for name in kind._fields if name in stored})
    except (OSError, ValueError, TypeError):
        return None


def _write(path: Path, record: NamedTuple) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_name(path.parent)
    try:
        partial.write_text(json.dumps(record._asdict()))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
