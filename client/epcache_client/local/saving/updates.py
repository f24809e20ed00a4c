"""Save results, so that only what epcache wrote is replaced or removed, and the next save mends an interrupted one.

Before any file is put in place, the result's record claims the files of both versions. So whichever of them are there
after a kill, the next save may replace them, with a later version or with an earlier one.
"""

import contextlib
import posixpath
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

from epcache_base.paths import relative_path, require_portable
from epcache_base.problems import Problem, listing
from epcache_client.local.downloads import Download
from epcache_client.local.saving.destination import Change, Destination, NewFile
from epcache_client.local.saving.file_sets import FileSet
from epcache_client.local.saving.records import Record, named_by, record_path, records_in, with_unrecorded, write_record
from epcache_client.protocol.layout import RECORDS_FOLDER, is_blob, is_model
from epcache_client.terminal import Show


def save_results(
    results: Sequence[FileSet], destination: Destination, fetch: Download, show: Show, sources: Collection[Path] = ()
) -> None:
    """Make the destination hold these results in place of their earlier versions.

    `sources` are the resolved paths of the files that they were made from, which are never touched. Raises
    `invalid_request` if a file is in the way that epcache did not write, `unsafe_path` and `digest_mismatch`.
    """
    _require_safe_names(results)
    with destination.transfer(fetch, show) as transfer:
        with destination.locked():
            updates = _plan(results, destination, sources)
        for update in updates:
            transfer.stage(update.change([]))
        with destination.locked():
            # The downloads took a while, in which a user or another save may have changed the files.
            updates = _plan(results, destination, sources)
            unneeded = _unneeded(updates, destination)
            changes = [update.change(unneeded) for update in updates]
            for change in changes:
                transfer.stage(change)
            try:
                for update in updates:
                    update.claim()
                transfer.switch(changes)
                _remove_blobs(updates, unneeded, destination)
            except BaseException:
                with contextlib.suppress(OSError, Problem):
                    for update in updates:
                        update.settle(is_done=False)
                raise
            for update in updates:
                update.settle(is_done=True)


def require_free(destination: Destination, path: str, sources: Collection[Path]) -> None:
    """Raise `invalid_request` if `path` is one of the `sources`, or cannot be written."""
    if destination.local_path(path) in sources:
        detail = f"The result would replace its own source, {destination.name_of(path)}. Choose another -o or name."
        raise Problem("invalid_request", detail)
    destination.require_writable(path)


class _Update:
    """What one result changes. Making it writes nothing, and raises if a file is in the way."""

    def __init__(
        self, result: FileSet, destination: Destination, records: dict[str, Record], sources: Collection[Path]
    ) -> None:
        self._result, self._destination, self._path = result, destination, record_path(result)
        self._others = [record for path, record in records.items() if path != self._path]
        self._before = with_unrecorded(destination, result, records.get(self._path, Record()))
        self._wanted = {relative_path(file.name): file for file in result.files}
        self._follow_respelling()
        self._new = {
            name: NewFile(result.path_of(name), file, result.contents.get(file.name))
            for name, file in self._wanted.items()
            if destination.digest(result.path_of(name)) != file.sha256
        }
        for new in self._new.values():
            require_free(destination, new.path, sources)
        self._refuse_foreign_files()
        self._claimed = self._claims()
        self.needed = set(map(result.path_of, self._wanted))
        self.needed_before = set(map(result.path_of, self._before.files))
        dropped = self._before.written.keys() - self._wanted.keys() - set(self._before.doubtful)
        left = [result.path_of(name) for name in sorted(dropped) if self._owns(name)]
        self.outdated = [path for path in left if destination.local_path(path) not in sources]

    def change(self, unneeded: Collection[str]) -> Change:
        blobs = [new for new in self._new.values() if is_blob(new.path)]
        files = [new for new in self._new.values() if not is_blob(new.path)]
        removed = [path for path in self.outdated if path in unneeded and not is_blob(path)]
        return Change(self._path, blobs, files, removed)

    def claim(self) -> None:
        """Record the files of both versions as epcache's."""
        if self._new:
            write_record(self._destination, self._path, self._claimed)

    def settle(self, *, is_done: bool) -> None:
        """Give up the claims to what is not there, so that a user's later file is not taken for epcache's."""
        record, given_up = Record(files=self._before.files, doubtful=self._before.doubtful), set[str]()
        if is_done:
            record.files = {name: file.sha256 for name, file in self._wanted.items()}
            given_up = set(record.doubtful) - self._wanted.keys()
            record.doubtful = sorted(set(record.doubtful) - given_up - self._new.keys())
        for name in sorted(self._claimed.written.keys() - given_up):
            path, digests = self._result.path_of(name), self._claimed.written[name]
            if is_blob(name):
                record.written |= {name: []} if self._destination.exists(path) else {}
            elif is_done and name in self._new:
                record.written[name] = [record.files[name]]
            elif (digest := self._destination.digest(path)) and digest in digests:
                record.written[name] = [digest]
        write_record(self._destination, self._path, record)

    def _owns(self, name: str) -> bool:
        """Return whether a file is as epcache wrote it for this result, and is no part of another."""
        path = self._result.path_of(name)
        if is_blob(name):  # its name says what it must hold, so one that differs is damaged and not edited
            return any(name in each.written for each in (self._before, *self._others))
        return self._destination.digest(path) in self._before.written.get(name, []) and not self._is_shared(name)

    def _is_shared(self, name: str) -> bool:
        digest = self._destination.digest(self._result.path_of(name))
        return digest is not None and any(other.files.get(name) == digest for other in self._others)

    def _refuse_foreign_files(self) -> None:
        foreign = [name for name, new in self._new.items() if self._destination.exists(new.path)]
        if foreign := [name for name in foreign if not self._owns(name)]:
            cause = "epcache did not write or was edited since"
            if all(map(self._is_shared, foreign)):
                cause = "belongs to another result there"
            subject = f"{listing(foreign)} in {self._destination.name_of(self._result.folder)}"
            advice = "Delete or move that, or choose another -o or name."
            raise Problem("invalid_request", f"The result would replace {subject}, which {cause}. {advice}")

    def _claims(self) -> Record:
        """Return the record for the time of the update. A file that happens to be there already is not claimed."""
        record = self._before.model_copy(deep=True)
        for name, file in self._wanted.items():
            # Results that share a blob all claim it, so that the last to need it removes it.
            if name in self._new or (is_blob(name) and self._owns(name)):
                record.add_written(name, file.sha256)
        return record

    def _follow_respelling(self) -> None:
        """Where case is ignored, an old file whose name differs only in case is the new one's earlier version."""
        spellings, path_of = {name.casefold(): name for name in self._wanted}, self._result.path_of
        for old in list(self._before.written):
            new = spellings.get(old.casefold(), old)
            if new != old and self._destination.is_same_file(path_of(old), path_of(new)):
                self._before.written[new] = self._before.written.pop(old)


def _require_safe_names(results: Sequence[FileSet]) -> None:
    for result in results:
        require_portable(names := [file.name for file in result.files])
        if "/" in relative_path(result.name):
            raise Problem("unsafe_path", f"The result is called {result.name!r}, which is outside the folder.")
        for name in names:
            if RECORDS_FOLDER in relative_path(name).lower().split("/"):
                raise Problem("unsafe_path", f"The result has a file {name!r}, where epcache keeps its own records.")
    require_portable(result.path_of(file.name) for result in results for file in result.files)


def _plan(results: Sequence[FileSet], destination: Destination, sources: Collection[Path]) -> list[_Update]:
    records = {folder: records_in(destination, folder) for folder in {result.folder for result in results}}
    return [_Update(result, destination, records[result.folder], sources) for result in results]


def _unneeded(updates: Sequence[_Update], destination: Destination) -> set[str]:
    """Return the outdated files that no remaining model names, whoever saved it."""
    needed = {path for update in updates for path in update.needed}
    outdated = {path for update in updates for path in update.outdated} - needed
    # A model names files in its own folder and below it.
    below: dict[str, set[str]] = {}
    for path in outdated:
        for folder in PurePosixPath(path).parents:
            below.setdefault("/".join(folder.parts), set()).add(path)
    unneeded = set(outdated)
    for place, paths in below.items():
        models = {posixpath.join(place, name) for name in destination.names_in(place) if is_model(name)}
        for model in models - needed - outdated:
            nameable = {path for path in paths & unneeded if _can_be_named(path)}
            named = named_by(destination, model, {posixpath.basename(path) for path in nameable})
            unneeded -= {path for path in nameable if posixpath.basename(path) in named}
    return unneeded


def _can_be_named(path: str) -> bool:
    # A model's metadata may well mention another model or a configuration, but it loads only blobs and weights.
    return not (is_model(path) or path.endswith(".json"))


def _remove_blobs(updates: Sequence[_Update], unneeded: Collection[str], destination: Destination) -> None:
    in_use = {path for update in updates for path in update.needed_before}
    blobs = set(filter(is_blob, unneeded))
    for path in blobs - in_use:
        destination.remove(path)
    if blobs & in_use:
        destination.retire(sorted(blobs & in_use))
