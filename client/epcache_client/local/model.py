"""A model or a folder of models on this machine, as the digests of its files."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from epcache_base.files import sha256_of
from epcache_base.paths import file_beside, relative_path
from epcache_base.problems import Problem
from epcache_client.local.input_files import LocalInputs, Places, Uploads, input_places
from epcache_client.local.stamps import are_unchanged, stamp_of
from epcache_client.protocol.input_data import InputKind
from epcache_client.protocol.names import is_reference


class LocalModel(NamedTuple):
    model: str
    """Empty for a folder, all of whose files are in `files`."""
    files: dict[str, str]
    paths: dict[str, str]
    """By digest."""
    stamps: dict[str, list[int]]
    """By path, from before the files were read."""
    inputs: Mapping[str, dict[str, str]] = {}
    """The digests of its samples and its calibration data, by their field and then by name."""
    archives: Sequence[str] = ()
    """Those that hold some of the `inputs`."""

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
    def read_folder(
        cls, root: Path, omit: Sequence[str] = (), known: "LocalModel | None" = None, calibration: Places = None
    ) -> "LocalModel":
        """Hash a folder's files, except its `calibration` data and what has not changed since `known` was read."""
        from epcache_client.local.folder import list_folder

        listed = list_folder(root, omit, [each.path for each in input_places(calibration, of_folder=True)])
        # A folder's stamp changes when a file is added to it.
        stamps = listed.folder_stamps | {str(file): stamp_of(file) for file in listed.files.values()}
        files = {}
        for path, file in listed.files.items():
            is_same = known and path in known.files and known.stamps.get(str(file)) == stamps[str(file)]
            files[path] = known.files[path] if known and is_same else sha256_of(file)
        return cls("", files, {digest: str(listed.files[path]) for path, digest in files.items()}, stamps)

    def with_inputs(self, kind: InputKind, found: LocalInputs) -> "LocalModel":
        """Return the model with its samples or its calibration data."""
        return self._replace(
            paths=self.paths | found.paths,
            stamps=found.stamps | self.stamps,
            inputs={**self.inputs, kind: found.files} if found.files else self.inputs,
            archives=[*self.archives, *found.archives],
        )

    def identity(self) -> list[object]:
        """Return all the digests, for a key."""
        return [self.model, self.files, *filter(None, [self.inputs])]

    def source_fields(self) -> dict[str, object]:
        """Return the fields that name these files in a request."""
        own = {"model": self.model, "files": self.files} if self.model else {"folder": self.files}
        return {**own, **self.inputs}

    def is_unchanged(self) -> bool:
        """Return whether no file was written or replaced since it was hashed."""
        return are_unchanged(self.stamps)

    def uploads(self) -> Uploads:
        """Return the files that a server may ask for."""
        return Uploads(self.by_digest(), self.archives)

    def by_digest(self) -> dict[str, Path]:
        """Return each file's path by its SHA-256."""
        return {digest: Path(path) for digest, path in self.paths.items()}


def read_local(
    path: Path,
    omit: Sequence[str] | None,
    inputs: Mapping[InputKind, Places],
    known: LocalModel | None = None,
) -> LocalModel:
    """Hash a folder without what `omit` fits, or for None one model, and the `inputs` that come with it."""
    # The inputs come first, since a mistake in them should not wait for gigabytes of weights.
    found = {kind: LocalInputs.read(kind, input_places(at, of_folder=omit is not None)) for kind, at in inputs.items()}
    if omit is None:
        local = LocalModel.read(path)
    else:
        local = LocalModel.read_folder(path, omit, known, inputs.get("calibration"))
    for kind, each in found.items():
        local = local.with_inputs(kind, each)
    return local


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
