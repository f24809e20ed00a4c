"""What is stored of a job and of a version, as this release, the one before and a later one read it."""

import pytest

from epcache.domain.results import Miss, all_or_raise
from epcache.store.index.records import JobRecord, load_defaults, store_defaults
from epcache_base.problems import Problem
from epcache_client import Build, Publication
from epcache_client.protocol.models import Defaults
from epcache_client.protocol.spec import Options
from support.catalogs import MODEL, plan

FORMAT_2 = "model files samples target toolchain dims shapes precision options memory_budget verify tolerance "
FORMAT_2 += "allow_cpu name embed force"


def record_of(**fields):
    return JobRecord.of(Miss([plan(**fields)], False, {}, []))


@pytest.mark.parametrize(
    ("fields", "toolchain"),
    [
        ({}, "default"),
        ({"memory_budget": "1GiB", "dims": {"n": 1}}, "default"),
        ({"cpu": "Tanh"}, "of-a-later-epcache"),
        ({"reference": {"model": "b" * 64, "files": {"w": "c" * 64}}}, "of-a-later-epcache"),
    ],
)
def test_a_job_is_read_back_whole_and_the_release_before_runs_only_what_it_knows(fields, toolchain):
    record = record_of(**fields)
    (released,) = record.format_2_request()["builds"]
    assert (released.keys(), released["toolchain"]) == (set(FORMAT_2.split()), toolchain)
    loaded = JobRecord.load(record.model_dump(mode="json"), record.format_2_request())
    assert loaded.builds[0].read() == (plan(**fields).build, [])
    assert loaded.need([0]).fingerprint == plan().fingerprint


@pytest.mark.parametrize(
    ("options", "unknown"), [({"sparsity": 2}, ["sparsity"]), ({"precision": "int4", "embed": True}, ["precision"])]
)
def test_an_unknown_option_or_value_is_named_and_the_rest_is_read(options, unknown):
    record = JobRecord.load(None, {"builds": [{"model": MODEL, "name": "m.onnx", **options}]})
    build, found = record.builds[0].read()
    assert (build, found) == (Build(model=MODEL, name="m.onnx", embed=options.get("embed", False)), unknown)


def test_a_versions_defaults_are_split_so_that_each_release_reads_its_own():
    columns = store_defaults(Publication(model=MODEL, dims={"n": 1}, memory_budget="1GiB", aliases=["prod"]))
    assert columns["defaults"] == {"dims": {"n": 1}, "shapes": {}, "verify": "outputs", "tolerance": None}
    assert load_defaults(columns["defaults"], columns["record"]) == (Defaults(dims={"n": 1}, memory_budget="1GiB"), [])
    assert load_defaults(columns["defaults"], None) == (Defaults(dims={"n": 1}), [])
    assert load_defaults({}, {"format": 1, "options": {"sparsity": 2}}) == (Defaults(), ["sparsity"])
    assert load_defaults({}, {"format": 2}) == (Defaults(), ["record format 2"])


def test_an_option_that_is_not_set_is_not_sent_to_the_release_before():
    assert Options().model_dump().keys() == set(FORMAT_2.split()[3:])
    assert Build(model=MODEL).model_dump().keys() == set(FORMAT_2.split())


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
