"""Paths that a model or a server supplies, which are never trusted.

`ep_context.paths` has the same rules, since neither package may import the other. A test holds them together.
"""

import posixpath
import re
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path

from epcache_client.problems import Problem

SOURCE_NAME = "model.onnx"
INDEX_FILE = "epcache.json"
RECORDS_FOLDER = ".epcache-saved"
_JUNK = {"__macosx", ".ds_store", "thumbs.db", "desktop.ini", "$recycle.bin", ".git", RECORDS_FOLDER}
_BLOB = re.compile(r"[0-9a-f]{32}\.(bin|data)")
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
    """Return the one spelling of `path`. Raises `unsafe_path` if it leaves its folder.

    It is for looking a path up, and for those that a release stored. One that may be written needs `relative_path`.
    """
    spelled = unicodedata.normalize("NFC", path).replace("\\", "/")
    normal = posixpath.normpath(spelled)
    if _ABSOLUTE.match(spelled) or normal.partition("/")[0] == ".." or "\0" in normal:
        detail = f"The path {path!r} leaves the model's folder. Use a relative path inside that folder."
        raise Problem("unsafe_path", detail)
    return normal


def relative_path(path: str) -> str:
    """Return the one spelling of `path`. Raises `unsafe_path` unless it is safe on Windows too."""
    normal = normal_path(path)
    # Also the names that `..` cancels, since a runtime opens a location as it is spelled.
    for name in re.split(r"[/\\]", path):
        if name not in (".", "..") and (fault := _fault_on_windows(name)):
            raise Problem("unsafe_path", f"The path {path!r} is unsafe on Windows, where {fault}. Rename {name!r}.")
    return normal


def require_portable(paths: Iterable[str]) -> None:
    """Raise `unsafe_path` unless every system can hold all these paths in one folder."""
    spellings: dict[tuple[int, str], tuple[int, str]] = {}
    for path in map(relative_path, paths):
        folder = 0
        for name in path.split("/"):
            # Windows compares capitals, and macOS folds. Folders are numbered, so a deep path costs no more.
            folder, first = spellings.setdefault((folder, name.upper().casefold()), (len(spellings) + 1, name))
            if first != name:
                cause = f"In the path {path!r}, {name!r} differs only in case from {first!r} beside it"
                raise Problem("unsafe_path", f"{cause}, and Windows takes the two for one. Rename one.")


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


def is_portable(path: str) -> bool:
    """Return whether `relative_path` accepts `path`."""
    try:
        relative_path(path)
    except Problem:
        return False
    return True


def is_junk(path: str) -> bool:
    """Return whether `path` is metadata that an operating system, Git or epcache left, such as `.DS_Store`."""
    return any(part in _JUNK or part.startswith("._") or ":zone.identifier" in part for part in path.lower().split("/"))


def is_model(path: str) -> bool:
    """Return whether `path` is named like a model."""
    return path.lower().endswith(".onnx") and not is_junk(path)


def is_blob(path: str) -> bool:
    """Return whether `path` is named by its content, as the blobs and the weight file of an artifact are."""
    return bool(_BLOB.fullmatch(posixpath.basename(path)))


def index_beside(model: str) -> str:
    """Return the name of the file that says how to open a single model. It has the model's, as a folder holds many."""
    return f"{posixpath.splitext(model)[0]}.{INDEX_FILE}"


def source_layout(model: str, weights: Mapping[str, str]) -> dict[str, str]:
    """Return a source's digests by the paths that machines save them under, model first. Raises `invalid_weights`."""
    if SOURCE_NAME in weights:
        detail = (
            f"A weight file is called {SOURCE_NAME}, as the model will be. Save the model with another name for it."
        )
        raise Problem("invalid_weights", detail)
    return {SOURCE_NAME: model, **weights}
