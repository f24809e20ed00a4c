"""Which builds share a preparation."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from epcache.build.shared_preparations import SharedPreparations
from epcache.domain.preparations import preparation_key, preparing_first, repeated_preparations
from epcache_base.problems import Problem
from support.catalogs import plan
from support.disproofs import cache_in

OTHER = "b" * 64


@pytest.mark.parametrize(
    ("difference", "is_shared"),
    [
        ({"target": "qnn-htp-v73"}, True),
        ({"precision": "bf16", "verify": "load", "name": "other", "memory_budget": "1GiB"}, True),
        ({"model": OTHER}, False),
        ({"files": {"w": OTHER}}, False),
        ({"samples": {"s.npz": OTHER}}, False),
        ({"dims": {"n": 1}}, False),
        ({"shapes": {"x": [1]}}, False),
        ({"ranges": {"x": [0, 1]}}, False),
        ({"fix": {"x": 1}}, False),
        ({"cpu": ["Softmax"]}, False),
        ({"reference": {"model": OTHER}}, False),
    ],
)
def test_what_a_preparation_depends_on(difference, is_shared):
    assert bool(repeated_preparations([plan().build, plan(**difference).build])) == is_shared


def test_each_shape_is_begun_before_any_is_repeated():
    groups = [{position: plan(dims={"n": size})} for position, size in enumerate([1, 1, 1, 2, 2, 3])]
    assert [position for group in preparing_first(groups) for position in group] == [0, 3, 5, 1, 2, 4]


def test_after_a_preparation_has_failed_the_other_builds_do_not_take_turns(tmp_path):
    build, both_at_work = plan().build, threading.Barrier(2, timeout=30)
    request = {"folder": str(tmp_path), "max_graph_bytes": 1, "max_tensor_bytes": 1, "static_shapes": False}

    def fail(*_):
        raise Problem("invalid_model", "It is none.")

    with cache_in(tmp_path / "data") as cache:

        def prepare(run):
            toolchain = SimpleNamespace(for_steps=SimpleNamespace(packages={}))
            progress = SimpleNamespace(check=lambda: None)
            steps = SimpleNamespace(
                run=run, folder=tmp_path, toolchain=toolchain, progress=progress, settings=cache.settings
            )
            return SharedPreparations(cache, "job", {preparation_key(build)}).prepare(build, request, steps)

        with pytest.raises(Problem):
            prepare(fail)
        with ThreadPoolExecutor(2) as threads:
            assert sorted(threads.map(prepare, [lambda *_: both_at_work.wait()] * 2)) == [0, 1]
