"""What aliases point to, now and before, and so what devices may have and eviction must keep.

`latest` follows each push, so it never releases a version.
"""

import contextlib
from datetime import UTC, datetime
from typing import Any, NamedTuple

from sqlalchemy import CompoundSelect, Connection, delete, func, insert, select, union

from epcache.domain.rollouts import RolloutTerms
from epcache.store.index import schema
from epcache.store.index.database import Database
from epcache.store.index.schema import alias_moves, bundle_members, model_aliases, version_results
from epcache_client.protocol.fleet import AliasMove
from epcache_client.protocol.manifest import Actor
from epcache_client.protocol.models import AliasTarget
from epcache_client.protocol.names import LATEST, split_reference

_KEPT_MOVES = 1000
_IS_SERVED = f"""
    SELECT 1 FROM version_results r JOIN model_aliases a ON a.namespace = r.namespace AND a.name = r.name
    JOIN model_versions v ON v.namespace = r.namespace AND v.name = r.name AND v.version = r.version
    WHERE r.namespace = :namespace AND r.version IN (a.version, a.candidate) AND a.alias != '{LATEST}'
    AND (v.device_source OR NOT r.holds_source)
    AND (r.key = :key OR r.key IN (SELECT bundle FROM bundle_members WHERE namespace = :namespace AND artifact = :key))
    LIMIT 1
"""


class Alias(NamedTuple):
    name: str
    alias: str
    version: str
    candidate: str | None
    terms: RolloutTerms | None
    """These two are set during a rollout."""

    @classmethod
    def of(cls, row: Any) -> "Alias":
        """Return the alias in a row of `model_aliases`."""
        terms = RolloutTerms.model_validate(row.rollout) if row.candidate else None
        return cls(row.name, row.alias, row.version, row.candidate, terms)


def find_alias(connection: Connection, namespace: str, name: str, alias: str) -> Alias | None:
    """Return an alias that has been set."""
    row = connection.execute(select(model_aliases).filter_by(namespace=namespace, name=name, alias=alias)).first()
    return Alias.of(row) if row else None


def move_alias(
    connection: Connection,
    now: float,
    place: dict[str, str],
    target: AliasTarget | None,
    by: Actor | None,
    reason: str | None = None,
) -> None:
    """Move the alias at `place`, which is its namespace, name and alias, and record that. None deletes it."""
    old = find_alias(connection, **place)
    connection.execute(delete(model_aliases).filter_by(**place))
    if target and old and target.percent < 100 and target.version != old.version:
        so_far = dict(old.terms) if old.terms and old.candidate == target.version else dict(target, started_at=now)
        terms = RolloutTerms(**so_far | target.model_dump(exclude_unset=True)).model_dump()
        row = {"version": old.version, "candidate": target.version, "rollout": terms}
        connection.execute(insert(model_aliases), place | row)
    elif target:
        connection.execute(insert(model_aliases), place | {"version": target.version})
    new = find_alias(connection, **place)
    if new == old:
        return
    move = AliasMove(
        version=target.version if target else None,
        previous=(old.candidate if new and new[:4] == (*old[:3], None) else old.version) if old else None,
        percent=new.terms.percent if new and new.terms else 100,
        forced=bool(target and target.force),
        by=by,
        reason=reason,
        moved_at=datetime.fromtimestamp(now, UTC),
    )
    number = (connection.scalar(select(func.max(alias_moves.c.number)).filter_by(**place)) or 0) + 1
    connection.execute(insert(alias_moves), place | {"number": number, "record": move.model_dump(mode="json")})
    connection.execute(delete(alias_moves).filter_by(**place).where(alias_moves.c.number <= number - _KEPT_MOVES))


def served_keys() -> CompoundSelect[Any]:
    """Return the query for the namespace and the key of each artifact and bundle that an alias serves."""
    own, alias, requests = version_results.c, model_aliases.c, schema.aliases.c
    is_pointed_to = (own.version == alias.version) | (own.version == alias.candidate)
    of_model = (own.namespace == alias.namespace) & (own.name == alias.name) & (alias.alias != LATEST)
    direct = select(own.namespace, own.key).join(model_aliases, of_model & is_pointed_to)
    built = direct.join(schema.aliases, (requests.namespace == own.namespace) & (requests.request_key == own.key))
    return union(direct, built.with_only_columns(requests.namespace, requests.key))


def is_result_of(connection: Connection, namespace: str, name: str, version: str, key: str) -> bool:
    """Return whether a version has been resolved to this artifact or bundle."""
    requests = select(schema.aliases.c.request_key).filter_by(namespace=namespace, key=key)
    query = select(version_results).filter_by(namespace=namespace, name=name, version=version)
    query = query.where((version_results.c.key == key) | version_results.c.key.in_(requests))
    return connection.execute(query).first() is not None


def keys_with(namespace: str, artifact: str) -> CompoundSelect[Any]:
    """Return the query for an artifact's key, and those of the bundles that it is part of."""
    own = select(schema.artifacts.c.key).filter_by(namespace=namespace, key=artifact)
    return union(own, select(bundle_members.c.bundle).filter_by(namespace=namespace, artifact=artifact))


class Releases:
    def __init__(self, database: Database, namespace: str) -> None:
        self._database = database
        self._namespace = namespace

    def aliases(self, name: str | None = None) -> list[Alias]:
        """Return the aliases that have been set, of one model or of all."""
        query = select(model_aliases).filter_by(namespace=self._namespace, **({"name": name} if name else {}))
        with self._database.read() as connection:
            return [Alias.of(row) for row in connection.execute(query.order_by(*model_aliases.primary_key))]

    def history(self, reference: str) -> list[AliasMove]:
        """Return the moves of `NAME:ALIAS`, the newest first."""
        name, alias = split_reference(reference)
        query = select(alias_moves.c.record).filter_by(namespace=self._namespace, name=name, alias=alias)
        with self._database.read() as connection:
            return list(map(AliasMove.model_validate, connection.scalars(query.order_by(alias_moves.c.number.desc()))))

    def serves(self, key: str) -> bool:
        """Return whether devices may have an artifact or a bundle: an alias leads to it, or to a bundle with it."""
        return self._database.row(_IS_SERVED, namespace=self._namespace, key=key) is not None

    def note_result(self, reference: str, key: str, *, holds_source: bool = False) -> None:
        """Record what `NAME:VERSION` has been resolved to."""
        name, version = split_reference(reference)
        row = {"namespace": self._namespace, "key": key, "name": name, "version": version}
        query = "SELECT 1 FROM version_results WHERE " + " AND ".join(f"{column} = :{column}" for column in row)
        if not self._database.row(query, **row):
            # A full disk must not hold up a hit.
            with contextlib.suppress(OSError), self._database.write() as connection:
                connection.execute(delete(version_results).filter_by(**row))
                connection.execute(insert(version_results), {**row, "holds_source": holds_source})
