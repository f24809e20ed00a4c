"""The index's tables as they are now. Every change needs a migration. Times are seconds since 1970."""

from sqlalchemy import JSON, Column, Double, Index, Integer, MetaData, String, Table, Text

metadata = MetaData()

artifacts = Table(
    "artifacts",
    metadata,
    Column("namespace", String, primary_key=True),
    Column("key", String, primary_key=True),
    Column("manifest", Text, nullable=False),
    Column("created_at", Double, nullable=False),
)

aliases = Table(
    "aliases",
    metadata,
    Column("namespace", String, primary_key=True),
    Column("request_key", String, primary_key=True),
    Column("key", String, nullable=False),
)

# A blob exists for as long as something holds it.
holds = Table(
    "holds",
    metadata,
    Column("namespace", String, primary_key=True),
    Column("digest", String, primary_key=True),
    Column("owner", String, primary_key=True),
    Column("expires_at", Double),
    Index("holds_by_owner", "owner"),
    Index("holds_by_expiry", "expires_at"),
)

jobs = Table(
    "jobs",
    metadata,
    Column("id", String, primary_key=True),
    Column("namespace", String, nullable=False),
    # Set only while the job is active, so that identical requests find it and no second one starts.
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
    Index("jobs_by_identity", "namespace", "identity", unique=True),
    Index("jobs_by_time", "namespace", "created_at"),
)
