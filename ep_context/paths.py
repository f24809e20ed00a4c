"""Paths that a model or an upload supplies, which are never trusted."""

import posixpath
import re
import unicodedata
from pathlib import Path

from ep_context.errors import ModelError

_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")


def relative_path(path: str) -> str:
    """Return the one spelling of `path` that Linux, macOS and Windows agree on.

    Raises `ModelError` (`unsafe_path`) if it leaves its folder.
    """
    spelled = unicodedata.normalize("NFC", path).replace("\\", "/")
    normal = posixpath.normpath(spelled)
    if _ABSOLUTE.match(spelled) or normal.split("/")[0] == ".." or "\0" in normal:
        raise ModelError(
            "unsafe_path",
            f"The path {path!r} leaves the model's folder. Use a relative path inside that folder.",
        )
    return normal


def file_beside(model: Path, location: str) -> Path | None:
    """Return the file that `location` names in the folder of a local `model`; None if there is none.

    Raises `ModelError` (`unsafe_path`) if it lies elsewhere. As in ONNX Runtime, a link may lead only into the model's
    folder or, where the model is itself a link (the Hugging Face cache), into the folder of its target.
    """
    for spelling in (relative_path(location), location):
        path = model.parent / spelling
        if path.is_file():
            folders = (model.parent.resolve(), model.resolve().parent)
            if not any(path.resolve().is_relative_to(folder) for folder in folders):
                raise ModelError(
                    "unsafe_path",
                    f"The path {location!r} is a link that leaves the model's folder. Copy the file in.",
                )
            return path
    return None
