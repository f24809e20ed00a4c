"""What a target's name means, what is refused, and which builds are compiled together."""

import pytest

from epcache.domain.targets import Targets, groups_of, listed_name, merge
from epcache_base.problems import Problem
from epcache_client.protocol.builds import Build
from support.catalogs import MODEL, Catalog, any_soc, cpu, npu, offer

AVX2, V73 = "openvino-cpu-avx2", "qnn-htp-v73"


class Offers(Catalog):
    def offer(self, toolchain, wanted=None):
        missing = {"openvino-gpu": "no GPU"} | ({} if toolchain == "default" else {"qnn-soc-N": "no QNN"})
        return super().offer(toolchain, wanted) | {"unavailable": missing}


TARGETS = Targets(
    Offers(default=[cpu(), npu(), any_soc()], twin=[npu()], plain=[cpu() | {"routes": ["provider"]}]),
    {"phone": "qnn-soc-60", "server": "openvino-cpu"},
)


def plan(**fields):
    return TARGETS.plan(Build(model=MODEL, **fields))


@pytest.mark.parametrize(
    ("fields", "name", "precision"),
    [
        ({}, AVX2, "f32"),
        ({"target": "server"}, AVX2, "f32"),
        ({"target": "phone"}, "qnn-soc-60", "f16"),
        ({"target": V73, "options": {"vtcm_mb": "8"}}, V73, "f16"),
        ({"target": "qnn-soc-SM8550"}, "qnn-soc-43", "f16"),
        ({"target": "qnn-soc-sc8340xp"}, "qnn-soc-60", "f16"),
        ({"target": "qnn-soc-8380"}, "qnn-soc-60", "f16"),
        ({"target": "qnn-soc-88", "options": {"vtcm_mb": "8"}}, "qnn-soc-88", "f16"),  # no source says that it lacks it
        ({"precision": "bf16"}, AVX2, "bf16"),
        ({"memory_budget": "264MiB"}, AVX2, "f32"),
    ],
)
def test_a_plan_names_the_concrete_target(fields, name, precision):
    found = plan(**fields)
    assert (found.build.target, found.target["name"], found.recipe["precision"]) == (name, name, precision)
    defaults = {"htp_performance_mode": "burst", "htp_graph_finalization_optimization_mode": "3"}
    assert found.recipe["options"] == (defaults if name.startswith("qnn") else {}) | fields.get("options", {})


def test_a_configured_alias_goes_before_a_built_in_one():
    targets = Targets(TARGETS.catalog, {"openvino-cpu": V73})
    assert targets.plan(Build(model=MODEL)).build.target == targets.describe("default").aliases["openvino-cpu"] == V73


def test_a_template_is_filled_in_and_stays_as_it_was():
    target = plan(target="qnn-soc-60").target
    assert target["options"] == {"soc_model": "60", "htp_arch": "73", "vtcm_mb": "8"}
    assert target["options"].items() <= target["fingerprint"].items()
    assert TARGETS.catalog.offer("default")["targets"][-1] == any_soc()


def test_a_target_is_built_in_whichever_toolchain_has_it():
    targets = Targets(Offers(default=[cpu()], first=[npu()], second=[npu(), any_soc()]), {})
    found = [targets.plan(Build(model=MODEL, target=name)).build.toolchain for name in (AVX2, V73, "qnn-soc-60")]
    assert found == ["default", "first", "second"]
    assert [each.toolchain for each in targets.describe("default").targets] == found
    with pytest.raises(Problem, match="no QNN"):  # one that is named is the only one
        targets.plan(Build(model=MODEL, target="qnn-soc-60", toolchain="first"))


@pytest.mark.parametrize(
    ("name", "is_of_template"),
    [
        *((f"qnn-soc-{number}", True) for number in ("1", "9999", "SM8550")),
        *((f"qnn-soc-{number}", False) for number in ("", "0", "060", "10000", "60-")),
        (V73, False),
    ],
)
def test_listed_names(name, is_of_template):
    assert listed_name(name) == ("qnn-soc-N" if is_of_template else name)


@pytest.mark.parametrize(
    ("fields", "code", "said"),
    [
        ({"target": "nothing"}, "unknown_target", r"no target 'nothing'.*phone.*qnn-htp-v73.*Qualcomm's number"),
        ({"target": "nothing", "toolchain": "twin"}, "unknown_target", r"qnn-htp-v73'?\.$"),
        ({"target": "qnn-soc-N"}, "unknown_target", "In qnn-soc-N, N is Qualcomm's number for the SoC"),
        ({"target": "qnn-soc-8550"}, "unknown_target", "part number.*qnn-soc-43 for Snapdragon 8 Gen 2.*qnn-soc-66"),
        ({"target": "qnn-soc-9999"}, "unknown_target", "9999 looks like a part number"),
        ({"target": "qnn-soc-45", "options": {"vtcm_mb": "4"}}, "option_not_allowed", "4 MB, and SXR1230P has 2"),
        ({"target": "qnn-soc-45", "options": {"vtcm_mb": "0"}}, "option_not_allowed", "4 MB, and SXR1230P has 2"),
        ({"target": "openvino-gpu"}, "target_unavailable", "'openvino-gpu' cannot be built here: no GPU"),
        ({"target": "qnn-soc-60", "toolchain": "twin"}, "target_unavailable", "'qnn-soc-60'.*no QNN"),
        ({"toolchain": "nothing"}, "unknown_toolchain", "nothing"),
        ({"precision": "f16"}, "unsupported_precision", "f32.*bf16.*not 'f16'"),
        ({"options": {"vtcm_mb": "8"}}, "option_not_allowed", "'vtcm_mb'.*Allowed: '?threads"),
        ({"options": {"threads": "12"}}, "option_not_allowed", "must match.*'12' does not"),
        ({"memory_budget": "263MiB"}, "budget_too_small", "at least 264MiB"),
    ],
)
def test_refusals(fields, code, said):
    with pytest.raises(Problem, match=said) as raised:
        plan(**fields)
    assert raised.value.code == code


def test_the_listing():
    found = TARGETS.describe("twin")
    assert (found.toolchains, found.unavailable["qnn-soc-N"]) == (["default", "twin", "plain"], "no QNN")
    assert [(each.name, each.allowed_options[-2:], each.proven_by) for each in found.targets] == [
        (V73, ["profiling_level", "vtcm_mb"], "emulator")
    ]


NPU = {"target": V73}
GROUPS = {
    "sharing is not asked for": ([NPU, NPU], False, [[0], [1]]),
    "the target cannot share": ([{}, {}], True, [[0], [1]]),
    "shapes and nodes on the CPU may differ": (
        [NPU, NPU | {"dims": {"n": 1}}, NPU | {"shapes": {"x": [1]}}, NPU | {"cpu": ["Add"]}],
        True,
        [[0, 1, 2, 3]],
    ),
    "the default precision is spelt out": ([NPU, NPU | {"precision": "f16"}], True, [[0, 1]]),
    "another target in between": ([NPU, {}, NPU], True, [[0, 2], [1]]),
    "other options": ([NPU, NPU | {"options": {"vtcm_mb": "8"}}, NPU], True, [[0, 2], [1]]),
    "another toolchain of the same versions": ([NPU, NPU | {"toolchain": "twin"}], True, [[0], [1]]),
}


@pytest.mark.parametrize(("builds", "share_weights", "expected"), GROUPS.values(), ids=GROUPS)
def test_groups(builds, share_weights, expected):
    plans = {position: plan(**fields) for position, fields in enumerate(builds)}
    assert [list(group) for group in groups_of(plans, share_weights)] == expected


def test_a_later_offer_wins_and_a_target_that_anyone_has_is_available():
    merged = merge([offer(cpu("1"), npu()), offer(cpu("2")) | {"unavailable": {V73: "no QNN", "gpu": "no GPU"}}])
    assert merged == offer(cpu("2"), npu()) | {"unavailable": {"gpu": "no GPU"}}
