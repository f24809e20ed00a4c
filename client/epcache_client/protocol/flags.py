"""The options as flags and query parameters, which both commands and `POST /v1/compile` derive from their types."""

import re
from collections.abc import Iterable, Mapping
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from epcache_base.problems import Problem
from epcache_client.protocol.spec import FlagName, Metavar, OptionSet


class Flag(NamedTuple):
    """One option as it is typed. A table, such as `dims`, is the repeatable `dim=NAME=VALUE`."""

    name: str
    option: str
    field: FieldInfo

    @property
    def is_table(self) -> bool:
        return get_origin(self.field.annotation) is dict

    @property
    def is_repeatable(self) -> bool:
        return get_origin(self.field.annotation) in (dict, list)

    @property
    def is_switch(self) -> bool:
        return bool in self._types

    @property
    def has_negation(self) -> bool:
        return self.is_switch and self.field.default is not False

    @property
    def value_type(self) -> type:
        """What the command's parser makes of the text."""
        return next((kind for kind in (int, float) if kind in self._types), str)

    @property
    def _types(self) -> list[Any]:
        annotation = self.field.annotation
        kinds = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
        return [get_args(kind)[0] if get_origin(kind) is Annotated else kind for kind in kinds]

    @property
    def spelling(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    @property
    def choices(self) -> tuple[str, ...]:
        return next((get_args(kind) for kind in self._types if get_origin(kind) is Literal), ())

    @property
    def metavar(self) -> str | None:
        return next((each.text for each in self.field.metadata if isinstance(each, Metavar)), None)

    @property
    def help(self) -> str:
        if self.is_repeatable:
            return f"{self.field.description} Repeatable."
        has_default = isinstance(self.field.default, str)
        return (
            f"{self.field.description} Default: {self.field.default}." if has_default else str(self.field.description)
        )


def flags_of(*kinds: type[OptionSet], without: Iterable[str] = ()) -> list[Flag]:
    """Return a flag for each option of `kinds`, except those that are named in `without`."""
    fields = {name: field for kind in kinds for name, field in kind.model_fields.items() if name not in without}
    flags = [Flag(name, name, field) for name, field in fields.items() if _has_flag(field)]
    return [flag._replace(name=_table_name(flag)) if flag.is_table else flag for flag in flags]


def _has_flag(field: FieldInfo) -> bool:
    return all(each.text for each in field.metadata if isinstance(each, FlagName))


def _table_name(flag: Flag) -> str:
    return next((each.text for each in flag.field.metadata if isinstance(each, FlagName)), flag.name.removesuffix("s"))


def read_flags(flags: Iterable[Flag], typed: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that were given, for their type to validate.

    `typed` has the values by the flags' names, and None for a flag that was left out. Raises `invalid_request` for a
    table's entry that is malformed or given twice.
    """
    given = [flag for flag in flags if typed.get(flag.name) not in (None, [])]
    return {flag.option: _table(flag, typed[flag.name]) if flag.is_table else typed[flag.name] for flag in given}


def _table(flag: Flag, entries: Iterable[str]) -> dict[str, Any]:
    value_type = get_args(flag.field.annotation)[1]
    holds_text = str in (value_type, *get_args(value_type))
    table: dict[str, str] = {}
    for entry in entries:
        # A dimension's name may hold "=", and so may a value that is text.
        name, equals, value = entry.partition("=") if holds_text else entry.rpartition("=")
        if not (name and equals):
            raise Problem("invalid_request", f"The {flag.name} {entry!r} is not NAME=VALUE.")
        if table.setdefault(name, value) != value:
            raise Problem("invalid_request", f"The {flag.name} {name!r} is given twice, with different values.")
    if get_origin(value_type) is list:
        return {name: re.split("[x,]", sizes.strip("[]()")) if sizes else [] for name, sizes in table.items()}
    return table
