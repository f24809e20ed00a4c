"""What becomes of a job whose last able worker has gone."""

import contextlib
from types import SimpleNamespace

import pytest
from pydantic import SecretStr
from sqlalchemy import delete, insert, select

from epcache.app import lifecycle
from epcache.app.service import Service
from epcache.config.settings import Settings
from epcache.domain.results import Miss
from epcache.queue import supervisor
from epcache.queue.job_queue import Queue
from epcache.store.index import schema
from epcache.store.index.records import KNOWN_OPTIONS, JobRecord
from epcache.store.namespace import tasks
from support.catalogs import cpu, npu, offer, plan
from support.servers import eventually

WAIT = 30


class Scene:
    """One job of one task, and a clock that moves by five seconds before each look."""

    def __init__(self, service):
        self.service, self.database, self.jobs = service, service.store.database, service.cache("default").jobs
        self.clock = 0
        record = JobRecord.of(Miss([plan()], False, {}, []))
        with self.database.write() as connection:
            self.task = tasks.TaskId(self.jobs.add(connection, record, "identity", {}, None), 0)
            tasks.add(connection, "default", self.task.job, tasks.NewTask([0], "key", record.need([0])), "pool")
        self.change(is_enqueued=True)

    def change(self, **values):
        with self.database.write() as connection:
            tasks.change(connection, self.task, 1, **values)

    def execute(self, statement):
        with self.database.write() as connection:
            connection.execute(statement)

    def join(self, name, target, lease=1000, draining=False):
        pool = {"name": name, "offers": {"default": offer(target)}, "options": KNOWN_OPTIONS, "announced_at": 1}
        worker = {"id": name, "pool": name, "host": "", "jobs": 1, "memory": 1, "draining": draining}
        self.execute(insert(schema.pools).values(pool))
        self.execute(insert(schema.workers).values(**worker, expires_at=self.database.now() + lease))

    def after(self, seconds):
        for _ in range(seconds // 5):
            self.clock += 5
            self.watch.look()
        job = self.jobs.get(self.task.job)
        return job.status, job.problem.code if job.problem else job.phase


@pytest.fixture
def scene(tmp_path, monkeypatch):
    with contextlib.closing(Service(Settings(data_dir=tmp_path, jobs=0, worker_wait=0))) as service:
        made = Scene(service)
        monkeypatch.setattr(supervisor, "time", SimpleNamespace(monotonic=lambda: made.clock))
        own = supervisor.Supervisor(service.store, service.fleet, Queue(service.store, service.fleet), service.cache)
        made.watch = supervisor.AbsenceWatch(made.database, service.fleet, own, WAIT)
        yield made


@pytest.mark.parametrize(
    "state", [{"phase": None}, {"worker": "dead", "phase": "compile"}, {"phase": "agent"}], ids=str
)
def test_it_says_so_and_fails_after_the_wait(scene, state):
    scene.join("dead", cpu(), lease=-1)
    scene.join("unable", npu())
    scene.change(**state)
    assert scene.after(5) == scene.after(WAIT - 5) == ("queued", "no_worker")
    assert scene.jobs.log(scene.task.job).count("fails in 30 s (worker_wait)") == 1
    assert scene.after(5) == ("failed", "no_worker")


def test_a_dead_workers_task_counts_one_death(scene):
    scene.change(worker="dead")
    scene.after(10)
    with scene.database.read() as connection:
        assert connection.scalar(select(schema.tasks.c.deaths)) == 1


def test_a_new_worker_ends_the_wait_and_the_next_one_starts_afresh(scene):
    assert scene.after(WAIT) == ("queued", "no_worker")
    scene.join("new", cpu())
    assert scene.after(5) == ("queued", None)
    scene.execute(delete(schema.workers))
    assert scene.after(WAIT) == ("queued", "no_worker")


@pytest.mark.parametrize(
    ("draining", "state", "shown"),
    [
        (False, {"phase": "agent"}, ("queued", "agent")),
        (True, {"worker": "live", "phase": "prove"}, ("running", "prove")),
    ],
)
def test_a_wait_for_an_agent_and_a_stopping_workers_task_are_left_alone(scene, draining, state, shown):
    scene.join("live", cpu(), draining=draining)
    scene.change(**state)
    assert scene.after(2 * WAIT) == shown


@pytest.mark.parametrize("outage", ["with errors", "frozen"])
def test_leases_that_lapsed_in_an_outage_are_not_judged(scene, monkeypatch, outage):
    scene.join("live", cpu(), lease=-1)
    scene.change(worker="live", phase="compile")
    if outage == "frozen":
        scene.clock += 2 * WAIT
    else:
        monkeypatch.setattr(scene.database, "steady_for", lambda _: False)
    assert scene.after(15) == ("running", "compile")


def test_an_outage_is_no_part_of_the_wait(scene, monkeypatch):
    scene.after(10)
    with monkeypatch.context() as outage:
        outage.setattr(scene.database, "steady_for", lambda _: False)
        scene.after(2 * WAIT)
    assert scene.after(WAIT - 10) == ("queued", "no_worker")
    assert scene.after(5) == ("failed", "no_worker")


def test_a_process_without_a_worker_sees_to_it_on_postgresql(postgres, tmp_path, monkeypatch):
    monkeypatch.setattr(lifecycle, "_WATCH_SECONDS", 0.01)
    monkeypatch.setattr(supervisor, "LEASE_SECONDS", 0)
    settings = Settings(data_dir=tmp_path, jobs=0, worker_wait=0.1)
    # No blob is read, so the disk can stand in for the object store that a fleet must have.
    settings.database_url = SecretStr(postgres.new_database())
    with contextlib.closing(Service(settings)) as service:
        scene = Scene(service)
        scene.change(worker="dead", phase="compile")
        with contextlib.closing(lifecycle.Lifecycle(service)):
            problem = eventually(lambda: scene.jobs.get(scene.task.job).problem, "the job fails", 60)
    assert (problem.code, "0.1 s (worker_wait)" in problem.detail) == ("no_worker", True)
