"""Store format 2: named models, the hooks' deliveries, and what the console counts and searches."""

import contextlib
import json

from alembic import op
from sqlalchemy import JSON, Column, Double, Index, Integer, String, column, select, table

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.add_column("jobs", Column("past_identity", String))
    op.create_index("jobs_by_past_identity", "jobs", ["namespace", "past_identity"])
    for name, added in (("artifacts", "title"), ("artifacts", "target"), ("jobs", "title"), ("jobs", "targets")):
        op.add_column(name, Column(added, String))
    _describe_stored_rows()
    op.create_table(
        "tallies",
        Column("namespace", String, primary_key=True),
        Column("name", String, primary_key=True),
        Column("total", Double, nullable=False),
    )
    op.create_table(
        "model_versions",
        Column("namespace", String, primary_key=True),
        Column("name", String, primary_key=True),
        Column("version", String, primary_key=True),
        Column("source", JSON, nullable=False),
        Column("sizes", JSON, nullable=False),
        Column("defaults", JSON, nullable=False),
        Column("created_at", Double, nullable=False),
    )
    op.create_table(
        "model_aliases",
        Column("namespace", String, primary_key=True),
        Column("name", String, primary_key=True),
        Column("alias", String, primary_key=True),
        Column("version", String, nullable=False),
    )
    op.create_table(
        "deliveries",
        Column("id", String, primary_key=True),
        Column("namespace", String, nullable=False),
        Column("hook", String, nullable=False),
        Column("direction", String, nullable=False),
        Column("identity", String, nullable=False),
        Column("lane", String, nullable=False),
        Column("subject", String, nullable=False),
        Column("event", JSON, nullable=False),
        Column("status", String, nullable=False),
        Column("version", JSON),
        Column("source", JSON),
        Column("model", String),
        Column("job", String),
        Column("faults", Integer, nullable=False),
        Column("problem", JSON),
        Column("reason", String),
        Column("created_at", Double, nullable=False),
        Column("due_at", Double, nullable=False),
        Column("finished_at", Double),
        Index("deliveries_by_identity", "hook", "identity"),
        Index("deliveries_by_lane", "lane"),
        Index("deliveries_by_time", "namespace", "created_at"),
        Index("deliveries_by_status", "status", "due_at"),
    )


def _describe_stored_rows() -> None:
    """Format 1 kept no artifact's name, so those get only their target."""
    index = op.get_bind()
    artifacts = table("artifacts", *map(column, ("namespace", "key", "manifest", "target")))
    for namespace, key in index.execute(select(artifacts.c.namespace, artifacts.c.key)).all():
        row = (artifacts.c.namespace == namespace) & (artifacts.c.key == key)
        with contextlib.suppress(ValueError, LookupError, TypeError):  # fsck reports a damaged one
            target = json.loads(index.execute(select(artifacts.c.manifest).where(row)).scalar_one())["target"]
            index.execute(artifacts.update().where(row).values(target=target))
    jobs = table("jobs", column("id"), column("request", JSON), column("title"), column("targets"))
    for job_id, order in index.execute(select(jobs.c.id, jobs.c.request)).all():
        names, targets = (dict.fromkeys(build[field] for build in order["builds"]) for field in ("name", "target"))
        described = {"title": ", ".join(filter(None, names)) or None, "targets": " ".join(targets)}
        index.execute(jobs.update().where(jobs.c.id == job_id).values(described))
