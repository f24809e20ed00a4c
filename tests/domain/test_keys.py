"""Every option is either in the key or a matter of delivery."""

import copy
import dataclasses

import pytest

from epcache.domain import keys
from epcache_client.protocol.builds import Build, Source
from epcache_client.protocol.spec import BuildSpec, DeliveryOptions
from support.catalogs import MODEL, plan

OTHER = "b" * 64
# A new option needs a value here that is not its default.
VALUES = {
    "target": "qnn-htp-v73",
    "toolchain": "older",
    "dims": {"n": 1},
    "shapes": {"x": [1]},
    "buckets": {"n": [8]},
    "ranges": {"x": [0, 1]},
    "fix": {"rate": 16000},
    "quantize": "w8a16",
    "max_error": 0.01,
    "prompt_window": 8,
    "context_length": 512,
    "attention": "npu",
    "decoder_graph": "step",
    "precision": "bf16",
    "options": {"threads": "4"},
    "cpu": ["Tanh"],
    "memory_budget": 1 << 30,
    "self_test_samples": True,
    "allow_unproven": True,
    "verify": "load",
    "require": "outputs",
    "require_device": True,
    "tolerance": 0.5,
    "allow_cpu": False,
    "name": "other.onnx",
    "embed": True,
    "force": True,
}


def both_keys(planned):
    return keys.request_keys([planned])[0], keys.artifact_keys([planned], [MODEL])[0]


def test_each_field_of_a_build_is_its_source_its_specification_or_its_delivery():
    parts = [*Source.model_fields, *BuildSpec.model_fields, *DeliveryOptions.model_fields, "reference"]
    assert sorted(parts) == sorted(Build.model_fields)


@pytest.mark.parametrize("name", BuildSpec.model_fields)
def test_the_specification_changes_the_keys(name):
    request_key, artifact_key = both_keys(plan(samples={"s.npz": OTHER}, **{name: VALUES[name]}))
    assert request_key != both_keys(plan())[0]
    # Shapes reach the artifact's key through the prepared model's digest.
    assert (artifact_key == both_keys(plan())[1]) == (name in ("dims", "shapes"))


def test_samples_are_in_the_keys_only_if_the_self_test_has_them():
    def of(digest, **options):
        return both_keys(plan(samples={"s.npz": digest}, **options))

    assert of(MODEL) == of(OTHER)
    assert not {*of(MODEL, self_test_samples=True)} & {*of(OTHER, self_test_samples=True)}


def test_calibration_data_is_in_both_keys_by_its_content():
    def of(calibration):
        return both_keys(plan(quantize="w8a16", calibration=calibration))

    assert of({"a.npz": MODEL, "b.npz": OTHER}) == of({"data/a.npz": MODEL, "data/b.npz": OTHER})
    assert not {*of({"a.npz": MODEL})} & {*of({"a.npz": OTHER})}


@pytest.mark.parametrize("name", DeliveryOptions.model_fields)
def test_the_delivery_changes_no_key(name):
    assert both_keys(plan(**{name: VALUES[name]})) == both_keys(plan())


@pytest.mark.parametrize("name", plan().fingerprint)
def test_each_part_of_the_fingerprint_changes_both_keys(name):
    recipe = copy.deepcopy(plan().recipe)
    recipe["target"]["fingerprint"][name] = "other"
    assert not set(both_keys(dataclasses.replace(plan(), recipe=recipe))) & set(both_keys(plan()))


@pytest.mark.parametrize("change", [{"model": OTHER}, {"files": {"w": OTHER}}, {"files": {"v": MODEL}}])
def test_what_is_sent_changes_the_request_key(change):
    assert keys.request_keys([plan(**{"files": {"w": MODEL}} | change)]) != keys.request_keys(
        [plan(files={"w": MODEL})]
    )


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"cpu": ["Tanh", "MatMul"]}, {"cpu": ["MatMul", "Tanh", "MatMul"]}),
        ({"target": "openvino-cpu"}, {"target": "openvino-cpu-avx2"}),
        ({}, {"precision": "f32"}),
        ({"ranges": {"a": "-0.0:1e3", "b": (0.5, 1.0)}}, {"ranges": {"b": [0.5, True], "a": [0, 1000]}}),
        ({"fix": {"a": "16000.0", "b": "True"}}, {"fix": {"b": 1, "a": 16000}}),
        ({}, {"toolchain": "twin"}),
        ({}, {"samples": {"s.npz": OTHER}}),
        ({}, {"reference": {"model": OTHER}}),
        ({"memory_budget": "1GiB"}, {"memory_budget": 1 << 30}),
    ],
)
def test_two_ways_to_say_the_same_give_one_key(one, other):
    assert both_keys(plan(**one)) == both_keys(plan(**other))


def test_the_prepared_model_the_group_and_the_pipeline_change_the_artifact_key(monkeypatch):
    found = [
        *keys.artifact_keys([plan()], [MODEL]),
        *keys.artifact_keys([plan()], [OTHER]),
        *keys.artifact_keys([plan()] * 2, [MODEL, OTHER]),
    ]
    assert keys.artifact_keys([plan()] * 2, [OTHER, MODEL]) == found[:1:-1]
    monkeypatch.setattr(keys, "PIPELINE_VERSION", keys.PIPELINE_VERSION + 1)
    assert len({*found, *keys.artifact_keys([plan()], [MODEL])}) == 5
