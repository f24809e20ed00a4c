"""Read what the machines of one namespace have reported, and keep what the server has yet to do for them."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, and_, delete, exists, func, insert, select, true

from epcache.store.index.database import Database, upsert
from epcache.store.index.schema import fleet_tasks, machine_kinds, machine_reports, model_settings, model_versions
from epcache.store.namespace.releases import Alias, keys_with
from epcache_client.protocol.fleet import ModelSettings

_MAX_ROWS = 1000
_REPORT = machine_reports.c
_MACHINES = func.count(_REPORT.machine.distinct()).label("machines")
_OUTCOME = ("name", "tag", "kind", "version", "target", "origin", "problem", "failed_version")


class SeenKind(NamedTuple):
    kind: str
    machines: int
    request: dict[str, Any]


def trials(namespace: str, rollout: Alias) -> tuple[Select[Any], Select[Any]]:
    """Return the queries for the machines on which a rollout's artifact has failed, and for those that run it."""
    started_at = rollout.terms.started_at if rollout.terms else 0
    own = select(_REPORT.machine).filter_by(namespace=namespace, name=rollout.name, tag=rollout.alias)
    own = own.where(_REPORT.reported_at >= started_at).distinct()
    running = own.filter_by(failed_version=None, version=rollout.candidate).where(_REPORT.key.is_not(None))
    return own.filter_by(failed_version=rollout.candidate), running


def count_of(connection: Connection, query: Select[Any]) -> int:
    """Return how many rows a query has."""
    return connection.execute(select(func.count()).select_from(query.subquery())).scalar_one()


def add_task(connection: Connection, now: float, **task: str) -> bool:
    """Record a row of `fleet_tasks` as due, unless it has been before. Returns whether it is new."""
    if connection.execute(select(fleet_tasks).filter_by(**task)).first():
        return False
    connection.execute(insert(fleet_tasks), task | {"due_at": now})
    return True


def builds_for_fleet(connection: Connection, namespace: str, name: str) -> bool:
    """Return a model's setting."""
    return bool(connection.scalar(select(model_settings.c.build_for_fleet).filter_by(namespace=namespace, name=name)))


def due_tasks(connection: Connection, now: float, limit: int) -> Sequence[Any]:
    """Return the tasks of all namespaces that are due, each with its kind's `request`."""
    query = select(fleet_tasks, machine_kinds.c.request).join(machine_kinds, _same_kind(fleet_tasks))
    return connection.execute(
        query.where(fleet_tasks.c.due_at <= now).order_by(fleet_tasks.c.due_at).limit(limit)
    ).all()


def reschedule(connection: Connection, task: Any, due_at: float | None) -> None:
    """Make a task due again at a time, or with None end it."""
    key = {column.name: getattr(task, column.name) for column in fleet_tasks.primary_key}
    connection.execute(fleet_tasks.update().filter_by(**key).values(due_at=due_at))


def expire(connection: Connection, before: float, most: int) -> None:
    """Delete the reports from before a time, the oldest ones beyond `most`, and the kinds that are left without any."""
    newest_first = select(_REPORT.reported_at).order_by(_REPORT.reported_at.desc())
    before = max(before, connection.scalar(newest_first.offset(most).limit(1)) or 0)
    connection.execute(delete(machine_reports).where(_REPORT.reported_at <= before))
    connection.execute(delete(machine_kinds).where(machine_kinds.c.seen_at <= before))
    connection.execute(delete(fleet_tasks).where(~exists().where(_same_kind(fleet_tasks))))


def by_version(connection: Connection, namespace: str | None) -> Sequence[Any]:
    """Return the machines for each model, version and origin. A version that does not exist is null."""
    own = model_versions.c
    groups = [_REPORT.namespace, _REPORT.name, _REPORT.version, _REPORT.origin]
    seen = select(*groups, _MACHINES).where(_REPORT.namespace == namespace if namespace else true()).group_by(*groups)
    counted = seen.subquery()
    is_same = [own[column] == counted.c[column] for column in ("namespace", "name", "version")]
    labels = [counted.c.name, own.version, counted.c.origin]
    query = select(*labels, func.sum(counted.c.machines)).select_from(counted)
    return connection.execute(query.outerjoin(model_versions, and_(*is_same)).group_by(*labels)).all()


def _same_kind(table: Any) -> ColumnElement[bool]:
    kind = machine_kinds.c
    return and_(*(kind[column] == table.c[column] for column in ("namespace", "name", "kind")))


class Machines:
    def __init__(self, database: Database, namespace: str) -> None:
        self._database = database
        self._namespace = namespace

    def count(self, name: str | None) -> int:
        """Return how many machines have reported, on one model or on any."""
        with self._database.read() as connection:
            return int(connection.execute(self._select(name, _MACHINES)).scalar_one())

    def outcomes(self, name: str | None) -> Sequence[Any]:
        """Return the largest groups of machines of one kind with the same last start, and each kind's `request`."""
        groups = [_REPORT[column] for column in ("namespace", *_OUTCOME)]
        passed = func.count().filter(_REPORT.self_test == "passed").label("self_tests_passed")
        figures = [func.count().label("machines"), passed, func.avg(_REPORT.load_seconds).label("load_seconds")]
        query = self._select(name, *groups, *figures).group_by(*groups)
        largest = query.order_by(figures[0].desc(), *groups).limit(_MAX_ROWS).subquery()
        joined = select(largest, machine_kinds.c.request).outerjoin(machine_kinds, _same_kind(largest))
        with self._database.read() as connection:
            return connection.execute(joined.order_by(largest.c.machines.desc(), *largest.c[:9])).all()

    def kinds(self, name: str, alias: str | None = None) -> list[SeenKind]:
        """Return a model's kinds, the commonest first. With an alias, only of its machines that cannot compile."""
        query = self._select(name, _REPORT.namespace, _REPORT.name, _REPORT.kind, _MACHINES)
        query = query.filter_by(tag=alias, may_compile=False) if alias else query
        seen = query.group_by(_REPORT.namespace, _REPORT.name, _REPORT.kind).subquery()
        joined = select(seen, machine_kinds.c.request).join(machine_kinds, _same_kind(seen))
        with self._database.read() as connection:
            rows = connection.execute(joined.order_by(seen.c.machines.desc(), seen.c.kind))
            return [SeenKind(row.kind, row.machines, row.request) for row in rows]

    def tried(self, rollout: Alias) -> tuple[int, int]:
        """Return how many machines have tried a rollout's artifact, and on how many of them it has failed."""
        with self._database.read() as connection:
            failed, running = (count_of(connection, each) for each in trials(self._namespace, rollout))
        return failed + running, failed

    def self_tests(self, artifact: str) -> tuple[int, int]:
        """Return on how many devices an artifact, or a bundle with it, has passed its self-test, and has failed."""
        keys, machines = keys_with(self._namespace, artifact), self._select(None, _MACHINES)
        passed = machines.filter_by(self_test="passed").where(_REPORT.key.in_(keys))
        failed = machines.filter_by(self_test="failed").where(_REPORT.failed_key.in_(keys))
        with self._database.read() as connection:
            return connection.execute(passed).scalar_one(), connection.execute(failed).scalar_one()

    def settings(self, name: str) -> ModelSettings:
        """Return a model's settings."""
        with self._database.read() as connection:
            return ModelSettings(build_for_fleet=builds_for_fleet(connection, self._namespace, name))

    def configure(self, name: str, settings: ModelSettings) -> None:
        """Replace a model's settings."""
        with self._database.write() as connection:
            row = {"namespace": self._namespace, "name": name, **settings.model_dump()}
            upsert(connection, model_settings, [row])

    def plan_builds(self, name: str, versions: Collection[str]) -> None:
        """Have these versions built for every kind of machine, if the model's settings say so."""
        if not self.settings(name).build_for_fleet:
            return
        model, kinds = {"namespace": self._namespace, "name": name}, self.kinds(name)
        with self._database.write() as connection:
            for version in versions:
                # A version that is pushed again may have other defaults.
                connection.execute(delete(fleet_tasks).filter_by(**model, version=version, failed_key=""))
                for each in kinds:
                    add_task(connection, self._database.now(), **model, version=version, kind=each.kind, failed_key="")

    def _select(self, name: str | None, *columns: Any) -> Select[Any]:
        query = select(*columns).select_from(machine_reports).filter_by(namespace=self._namespace)
        return query.filter_by(name=name) if name else query
