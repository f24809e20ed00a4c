"""What is stored of a job, as this release reads its own records and a later one's."""

import pytest

from epcache.domain.results import Miss, all_or_raise
from epcache.store.index.records import JobRecord, StoredBuild
from epcache_base.problems import Problem
from epcache_client import Build
from epcache_client.protocol.spec import Options
from support.catalogs import MODEL, plan


def record_of(**fields):
    return JobRecord.of(Miss([plan(**fields)], False, {}, []))


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"memory_budget": "1GiB", "dims": {"n": 1}},
        {"cpu": "Tanh"},
        {"reference": {"model": "b" * 64, "files": {"w": "c" * 64}}},
    ],
)
def test_a_job_is_read_back_whole_and_needs_only_the_options_that_it_sets(fields):
    loaded = JobRecord.model_validate_json(record_of(**fields).model_dump_json())
    assert loaded.builds[0].read() == (plan(**fields).build, [])
    assert loaded.need([0]).fingerprint == plan().fingerprint
    assert set(loaded.need([0]).options) == {*record_of().need([0]).options, *fields}


@pytest.mark.parametrize(
    ("options", "unknown"), [({"sparsity": 2}, ["sparsity"]), ({"precision": "int4", "embed": True}, ["precision"])]
)
def test_an_unknown_option_or_value_is_named_and_the_rest_is_read(options, unknown):
    build, found = StoredBuild(model=MODEL, options={"name": "m.onnx", **options}).read()
    assert (build, found) == (Build(model=MODEL, name="m.onnx", embed=options.get("embed", False)), unknown)


def test_a_reference_is_among_a_jobs_files_and_is_an_option_to_a_release_that_lacks_it():
    record = record_of(reference={"model": "b" * 64, "files": {"w": "c" * 64}})
    assert record.request().digests() == {MODEL, "b" * 64, "c" * 64}
    assert "reference" in record.builds[0].options
    assert "reference" in record.need([0]).shortfall(plan().fingerprint, list(Options.model_fields))
    assert "reference" not in record_of().model_dump_json()


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        (["invalid_model"], "invalid_model"),
        (["invalid_model", "too_large"], "matrix_failed"),
        (["invalid_model", "missing_uploads"], "missing_uploads"),
        (["invalid_model", "disk_full"], "disk_full"),
        (["invalid_model", "workers_changed"], "workers_changed"),
    ],
)
def test_the_problem_of_a_job_with_several_builds(codes, expected):
    with pytest.raises(Problem) as raised:
        all_or_raise([Build(model=MODEL)] * len(codes), {n: Problem(code, "Why.") for n, code in enumerate(codes)})
    assert raised.value.code == expected
