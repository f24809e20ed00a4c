"""A registry's names as epcache's."""

import hashlib
import re

from epcache_client.names import TAG

_SEGMENT = re.compile(TAG)
_RENAMED = re.compile(r".*--[0-9a-f]{32}")


def segment(text: str) -> str:
    """`text` itself if epcache allows it, else something like it with its digest.

    A text that only looks renamed is renamed too, so two texts never give one name.
    """
    if _SEGMENT.fullmatch(text) and not _RENAMED.fullmatch(text):
        return text
    return renamed(text)


def renamed(text: str) -> str:
    like = re.sub(r"[^A-Za-z0-9._-]+", "-", text).strip("._-")[:64] or "x"
    return f"{like}--{hashlib.sha256(text.encode()).hexdigest()[:32]}"


def model_name(template: str, model: str) -> str:
    return template.replace("{name}", "/".join(map(segment, model.split("/"))))
