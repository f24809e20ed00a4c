"""The `NAME=VALUE` lists that a query and the command line share."""

import re
from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError

from epcache_client.problems import Problem, invalid
from epcache_client.wire import Options


def parse_options(dim: Iterable[str], shape: Iterable[str], option: Iterable[str], **choices: Any) -> Options:
    shapes = _pairs("shape", shape, "input=1x3x224x224")
    fields = {
        "dims": _pairs("dim", dim, "batch_size=1"),
        "shapes": {name: re.split("[x,]", sizes.strip("[]()")) if sizes else [] for name, sizes in shapes.items()},
        "options": _pairs("option", option, "vtcm_mb=8"),
    }
    try:
        return Options.model_validate(fields | choices)
    except ValidationError as error:
        raise invalid(error.errors()) from None


def _pairs(kind: str, items: Iterable[str], example: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in items:
        # A dimension's name may hold "=", and so may an option's value.
        name, equals, value = item.partition("=") if kind == "option" else item.rpartition("=")
        if not (name and equals):
            raise Problem("invalid_request", f"The {kind} {item!r} is not NAME=VALUE, as in {example}.")
        if pairs.setdefault(name, value) != value:
            raise Problem("invalid_request", f"The {kind} {name!r} is given twice, with different values.")
    return pairs
