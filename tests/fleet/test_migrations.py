"""The index of each earlier format, on SQLite and on PostgreSQL. The rows are those of the fixture stores."""

import contextlib
import json
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import MetaData, create_engine, select, text

from epcache.config.settings import Settings
from epcache.store.index import database, schema
from epcache.store.index.database import Database, postgres_url, sqlite_url
from epcache.store.index.records import JobRecord
from epcache.store.namespace.cache import Cache
from epcache.store.store import Store
from epcache_base.problems import Problem
from epcache_client import Build
from epcache_client.protocol.models import Defaults
from support.infrastructure import BUCKET
from support.servers import AVX2, ok

FIXTURES = Path(__file__).parents[1] / "fixtures"


class OldIndex(contextlib.ExitStack):
    """A fixture store, with its index copied to the PostgreSQL at `address` if there is one."""

    def __init__(self, number, folder, address=None):
        super().__init__()
        subprocess.run(["tar", "xf", FIXTURES / f"store-{number}.tar.xz"], cwd=folder, check=True)
        self.data = folder / "data"
        self.expected = json.loads((self.data / "expected.json").read_text())
        self._connect(sqlite_url(self.data / "index.sqlite"))
        if address:
            rows = {name: self.rows(name) for name in self.tables if name in schema.metadata.tables}
            (oldest_reader,) = self.rows("alembic_version")
            self._connect(postgres_url(address), number)
            self.execute(self.tables["alembic_version"].update().values(oldest_reader))
            for name, each in rows.items():
                self.execute(self.tables[name].delete())
                if each:
                    self.execute(self.tables[name].insert(), each)

    def rows(self, name):
        with self.engine.connect() as connection:
            return [row._asdict() for row in connection.execute(select(self.tables[name]))]

    def execute(self, *statement):
        with self.engine.begin() as connection:
            connection.execute(*statement)

    def _connect(self, url, new_format=None):
        self.url, self.engine, metadata = url, create_engine(url), MetaData()
        self.callback(self.engine.dispose)
        if new_format:
            config = Config()
            config.set_main_option("script_location", "epcache.store.index:migrations")
            with self.engine.begin() as connection:
                config.attributes.update(connection=connection, stored_format=0)
                command.upgrade(config, str(new_format))
        metadata.reflect(self.engine)
        self.tables = metadata.tables


@pytest.fixture(params=["sqlite", "postgresql"])
def old_index(request, tmp_path):
    address = request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None
    with contextlib.ExitStack() as stack:
        yield lambda number: stack.enter_context(OldIndex(number, tmp_path, address))


@pytest.mark.parametrize("number", range(1, 8))
def test_each_job_has_the_builds_that_it_had(old_index, number):
    old = old_index(number)
    before = {
        job["id"]: (job["status"], [Build(**each) for each in job["request"]["builds"]]) for job in old.rows("jobs")
    }
    assert {"queued", "running", "succeeded"} == {status for status, _ in before.values()}
    with contextlib.closing(Database(old.url)) as new, new.read() as connection:
        jobs = connection.execute(select(schema.jobs)).all()
        assert {job.id: (job.status, JobRecord.model_validate(job.record).request().builds) for job in jobs} == before
        # Every earlier release refuses an index whose number here is above its own format.
        assert int(connection.scalar(text("SELECT version_num FROM alembic_version"))) >= 8


def test_what_a_fleet_of_several_releases_left_is_joined(old_index, monkeypatch):
    old = old_index(7)
    jobs, versions = old.tables["jobs"], old.tables["model_versions"]
    ended, waiting = (task["job"] for task in old.rows("tasks"))
    old.execute(jobs.update().filter_by(id=ended).values(status="cancelled"))  # which left its task
    build = {"model": "a" * 64, "files": {"w": "b" * 64}, "target": AVX2, "dims": {"n": 1}, "memory_budget": 1 << 30}
    request = {"builds": [build | {"verify": "outputs", "allow_cpu": False, "tolerance": 0}], "share_weights": True}
    old.execute(text("UPDATE jobs SET record = NULL WHERE id = :id"), {"id": waiting})
    old.execute(jobs.update().filter_by(id=waiting).values(request=request))
    released = {"dims": {"n": 1}, "shapes": {}, "verify": "load", "tolerance": None}
    for name, options in (("m", {"memory_budget": 1 << 30}), ("z", {"sparsity": 2})):
        record = {"format": 1, "options": options}
        old.execute(versions.update().filter_by(name=name).values(defaults=released, record=record))
    old.execute(old.tables["pools"].insert(), {"name": "old", "offers": {}, "announced_at": 1})
    if is_shared := old.url.get_backend_name() != "sqlite":
        old.execute(
            text("CREATE SCHEMA dbos; CREATE TABLE dbos.workflow_status AS SELECT unnest('{job,build}'::text[]) name")
        )

    monkeypatch.setattr("epcache.store.store.open_database", lambda _: Database(old.url))
    with contextlib.closing(Store(settings := Settings(data_dir=old.data))) as store, store.database.read() as index:
        cache = Cache(settings, store, "default")
        order = cache.jobs.get(waiting).order
        assert (order.builds, order.share_weights) == ([Build(**request["builds"][0])], True)
        assert cache.models.for_building("m:1").defaults == Defaults(**released, memory_budget="1GiB")
        assert cache.models.get("z:1").defaults == Defaults(**released)
        with pytest.raises(Problem, match="A newer epcache gave z:1 the defaults 'sparsity'"):
            cache.models.for_building("z:1")
        assert index.scalars(select(schema.tasks.c.job)).all() == [waiting]
        assert index.scalars(select(schema.pools.c.options)).all() == [[]]
        assert not is_shared or index.scalars(text("SELECT name FROM dbos.workflow_status")).all() == ["build"]


def test_nothing_is_migrated_under_a_live_worker_of_an_earlier_release(old_index, monkeypatch):
    old = old_index(7)

    def at_each_look(lease):
        def set_lease(_):
            old.execute(old.tables["workers"].update().values(expires_at=time.time() + lease))

        old.execute(old.tables["workers"].update().values(expires_at=time.time() + 30))
        monkeypatch.setattr(
            database, "time", SimpleNamespace(time=time.time, monotonic=time.monotonic, sleep=set_lease)
        )

    at_each_look(lease=31)
    with pytest.raises(Problem, match="Stop all its servers and workers"):
        Database(old.url)
    assert old.rows("store_format") == [{"format": 7}]
    at_each_look(lease=-1)  # it was killed
    Database(old.url).close()
    assert old.rows("store_format") == [{"format": schema.FORMAT}]


@pytest.mark.parametrize("number", [2, 7], ids=["without tasks", "with tasks"])
def test_a_fleet_finishes_the_running_job_and_the_queued_one(fleet, tmp_path, number):
    with OldIndex(number, tmp_path, fleet.settings["database_url"]) as old:
        if "tasks" in old.tables:  # DBOS's tables are not copied
            old.execute(old.tables["tasks"].update().values(is_enqueued=False))
        if "index_identity" in old.tables:
            old.execute(old.tables["index_identity"].update().values(predates_binding=True))
    for file in old.data.glob("blobs/*/*/*"):
        key = f"{fleet.prefix}/{file.relative_to(old.data)}"
        fleet.s3.client.put_object(Bucket=BUCKET, Key=key, Body=file.read_bytes())
    server = fleet.server(jobs=2)
    server.http.headers["Authorization"] = f"Bearer {old.expected['token']}"
    assert [server.finished({"url": url})["status"] for url in old.expected["jobs"]] == ["succeeded"] * 2
    assert ok(server.http.get("/v1/models/m:prod"))["version"] == "1"
