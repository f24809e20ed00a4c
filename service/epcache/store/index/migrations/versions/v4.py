"""Store format 4: bundles, the outlines of models, and what finds an artifact's nearest relative."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Double, String, Text

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.add_column("artifacts", Column("source_digest", String))
    op.add_column("artifacts", Column("graph_digest", String))
    op.create_index("artifacts_by_source", "artifacts", ["namespace", "source_digest"])
    op.create_index("artifacts_by_graph", "artifacts", ["namespace", "graph_digest"])
    op.create_index("artifacts_by_title", "artifacts", ["namespace", "title"])
    op.add_column("blobs", Column("outline", Text))
    op.add_column("model_versions", Column("folder", JSON))
    op.create_table(
        "bundles",
        Column("namespace", String, primary_key=True),
        Column("key", String, primary_key=True),
        Column("layout", Text, nullable=False),
        Column("contents", Text),
        Column("job", String),
        Column("title", String, nullable=False),
        Column("target", String, nullable=False),
        Column("used_at", Double, nullable=False),
        Column("pinned", Boolean, nullable=False),
    )
    op.create_index("bundles_by_use", "bundles", ["used_at"])
    op.create_index("bundles_by_job", "bundles", ["job"])
    op.create_table(
        "bundle_members",
        Column("namespace", String, primary_key=True),
        Column("bundle", String, primary_key=True),
        Column("artifact", String, primary_key=True),
    )
    op.create_index("bundle_members_by_artifact", "bundle_members", ["namespace", "artifact"])
