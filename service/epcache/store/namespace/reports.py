"""Store machines' reports, and in the same transaction undo a rollout that they show to fail.

A device is not trusted. It can halt a rollout and have an artifact proven again, but it disproves nothing.
"""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, String, bindparam, select

from epcache.config.hooks import Event
from epcache.config.settings import Settings
from epcache.domain.machine_kinds import describe, options_of, request_of
from epcache.store.index.database import Database, upsert
from epcache.store.index.deliveries import add_event
from epcache.store.index.schema import machine_kinds, machine_reports, model_aliases, model_versions
from epcache.store.namespace.machines import add_task, builds_for_fleet, count_of, trials
from epcache.store.namespace.releases import Alias, is_result_of, move_alias
from epcache_base.digests import digest_of
from epcache_base.problems import Problem
from epcache_client.protocol.fleet import MachineReport
from epcache_client.protocol.models import AliasTarget
from epcache_client.protocol.names import LATEST, split_reference

MAX_KINDS = 1000
"""For each model. Machines of further kinds are counted, but not described."""
# Built once, since that takes longer than running them.
_OF_MODEL = {"namespace": bindparam("namespace", type_=String), "name": bindparam("name", type_=String)}
_ALIASES = select(model_aliases).filter_by(**_OF_MODEL)
_KINDS = (
    select(machine_kinds.c.kind)
    .filter_by(**_OF_MODEL)
    .where(machine_kinds.c.kind.in_(bindparam("kinds", expanding=True)))
)
_AS_REPORTED = {"target", "key", "origin", "problem", "failed_key", "self_test", "load_seconds"}


class Received(NamedTuple):
    """A report as its row, and the request of its kind."""

    row: dict[str, Any]
    request: dict[str, Any]

    @classmethod
    def of(cls, report: MachineReport, namespace: str, *, may_compile: bool) -> "Received":
        """Return what is stored of a report. Raises `invalid_request` for one that could not be read back."""
        (name, tag), request = split_reference(report.model), request_of(report)
        try:
            json.dumps(request, allow_nan=False, ensure_ascii=False).encode()
        except ValueError as error:
            raise Problem("invalid_request", f"The report's options are not plain JSON: {error}.") from None
        row = report.model_dump(include=_AS_REPORTED)
        row |= {"namespace": namespace, "name": name, "tag": tag, "machine": report.id, "may_compile": may_compile}
        row |= {"asked": digest_of(options_of(report))[:16], "kind": digest_of(request)[:32]}
        versions = {"version": report.version, "failed_version": report.failed_version}
        return cls(row | {column: each and each.rpartition(":")[2] for column, each in versions.items()}, request)


def store_reports(database: Database, settings: Settings, batch: Sequence[Received]) -> None:
    """Write reports of any namespaces. One about a model that does not exist is dropped."""
    by_model: dict[tuple[str, str], list[Received]] = defaultdict(list)
    for each in batch:
        by_model[each.row["namespace"], each.row["name"]].append(each)
    with database.write(durable=False) as connection:
        for (namespace, name), reports in by_model.items():
            _ModelIntake(database, connection, settings, namespace, name).take(reports)


class _ModelIntake:
    def __init__(
        self, database: Database, connection: Connection, settings: Settings, namespace: str, name: str
    ) -> None:
        self._connection, self._settings = connection, settings
        self._namespace, self._name = namespace, name
        self._model = {"namespace": namespace, "name": name}
        self._now = database.now()

    def take(self, reports: Sequence[Received]) -> None:
        """Store the reports, and act on them."""
        connection = self._connection
        aliases = [Alias.of(row) for row in connection.execute(_ALIASES, self._model)]
        if not (aliases or connection.scalar(select(model_versions.c.version).filter_by(**self._model).limit(1))):
            return
        kinds = self._store_kinds({each.row["kind"]: each.request for each in reports}, aliases)
        rows = {}
        for row, _ in reports:
            own = {"reported_at": self._now, "kind": row["kind"] if row["kind"] in kinds else ""}
            rows[row["tag"], row["machine"], row["asked"]] = row | own
        upsert(connection, machine_reports, list(rows.values()))
        for each in reports:
            if each.row["failed_key"] and each.row["kind"] in kinds:
                self._note_failure(each)
        tried = {(row["tag"], row[column]) for row in rows.values() for column in ("version", "failed_version")}
        for alias in aliases:
            if alias.candidate and (alias.alias, alias.candidate) in tried:
                self._halt_if_failing(alias)

    def _store_kinds(self, requests: dict[str, dict[str, Any]], aliases: list[Alias]) -> set[str]:
        """Return the kinds for which there was room."""
        connection = self._connection
        known = set(connection.scalars(_KINDS, {**self._model, "kinds": list(requests)}))
        new = [kind for kind in requests if kind not in known]
        if new:
            stored = select(machine_kinds.c.kind).filter_by(**self._model)
            del new[max(MAX_KINDS - count_of(connection, stored), 0) :]
        rows = [
            self._model | {"kind": kind, "request": requests[kind], "seen_at": self._now} for kind in (*known, *new)
        ]
        if rows:
            upsert(connection, machine_kinds, rows)
        if new and builds_for_fleet(connection, **self._model):
            released = {
                version for each in aliases if each.alias != LATEST for version in (each.version, each.candidate)
            }
            for version in filter(None, released):
                for kind in new:
                    add_task(connection, self._now, **self._model, version=version, kind=kind, failed_key="")
        return {*known, *new}

    def _note_failure(self, report: Received) -> None:
        row, version = report.row, report.row["failed_version"]
        task = {"version": version, "kind": row["kind"], "failed_key": row["failed_key"]}
        is_real = is_result_of(self._connection, self._namespace, self._name, version, row["failed_key"])
        if is_real and add_task(self._connection, self._now, **self._model, **task):
            about = {"version": f"{self._name}:{version}", "key": row["failed_key"], "problem": row["problem"]}
            self._call_back("device.failed", about | {"machine": describe(report.request).model_dump()})

    def _halt_if_failing(self, rollout: Alias) -> None:
        terms, (failed, running) = rollout.terms, trials(self._namespace, rollout)
        if not (terms and (failures := count_of(self._connection, failed))):
            return
        # With more than so many, it would not halt anyway.
        enough = math.ceil(failures / terms.max_failures) + terms.min_machines if terms.max_failures else None
        machines = failures + count_of(self._connection, running.limit(enough))
        if not terms.must_halt(machines, failures):
            return
        version, alias = f"{self._name}:{rollout.candidate}", f"{self._name}:{rollout.alias}"
        reason = f"{version} has failed on {failures} of the {machines} machines that tried it."
        place = self._model | {"alias": rollout.alias}
        move_alias(self._connection, self._now, place, AliasTarget(version=rollout.version), None, reason)
        self._call_back(
            "rollout.halted", {"alias": alias, "version": version, "machines": machines, "failures": failures}
        )

    def _call_back(self, event: Event, about: dict[str, Any]) -> None:
        hooks = self._settings.callbacks_of(self._namespace, event)
        add_event(self._connection, self._now, hooks, self._namespace, event, about)
