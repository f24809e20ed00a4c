"""List the files of a folder of models on this machine."""

import os
import stat
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from epcache_base.paths import in_one_hub_cache, normal_path, require_portable
from epcache_base.problems import Problem
from epcache_client.local.stamps import stamp_of
from epcache_client.protocol.input_data import without_calibration
from epcache_client.protocol.layout import INDEX_FILE, is_junk, is_model, matches

_MAX_FILES = 100_000
_HUB_METADATA = ".cache/huggingface"


class FolderListing(NamedTuple):
    files: dict[str, Path]
    """By their paths in a bundle."""
    folder_stamps: dict[str, list[int]]
    """Of every folder, from before it was read."""


def list_folder(root: Path, omit: Sequence[str] = (), calibration: Sequence[Path] = ()) -> FolderListing:
    """Return a folder's files, without what `omit` fits, a system's own files, and results that were saved inside it.

    Of the places of `calibration` data, those that lie inside it are left out too.
    Raises `not_found`, `no_model`, `too_large`, `invalid_bundle` or `unsafe_path`.
    """
    if not root.is_dir():
        raise Problem("not_found", f"{root} {'is not a folder' if root.exists() else 'does not exist'}.")
    found, folders = FolderListing({}, {}), [root]
    for folder in folders:
        found.folder_stamps[str(folder)] = stamp_of(folder)
        for entry in sorted(folder.iterdir()):
            path = normal_path(entry.relative_to(root).as_posix())
            if is_junk(path) or matches(path, omit) or _is_ours_or_the_hubs(entry, path):
                continue
            if entry.is_dir() and not _is_link(entry):
                folders.append(entry)
            else:
                _require_plain_file(entry, path)
                if found.files.setdefault(path, entry) != entry:
                    raise Problem("invalid_bundle", f"Two files of {root} would both be called {path!r}. Rename one.")
        if len(found.files) + len(folders) > _MAX_FILES:
            raise Problem("too_large", f"{root} has more than {_MAX_FILES:,} files. Name the model's own folder.")
    found = found._replace(files=without_calibration(found.files, _places_inside(root, calibration)))
    if not any(map(is_model, found.files)):
        raise Problem("no_model", f"{root} has no .onnx file. Export the model to ONNX first.")
    require_portable([INDEX_FILE, *found.files])
    _refuse_links_that_leave(root, found.files)
    return found


def _places_inside(root: Path, places: Sequence[Path]) -> set[str]:
    """Return the paths from `root` of the places inside it, as they are spelled and as their links lead."""
    inside = set()
    for full in (os.path.abspath, os.path.realpath):
        folder = Path(full(root))
        for place in (Path(full(each)) for each in places):
            if place.is_relative_to(folder):
                inside.add(normal_path(place.relative_to(folder).as_posix()))
            elif folder.is_relative_to(place):
                inside.add(".")
    return inside


def _is_link(entry: Path) -> bool:
    if sys.platform == "win32" and entry.lstat().st_reparse_tag == stat.IO_REPARSE_TAG_MOUNT_POINT:
        return True  # a junction
    return entry.is_symlink()


def _is_ours_or_the_hubs(entry: Path, path: str) -> bool:
    is_unfinished = entry.name.startswith(".") and entry.name.endswith(".partial")
    return is_unfinished or path.endswith(_HUB_METADATA) or (entry / INDEX_FILE).is_file()


def _require_plain_file(entry: Path, path: str) -> None:
    if os.fsencode(path).decode(errors="replace") != path:
        raise Problem("invalid_bundle", f"The name of {path!r} is not UTF-8. Rename it, or leave it out (omit).")
    if not entry.is_file():
        kind = "a link to a folder" if entry.is_dir() else "not a regular file" if entry.exists() else "a broken link"
        raise Problem("unsafe_path", f"{entry} is {kind}. Copy the files in, or leave it out (omit).")


def _refuse_links_that_leave(root: Path, files: dict[str, Path]) -> None:
    """Let a link lead only into the folder, to where its models' own links do, or within their Hub cache."""
    inside, models = root.resolve(), [file for path, file in files.items() if is_model(path)]
    of_models = {model.resolve().parent for model in models}
    for path, file in files.items():
        if not file.is_symlink() or file.resolve().is_relative_to(inside) or file.resolve().parent in of_models:
            continue
        if not any(in_one_hub_cache(model, file) for model in models):
            detail = f"{path!r} is a link that leaves the folder. Copy the file in, or leave it out (omit)."
            raise Problem("unsafe_path", detail)
