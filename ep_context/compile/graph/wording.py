"""Keep messages short, however many inputs or nodes a model has."""

import re
from collections.abc import Iterable

import onnx

from ep_context.signature import describe_type

_LIST_CHARACTERS = 160
_TEXT_CHARACTERS = 360


def first_few(items: Iterable[str], separator: str = ", ", room: int = _LIST_CHARACTERS) -> str:
    """Join as many distinct items as fit, at least one, and say how many are left."""
    distinct, shown = list(dict.fromkeys(items)), list[str]()
    for item in distinct:
        if shown and len(separator.join([*shown, item])) > room:
            break
        shown.append(shortened(item))
    left = len(distinct) - len(shown)
    return separator.join(shown) + (f" and {left} more" if left else "")


def collapsed(names: Iterable[str]) -> dict[str, str]:
    """Return what to call each name. Three or more that differ only in their numbers share one with `*` for those."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(re.sub(r"\d+", "*", name), []).append(name)
    return {name: pattern if alike[2:] else name for pattern, alike in groups.items() for name in alike}


def listed(names: Iterable[str], room: int = _LIST_CHARACTERS) -> str:
    """Return names in quotes, as in `'input_ids', 'past.*.key' and 2 more`."""
    return first_few(map(repr, collapsed(names).values()), room=room)


def described(values: Iterable[onnx.ValueInfoProto]) -> str:
    """Return names with their types, as in `'past.*.key' float[batch,3,past,64]`."""
    types = {value.name: describe_type(value.type) for value in values}
    return first_few(f"{label!r} {types[name]}" for name, label in collapsed(types).items())


def shortened(text: str) -> str:
    """Return a library's message without its middle if it is long. The cause is at one end or the other."""
    half = _TEXT_CHARACTERS // 2
    return text if len(text) <= _TEXT_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
