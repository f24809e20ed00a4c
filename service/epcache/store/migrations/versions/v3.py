"""Store format 3: the proofs that failed under each key."""

from alembic import op
from sqlalchemy import Column, String, Text

revision = "3"
down_revision = "2"


def upgrade() -> None:
    op.create_table(
        "disproofs",
        Column("namespace", String, primary_key=True),
        Column("key", String, primary_key=True),
        Column("record", Text, nullable=False),
    )
