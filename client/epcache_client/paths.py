"""Paths that a model or a server supplies, which are never trusted."""

import posixpath
import re
import unicodedata
from collections.abc import Mapping

from epcache_client.problems import Problem

SOURCE_NAME = "model.onnx"


def relative_path(path: str) -> str:
    """Return a path in the normal form that `ep_context` also uses. Raises `unsafe_path` if it leaves its folder."""
    normal = posixpath.normpath(spelled := unicodedata.normalize("NFC", path).replace("\\", "/"))
    if re.match("/|[A-Za-z]:/", spelled) or normal.partition("/")[0] == ".." or "\0" in normal:
        detail = f"The path {path!r} leaves the model's folder. Use a relative path inside that folder."
        raise Problem("unsafe_path", detail)
    return normal


def source_layout(model: str, weights: Mapping[str, str]) -> dict[str, str]:
    """Return a source's digests by the paths that machines save them under, model first. Raises `invalid_weights`."""
    if SOURCE_NAME in weights:
        detail = (
            f"A weight file is called {SOURCE_NAME}, as the model will be. Save the model with another name for it."
        )
        raise Problem("invalid_weights", detail)
    return {SOURCE_NAME: model, **weights}
