"""The options as the parameters of a query."""

from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, Field, create_model

from epcache_client.protocol.flags import Flag


def query_of(name: str, base: type[BaseModel], flags: Iterable[Flag]) -> type[BaseModel]:
    """Return `base` with a field for each flag. A table is a repeatable `NAME=VALUE`."""
    fields: dict[str, Any] = {
        flag.name: (list[str], Field([], description=f"{flag.field.description} Each is `{flag.metavar}`."))
        if flag.is_table
        else (flag.field.annotation, flag.field)
        for flag in flags
    }
    return create_model(name, __base__=base, **fields)
