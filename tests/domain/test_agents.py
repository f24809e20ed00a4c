"""Which targets an agent has, and which agents can do a build."""

import json

import pytest

from ep_context.compile.backends.openvino.devices import accelerator
from epcache.domain.agents import Agent, WithAgents, crews_for, equipment_of, require_crew, with_known_toolchain
from epcache.domain.scheduling import Need, Pool, match
from epcache.domain.target_fit import find_fits
from epcache.domain.targets import Targets
from epcache.store.index.records import KNOWN_OPTIONS
from epcache_base.problems import Problem
from epcache_client.protocol.agents import Announcement
from epcache_client.protocol.builds import Build
from epcache_client.protocol.reports import AgentIdentity
from support.catalogs import MODEL, OPENVINO, QNN, Catalog, announcement, cpu, npu

WINDOWS = "windows-amd64"


def intel(kind, openvino="2026.2.0", isa=None, **details):
    details["compatibility"] = json.dumps({"ov_compat_string": f"[meta=1;ov={openvino};]"})
    return {"provider": OPENVINO, "device": kind, "isa": isa, "device_id": "643e", "details": details}


def snapdragon(isa, soc=None, sdk="2.51.0"):
    details = {"compatibility": f"v2:6:{sdk}:2.40.0:0:0:0:0"}
    return {"provider": QNN, "device": "npu", "isa": isa, "soc_model": soc, "details": details}


def agent(*devices, name="laptop", silent=0, **fields):
    equipment = equipment_of(Announcement(**announcement(*devices, **fields)))
    return Agent(AgentIdentity(id=name, name=name, token="t"), equipment, silent, not silent, False)


def cross_compiled():
    target = accelerator("npu", "643e", {"npu_platform": "4000"}, {"plugin": "2", "openvino": "2026.2.0"})
    target["fingerprint"] |= {"provider": OPENVINO, "onnxruntime": "1", "platform": WINDOWS}
    return target


def targets_with(*agents):
    return Targets(WithAgents(Catalog(default=[cpu(), npu(), cross_compiled()]), lambda: agents), {})


def plans(agents, target, **fields):
    return [targets_with(*agents).plan(Build(model=MODEL, target=target, **fields))]


ACME = {"provider": "AcmeTurboExecutionProvider", "device": "gpu", "vendor_id": "1", "device_id": "2", "library": "ab"}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (announcement(intel("cpu", isa="Intel AVX2")), {"openvino-cpu-avx2": "provider"}),
        (announcement(intel("cpu", isa="Intel AVX2"), is_emulated=True), {"openvino-cpu-avx2": "emulator"}),
        (announcement(intel("cpu")), {}),
        (announcement(intel("npu"), intel("gpu")), {"openvino-npu": "provider", "openvino-gpu": "provider"}),
        (announcement(compilers=[intel("npu", npu_platform="5010")]), {"openvino-npu-5010": None}),
        (
            announcement(snapdragon("v73"), platform="windows-arm64"),
            {"qnn-soc-60": "provider", "qnn-htp-v73": "provider"},
        ),
        (announcement(snapdragon("v75")), {"qnn-htp-v75": "provider"}),
        (announcement(targets=["*-v7[35]"]), {"qnn-htp-v73": "emulator", "qnn-htp-v75": "emulator"}),
        (announcement(targets=["qnn-soc-SM8650"], platform=WINDOWS), {"qnn-soc-57": None}),
        (announcement(targets=["qnn-soc-5[27]"]), {"qnn-soc-52": "emulator", "qnn-soc-57": "emulator"}),
        (announcement(ACME), {"acmeturbo-gpu": "provider"}),
    ],
)
def test_the_targets_of_a_machine(fields, expected):
    offers = equipment_of(Announcement(**fields)).offers
    assert {name: offer.target["prover"] for name, offer in offers.items()} == expected


def test_a_target_that_it_lacks_is_refused_with_those_that_it_has():
    with pytest.raises(Problem, match="no target 'qnn-htp-v79', only 'qnn-htp-v75'"):
        agent(snapdragon("v75"), targets=["qnn-htp-v79"])


def test_a_chip_of_unknown_vtcm_is_asked_for_no_more_than_any_has():
    assert agent(snapdragon("v75")).equipment.offers["qnn-htp-v75"].target["options"]["vtcm_mb"] == "2"


@pytest.mark.parametrize("device", [intel("npu", DRIVER_VERSION="7"), snapdragon("v75"), ACME])
def test_a_machine_like_the_agents_resolves_to_its_target(device):
    own = agent(device)
    (fit, *_), _ = find_fits(targets_with(own), own.equipment.announcement.machine, None)
    assert (fit.toolchain, fit.target) == (own.equipment.toolchain, next(iter(own.equipment.offers)))


def test_a_name_means_a_workers_target_and_then_a_live_agents():
    away, here = (agent(intel("npu", DRIVER_VERSION=n), name=n, silent=silent) for n, silent in (("8", 99), ("7", 0)))
    (plan,) = plans([away, here], "openvino-npu")
    assert [crew.compiler.agent for crew in crews_for([plan], [away, here])] == [here]
    twin = agent(intel("cpu", isa="Intel AVX2"))
    (workers,), (agents,) = (
        plans([twin], "openvino-cpu-avx2", **more) for more in ({}, {"toolchain": twin.equipment.toolchain})
    )
    assert agents.fingerprint == workers.fingerprint | {"compiled_by": "agent"}


@pytest.mark.parametrize(
    ("target", "device", "can_prove"),
    [
        ("openvino-npu-4000", intel("npu", DEVICE_ARCHITECTURE="4000"), True),
        ("openvino-npu-4000", intel("npu", DEVICE_ARCHITECTURE="5010"), False),
        ("openvino-npu-4000", intel("npu", "2026.3.0", DEVICE_ARCHITECTURE="4000"), False),
        ("openvino-cpu-avx2", intel("cpu", isa="Intel AVX2"), True),
        ("openvino-cpu-avx2", intel("cpu", isa="Intel AVX-512"), False),
        ("qnn-htp-v73", snapdragon("v73", "43"), True),
        ("qnn-htp-v73", snapdragon("v73", "43", sdk="2.40.0"), False),
        ("qnn-htp-v73", snapdragon("v75", "57"), False),  # it would run there, but that is not what it is for
        ("qnn-htp-v73", snapdragon("v73"), False),  # it may have less VTCM
        ("qnn-htp-v73", None, False),
    ],
)
def test_only_the_targets_own_hardware_proves(target, device, can_prove):
    agents = [agent(device) if device else agent()]
    assert bool(crews_for(plans(agents, target, require_device=True), agents)) == can_prove


def test_a_job_waits_only_for_an_agent_that_was_there_lately():
    away = agent(snapdragon("v75", "57"), silent=100)
    require_crew(plans([away], "qnn-soc-57"), [away], 101)
    with pytest.raises(Problem, match=r"in 99 s \(agent_wait\).*'laptop'") as raised:
        require_crew(plans([away], "qnn-soc-57"), [away], 99)
    assert raised.value.code == "no_worker"


def test_a_job_does_not_wait_for_the_versions_that_an_agent_has_replaced():
    old = agent(snapdragon("v75", "57"), silent=1)
    waiting, new = plans([old], "qnn-soc-57"), snapdragon("v75", "57", sdk="2.52.0")
    require_crew(waiting, [agent(new, name="another"), old], 99)
    with pytest.raises(Problem, match="'laptop' now has qnn-soc-57 in other versions") as raised:
        require_crew(waiting, [agent(new), old], 99)
    assert raised.value.code == "workers_changed"


def test_a_job_outlasts_the_token_whose_toolchain_it_names():
    ended, other = agent(targets=["qnn-htp-v79"]), agent()
    (plan,) = plans([ended], "qnn-htp-v79")
    assert with_known_toolchain(plan.build, plan.fingerprint, [other, ended]) == plan.build
    assert with_known_toolchain(plan.build, plan.fingerprint, [other]).toolchain == other.equipment.toolchain
    with pytest.raises(Problem, match="whose token is in force"):
        with_known_toolchain(plan.build, plan.fingerprint, [agent(snapdragon("v79"))])


def test_any_worker_takes_an_agents_builds():
    (plan,) = plans([agent()], "qnn-htp-v79")
    need = Need(toolchain=plan.build.toolchain, target="qnn-htp-v79", fingerprint=plan.fingerprint, options=[])
    pools = [Pool("new", {}, 1, KNOWN_OPTIONS)]
    assert [pool.name for pool in match(need, pools).able] == ["new"]
