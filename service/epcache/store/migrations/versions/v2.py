"""Store format 2: named models, and the hooks' deliveries."""

from alembic import op
from sqlalchemy import JSON, Column, Double, Index, Integer, String

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.add_column("jobs", Column("past_identity", String))
    op.create_index("jobs_by_past_identity", "jobs", ["namespace", "past_identity"])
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
