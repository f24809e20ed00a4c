"""What buckets make of a request: its graphs, whether they share weights, and what a machine inherits."""

from datetime import datetime

import pytest

from epcache.domain.buckets import require_single_graphs
from epcache.domain.bundle_layout import BundleLayout, Outline, plan_bundle
from epcache.domain.bundle_results import by_model, require_usable
from epcache.domain.candidates import candidates_for
from epcache.domain.targets import Targets
from epcache_base.problems import Problem
from epcache_client import Build, BundleRequest, ModelVersion, ResolveRequest
from epcache_client.protocol.flags import flags_of, read_flags
from epcache_client.protocol.spec import BuildSpec, validated
from support.catalogs import MODEL, QNN, Catalog, cpu, npu

TARGETS = Targets(Catalog(default=[cpu(), npu() | {"static_shapes": True}]), {})
NPU, OTHER, WEIGHTS = "qnn-htp-v73", "b" * 64, "c" * 64
FOLDER = {"text.onnx": MODEL, "w.bin": WEIGHTS, "image.onnx": OTHER}
OUTLINES = {MODEL: Outline(dims=["batch", "n"], weights=["w.bin"]), OTHER: Outline(dims=["batch"])}
SIZES = {"n": [8, 16]}


def plan(**fields):
    return plan_bundle(
        validated(BundleRequest, {"folder": FOLDER, "target": NPU, "buckets": SIZES} | fields), OUTLINES, TARGETS
    )


def test_the_flag_gives_sizes_in_one_form():
    given = read_flags(flags_of(BuildSpec), {"buckets": ["n=64,32,64", "batch=1"]})
    assert list(BuildSpec(**given).buckets.items()) == [("batch", [1]), ("n", [32, 64])]


def test_a_model_gives_a_build_for_each_size_and_is_carried_over_too():
    found = plan(buckets={"text.onnx:batch": [1, 2], "n": [8]}, dims={"image.onnx:batch": 1})
    layout = BundleLayout.model_validate_json(found.layout.model_dump_json())
    assert [(path, each.dims, each.buckets) for path, each in zip(layout.chosen, found.batch.builds, strict=True)] == [
        ("image.onnx", {"batch": 1}, {}),
        ("text.1x8.onnx", {"batch": 1, "n": 8}, {"batch": [1], "n": [8]}),
        ("text.2x8.onnx", {"batch": 2, "n": 8}, {"batch": [2], "n": [8]}),
    ]
    assert layout.carried(layout.chosen) == {"text.onnx": MODEL, "w.bin": WEIGHTS}
    require_single_graphs(found.batch.builds)  # so that their job can be retried


def test_a_target_that_takes_free_shapes_gets_the_bundle_that_it_has_without_buckets():
    assert plan(target="openvino-cpu") == plan(target="openvino-cpu", buckets={})


@pytest.mark.parametrize(
    ("fields", "shares"),
    [
        ({}, True),
        ({"share_weights": False}, False),
        ({"embed": True}, False),
        ({"memory_budget": "1GiB"}, False),
        ({"buckets": {}}, False),
    ],
)
def test_graphs_share_their_weights_by_default(fields, shares):
    assert plan(**fields).batch.share_weights == shares


@pytest.mark.parametrize(
    ("fields", "code", "cause"),
    [
        ({"buckets": {"n": []}}, "invalid_request", "one size or more"),
        ({"buckets": {"n": [0, 8]}}, "invalid_request", "at least 1"),
        ({"buckets": {"m": [8]}}, "unknown_dimension", "'m'"),
        ({"dims": {"n": 8}}, "invalid_request", "both a size"),
        ({"buckets": {"n": [*range(1, 12)], "batch": [1, 2, 3]}}, "too_large", "33 graphs"),
        ({"folder": FOLDER | {"text.8.onnx": OTHER}}, "invalid_bundle", "'text.8.onnx'"),
    ],
)
def test_refusals(fields, code, cause):
    with pytest.raises(Problem, match=cause) as raised:
        plan(**fields)
    assert raised.value.code == code


def test_a_model_fails_with_any_of_its_graphs():
    failure = {"text.8.onnx": Problem("cannot_pad", "No mask.")}
    layout, alone = plan().layout, plan(omit="image.onnx").layout
    with pytest.raises(Problem, match=r"1 of 2 models failed.*'text\.onnx': No mask"):
        require_usable(by_model(failure, layout), layout)
    with pytest.raises(Problem) as raised:
        require_usable(by_model(failure, alone), alone)
    assert raised.value.code == "cannot_pad"


def resolved(defaults, **asked):
    named = ModelVersion(
        name="m", version="1", aliases=[], source={"model": MODEL}, files=[], defaults=defaults, created_at=datetime.min
    )
    return candidates_for(ResolveRequest(model="m", target=NPU, **asked), named, TARGETS).builds[0]


@pytest.mark.parametrize(
    ("defaults", "asked", "dims", "buckets"),
    [
        ({"buckets": SIZES, "dims": {"batch": 1}}, {}, {"batch": 1}, SIZES),
        ({"buckets": SIZES, "dims": {"batch": 1}}, {"dims": {"batch": 2}}, {"batch": 2}, SIZES),
        ({"buckets": SIZES}, {"buckets": {"n": [4]}}, {}, {"n": [4]}),
        ({"buckets": SIZES}, {"dims": {"n": 4}}, {"n": 4}, {}),
        ({"buckets": SIZES}, {"shapes": {"x": [1, 4]}}, {}, {}),
        ({"dims": {"batch": 1, "n": 4}}, {"buckets": SIZES}, {"batch": 1}, SIZES),
    ],
)
def test_a_machine_overrides_a_versions_buckets(defaults, asked, dims, buckets):
    found = resolved(defaults, **asked)
    assert (type(found), found.dims, found.buckets) == (BundleRequest if buckets else Build, dims, buckets)


@pytest.mark.parametrize(
    ("devices", "asked", "shares"),
    [([], None, False), ([], True, True), ([{"provider": QNN, "device": "npu"}], None, None)],
)
def test_a_machine_with_only_the_emulator_gets_unshared_graphs(devices, asked, shares):
    details = {"details": {"compatibility": "v2:6:2.51.0:2.40.0:73:43:8:0"}}
    machine = {"onnxruntime": "1", "providers": {QNN: "2"}, "devices": [each | details for each in devices]}
    assert resolved({"buckets": SIZES}, machine=machine, share_weights=asked).share_weights is shares
