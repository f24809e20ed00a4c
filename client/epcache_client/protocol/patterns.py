"""Patterns that choose among the files of a folder."""

import fnmatch
import unicodedata
from collections.abc import Iterable, Mapping
from typing import TypeVar

_Value = TypeVar("_Value")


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
