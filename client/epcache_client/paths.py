"""Paths that a model or a server supplies, which are never trusted."""

import posixpath
import re
import unicodedata
from collections.abc import Mapping

from epcache_client.problems import Problem

SOURCE_NAME = "model.onnx"


def relative_path(path: str) -> str:
    """As `ep_context` spells it, which this package must do without. Refuses a path that leaves its folder."""
    normal = posixpath.normpath(spelled := unicodedata.normalize("NFC", path).replace("\\", "/"))
    if re.match("/|[A-Za-z]:/", spelled) or normal.partition("/")[0] == ".." or "\0" in normal:
        detail = f"The path {path!r} leaves the model's folder. Use a relative path inside that folder."
        raise Problem("unsafe_path", detail)
    return normal


def source_layout(model: str, weights: Mapping[str, str]) -> dict[str, str]:
    """The digests of a source's files by the paths that machines save them under, model first."""
    if SOURCE_NAME in weights:
        detail = (
            f"A weight file is called {SOURCE_NAME}, as the model will be. Save the model with another name for it."
        )
        raise Problem("invalid_weights", detail)
    return {SOURCE_NAME: model, **weights}
