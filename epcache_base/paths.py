"""Paths that a model, an upload or a server supplies, which are never trusted."""

import posixpath
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from epcache_base.problems import ModelError

_ABSOLUTE = re.compile("/|[A-Za-z]:/")
_WINDOWS_FAULTS = {
    ":": "a colon names a drive or a stream",
    r'[<>"|?*\x00-\x1f]': 'a name cannot hold < > " | ? * or a control character',
    r"[. ]\Z": "a dot or a space at the end of a name is dropped",
    r"(?i)\A(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\.|\Z)": "that is the name of a device",
    r"\A(?=[^.]{3,8}(\.[^.]{1,3})?\Z)[^.]+~[0-9]+(\.|\Z)": "that can be the short name of another file",
}
_MAX_NAME_UNITS = 255
_IN_HUB_CACHE = re.compile(
    r"(?P<cache>.*)/(blobs/[0-9a-f]{2}/[0-9a-f]{64}|(model|dataset|space|kernel)s--[^/]+/(blobs/[^/]+|snapshots/.+))"
)


def normal_path(path: str) -> str:
    """Return the one spelling of `path`. Raises `ModelError` (`unsafe_path`) if it leaves its folder.

    It is for looking a path up, and for those that a release stored. One that may be written needs `relative_path`.
    """
    spelled = unicodedata.normalize("NFC", path).replace("\\", "/")
    normal = posixpath.normpath(spelled)
    if _ABSOLUTE.match(spelled) or normal.partition("/")[0] == ".." or "\0" in normal:
        detail = f"The path {path!r} leaves the model's folder. Use a relative path inside that folder."
        raise ModelError("unsafe_path", detail)
    return normal


def relative_path(path: str) -> str:
    """Return the one spelling of `path`. Raises `ModelError` (`unsafe_path`) unless it is safe on Windows too."""
    normal = normal_path(path)
    # Also the names that `..` cancels, since a runtime opens a location as it is spelled.
    for name in re.split(r"[/\\]", path):
        if name not in (".", "..") and (fault := _fault_on_windows(name)):
            raise ModelError("unsafe_path", f"The path {path!r} is unsafe on Windows, where {fault}. Rename {name!r}.")
    return normal


def is_portable(path: str) -> bool:
    """Return whether `relative_path` accepts `path`."""
    try:
        relative_path(path)
    except ModelError:
        return False
    return True


def require_portable(paths: Iterable[str]) -> None:
    """Raise `ModelError` (`unsafe_path`) unless every system can hold all these paths in one folder."""
    spellings: dict[tuple[int, str], tuple[int, str]] = {}
    for path in map(relative_path, paths):
        folder = 0
        for name in path.split("/"):
            # Windows compares capitals, and macOS folds. Folders are numbered, so a deep path costs no more.
            folder, first = spellings.setdefault((folder, name.upper().casefold()), (len(spellings) + 1, name))
            if first != name:
                cause = f"In the path {path!r}, {name!r} differs only in case from {first!r} beside it"
                raise ModelError("unsafe_path", f"{cause}, and Windows takes the two for one. Rename one.")


def _fault_on_windows(name: str) -> str | None:
    if len(name.encode("utf-16-le", "surrogatepass")) > 2 * _MAX_NAME_UNITS:
        return f"a name has at most {_MAX_NAME_UNITS} characters"
    return next((fault for pattern, fault in _WINDOWS_FAULTS.items() if re.search(pattern, name)), None)


def in_one_hub_cache(one: Path, other: Path) -> bool:
    """Return whether two paths lead to files that huggingface_hub downloaded into the same cache.

    A small file lies with its repository, and a large one in a store that all repositories share. Only these places
    count, since the cache's folder may also hold a token, or be a whole home.
    """
    first, second = (_IN_HUB_CACHE.fullmatch(path.resolve().as_posix()) for path in (one, other))
    return bool(first and second and first["cache"] == second["cache"])


def file_beside(model: Path, location: str, folder: Path | None = None) -> Path | None:
    """Return the file that a local `model` names by `location`, beside it or in `folder`; None if there is none.

    Raises `ModelError` (`unsafe_path`) if it lies elsewhere. As in ONNX Runtime, a link may lead into that folder or,
    where the model is itself a link, into the folder of its target. It may also stay in the model's Hub cache.
    """
    allowed = [folder.resolve()] if folder else [model.parent.resolve(), model.resolve().parent]
    for spelling in (relative_path(location), location):
        path = (folder or model.parent) / spelling
        if path.is_file():
            if not (any(map(path.resolve().is_relative_to, allowed)) or in_one_hub_cache(model, path)):
                detail = f"The path {location!r} is a link that leaves the model's folder. Copy the file in."
                raise ModelError("unsafe_path", detail)
            return path
    return None


def file_within(root: Path, folder: Path, location: str) -> Path:
    """Return the file that a compiler's result names from `folder`. Raises `ModelError` unless it is below `root`."""
    path = folder / location
    if "\0" in location or not path.resolve().is_relative_to(root.resolve()):
        raise ModelError("compile_failed", f"The compiler's result names {location!r}, which is outside its folder.")
    return path
