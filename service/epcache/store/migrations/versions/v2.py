"""Store format 2: named models."""

from alembic import op
from sqlalchemy import JSON, Column, Double, String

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
