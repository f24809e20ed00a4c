"""Find and hash samples and calibration data on this machine: a file, a folder at any depth, a tar or a zip."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from epcache_base.files import sha256_of, sha256_of_chunks
from epcache_base.problems import Problem
from epcache_client.local.stamps import stamp_of
from epcache_client.protocol.input_data import InputKind, is_input_file, require_few_enough, require_inputs
from epcache_client.protocol.layout import is_junk, split_scope

Place = str | os.PathLike[str]
Places = Place | Sequence[Place] | None
_Result = TypeVar("_Result")


class InputPlace(NamedTuple):
    path: Path
    prefix: str
    """Of its files' names in a request: its `PATTERN:`, and its number if others have the same pattern."""


class LocalInputs(NamedTuple):
    files: dict[str, str]
    """Digests, by their names in a request."""
    paths: dict[str, str]
    """By digest, of those that are in no archive."""
    archives: list[str]
    stamps: dict[str, list[int]]
    """By path, from before the files and the folders were read."""

    @classmethod
    def read(cls, kind: InputKind, places: Sequence[InputPlace]) -> "LocalInputs":
        """Hash the inputs at `places`, and unpack nothing. Raises as `input_files` does, or `invalid_archive`."""
        found = cls({}, {}, [], {})
        for place in places:
            own = {}
            for name, file in input_files(kind, place.path, found.stamps).items():
                found.stamps[str(file)] = stamp_of(file)
                if is_input_file(name):
                    own[name] = sha256_of(file)
                    found.paths[own[name]] = str(file)
                else:
                    from epcache_client.local.input_archives import inputs_in  # slow for a start from the cache

                    own |= {inside: sha256_of_chunks(chunks) for inside, chunks in inputs_in(file, kind)}
                    found.archives.append(str(file))
            require_inputs(kind, own, str(place.path))
            found.files.update({place.prefix + name: digest for name, digest in own.items()})
        return found


class Uploads(NamedTuple):
    """The files that a server may ask for."""

    files: Mapping[str, Path]
    """By digest."""
    archives: Sequence[str] = ()
    """Those that hold further inputs."""

    def originals(self) -> set[Path]:
        """Return the user's files, with links resolved."""
        return {path.resolve() for path in (*self.files.values(), *map(Path, self.archives))}

    def send(self, request: Callable[[Mapping[str, Path]], _Result]) -> _Result:
        """Make a request with the files by digest. The archives are unpacked only if the server lacks their files."""
        try:
            return request(self.files)
        except Problem as problem:
            if problem.code != "missing_uploads" or not self.archives:
                raise
        from epcache_client.local.input_archives import unpacked

        with unpacked(map(Path, self.archives)) as files:
            return request({**self.files, **files})


def listed_places(places: Places) -> list[str]:
    """Return the one place, or the several, that a caller has given."""
    return [os.fspath(each) for each in ([places] if isinstance(places, str | os.PathLike) else places or []) if each]


def input_places(places: Places, *, of_folder: bool) -> list[InputPlace]:
    """Return what each place means. For a folder of models, one may be `PATTERN:PATH`."""
    by_scope: dict[str, list[Path]] = {}
    for entry in listed_places(places):
        pattern, path = split_scope(entry) if of_folder else (None, entry)
        by_scope.setdefault(f"{pattern}:" if pattern else "", []).append(Path(path))
    # Several are numbered, since their files may share a name.
    return [
        InputPlace(path, f"{scope}{number}/" if len(paths) > 1 else scope)
        for scope, paths in by_scope.items()
        for number, path in enumerate(paths)
    ]


def rooted(entry: str, root: Callable[[str], Place]) -> str:
    """Return `PATH` or `PATTERN:PATH` with the path that `root` makes of it."""
    pattern, path = split_scope(entry)
    return f"{pattern}:{os.fspath(root(path))}" if pattern else os.fspath(root(path))


def require_place(path: Path) -> None:
    """Raise `not_found` unless `path` is a folder or a regular file."""
    if not (path.is_file() or path.is_dir()):
        raise Problem("not_found", f"{path} {'is not a regular file' if path.exists() else 'does not exist'}.")


def input_files(kind: InputKind, place: Path, folder_stamps: dict[str, list[int]]) -> dict[str, Path]:
    """Return a folder's input files by name, or else the one file, which may be an archive. Notes `folder_stamps`.

    Raises `not_found`, `too_large`, or `invalid_samples` or `invalid_calibration` for a folder with none.
    """
    require_place(place)
    found = {place.name: place}
    if place.is_dir():
        found = {}
        for file in _files_below(place, folder_stamps):
            if is_input_file(name := file.relative_to(place).as_posix()):
                require_place(file)
                found[name] = file
                require_few_enough(kind, len(found))
    # A file's name is only a label, and need not be valid Unicode.
    named = {os.fsencode(name).decode(errors="replace"): file for name, file in found.items()}
    return require_inputs(kind, named, str(place))


def _files_below(folder: Path, stamps: dict[str, list[int]]) -> Iterator[Path]:
    stamps[str(folder)] = stamp_of(folder)
    for entry in sorted(folder.iterdir()):
        if not entry.is_dir():
            yield entry
        elif not (entry.is_symlink() or is_junk(entry.name)):
            yield from _files_below(entry, stamps)
