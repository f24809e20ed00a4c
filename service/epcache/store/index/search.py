"""Find rows by what a person types."""

from collections.abc import Iterable, Mapping
from typing import Any

from sqlalchemy import ColumnElement, and_, or_, true

from epcache_client.protocol.spec import DEFAULT_TOOLCHAIN


def matching(text: str, *columns: ColumnElement[Any]) -> ColumnElement[bool]:
    """Return the condition that each word of `text` is in one of the columns. SQLite folds only ASCII case."""
    return and_(true(), *(or_(*(each.icontains(word, autoescape=True) for each in columns)) for word in _words(text)))


def matches(text: str, labels: Iterable[str]) -> bool:
    """Return whether each word of `text` is in one of the labels."""
    joined = " ".join(labels).casefold()
    return all(word in joined for word in _words(text.casefold()))


def labels_of(options: Mapping[str, Any]) -> str:
    """Return the options that tell a model's builds apart, spelt as the console shows them."""
    sizes = {name: "x".join(map(str, shape)) for name, shape in options.get("shapes", {}).items()}
    ranges = {name: ":".join(map(str, ends)) for name, ends in options.get("ranges", {}).items()}
    tables = (options.get("dims", {}), sizes, ranges, options.get("fix", {}), options.get("options", {}))
    pairs = (pair for table in tables for pair in table.items())
    toolchain = options.get("toolchain")
    names = (options.get("precision"), toolchain != DEFAULT_TOOLCHAIN and toolchain, *options.get("cpu", []))
    # PostgreSQL's text cannot hold a NUL.
    return " ".join([*(f"{name}={value}" for name, value in pairs), *(name for name in names if name)]).replace(
        "\0", ""
    )


def _words(text: str) -> list[str]:
    """Split a search, which may have been copied from the screen with its commas."""
    return [word.rstrip(",") for word in text.split()]
