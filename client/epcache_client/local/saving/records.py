"""Which files of a folder epcache wrote: by its records, or by their content where a result has no record."""

import contextlib
import math
import posixpath
import re
from collections.abc import Collection

from epcache_base.paths import is_portable, relative_path
from epcache_client.local.saving.destination import Destination
from epcache_client.local.saving.file_sets import FileSet
from epcache_client.protocol.builds import StoredFile
from epcache_client.protocol.layout import RECORDS_FOLDER, is_blob, is_model
from epcache_client.protocol.spec import OpenModel

# The first two fields of a compiled model: `ir_version` and `producer_name`.
_COMPILED_BY_EPCACHE = re.compile(rb"\x08.\x12\x07epcache", re.DOTALL)
_MAX_DOCUMENT_BYTES = 64 << 20
_MAX_NAME_BYTES = 1024


class Record(OpenModel):
    """What epcache knows of one saved result. Users keep it, so a field may be added but never changed or dropped."""

    format: int = 1
    files: dict[str, str] = {}
    """The SHA-256 of each file that the result needs, by path, whoever wrote it."""
    written: dict[str, list[str]] = {}
    """The digests of the files that epcache wrote for it; during an update, of both versions. A blob needs none."""
    doubtful: list[str] = []
    """Those of them that may have been there before. They are replaced, but never removed."""

    def add_written(self, name: str, digest: str) -> None:
        """Note that a file with this content is epcache's."""
        self.written[name] = sorted({*self.written.get(name, []), digest})


class _Index(OpenModel):
    """What the indexes of a bundle and of a model have in common."""

    key: str
    provider: str
    files: list[StoredFile]


def record_path(result: FileSet) -> str:
    """Return where a result's record is kept."""
    return result.path_of(f"{RECORDS_FOLDER}/{result.name}.json")


def records_in(destination: Destination, folder: str) -> dict[str, Record]:
    """Return the records of the results in a folder, by path. A damaged one is left out."""
    records, place = {}, posixpath.join(folder, RECORDS_FOLDER)
    for path in (f"{place}/{name}" for name in destination.names_in(place) if name.endswith(".json")):
        with contextlib.suppress(ValueError):
            record = Record.model_validate_json(_document(destination, path))
            # A folder may have come from anywhere, so its records must not lead out of it.
            record.written = {name: digests for name, digests in record.written.items() if _is_plain(name)}
            records[path] = record
    return records


def write_record(destination: Destination, path: str, record: Record) -> None:
    """Write a record unless it is so already, or remove it if it is empty."""
    content = record.model_dump_json(indent=2).encode() + b"\n"
    if not (record.files or record.written):
        destination.remove(path)
    elif content != _document(destination, path):
        destination.write(path, content)


def with_unrecorded(destination: Destination, result: FileSet, known: Record) -> Record:
    """Return a result's record, with the files of a version that came without one.

    That is one from an earlier release or an archive, or one that was copied without its hidden files.
    """
    record = known.model_copy(deep=True)
    _add_indexed(destination, result, record)
    models = [name for name in dict.fromkeys([result.name, *record.written]) if is_model(name)]
    for name in models:
        _add_compiled(destination, result, record, name)
    path = result.path_of(result.name)
    digest = destination.digest(path) if result.is_earlier_version and not known.written else None
    if digest and result.is_earlier_version and result.is_earlier_version(_document(destination, path)):
        record.add_written(result.name, digest)
    return record


def is_compiled_by_epcache(destination: Destination, path: str) -> bool:
    """Return whether a file begins as epcache's artifacts do."""
    with contextlib.closing(destination.read(path)) as chunks:
        return bool(_COMPILED_BY_EPCACHE.match(next(chunks, b"")))


def named_by(destination: Destination, model: str, names: Collection[str]) -> set[str]:
    """Return those of the file names that occur in a model. It is searched and not parsed, so none is overlooked."""
    found, tail = set[str](), b""
    for chunk in destination.read(model) if names else ():
        text, tail = tail + chunk, (tail + chunk[-_MAX_NAME_BYTES:])[-_MAX_NAME_BYTES:]
        found.update(name for name in names if name.encode() in text)
    return found


def _add_indexed(destination: Destination, result: FileSet, record: Record) -> None:
    digest = destination.digest(result.path_of(result.index)) if result.index else None
    if not (result.index and digest) or digest in record.written.get(result.index, []):
        return
    try:
        index = _Index.model_validate_json(_document(destination, result.path_of(result.index)))
    except ValueError:
        return
    listed = {file.name: file.sha256 for file in index.files if _is_plain(file.name)}
    if result.index in record.written and listed.items() <= record.files.items():
        return  # it is the recorded version's, and was edited
    users = {name for name in record.files.keys() - record.written.keys() if record.files[name] == listed.get(name)}
    record.files = listed | {result.index: digest}
    for name in record.files.keys() - users:
        record.add_written(name, record.files[name])
    record.doubtful = sorted({*record.doubtful, *_older_than_blobs(destination, result, listed.keys() - users)})


def _older_than_blobs(destination: Destination, result: FileSet, names: Collection[str]) -> list[str]:
    """Return the files that an index may list without epcache having written them. It writes the blobs first."""
    times = {name: time for name in names if (time := destination.modified(result.path_of(name))) is not None}
    first = min((time for name, time in times.items() if is_blob(name)), default=math.inf)
    older = (name for name, time in times.items() if time < first)
    return [name for name in older if not is_compiled_by_epcache(destination, result.path_of(name))]


def _add_compiled(destination: Destination, result: FileSet, record: Record, name: str) -> None:
    path, folder = result.path_of(name), posixpath.dirname(name)
    if not is_compiled_by_epcache(destination, path):
        return
    digest = destination.digest(path)
    if digest is None or digest in record.written.get(name, []):
        return
    beside = list(filter(is_blob, destination.names_in(posixpath.dirname(path))))
    blobs = {posixpath.join(folder, each) for each in named_by(destination, path, beside)}
    recorded = {each for each in record.files if is_blob(each) and posixpath.dirname(each) == folder}
    if name in record.written and blobs <= recorded and bool(blobs) == bool(recorded):
        return  # it is the recorded version, and was edited
    record.add_written(name, digest)
    record.files[name] = digest
    for blob in blobs:
        record.written.setdefault(blob, [])
        record.files.setdefault(blob, "")


def _document(destination: Destination, path: str) -> bytes:
    """Return a small file's bytes, or none of a large one."""
    content = bytearray()
    with contextlib.closing(destination.read(path)) as chunks:
        for chunk in chunks:
            content += chunk
            if len(content) > _MAX_DOCUMENT_BYTES:
                return b""
    return bytes(content)


def _is_plain(name: str) -> bool:
    return is_portable(name) and relative_path(name) == name != "."
