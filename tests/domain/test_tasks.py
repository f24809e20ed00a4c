"""Who may end a task, and what its job shows meanwhile."""

import contextlib

import pytest

from epcache.config.settings import Settings
from epcache.domain.results import Miss
from epcache.store.index.records import JobRecord
from epcache.store.namespace import tasks
from epcache.store.namespace.cache import Cache
from epcache.store.store import Store
from epcache_base.problems import Problem
from support.catalogs import plan

TIMEOUT = Problem("timeout", "Too slow.")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    settings = Settings(data_dir=tmp_path_factory.mktemp("tasks"))
    with contextlib.closing(Store(settings)) as store:
        yield Cache(settings, store, "default")


def job_with(cache, identity, *states):
    record = JobRecord.of(Miss([plan()] * len(states), False, {}, []))
    with cache.store.database.write() as connection:
        job_id = cache.jobs.add(connection, record, identity, {}, None)
        for position, (worker, phase) in enumerate(states):
            tasks.add(connection, "default", job_id, tasks.NewTask([position], job_id, record.need([position])), "pool")
            tasks.change(connection, tasks.TaskId(job_id, position), 1, worker=worker, phase=phase)
    return job_id


@pytest.mark.parametrize(
    ("owner", "caller", "status"),
    [
        ("a", "a", "failed"),
        (None, None, "failed"),
        ("b", "a", "running"),
        (None, "a", "queued"),
        ("a", None, "running"),
    ],
)
def test_a_worker_that_has_lost_a_task_cannot_end_it(cache, request, owner, caller, status):
    job_id = job_with(cache, request.node.name, (owner, None))
    assert cache.settle(tasks.TaskId(job_id, 0), caller, {0: TIMEOUT}) == (status == "failed")
    assert cache.jobs.get(job_id).status == status


@pytest.mark.parametrize(
    ("states", "shown"),
    [
        ([(None, None), ("a", "prove")], ("running", "prove")),
        ([(None, "wait"), (None, None)], ("queued", None)),
        ([(None, "wait"), (None, "wait")], ("queued", "wait")),
    ],
)
def test_a_job_shows_its_tasks_and_ends_with_the_last(cache, request, states, shown):
    job_id = job_with(cache, request.node.name, *states)
    assert (cache.jobs.get(job_id).status, cache.jobs.get(job_id).phase) == shown
    for position, (worker, _) in enumerate(states):
        assert cache.jobs.get(job_id).problem is None
        cache.settle(tasks.TaskId(job_id, position), worker, {position: TIMEOUT})
    assert cache.jobs.get(job_id).problem.code == "matrix_failed"
