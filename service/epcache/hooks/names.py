"""Turn a registry's names into names that epcache allows."""

import hashlib
import re

from epcache_client.protocol.names import TAG

_SEGMENT = re.compile(TAG)
_RENAMED = re.compile(r".*--[0-9a-f]{32}")


def segment(text: str) -> str:
    """Return `text` if it is a valid part of a name, or else a renamed form of it.

    A text that only looks renamed is renamed too, so two texts never give one name.
    """
    if _SEGMENT.fullmatch(text) and not _RENAMED.fullmatch(text):
        return text
    return renamed(text)


def renamed(text: str) -> str:
    """Return the valid characters of `text`, followed by its digest."""
    readable = re.sub(r"[^A-Za-z0-9._-]+", "-", text).strip("._-")[:64] or "x"
    return f"{readable}--{hashlib.sha256(text.encode()).hexdigest()[:32]}"


def model_name(template: str, model: str) -> str:
    """Return a rule's `name` template, filled in with the registry's name of the model."""
    return template.replace("{name}", "/".join(map(segment, model.split("/"))))
