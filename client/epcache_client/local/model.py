"""A model or a folder of models on this machine, as the digests of its files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from epcache_base.files import sha256_of
from epcache_base.paths import file_beside, relative_path
from epcache_base.problems import Problem
from epcache_client.local.stamps import stamp_of
from epcache_client.protocol.names import is_reference


class LocalModel(NamedTuple):
    model: str
    """Empty for a folder, all of whose files are in `files`."""
    files: dict[str, str]
    paths: dict[str, str]
    """By digest."""
    stamps: dict[str, list[int]]
    """By path, from before the files were read."""

    @classmethod
    def read(cls, path: Path, weights_folder: Path | None = None) -> "LocalModel":
        """Hash a model and its weight files. Raises `not_found`, `missing_weights` and `unsafe_path`."""

        require_file(path)
        stamps = {str(path): stamp_of(path)}
        weights = weight_files(path, weights_folder)
        stamps |= {str(file): stamp_of(file) for file in weights.values()}
        digests = {file: sha256_of(Path(file)) for file in stamps}
        files = {location: digests[str(file)] for location, file in weights.items()}
        return cls(digests[str(path)], files, {digest: file for file, digest in digests.items()}, stamps)

    @classmethod
    def read_folder(cls, root: Path, omit: Sequence[str] = (), known: "LocalModel | None" = None) -> "LocalModel":
        """Hash the files of a folder, except those that have not changed since `known` was read."""
        from epcache_client.local.folder import list_folder

        listed = list_folder(root, omit)
        # A folder's stamp changes when a file is added to it.
        stamps = listed.folder_stamps | {str(file): stamp_of(file) for file in listed.files.values()}
        files = {}
        for path, file in listed.files.items():
            is_same = known and known.stamps.get(str(file)) == stamps[str(file)]
            files[path] = known.files[path] if known and is_same else sha256_of(file)
        return cls("", files, {digest: str(listed.files[path]) for path, digest in files.items()}, stamps)

    def source_fields(self) -> dict[str, object]:
        """Return the fields that name these files in a request."""
        return {"model": self.model, "files": self.files} if self.model else {"folder": self.files}

    def is_unchanged(self) -> bool:
        """Return whether no file was written or replaced since it was hashed."""
        try:
            return all(stamp_of(path) == stamp for path, stamp in self.stamps.items())
        except OSError:
            return False

    def by_digest(self) -> dict[str, Path]:
        """Return each file's path by its SHA-256."""
        return {digest: Path(path) for digest, path in self.paths.items()}


def read_local(path: Path, omit: Sequence[str], known: LocalModel | None = None) -> LocalModel:
    """Hash a model or a folder, whichever is at `path`."""
    return LocalModel.read_folder(path, omit, known) if path.is_dir() else LocalModel.read(path)


def require_file(path: Path) -> None:
    """Raise `not_found` unless `path` is a regular file."""
    if path.is_dir():
        raise Problem("not_found", f"{path} is not a regular file. For a folder, use bundle() or compile_bundle().")
    if not path.is_file():
        raise Problem("not_found", f"{path} {'is not a regular file' if path.exists() else 'does not exist'}.")


def is_path(model: str | os.PathLike[str]) -> bool:
    """Return whether `model` is a path, and not a name or a digest."""
    could_be_name = isinstance(model, str) and not model.lower().endswith(".onnx") and is_reference(model)
    return not could_be_name or Path(model).is_file()


def weight_files(model: Path, folder: Path | None = None) -> dict[str, Path]:
    """Return a model's weight files, by the path that it has for each. Raises `missing_weights` and `unsafe_path`.

    They are in `folder`, or beside it. A file that is no model has none, and the server says what is wrong with it.
    """
    from epcache_client.local.onnx_file import external_locations  # a start from the cache reads no model

    files = {}
    for location in sorted(external_locations(model)):
        if (path := file_beside(model, location, folder)) is None:
            place = f"in {folder}" if folder else f"beside {model}"
            raise Problem("missing_weights", f"The model keeps weights in {location!r}, which is not {place}.")
        files[relative_path(location)] = path
    return files
