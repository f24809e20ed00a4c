import copy
import dataclasses

import pytest

from epcache.domain import keys
from epcache.domain.targets import Plan
from epcache_client.wire import Build

A, B = "a" * 64, "b" * 64
FINGERPRINT = dict.fromkeys(["provider", "plugin", "onnxruntime", "openvino", "device", "isa", "platform"], "1")
PLAN = Plan(
    Build(model=A, files={"w": A}),
    {"target": {"name": "target", "fingerprint": FINGERPRINT, "routes": ["native"]}, "precision": "f32", "options": {}},
)


def built(**changes):
    return dataclasses.replace(PLAN, build=PLAN.build.model_copy(update=changes))


def cooked(**changes):
    return dataclasses.replace(PLAN, recipe=copy.deepcopy(PLAN.recipe) | changes)


def aimed(**changes):
    return cooked(target=PLAN.recipe["target"] | changes)


def both_keys(plan):
    return keys.request_keys([plan])[0], keys.artifact_keys([plan], [A])[0]


@pytest.mark.parametrize(
    "plan",
    [
        *(aimed(fingerprint=FINGERPRINT | {name: "other"}) for name in FINGERPRINT),
        aimed(name="other"),
        cooked(precision="bf16"),
        cooked(options={"vtcm_mb": "4"}),
        built(memory_budget=1 << 30),
        built(cpu=["Tanh"]),
    ],
)
def test_how_it_is_built_changes_both_keys(plan):
    assert not set(both_keys(plan)) & set(both_keys(PLAN))


@pytest.mark.parametrize(
    "change", [{"model": B}, {"files": {"w": B}}, {"files": {"v": A}}, {"dims": {"n": 1}}, {"shapes": {"x": [1]}}]
)
def test_what_is_sent_changes_the_request_key(change):
    assert keys.request_keys([built(**change)]) != keys.request_keys([PLAN])


def test_the_order_and_repeats_of_cpu_names_change_no_key():
    lists = (["Tanh", "MatMul"], ["MatMul", "Tanh", "MatMul"])
    one, other = (dataclasses.replace(PLAN, build=Build(model=A, cpu=names)) for names in lists)
    assert both_keys(one) == both_keys(other)


def test_the_prepared_model_the_group_and_the_pipeline_change_the_artifact_key(monkeypatch):
    found = [
        *keys.artifact_keys([PLAN], [A]),
        *keys.artifact_keys([PLAN], [B]),
        *keys.artifact_keys([PLAN] * 2, [A, B]),
    ]
    assert keys.artifact_keys([PLAN] * 2, [B, A]) == found[:1:-1]
    monkeypatch.setattr(keys, "PIPELINE_VERSION", keys.PIPELINE_VERSION + 1)
    assert len({*found, *keys.artifact_keys([PLAN], [A])}) == 5


@pytest.mark.parametrize(
    "plan",
    [
        built(name="other.onnx", embed=True, force=True, allow_cpu=False),
        built(verify="load", tolerance=0.5, samples={"s.npz": B}),
        built(require="outputs"),
        aimed(routes=["provider"]),
        built(toolchain="renamed"),
    ],
)
def test_what_does_not_change_the_result_changes_no_key(plan):
    assert both_keys(plan) == both_keys(PLAN)
