"""The index's tables as they are now. Every change needs a migration. Times are seconds since 1970."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
)

FORMAT = 9
"""The migration that gives these tables."""
OLDEST_READER = 9
"""The earliest format whose release can work on these tables. A migration that only adds leaves it as it is."""

metadata = MetaData()

# Every release reads `alembic_version`, so that holds the oldest reader, and this the format.
store_format = Table("store_format", metadata, Column("format", Integer, nullable=False))

# One row. The object store has the same id, and refuses any other index.
index_identity = Table(
    "index_identity",
    metadata,
    Column("id", String, nullable=False),
    # An earlier release made the index, so its store may not name it yet.
    Column("predates_binding", Boolean, nullable=False),
)

artifacts = Table(
    "artifacts",
    metadata,
    Column("namespace", String, primary_key=True),
    Column("key", String, primary_key=True),
    Column("manifest", Text, nullable=False),
    Column("used_at", Double, nullable=False),
    Column("pinned", Boolean, nullable=False),
    # For people to find it by. Store format 1 left them null.
    Column("title", String),
    Column("target", String),
    # These two and the title find an artifact's nearest relative. Releases before format 4 leave them null.
    Column("source_digest", String),
    Column("graph_digest", String),
    # Its shapes and other options, for a search.
    Column("labels", Text),
    Index("artifacts_by_use", "used_at"),
    Index("artifacts_by_source", "namespace", "source_digest"),
    Index("artifacts_by_graph", "namespace", "graph_digest"),
    Index("artifacts_by_title", "namespace", "title"),
)

# Every source that has led to an artifact, so that a version finds those which a re-export of it shares.
artifact_sources = Table(
    "artifact_sources",
    metadata,
    Column("namespace", String, primary_key=True),
    Column("source_digest", String, primary_key=True),
    Column("key", String, primary_key=True),
    Index("artifact_sources_by_key", "namespace", "key"),
)

bundles = Table(
    "bundles",
    metadata,
    Column("namespace", String, primary_key=True),
    Column("key", String, primary_key=True),
    # `BundleLayout`, which never changes under a key.
    Column("layout", Text, nullable=False),
    # `BundleContents`; null until the bundle is first put together.
    Column("contents", Text),
    # The job whose results it has yet to take.
    Column("job", String),
    Column("title", String, nullable=False),
    Column("target", String, nullable=False),
    Column("used_at", Double, nullable=False),
    Column("pinned", Boolean, nullable=False),
    Index("bundles_by_use", "used_at"),
    Index("bundles_by_job", "job"),
)

bundle_members = Table(
    "bundle_members",
    metadata,
    Column("namespace", String, primary_key=True),
    Column("bundle", String, primary_key=True),
    Column("artifact", String, primary_key=True),
    Index("bundle_members_by_artifact", "namespace", "artifact"),
)

aliases = Table(
    "aliases",
    metadata,
    Column("namespace", String, primary_key=True),
    Column("request_key", String, primary_key=True),
    Column("key", String, nullable=False),
    Index("aliases_by_key", "namespace", "key"),
)

# A row stays when its artifact is evicted or deleted.
disproofs = Table(
    "disproofs",
    metadata,
    Column("namespace", String, primary_key=True),
    Column("key", String, primary_key=True),
    Column("record", Text, nullable=False),
)

# Every build that a key has had. A row outlives its artifact, as copies do.
published_builds = Table(
    "published_builds",
    metadata,
    Column("namespace", String, primary_key=True),
    Column("key", String, primary_key=True),
    # The digest of the first of the `files`, which names the others.
    Column("model", String, primary_key=True),
    Column("files", JSON, nullable=False),
    Column("embedded", String),
    Column("repairs", JSON, nullable=False),
    Column("published_at", Double, nullable=False),
)

# Every source that has led to a key, whether or not that has or ever had an artifact.
key_sources = Table(
    "key_sources",
    metadata,
    Column("namespace", String, primary_key=True),
    Column("key", String, primary_key=True),
    # A digest of `files`, which are the sorted digests of the model and its weight files. `digest` is the first.
    Column("source", String, primary_key=True),
    Column("digest", String, nullable=False),
    Column("files", JSON, nullable=False),
    Column("provider", String, nullable=False),
    Index("key_sources_by_digest", "namespace", "digest"),
)

blobs = Table(
    "blobs",
    metadata,
    Column("namespace", String, primary_key=True),
    Column("digest", String, primary_key=True),
    Column("size", BigInteger, nullable=False),
    # The store's stamp when the content was last known to be right; null once it is known to be wrong.
    Column("stamp", String),
    # `Outline`, for a model of a folder.
    Column("outline", Text),
    # Its content-defined chunks, once a client has asked for them.
    Column("chunks", LargeBinary),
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
    # `JobRecord`.
    Column("record", JSON, nullable=False),
    Column("results", JSON, nullable=False),
    Column("problem", JSON),
    # By position, the result or problem of each build that is done, until the job ends.
    Column("outcomes", JSON, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("started_at", Double),
    Column("finished_at", Double),
    Column("log", Text, nullable=False),
    # Once the job has ended, what `identity` was, so that a fleet of devices does not repeat a compile that failed.
    Column("past_identity", String),
    # For people to find it by, as in `artifacts`.
    Column("title", String),
    Column("targets", String),
    Column("labels", Text),
    # `Actor`.
    Column("asked_by", JSON),
    # The keys of the bundles that are made of its results.
    Column("bundles", JSON),
    Index("jobs_by_past_identity", "namespace", "past_identity"),
    Index("jobs_by_identity", "namespace", "identity", unique=True),
    Index("jobs_by_time", "namespace", "created_at"),
    Index("jobs_by_status", "status"),
)

# The builds of an active job that have no outcome yet.
tasks = Table(
    "tasks",
    metadata,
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
    Index("tasks_by_key", "namespace", "key"),
)

# A version's `source` never changes; its `defaults` may.
model_versions = Table(
    "model_versions",
    metadata,
    Column("namespace", String, primary_key=True),
    Column("name", String, primary_key=True),
    Column("version", String, primary_key=True),
    Column("source", JSON, nullable=False),
    Column("sizes", JSON, nullable=False),
    # The options that are set.
    Column("defaults", JSON, nullable=False),
    Column("created_at", Double, nullable=False),
    # For a bundle, its digests by path. The `model` in `source` is then a digest of those.
    Column("folder", JSON),
    # Whether devices may download it. Null means no.
    Column("device_source", Boolean),
    # Those of `Credits` that are set.
    Column("credits", JSON),
)

model_aliases = Table(
    "model_aliases",
    metadata,
    Column("namespace", String, primary_key=True),
    Column("name", String, primary_key=True),
    Column("alias", String, primary_key=True),
    Column("version", String, nullable=False),
    # During a rollout, the version that some machines get instead, and its `RolloutTerms`.
    Column("candidate", String),
    Column("rollout", JSON),
)

alias_moves = Table(
    "alias_moves",
    metadata,
    Column("namespace", String, primary_key=True),
    Column("name", String, primary_key=True),
    Column("alias", String, primary_key=True),
    Column("number", Integer, primary_key=True, autoincrement=False),
    # `AliasMove`.
    Column("record", JSON, nullable=False),
)

model_settings = Table(
    "model_settings",
    metadata,
    Column("namespace", String, primary_key=True),
    Column("name", String, primary_key=True),
    Column("build_for_fleet", Boolean, nullable=False),
)

# What a version was resolved to: the key of an artifact or a bundle, or the request key of a build that it started.
version_results = Table(
    "version_results",
    metadata,
    Column("namespace", String, primary_key=True),
    Column("key", String, primary_key=True),
    Column("name", String, primary_key=True),
    Column("version", String, primary_key=True),
    # A bundle with buckets does, for the inputs that none of them takes.
    Column("holds_source", Boolean, nullable=False),
)

# The Hub's and OCI's clients come back with only a commit or a digest. This leads from there to what they chose.
snapshot_digests = Table(
    "snapshot_digests",
    metadata,
    Column("namespace", String, primary_key=True),
    Column("name", String, primary_key=True),
    Column("digest", String, primary_key=True),
    Column("commit_id", String, primary_key=True),
    Column("form", String, primary_key=True),
    Column("version", String, nullable=False),
    Column("target", String, nullable=False),
    Column("toolchain", String),
    # For a layer of an image, the ETag of that tar. Its digest takes reading all of it.
    Column("layer", String),
    Column("noted_at", Double, nullable=False),
)

# The last report of each machine, for each way in which it asks for a model.
machine_reports = Table(
    "machine_reports",
    metadata,
    Column("namespace", String, primary_key=True),
    Column("name", String, primary_key=True),
    Column("tag", String, primary_key=True),
    Column("machine", String, primary_key=True),
    # A digest of its options.
    Column("asked", String, primary_key=True),
    Column("kind", String, nullable=False),
    # Its token has a miss built.
    Column("may_compile", Boolean, nullable=False),
    Column("version", String),
    Column("target", String),
    Column("key", String),
    Column("origin", String, nullable=False),
    Column("problem", String),
    Column("failed_version", String),
    Column("failed_key", String),
    Column("self_test", String, nullable=False),
    Column("load_seconds", Double),
    Column("reported_at", Double, nullable=False),
    Index("machine_reports_by_time", "reported_at"),
    Index("machine_reports_by_failure", "namespace", "name", "tag", "failed_version"),
)

machine_kinds = Table(
    "machine_kinds",
    metadata,
    Column("namespace", String, primary_key=True),
    Column("name", String, primary_key=True),
    Column("kind", String, primary_key=True),
    # The fields of their `ResolveRequest`, without the model.
    Column("request", JSON, nullable=False),
    Column("seen_at", Double, nullable=False),
)

# A build that a kind of machine lacks, or a proof of an artifact that has failed on it. Each is asked for once.
fleet_tasks = Table(
    "fleet_tasks",
    metadata,
    Column("namespace", String, primary_key=True),
    Column("name", String, primary_key=True),
    Column("version", String, primary_key=True),
    Column("kind", String, primary_key=True),
    # Empty for a build.
    Column("failed_key", String, primary_key=True),
    # Null once it is done.
    Column("due_at", Double),
    Index("fleet_tasks_by_time", "due_at"),
)

deliveries = Table(
    "deliveries",
    metadata,
    Column("id", String, primary_key=True),
    Column("namespace", String, nullable=False),
    Column("hook", String, nullable=False),
    Column("direction", String, nullable=False),
    # The same in a repeat.
    Column("identity", String, nullable=False),
    # Deliveries of one lane, which are those of one model, take turns.
    Column("lane", String, nullable=False),
    Column("subject", String, nullable=False),
    Column("event", JSON, nullable=False),
    Column("status", String, nullable=False),
    # These four are set as the work goes on.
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

# What hooks have put into registries. A bundle has a row for each of its artifacts.
registry_results = Table(
    "registry_results",
    metadata,
    Column("hook", String, primary_key=True),
    Column("lane", String, primary_key=True),
    Column("place", String, primary_key=True),
    Column("key", String, primary_key=True),
    Column("namespace", String, nullable=False),
    # `ReportedResult`.
    Column("record", JSON, nullable=False),
    Index("registry_results_by_key", "namespace", "key"),
)

# Workers that offer the same targets within the same limits form a pool, and share a queue.
pools = Table(
    "pools",
    metadata,
    Column("name", String, primary_key=True),
    Column("offers", JSON, nullable=False),
    Column("announced_at", Double, nullable=False),
    # The names of those that its release knows.
    Column("options", JSON, nullable=False),
)

workers = Table(
    "workers",
    metadata,
    Column("id", String, primary_key=True),
    Column("pool", String, nullable=False),
    Column("host", String, nullable=False),
    Column("jobs", Integer, nullable=False),
    Column("memory", BigInteger, nullable=False),
    Column("draining", Boolean, nullable=False),
    Column("expires_at", Double, nullable=False),
)

claims = Table(
    "claims",
    metadata,
    Column("name", String, primary_key=True),
    Column("owner", String, nullable=False),
    Column("expires_at", Double, nullable=False),
)

tokens = Table(
    "tokens",
    metadata,
    Column("id", String, primary_key=True),
    Column("digest", String, nullable=False),
    Column("name", String, nullable=False),
    Column("namespace", String, nullable=False),
    Column("scope", String, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double),
    Column("revoked", Boolean, nullable=False),
    # True once all that its agents have built and proven is withdrawn.
    Column("withdrawn", Boolean),
)

# One row for each run of an agent. It stays when that ends, since a hit needs its target's fingerprint.
agents = Table(
    "agents",
    metadata,
    Column("id", String, primary_key=True),
    Column("namespace", String, nullable=False),
    Column("token", String, nullable=False),
    Column("name", String, nullable=False),
    Column("toolchain", String, nullable=False),
    Column("announcement", Text, nullable=False),
    Column("joined_at", Double, nullable=False),
    Column("seen_at", Double, nullable=False),
    Column("has_left", Boolean, nullable=False),
    # The rest counts only until `busy_until`, which the task's worker renews.
    Column("task", String),
    Column("busy_until", Double, nullable=False),
    Column("call_id", String),
    Column("call", Text),
    Column("answer", Text),
    Index("agents_by_namespace", "namespace"),
)

# The files that a token's agents have built. A row outlives its artifact, as copies do.
agent_builds = Table(
    "agent_builds",
    metadata,
    Column("token", String, primary_key=True),
    Column("key", String, primary_key=True),
    # The digest of the first of the `files`, which names the others.
    Column("model", String, primary_key=True),
    Column("files", JSON, nullable=False),
    Column("embedded", String),
)

tallies = Table(
    "tallies",
    metadata,
    Column("namespace", String, primary_key=True),
    Column("name", String, primary_key=True),
    Column("total", Double, nullable=False),
)

# Histograms of all workers' compiles, which any API process can then report.
measurements = Table(
    "measurements",
    metadata,
    Column("name", String, primary_key=True),
    Column("target", String, primary_key=True),
    # Counts the values up to 2 to this power, and above the power before.
    Column("power", Integer, primary_key=True, autoincrement=False),
    Column("count", BigInteger, nullable=False),
    Column("total", Double, nullable=False),
)
