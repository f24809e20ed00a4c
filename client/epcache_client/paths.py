"""Paths that a model or a server supplies, which are never trusted."""

import posixpath
import re
import unicodedata
from collections.abc import Mapping

from epcache_client.problems import Problem

SOURCE_NAME = "model.onnx"
INDEX_FILE = "epcache.json"
_JUNK = {"__macosx", ".ds_store", "thumbs.db", "desktop.ini", "$recycle.bin", ".git"}


def relative_path(path: str) -> str:
    """Return a path in the normal form that `ep_context` also uses. Raises `unsafe_path` if it leaves its folder."""
    normal = posixpath.normpath(spelled := unicodedata.normalize("NFC", path).replace("\\", "/"))
    if re.match("/|[A-Za-z]:/", spelled) or normal.partition("/")[0] == ".." or "\0" in normal:
        detail = f"The path {path!r} leaves the model's folder. Use a relative path inside that folder."
        raise Problem("unsafe_path", detail)
    return normal


def is_junk(path: str) -> bool:
    """Return whether `path` is metadata that an operating system or Git left, such as `.DS_Store`."""
    return any(part in _JUNK or part.startswith("._") or ":zone.identifier" in part for part in path.lower().split("/"))


def is_model(path: str) -> bool:
    """Return whether `path` is named like a model."""
    return path.lower().endswith(".onnx") and not is_junk(path)


def source_layout(model: str, weights: Mapping[str, str]) -> dict[str, str]:
    """Return a source's digests by the paths that machines save them under, model first. Raises `invalid_weights`."""
    if SOURCE_NAME in weights:
        detail = (
            f"A weight file is called {SOURCE_NAME}, as the model will be. Save the model with another name for it."
        )
        raise Problem("invalid_weights", detail)
    return {SOURCE_NAME: model, **weights}
