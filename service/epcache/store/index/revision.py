"""A number that rises with each change to the index that can alter a hit, so that a server may repeat its answers.

It rises in the transaction of the change, by whichever process makes it.
"""

from typing import Any

from sqlalchemy import Connection, Engine, UpdateBase, event, insert

from epcache.store.index import schema

QUERY = "SELECT total FROM tallies WHERE namespace = '' AND name = 'revision'"

_ROW = {"namespace": "", "name": "revision"}
_READ_BY_HITS = {
    schema.aliases,
    schema.artifacts,
    schema.bundles,
    schema.model_aliases,
    schema.model_versions,
    schema.pools,
    schema.tokens,
}


def follow_changes(engine: Engine) -> None:
    """Advance the revision with each statement that changes what a hit reads, unless it only `records_use`."""
    event.listen(engine, "before_execute", _before_execute)


def advance(connection: Connection) -> None:
    """Raise the revision, in a transaction that writes."""
    tallies = schema.tallies
    if not connection.execute(tallies.update().filter_by(**_ROW).values(total=tallies.c.total + 1)).rowcount:
        connection.execute(insert(tallies), _ROW | {"total": 1})


def _before_execute(connection: Connection, statement: object, *_: Any) -> None:
    is_change = isinstance(statement, UpdateBase) and statement.table in _READ_BY_HITS
    if is_change and not statement.get_execution_options().get("records_use"):  # type: ignore[attr-defined]
        advance(connection)
