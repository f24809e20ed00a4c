"""Find rows by what a person types."""

from typing import Any

from sqlalchemy import ColumnElement, and_, or_, true


def matching(text: str, *columns: ColumnElement[Any]) -> ColumnElement[bool]:
    """Return the condition that each word of `text` is in one of the columns. SQLite folds only ASCII case."""
    return and_(true(), *(or_(*(each.icontains(word, autoescape=True) for each in columns)) for word in text.split()))
