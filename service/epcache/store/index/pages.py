"""Page through a table of results: in the order of their keys, or the last used first."""

from typing import Any, NamedTuple

from sqlalchemy import Connection, Select, Table, select, tuple_

from epcache_base.problems import Problem

CURSOR_PATTERN = r"^\d{1,19}(\.\d{1,20})?-[0-9a-f]{64}$"


class PageQuery(NamedTuple):
    limit: int
    after: str = ""
    """The last key of the page before."""
    cursor: str = ""
    """In its place, the last row's cursor, which holds even if that row has been used or deleted since."""
    search: str = ""
    by_use: bool = False


def cursor_of(row: Any) -> str:
    """Return the cursor from which the page after this row begins."""
    return f"{row.used_at!r}-{row.key}"


def read_page(connection: Connection, table: Table, namespace: str, query: Select[Any], wanted: PageQuery) -> list[Any]:
    """Return one page of a query's rows in a namespace. Raises `not_found` if it begins after a row that has gone."""
    columns, (used_at, _, key) = table.c, wanted.cursor.partition("-")
    query = query.where(columns.namespace == namespace).limit(wanted.limit)
    if not wanted.by_use:
        return list(connection.execute(query.where(columns.key > (key or wanted.after)).order_by(columns.key)))
    place = tuple_(columns.used_at, columns.key)
    if key:
        query = query.where(place < (float(used_at), key))
    elif wanted.after:
        last_use = connection.scalar(select(columns.used_at).filter_by(namespace=namespace, key=wanted.after))
        if last_use is None:
            raise Problem("not_found", f"None of the {table.name} has the key {wanted.after!r}. Page by `cursor`.")
        query = query.where(place < (last_use, wanted.after))
    return list(connection.execute(query.order_by(columns.used_at.desc(), columns.key.desc())))
