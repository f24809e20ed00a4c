"""What a machine's request and a version's defaults add up to, and which refusal it is told."""

from datetime import datetime

import pytest

from epcache.domain.candidates import Candidates, candidates_for
from epcache_base.problems import Problem
from epcache_client import Build, ModelVersion, ResolveRequest
from epcache_client.protocol.models import Defaults
from support.catalogs import MODEL, TARGETS

CPU, NPU, GIB = "openvino-cpu-avx2", "qnn-htp-v73", 1 << 30
ON_NPU = {"target": NPU, "allow_unproven": False}
SAMPLES = {"s.npz": "b" * 64}


@pytest.mark.parametrize(
    ("defaults", "asked", "expected"),
    [
        ({}, {}, {}),
        ({"memory_budget": GIB, "precision": "bf16"}, {}, {"memory_budget": GIB, "precision": "bf16"}),
        ({"memory_budget": GIB}, {"memory_budget": 2 * GIB}, {"memory_budget": 2 * GIB}),
        ({}, {"memory_budget": GIB, "embed": True}, {"memory_budget": GIB, "embed": True}),
        ({"toolchain": "older"}, {}, {"toolchain": "older"}),
        ({"toolchain": "older"}, {"toolchain": "default"}, {}),
        ({"precision": "bf16", "options": {"threads": "1"}}, {"target": NPU}, ON_NPU),
        ({"memory_budget": GIB}, {"target": NPU}, ON_NPU | {"memory_budget": GIB}),
        ({"options": {"vtcm_mb": "8"}}, {"target": NPU}, ON_NPU | {"options": {"vtcm_mb": "8"}}),
        ({}, {"target": NPU, "allow_unproven": True}, ON_NPU),
        ({"allow_unproven": True}, {"target": NPU}, {"target": NPU}),
        ({}, {"self_test_samples": True}, {}),
        ({"cpu": ["Tanh"]}, {"cpu": ["Erf"]}, {"cpu": ["Erf", "Tanh"]}),
        ({"allow_cpu": False}, {}, {"allow_cpu": False}),
        ({"allow_cpu": False}, {"allow_cpu": True}, {}),
        ({"verify": "load"}, {}, {"verify": "load"}),
        ({"verify": "load"}, {"verify": "outputs"}, {}),
        ({"verify": "load"}, {"require": "outputs"}, {"require": "outputs"}),
        ({"require": "outputs"}, {"verify": "load"}, {"verify": "load", "require": "load"}),
        ({"dims": {"n": 1}}, {"dims": {"n": 1}}, {"dims": {"n": 1}}),
        ({"dims": {"n": 1}}, {"shapes": {"x": [2]}}, {"shapes": {"x": [2]}, "samples": {}}),
    ],
)
def test_the_request_overrides_the_version(defaults, asked, expected):
    source = {"model": MODEL, "samples": SAMPLES}
    named = ModelVersion(
        name="m", version="1", aliases=[], source=source, files=[], defaults=defaults, created_at=datetime.min
    )
    found = candidates_for(ResolveRequest(**{"model": "m", "target": CPU} | asked), named, TARGETS)
    assert (found.version, found.builds) == ("m:1", [Build(**source | {"target": CPU} | expected)])


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [
        ([None, None], "first"),
        (["dynamic_shape", None], "second"),
        (["no_worker", None], "second"),
        (["timeout", None], "timeout"),
        (["interrupted", None], "interrupted"),
        (["missing_uploads", None], "missing_uploads"),
        (["dynamic_shape"], "dynamic_shape"),
        (["dynamic_shape", "compile_failed"], "no_fit"),
        (["dynamic_shape", "unproven"], "unproven"),
        (["unproven", "forbidden"], "forbidden"),
        ([], "no_fit"),
    ],
)
def test_only_a_rejection_or_a_lack_leads_on_to_the_next_target(outcomes, expected):
    by_target = dict(zip(["first", "second"], outcomes, strict=False))

    def attempt(build):
        if by_target[build.target]:
            raise Problem(by_target[build.target], "Why.")
        return build.target

    try:
        found = Candidates(None, [Build(model=MODEL, target=name) for name in by_target], []).first(attempt)
    except Problem as problem:
        found = problem.code
    assert found == expected


@pytest.mark.parametrize("name", Defaults.model_fields)
def test_a_machine_can_say_nothing_of_each_default(name):
    assert ResolveRequest.model_fields[name].default in (None, [], {})
