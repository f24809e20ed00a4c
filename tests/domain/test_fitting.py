"""Which targets a machine is offered, in which order, and what it is told of the others."""

import pytest

from epcache.domain.errors import Outage, Problem
from epcache.domain.fitting import find_fits
from epcache.domain.targets import Targets
from epcache_client import Machine
from support.catalogs import OPENVINO, QNN, Catalog, any_soc, cpu, declared, npu, target

ACME, AVX2, V73 = "AcmeExecutionProvider", "openvino-cpu-avx2", "qnn-htp-v73"
CPU = {"provider": OPENVINO, "device": "cpu", "isa": "avx2"}
GPU = {"provider": OPENVINO, "device": "gpu", "device_id": "56a0", "details": {"GPU_DRIVER_VERSION": "25.1"}}
INTEL_NPU = {"provider": OPENVINO, "device": "npu", "details": {"npu_platform": "4000"}}
HEXAGON = {"provider": QNN, "device": "npu", "isa": "v73"}
DECLARED = {"provider": ACME, "device": "npu", "vendor_id": "1f", "device_id": "2e", "details": {"firmware": "7"}}
WINDOWS = {"platform": "windows-arm64"}


def gpu(driver):
    return target("openvino-gpu", OPENVINO, "gpu", {"device_id": "56a0", "GPU_DRIVER_VERSION": driver})


def driver(version):
    return GPU | {"details": {"GPU_DRIVER_VERSION": version}}


CROSS_COMPILED = target("openvino-npu-4000", OPENVINO, "npu", {"npu_platform": "4000", "NPU_COMPILER": "8"})
CATALOG = Catalog(
    default=[cpu(), gpu("25.1"), CROSS_COMPILED, npu(), any_soc(), declared()],
    other=[cpu(plugin="1"), gpu("25.2")],
    twin=[cpu()],
)


def fit(*devices, wanted=None, catalog=CATALOG, **fields):
    machine = {"onnxruntime": "1", "providers": dict.fromkeys((OPENVINO, QNN, ACME), "2"), "devices": devices}
    found = find_fits(Targets(catalog, {}), Machine(**machine | fields), wanted)
    return [each.target if each.toolchain == "default" else " ".join(each) for each in found.fits], found.reasons


FITS = {
    "an instruction set by its short name": ([CPU], {}, [AVX2]),
    "an instruction set as OpenVINO reports it": ([CPU | {"isa": "Intel AVX2"}], {}, [AVX2]),
    "the plugin's version picks the toolchain": ([CPU], {"providers": {OPENVINO: "1"}}, [f"other {AVX2}"]),
    "a GPU by its id and driver": ([GPU], {}, ["openvino-gpu"]),
    "the driver picks the toolchain": ([driver("25.2")], {}, ["other openvino-gpu"]),
    "a cross-compiled NPU by its platform alone": ([INTEL_NPU], {}, ["openvino-npu-4000"]),
    "a Hexagon generation": ([HEXAGON], {}, [V73]),
    "the very SoC before its generation": ([HEXAGON | {"soc_model": "60"}], {}, ["qnn-soc-60", V73]),
    "the SoC that a generation is built for": ([HEXAGON | {"soc_model": "43", "isa": None}], {}, [V73, "qnn-soc-43"]),
    "a SoC that is no number": ([HEXAGON | {"soc_model": "SM8550"}], {}, [V73]),
    "a SoC in other digits": ([HEXAGON | {"soc_model": "²"}], {}, [V73]),
    "a SoC on any host": ([HEXAGON | {"soc_model": "60"}], WINDOWS, ["qnn-soc-60", V73]),
    "a declared plugin": ([DECLARED | {"library": "abc"}], {}, ["acme"]),
    "a declared plugin whose library was not hashed": ([DECLARED], {}, ["acme"]),
    "a declared plugin that pip did not install": (
        [DECLARED | {"details": {"firmware": "7", "version": "2"}}],
        {"providers": {}},
        ["acme"],
    ),
    "NPU, then GPU, then CPU": ([CPU, GPU, HEXAGON], {}, [V73, "openvino-gpu", AVX2]),
    "a named target for other hardware": ([CPU | {"isa": "neon"}], {"wanted": AVX2, **WINDOWS}, [AVX2]),
    "a named alias": ([], {"wanted": "openvino-cpu"}, [AVX2]),
    "a named SoC, which only one toolchain has": ([], {"wanted": "qnn-soc-60"}, ["qnn-soc-60"]),
    "a named target and the driver": ([CPU, driver("25.2")], {"wanted": "openvino-gpu"}, ["other openvino-gpu"]),
}


@pytest.mark.parametrize(("devices", "fields", "expected"), FITS.values(), ids=FITS)
def test_what_fits(devices, fields, expected):
    assert fit(*devices, **fields) == (expected, [])


@pytest.mark.parametrize(
    ("device", "hardware"),
    [
        (CPU | {"isa": "avx512"}, "cpu (avx512)"),
        (CPU | {"isa": None}, "cpu (of an unknown kind)"),
        (GPU | {"device_id": "1"}, "gpu (1)"),
        (GPU | {"device": "npu"}, "npu (56a0)"),
        (GPU | {"provider": ACME}, "gpu (56a0)"),
        (INTEL_NPU | {"details": {"npu_platform": "3720"}}, "npu (of an unknown kind)"),
        (HEXAGON | {"isa": "v75"}, "npu (v75)"),
        (HEXAGON | {"isa": None, "soc_model": "SM8550"}, "npu (SM8550)"),
        (DECLARED | {"vendor_id": "0"}, "npu (2e)"),
        (DECLARED | {"device_id": "0"}, "npu (0)"),
    ],
)
def test_hardware_that_no_target_is_for(device, hardware):
    assert fit(device) == ([], [f"No target here is for {device['provider']}'s {hardware}."])


ADD = " Add one: `epcache toolchain add NAME {} onnxruntime=={}`."
DIFFERENCES = {
    "the runtime": (
        cpu(),
        CPU,
        {"onnxruntime": "9"},
        "ONNX Runtime 1, and the machine 9." + ADD.format("onnxruntime-ep-openvino==2", 9),
    ),
    "the plugin": (
        npu(),
        HEXAGON,
        {"providers": {QNN: "3"}},
        f"{QNN} 2, and the machine 3." + ADD.format("onnxruntime-qnn==3", 1),
    ),
    "no plugin": (npu(), HEXAGON, {"providers": {}}, f"{QNN} 2, and the machine none."),
    "versions of a named target": (npu(), CPU, {"wanted": V73, "providers": {}}, f"{QNN} 2, and the machine none."),
    "the platform": (cpu(), CPU, WINDOWS, "the platform linux-x86_64, and the machine windows-arm64."),
    "the driver": (gpu("25.1"), driver("25.3"), {}, "GPU_DRIVER_VERSION 25.1, and the machine 25.3."),
    "a declared library": (declared(), DECLARED | {"library": "def"}, {}, "the library abc, and the machine def."),
    "a declared device's metadata": (declared(), DECLARED | {"details": {}}, {}, "firmware 7, and the machine none."),
    "two things, and no package to add": (
        declared(),
        DECLARED,
        {"onnxruntime": "9", **WINDOWS},
        "ONNX Runtime 1, and the machine 9, and the platform linux-x86_64, and the machine windows-arm64.",
    ),
}


@pytest.mark.parametrize(("offered", "device", "fields", "difference"), DIFFERENCES.values(), ids=DIFFERENCES)
def test_a_machine_is_told_what_differs(offered, device, fields, difference):
    reason = f"For {offered['name']}, the toolchain 'default' has {difference}"
    assert fit(device, catalog=Catalog(default=[offered]), **fields) == ([], [reason])


def test_each_toolchain_is_named_and_none_is_advised_if_one_has_the_versions():
    (reason,) = fit(CPU, catalog=Catalog(default=[cpu()], other=[cpu(plugin="1")]), **WINDOWS)[1]
    assert "the toolchain 'default' has the platform" in reason
    assert f"; the toolchain 'other' has {OPENVINO} 1" in reason
    assert "Add one" not in reason


@pytest.mark.parametrize("provider", [OPENVINO, QNN])
def test_a_declared_target_of_a_built_in_vendor_follows_the_plugins_rules(provider):
    catalog, device = Catalog(default=[declared(provider)]), DECLARED | {"provider": provider}
    assert fit(device, catalog=catalog) == (["acme"], [])
    assert fit(device | {"library": "def"}, catalog=catalog)[0] == []
    assert fit(device, catalog=catalog, **WINDOWS)[0] == []


def test_a_machine_without_devices():
    assert fit() == ([], ["No provider has a device on the machine; OpenVINO's needs an Intel one."])


def test_a_name_that_no_toolchain_has_is_refused():
    with pytest.raises(Problem, match=r"no target 'nothing'.*acme"):  # as the default toolchain says it
        fit(CPU, wanted="nothing")


class Broken(Catalog):
    def __init__(self, problem):
        super().__init__(broken=[], default=[cpu()])
        self._problem = problem

    def offer(self, toolchain, wanted=None):
        if toolchain == "broken":
            raise self._problem
        return super().offer(toolchain, wanted)


def test_a_broken_toolchain_is_a_reason_and_the_others_still_fit():
    assert fit(CPU, catalog=Broken(Problem("unavailable", "It is broken."))) == ([AVX2], ["It is broken."])


@pytest.mark.parametrize(
    ("problem", "wanted"), [(Outage("It"), None), (Outage("It"), AVX2), (Problem("no_worker", "None."), None)]
)
def test_a_transient_error_is_not_a_misfit(problem, wanted):
    with pytest.raises(Problem) as raised:
        fit(CPU, catalog=Broken(problem), wanted=wanted)
    assert raised.value is problem
