"""Store format 3: the proofs that failed under each key, versioned records, and a job's tasks."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Integer, String, Text

revision = "3"
down_revision = "2"


def upgrade() -> None:
    op.create_table(
        "disproofs",
        Column("namespace", String, primary_key=True),
        Column("key", String, primary_key=True),
        Column("record", Text, nullable=False),
    )
    op.create_table("store_format", Column("format", Integer, nullable=False))
    op.add_column("jobs", Column("record", JSON))
    op.add_column("model_versions", Column("record", JSON))
    op.add_column("pools", Column("options", JSON))
    op.create_table(
        "tasks",
        Column("job", String, primary_key=True),
        Column("position", Integer, primary_key=True, autoincrement=False),
        Column("namespace", String, nullable=False),
        Column("positions", JSON, nullable=False),
        Column("builds", Integer, nullable=False),
        Column("key", String, nullable=False),
        Column("need", Text, nullable=False),
        Column("turn", Integer, nullable=False),
        Column("pool", String),
        Column("deaths", Integer, nullable=False),
        Column("is_enqueued", Boolean, nullable=False),
        Column("worker", String),
        Column("phase", String),
        Column("log", Text, nullable=False),
    )
    op.create_index("tasks_by_key", "tasks", ["namespace", "key"])
