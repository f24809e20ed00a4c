"""The files in a model's folder: what each name says of its file, and the patterns that choose among them."""

import fnmatch
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import TypeVar

from epcache_base.problems import Problem

SOURCE_NAME = "model.onnx"
INDEX_FILE = "epcache.json"
GENAI_CONFIG = "genai_config.json"
RECORDS_FOLDER = ".epcache-saved"
_JUNK = {"__macosx", ".ds_store", "thumbs.db", "desktop.ini", "$recycle.bin", ".git", RECORDS_FOLDER}
_BLOB = re.compile(r"[0-9a-f]{32}\.(bin|data)")
_Value = TypeVar("_Value")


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


def matches(path: str, patterns: Iterable[str]) -> bool:
    """Return whether a pattern fits the path or one of its folders. One without a slash fits a name at any depth."""
    names = path.split("/")
    prefixes = ["/".join(names[:end]) for end in range(1, len(names) + 1)]
    for typed in patterns:
        pattern = unicodedata.normalize("NFC", typed).replace("\\", "/").rstrip("/")
        candidates = prefixes if "/" in pattern else names
        pattern = pattern.removeprefix("./")
        # A name may itself hold brackets.
        if pattern in candidates or any(fnmatch.fnmatchcase(each, pattern) for each in candidates):
            return True
    return False


def without(files: Mapping[str, _Value], patterns: Iterable[str]) -> dict[str, _Value]:
    """Return the files that no pattern fits."""
    return {path: value for path, value in files.items() if not matches(path, patterns)}


def split_scope(name: str) -> tuple[str | None, str]:
    """Split `PATTERN:NAME`, which is for some models only. Names have colons too, so a pattern ends in .onnx or *."""
    pattern, colon, rest = name.partition(":")
    is_scoped = colon and rest and pattern.lower().endswith((".onnx", "*"))
    return (pattern, rest) if is_scoped else (None, name)


def for_model(table: Mapping[str, _Value], path: str) -> dict[str, _Value]:
    """Return the entries that apply to a model. One with a pattern overrides one without."""
    general: dict[str, _Value] = {}
    own: dict[str, _Value] = {}
    for entry, value in table.items():
        pattern, name = split_scope(entry)
        if pattern is None:
            general[name] = value
        elif matches(path, [pattern]) and own.setdefault(name, value) != value:
            raise Problem("invalid_request", f"Two patterns fit {path!r}, and give {name!r} different values.")
    return general | own
