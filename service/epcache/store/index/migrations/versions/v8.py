"""Store format 8: one column for a job's builds and one for a version's defaults. No earlier release can use it."""

from collections.abc import Iterator, Mapping
from typing import Any

from alembic import op
from sqlalchemy import JSON, Select, column, inspect, select, table, tuple_

revision = "8"
down_revision = "7"

_PAGE = 500
_SOURCE = ("model", "files", "samples")
# Format 2 wrote out every option that it had. A record has only those that are set.
_UNSET: dict[str, Any] = {
    **dict.fromkeys(("precision", "memory_budget", "tolerance", "name")),
    "dims": {},
    "shapes": {},
    "options": {},
    "toolchain": "default",
    "verify": "outputs",
    "allow_cpu": True,
    "embed": False,
    "force": False,
}


def upgrade() -> None:
    _give_jobs_records()
    _join_defaults()
    _clear_queue()
    with op.batch_alter_table("jobs") as jobs:
        jobs.alter_column("record", nullable=False)
        for name in ("request", "need", "pool", "round", "worker", "attempts"):
            jobs.drop_column(name)
    with op.batch_alter_table("model_versions") as versions:
        versions.drop_column("record")
    with op.batch_alter_table("pools") as pools:
        pools.alter_column("options", nullable=False)


def _give_jobs_records() -> None:
    jobs = table("jobs", column("id"), column("request", JSON), column("record", JSON))
    for row in _paged(select(jobs).where(jobs.c.record.is_(None)), "id"):
        builds = [
            {name: build[name] for name in _SOURCE if name in build} | {"options": _set_in(build), "fingerprint": None}
            for build in row.request["builds"]
        ]
        record = {"format": 1, "builds": builds, "share_weights": row.request.get("share_weights", False)}
        op.get_bind().execute(jobs.update().filter_by(id=row.id).values(record=record))


def _join_defaults() -> None:
    key = ("namespace", "name", "version")
    versions = table("model_versions", *map(column, key), column("defaults", JSON), column("record", JSON))
    for row in _paged(select(versions), *key):
        own = versions.update().filter_by(namespace=row.namespace, name=row.name, version=row.version)
        op.get_bind().execute(own.values(defaults=_set_in(row.defaults) | (row.record or {}).get("options", {})))


def _clear_queue() -> None:
    """Delete what stopped processes have left. An active job that has no task is given its tasks by a supervisor."""
    index = op.get_bind()
    op.execute("DELETE FROM workers")
    op.execute("DELETE FROM tasks WHERE job NOT IN (SELECT id FROM jobs WHERE status IN ('queued', 'running'))")
    # The pools stay, since a hit needs its target's fingerprint.
    op.execute("UPDATE pools SET options = '[]' WHERE options IS NULL")
    if index.dialect.name == "postgresql" and inspect(index).has_table("workflow_status", schema="dbos"):
        op.execute("DELETE FROM dbos.workflow_status WHERE name = 'job'")


def _set_in(fields: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in fields.items() if name not in _SOURCE}
    return {name: value for name, value in options.items() if (name, value) not in _UNSET.items()}


def _paged(query: Select[Any], *names: str) -> Iterator[Any]:
    order, last = [query.selected_columns[name] for name in names], ("",) * len(names)
    while rows := op.get_bind().execute(query.where(tuple_(*order) > last).order_by(*order).limit(_PAGE)).all():
        yield from rows
        last = tuple(getattr(rows[-1], name) for name in names)
