"""Find rows by what a person types."""

from typing import Any

from sqlalchemy import ColumnElement, and_, or_, true


def matching(text: str, *columns: ColumnElement[Any]) -> ColumnElement[bool]:
    """Each word is in one of the columns. SQLite ignores the case of ASCII letters only."""
    return and_(true(), *(or_(*(each.icontains(word, autoescape=True) for each in columns)) for word in text.split()))
