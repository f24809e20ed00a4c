"""Paths that a model or a server supplies, which are never trusted."""

import posixpath
import re
import unicodedata

from epcache_client.problems import Problem


def relative_path(path: str) -> str:
    """As `ep_context` spells it, which this package must do without. Refuses a path that leaves its folder."""
    normal = posixpath.normpath(spelled := unicodedata.normalize("NFC", path).replace("\\", "/"))
    if re.match("/|[A-Za-z]:/", spelled) or normal.partition("/")[0] == ".." or "\0" in normal:
        detail = f"The path {path!r} leaves the model's folder. Use a relative path inside that folder."
        raise Problem("unsafe_path", detail)
    return normal
