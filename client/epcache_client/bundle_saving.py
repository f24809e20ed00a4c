"""Write a bundle into a folder, so that a failure leaves the folder as it was."""

import contextlib
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from epcache_client.bundle_wire import BundleIndex, BundleResult
from epcache_client.files import sha256_of
from epcache_client.leftovers import remove_leftovers
from epcache_client.paths import INDEX_FILE, is_portable, relative_path, require_portable
from epcache_client.problems import Problem, listing
from epcache_client.proof_gaps import share_warning, warning_for
from epcache_client.replacing import scratch_folder, swap_in
from epcache_client.spec import Verify
from epcache_client.terminal import Show, say
from epcache_client.transfers import Download, save_files
from epcache_client.wire import File


def save_bundle(files: Sequence[File], folder: Path, fetch: Download, show: Show) -> None:
    """Make `folder` hold these files. None is moved in until all have arrived and are checked.

    An earlier bundle there is replaced, and other files stay. Raises `invalid_request` if one of those is in the way.
    """
    require_portable(file.name for file in files)
    earlier = _earlier_files(folder)
    changed = _changed_files(files, folder, earlier)
    is_new = not folder.exists()
    # The nearest folder that exists, so that a failure leaves no empty ones.
    staging_parent = next(each for each in (folder.absolute(), *folder.absolute().parents) if each.exists())
    for place in {staging_parent, folder.absolute().parent}:  # the folder may have been made since a command was killed
        remove_leftovers(place)
    with scratch_folder(staging_parent) as scratch:
        staged = scratch / "files"
        save_files(changed, staged, fetch, show)
        if is_new:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(OSError):  # another process has made the folder meanwhile
                staged.rename(folder)
                return
        # The index is the first of the files, and the models come before their blobs.
        names = [relative_path(file.name) for file in reversed(changed)]
        if sys.platform == "win32":
            swap_in({folder / name: staged / name for name in names}, scratch)
        else:
            for name in names:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(staged / name, folder / name)
    for path in earlier.keys() - {folder / relative_path(file.name) for file in files}:
        with contextlib.suppress(OSError):
            if sha256_of(path) == earlier[path]:
                path.unlink()


def refuse_own_source(source: Path, output: Path) -> None:
    """Raise `invalid_request` if a folder's bundle would be saved over it."""
    if source.resolve() == output.resolve():
        raise Problem("invalid_request", f"The result would replace its own source, {source}. Choose another -o.")


def bundle_warnings(bundle: BundleResult, require: Verify | None) -> list[str]:
    """Return a warning for each model that failed, or whose outputs are not proven."""
    gaps = [warning_for(each.model_copy(update={"model": path}), require) for path, each in bundle.models.items()]
    failures = [f"{path} is carried over as it is. {each.detail} ({each.code})" for path, each in bundle.failed.items()]
    return [*filter(None, gaps), *failures]


def warn_of_bundle(bundle: BundleResult, require: Verify | None) -> None:
    """Print a warning for each model that runs mostly on the CPU, and those of `bundle_warnings`."""
    shares = (share_warning(each.model_copy(update={"model": path})) for path, each in bundle.models.items())
    for warning in (*filter(None, shares), *bundle_warnings(bundle, require)):
        say(f"epcache: warning: {warning}", error=True)


def _earlier_files(folder: Path) -> dict[Path, str]:
    """Return the digests of the bundle that was saved here before. On Windows, these keys ignore case."""
    try:
        index = BundleIndex.model_validate_json((folder / INDEX_FILE).read_bytes())
    except (OSError, ValueError):
        return {}
    own = {folder / INDEX_FILE: sha256_of(folder / INDEX_FILE)}
    return {folder / relative_path(file.name): file.sha256 for file in index.files if is_portable(file.name)} | own


def _changed_files(files: Sequence[File], folder: Path, earlier: Mapping[Path, str]) -> list[File]:
    changed, foreign = [], []
    for file in files:
        path = folder / relative_path(file.name)
        existing = next(each for each in path.absolute().parents if each.exists())
        if path.is_dir() or not existing.is_dir():
            obstacle = path if path.is_dir() else existing
            raise Problem("invalid_request", f"{path} cannot be written: {obstacle} is in the way.")
        digest = sha256_of(path) if path.is_file() else None
        if digest != file.sha256:
            changed.append(file)
        if digest not in (None, file.sha256, earlier.get(path)):
            foreign.append(file.name)
    if foreign:
        cause = f"The bundle would replace {listing(foreign)} in {folder}, which epcache did not write or was edited"
        raise Problem("invalid_request", f"{cause} since. Delete or move that, or choose another -o.")
    return changed
