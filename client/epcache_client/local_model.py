"""A model on this machine, as the digests of its files."""

import os
from pathlib import Path
from typing import NamedTuple

from epcache_client.files import sha256_of, stamp_of
from epcache_client.names import is_reference
from epcache_client.problems import Problem


class LocalModel(NamedTuple):
    model: str
    files: dict[str, str]
    paths: dict[str, str]
    """By digest."""
    stamps: dict[str, list[int]]
    """By path, from before the files were read."""

    @classmethod
    def read(cls, path: Path) -> "LocalModel":
        """Hash a model and its weight files. Raises `not_found`, `missing_weights` and `unsafe_path`."""
        from epcache_client.weight_files import weight_files

        require_file(path)
        stamps = {str(path): stamp_of(path)}
        weights = weight_files(path)
        stamps |= {str(file): stamp_of(file) for file in weights.values()}
        digests = {file: sha256_of(Path(file)) for file in stamps}
        files = {location: digests[str(file)] for location, file in weights.items()}
        return cls(digests[str(path)], files, {digest: file for file, digest in digests.items()}, stamps)

    def is_unchanged(self) -> bool:
        """Return whether no file was written or replaced since it was hashed."""
        try:
            return all(stamp_of(path) == stamp for path, stamp in self.stamps.items())
        except OSError:
            return False

    def by_digest(self) -> dict[str, Path]:
        """Return each file's path by its SHA-256."""
        return {digest: Path(path) for digest, path in self.paths.items()}


def require_file(path: Path) -> None:
    """Raise `not_found` unless `path` is a regular file."""
    if not path.is_file():
        raise Problem("not_found", f"{path} {'is not a regular file' if path.exists() else 'does not exist'}.")


def is_path(model: str | os.PathLike[str]) -> bool:
    """Return whether `model` is a path, and not a name or a digest."""
    could_be_name = isinstance(model, str) and is_reference(model) and not model.lower().endswith(".onnx")
    return not could_be_name or Path(model).is_file()
