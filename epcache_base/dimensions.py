"""What the name of a model's dimension means."""

import functools
import re

_NO_NAMES = "none|null|nil|nan|n/a|unk|unknown|undefined|dyn|dynamic|any|variable"
_PLACEHOLDER = re.compile(rf"[\W_]*(({_NO_NAMES})[\W_]*)?|\s*-\d+\s*", re.IGNORECASE)


@functools.lru_cache(maxsize=1024)
def is_placeholder(name: str) -> bool:
    """Return whether a dimension's name says only that it is free, as `?` and `None` do. Two such are not equal."""
    return not isinstance(name, str) or bool(_PLACEHOLDER.fullmatch(name))  # protobuf gives bytes if it is not UTF-8
