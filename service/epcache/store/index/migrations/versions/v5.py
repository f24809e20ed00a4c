"""Store format 5: agents, and what each of their tokens has built."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Double, String, Text

revision = "5"
down_revision = "4"


def upgrade() -> None:
    op.add_column("tokens", Column("withdrawn", Boolean))
    op.create_table(
        "agents",
        Column("id", String, primary_key=True),
        Column("namespace", String, nullable=False),
        Column("token", String, nullable=False),
        Column("name", String, nullable=False),
        Column("toolchain", String, nullable=False),
        Column("announcement", Text, nullable=False),
        Column("joined_at", Double, nullable=False),
        Column("seen_at", Double, nullable=False),
        Column("has_left", Boolean, nullable=False),
        Column("task", String),
        Column("busy_until", Double, nullable=False),
        Column("call_id", String),
        Column("call", Text),
        Column("answer", Text),
    )
    op.create_index("agents_by_namespace", "agents", ["namespace"])
    op.create_table(
        "agent_builds",
        Column("token", String, primary_key=True),
        Column("key", String, primary_key=True),
        Column("model", String, primary_key=True),
        Column("files", JSON, nullable=False),
        Column("embedded", String),
    )
