"""Store format 1."""

from alembic import op
from sqlalchemy import JSON, Column, Double, Integer, String, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "artifacts",
        Column("namespace", String, primary_key=True),
        Column("key", String, primary_key=True),
        Column("manifest", Text, nullable=False),
        Column("created_at", Double, nullable=False),
    )
    op.create_table(
        "aliases",
        Column("namespace", String, primary_key=True),
        Column("request_key", String, primary_key=True),
        Column("key", String, nullable=False),
    )
    op.create_table(
        "holds",
        Column("namespace", String, primary_key=True),
        Column("digest", String, primary_key=True),
        Column("owner", String, primary_key=True),
        Column("expires_at", Double),
    )
    op.create_index("holds_by_owner", "holds", ["owner"])
    op.create_index("holds_by_expiry", "holds", ["expires_at"])
    op.create_table(
        "jobs",
        Column("id", String, primary_key=True),
        Column("namespace", String, nullable=False),
        Column("identity", String),
        Column("status", String, nullable=False),
        Column("phase", String),
        Column("request", JSON, nullable=False),
        Column("results", JSON, nullable=False),
        Column("problem", JSON),
        Column("attempts", Integer, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("started_at", Double),
        Column("finished_at", Double),
        Column("log", Text, nullable=False),
    )
    op.create_index("jobs_by_identity", "jobs", ["namespace", "identity"], unique=True)
    op.create_index("jobs_by_time", "jobs", ["namespace", "created_at"])
