"""Store format 6: the chunk index of a blob."""

from alembic import op
from sqlalchemy import Column, LargeBinary

revision = "6"
down_revision = "5"


def upgrade() -> None:
    op.add_column("blobs", Column("chunks", LargeBinary))
