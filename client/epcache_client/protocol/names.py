"""How a model is referred to: `NAME:TAG`, where a tag is a version or an alias."""

import re

from epcache_base.problems import Problem

TAG = "[A-Za-z0-9][A-Za-z0-9._-]{0,127}"
NAME = f"{TAG}(/{TAG})*"
LATEST = "latest"
_MAX_NAME = 255


def is_digest(text: str) -> bool:
    """Return whether `text` is a SHA-256 in hexadecimal."""
    return bool(re.fullmatch("[0-9a-fA-F]{64}", text))


def is_reference(text: str) -> bool:
    """Return whether `text` is `NAME` or `NAME:TAG`."""
    return bool(re.fullmatch(f"{NAME}(:{TAG})?", text)) and len(text.partition(":")[0]) <= _MAX_NAME


def split_reference(reference: str) -> tuple[str, str]:
    """Return the name and the tag, which is `latest` by default. Raises `invalid_request`."""
    name, _, tag = reference.partition(":")
    if not is_reference(reference) or is_digest(name):
        raise Problem(
            "invalid_request",
            f"{reference!r} is not NAME:TAG. Use letters, digits, '.', '-' and '_', and '/' between the parts of a "
            f"name. A name has at most {_MAX_NAME} characters, and is no digest.",
        )
    return name, tag or LATEST


def short_name(reference: str) -> str:
    """Return the last part of the name: `model` for `team/model:3`."""
    return reference.partition(":")[0].rpartition("/")[2]
