"""Which targets a machine is offered, in which order, and what it is told of the others."""

import itertools
import json

import pytest

from ep_context.compile.backends.qnn.socs import GENERATIONS, SOCS, numbers_named
from epcache.domain.errors import Outage
from epcache.domain.target_fit import find_fits
from epcache.domain.targets import Targets
from epcache_base.problems import Problem
from epcache_client import Machine
from support.catalogs import OPENVINO, QNN, Catalog, any_soc, cpu, declared, npu, target

ACME, AVX2, V73, V75 = "AcmeExecutionProvider", "openvino-cpu-avx2", "qnn-htp-v73", "qnn-htp-v75"
CPU = {"provider": OPENVINO, "device": "cpu", "isa": "avx2"}
ARC = {"DEVICE_ARCHITECTURE": "GPU: vendor=0x8086 arch=v12.55.8"}
GPU = {"provider": OPENVINO, "device": "gpu", "device_id": "56a0", "details": ARC | {"DEVICE_LUID": "7"}}
# As the plugin's source describes a real one: only virtual ones have `npu_platform`.
LUNAR_LAKE = {"DEVICE_ARCHITECTURE": "4000", "NPU_DRIVER_VERSION": "4778"}
INTEL_NPU = {"provider": OPENVINO, "device": "npu", "device_id": "643e", "details": LUNAR_LAKE}
HEXAGON = {"provider": QNN, "device": "npu", "isa": "v73"}
BY_HAND = {"provider": QNN, "device": "npu"}
X_ELITE = "Snapdragon(R) X Elite - X1E80100 - Qualcomm(R) Hexagon(TM) NPU"
DECLARED = {"provider": ACME, "device": "npu", "vendor_id": "1f", "device_id": "2e", "details": {"firmware": "7"}}
WINDOWS, WINDOWS_ON_ARM = {"platform": "windows-amd64"}, {"platform": "windows-arm64"}
NOT_FROM_PIP = {"providers": {QNN: "0.1.0"}}


def saying(device, compatibility):
    return device | {"details": device.get("details", {}) | {"compatibility": compatibility}}


def bundling(device, openvino):
    return saying(device, json.dumps({"ov_compat_string": f"meta=1.0;ov={openvino};isa=Intel AVX2"}))


def real_npu(driver="4778"):
    return target("openvino-npu", OPENVINO, "npu", {"device_id": "643e", **LUNAR_LAKE, "NPU_DRIVER_VERSION": driver})


CROSS_COMPILED = target(
    "openvino-npu-4000",
    OPENVINO,
    "npu",
    {"npu_platform": "4000", "device_id": "643e", "openvino": "2026.2.0", **WINDOWS},
)
CATALOG = Catalog(
    default=[
        cpu(),
        target("openvino-gpu", OPENVINO, "gpu", {"device_id": "56a0", **ARC}),
        npu(),
        any_soc(),
        declared(),
    ],
    other=[cpu("1", "2026.1.0"), npu(sdk="2.48.40", plugin="1")],
    twin=[cpu() | {"fingerprint": cpu()["fingerprint"] | {"onnxruntime": "3"}}],
    wine=[CROSS_COMPILED],
)


def found_for(*devices, wanted=None, catalog=CATALOG, **fields):
    machine = {"onnxruntime": "1", "providers": dict.fromkeys((OPENVINO, QNN, ACME), "2"), "devices": devices}
    return find_fits(Targets(catalog, {}), Machine(**machine | fields), wanted)


def fit(*devices, **how):
    fits, reasons = found_for(*devices, **how)
    return [each.target if each.toolchain == "default" else f"{each.toolchain} {each.target}" for each in fits], reasons


FITS = {
    "an instruction set by its short name": ([CPU], {}, [AVX2]),
    "an instruction set as OpenVINO reports it": ([CPU | {"isa": "Intel AVX2"}], {}, [AVX2]),
    "the plugin's version picks the toolchain": ([CPU], {"providers": {OPENVINO: "1"}}, [f"other {AVX2}"]),
    "any plugin with the same OpenVINO": (
        [bundling(CPU, "2026.1.0")],
        {"providers": {OPENVINO: "7"}},
        [f"other {AVX2}"],
    ),
    "a newer runtime": ([CPU, HEXAGON], {"onnxruntime": "1.1"}, [V73, AVX2]),
    "an older runtime": ([CPU, HEXAGON], {"onnxruntime": "0.9"}, [V73, AVX2]),
    "the machine's own runtime, where a toolchain has it": ([CPU], {"onnxruntime": "3"}, [f"twin {AVX2}"]),
    "a CPU's blob on Windows": ([CPU], WINDOWS, [AVX2]),
    "a GPU by its id and architecture": ([GPU], {}, ["openvino-gpu"]),
    "a real NPU by its architecture": ([INTEL_NPU], WINDOWS, ["wine openvino-npu-4000"]),
    "a real NPU on Linux": ([INTEL_NPU], {}, ["wine openvino-npu-4000"]),
    "a real NPU by its id": ([INTEL_NPU | {"details": {}}], WINDOWS, ["wine openvino-npu-4000"]),
    "an NPU by its platform": (
        [INTEL_NPU | {"device_id": None, "details": {"npu_platform": "4000"}}],
        {},
        ["wine openvino-npu-4000"],
    ),
    "a worker's own NPU before a compiler without one": (
        [INTEL_NPU],
        {"catalog": Catalog(default=[CROSS_COMPILED, real_npu()])},
        ["openvino-npu", "openvino-npu-4000"],
    ),
    "a Hexagon generation": ([HEXAGON], {}, [V73]),
    "the very SoC before its generation": ([HEXAGON | {"soc_model": "60"}], {}, ["qnn-soc-60", V73]),
    "the SoC that a generation is built for": ([HEXAGON | {"soc_model": "43", "isa": None}], {}, [V73, "qnn-soc-43"]),
    "a SoC by its part number": ([HEXAGON | {"soc_model": "QCS9075"}], {}, ["qnn-soc-77", V73]),
    "a SoC as a JSON number": ([BY_HAND | {"soc_model": 60}], {}, ["qnn-soc-60", V73]),
    "a SoC by its target's name": ([BY_HAND | {"soc_model": "qnn-soc-60"}], {}, ["qnn-soc-60", V73]),
    "a generation as a bare number": ([BY_HAND | {"isa": "73"}], {}, [V73]),
    "a SoC as Windows names it": ([BY_HAND | {"details": {"name": X_ELITE}}], {}, ["qnn-soc-60", V73]),
    "a SoC that Linux names": ([HEXAGON | {"details": {"part_number": "QCS9075"}}], {}, ["qnn-soc-77", V73]),
    "a SoC that the table lacks": ([HEXAGON | {"soc_model": "120"}], {}, ["qnn-soc-120", V73]),
    "a SoC in other digits": ([HEXAGON | {"soc_model": "²"}], {}, [V73]),
    "a SoC with less VTCM than its generation's": ([HEXAGON | {"soc_model": "45"}], {}, ["qnn-soc-45"]),
    "a laptop by its generation": ([HEXAGON], WINDOWS_ON_ARM, ["qnn-soc-60", V73]),
    "a generation newer than any target": ([HEXAGON | {"isa": "v91"}], {}, [V73]),
    "its own generation before an older one": (
        [HEXAGON | {"isa": "v75"}],
        {"catalog": Catalog(default=[npu(69, 36), npu(), npu(75, 57), npu(79, 69)])},
        [V75, V73],
    ),
    "a newer QNN plugin": ([HEXAGON], {"providers": {QNN: "10.0"}}, [V73]),
    "a plugin that pip did not install": ([HEXAGON], NOT_FROM_PIP, [V73]),
    "its SDK in a v2 string": ([saying(HEXAGON, "v2:6:2.50.40:5.50.0:73:0:0:0")], NOT_FROM_PIP, [f"other {V73}"]),
    "its SDK in a v1 string": ([saying(HEXAGON, "6:2.48.0:5.48.0:0.0.0:73:0")], NOT_FROM_PIP, [f"other {V73}"]),
    "a newer SDK": ([saying(HEXAGON, "v2:6:2.100.0:5.100.0:73:0:0:0")], NOT_FROM_PIP, [V73]),
    "a declared plugin": ([DECLARED | {"library": "abc"}], {}, ["acme"]),
    "a declared plugin whose library was not hashed": ([DECLARED], {}, ["acme"]),
    "a declared plugin that pip did not install": (
        [DECLARED | {"details": {"firmware": "7", "version": "2"}}],
        {"providers": {}},
        ["acme"],
    ),
    "a declared plugin after a restart": (
        [DECLARED | {"details": {"firmware": "7", "DEVICE_LUID": "2"}}],
        {},
        ["acme"],
    ),
    "a declared plugin that has a check of its own": (
        [saying(DECLARED | {"library": "def", "device_id": "0", "details": {}}, "acme 2")],
        {"providers": {ACME: "3"}, **WINDOWS},
        ["acme"],
    ),
    "NPU, then GPU, then CPU": ([CPU, GPU, HEXAGON], {}, [V73, "openvino-gpu", AVX2]),
    "a named target for other hardware": ([CPU | {"isa": "neon"}], {"wanted": AVX2, **WINDOWS_ON_ARM}, [AVX2]),
    "a named alias": ([], {"wanted": "openvino-cpu"}, [AVX2]),
    "a named SoC, which only one toolchain has": ([], {"wanted": "qnn-soc-60"}, ["qnn-soc-60"]),
}


@pytest.mark.parametrize(("devices", "fields", "expected"), FITS.values(), ids=FITS)
def test_what_fits(devices, fields, expected):
    assert fit(*devices, **fields)[0] == expected


@pytest.mark.parametrize(
    ("name", "numbers"),
    {
        "Snapdragon X Elite": [60],
        "snapdragon® x plus": [60],
        "Snapdragon(R) X - X126100 - Qualcomm(R) Oryon(TM) CPU": [60],
        "Snapdragon X2 Elite Extreme": [88],
        "Snapdragon 8 Gen 3": [57],
        "Snapdragon 8s Gen3": [68],
        "Snapdragon 8+ Gen 1": [42],
        "Snapdragon 8 Elite": [69],
        "Snapdragon 8 Elite Gen 5": [87],
        "Snapdragon 8 Elite Gen 9": [],
        "Snapdragon": [],
    }.items(),
)
def test_a_snapdragon_by_its_name(name, numbers):
    assert numbers_named(name) == numbers


def test_every_name_in_the_table_leads_to_its_soc():
    named = [soc for soc in SOCS.values() if soc.name]
    assert [numbers_named(soc.name) for soc in named] == [[soc.number] for soc in named]


def test_under_windows_ml_only_an_agent_with_the_same_package_or_sdk_fits():
    laptop, package = saying(HEXAGON, "6:2.45.0:5.45.0:0.0.0:73:0"), "2.2450.47.0"
    agents = {"told": [npu(sdk="2.45.0", plugin=package)], "silent": [npu(sdk="unknown", plugin=package)]}

    def fits(device, version, *names):
        catalog = Catalog(default=[npu()], **{name: agents[name] for name in names})
        return fit(device, catalog=catalog, providers={QNN: version}, **WINDOWS_ON_ARM)[0]

    assert fits(laptop, package, "told") == fits(HEXAGON, package, "told") == [f"told {V73}"]
    assert fits(laptop, "2.2450.48.0", "silent", "told") == [f"told {V73}"]
    assert fits(HEXAGON, package) == fits(HEXAGON, "2.2420.43.0", "told", "silent") == []


@pytest.mark.parametrize("platform", ["linux-aarch64", "windows-arm64"])
def test_no_soc_is_offered_more_than_it_has_whatever_it_tells_of_itself(platform):
    generations = [npu(arch, soc.number) for arch, soc in GENERATIONS.items()]
    for each, soc in zip(generations, GENERATIONS.values(), strict=True):
        each["fingerprint"]["vtcm_mb"] = str(soc.vtcm_mb)
    catalog = Catalog(default=[*generations, any_soc()])
    chips = [soc for soc in SOCS.values() if soc.is_for_laptops or platform.startswith("linux")]
    for soc, tells_soc in itertools.product(chips, (True, False)):
        device = HEXAGON | {"isa": f"v{soc.arch}", "soc_model": str(soc.number) if tells_soc else None}
        fits = found_for(device, catalog=catalog, platform=platform).fits
        assert not fits[0].is_stopgap
        for each in fits:
            built = Targets(catalog, {}).find(each.target, "default")["fingerprint"] | each.options
            built_for = SOCS[int(built["soc_model"])]
            assert int(built["vtcm_mb"]) <= soc.vtcm_mb
            assert built_for.arch <= soc.arch
            assert (built_for.arch < 73, each.is_stopgap) == (soc.arch < 73, built_for.arch != soc.arch)
            assert built_for.has_float16 <= soc.has_float16 or not tells_soc


CHOICES = (
    " A blob loads only on its own instruction set, so {}start an agent or a worker on such a CPU, or let the client"
)
CHOICES += " compile it there."
LIMIT = "run the application with ONEDNN_MAX_CPU_ISA=AVX2, which is slower, or "
NAME_IT = "Give its `soc_model`: a number, a part number or a name from `epcache targets`. Or give its `isa`."
WINE = " `epcache toolchain add NAME --platform windows-amd64` adds the platforms 4000, 5010, 5020, 6010."


@pytest.mark.parametrize(
    ("device", "said"),
    [
        (CPU | {"isa": "avx512"}, "cpu (avx512)." + CHOICES.format(LIMIT)),
        (CPU | {"isa": "Intel AVX 11"}, "cpu (Intel AVX 11)." + CHOICES.format(LIMIT)),
        (CPU | {"isa": "avx"}, "cpu (avx)." + CHOICES.format("")),
        (CPU | {"isa": None}, "cpu (of an unknown kind)."),
        (GPU | {"device_id": "1"}, "gpu (1)."),
        (GPU | {"provider": ACME}, "gpu (56a0)."),
        (INTEL_NPU | {"device_id": "7d1d", "details": {"DEVICE_ARCHITECTURE": "3720"}}, f"npu (7d1d).{WINE}"),
        (HEXAGON | {"isa": "v69"}, "npu (v69)."),
        (HEXAGON | {"isa": None, "soc_model": "SM1234"}, f"npu (SM1234). {NAME_IT}"),
        (BY_HAND, f"npu (of an unknown kind). {NAME_IT}"),
        (DECLARED | {"vendor_id": "0"}, "npu (2e)."),
        (DECLARED | {"device_id": "0"}, "npu (0)."),
    ],
)
def test_hardware_that_no_target_is_for(device, said):
    assert fit(device) == ([], [f"No target here is for {device['provider']}'s {said}"])


ADD = " Add one: `epcache toolchain add NAME {}`."
AGENT = " No package for a server has the machine's versions, as is so under Windows ML. Run `epcache-client agent` on"
AGENT += " one such machine, and it compiles for all of them."
DIFFERENCES = {
    "OpenVINO's plugin": (
        cpu(),
        CPU,
        {"providers": {OPENVINO: "3"}},
        f"{OPENVINO} 2, and the machine 3." + ADD.format("onnxruntime-ep-openvino==3"),
    ),
    "OpenVINO itself": (cpu(), bundling(CPU, "2026.2.1"), {}, "OpenVINO 2026.2.0, and the machine 2026.2.1."),
    "the plugin for Windows": (
        CROSS_COMPILED,
        INTEL_NPU,
        {"providers": {OPENVINO: "3"}},
        f"{OPENVINO} 2, and the machine 3." + ADD.format("onnxruntime-ep-openvino==3 --platform windows-amd64"),
    ),
    "an older QNN plugin": (
        npu(plugin="2.7.0"),
        HEXAGON,
        {"providers": {QNN: "2.4.0"}},
        f"{QNN} 2.7.0, and the machine 2.4.0." + ADD.format("onnxruntime-qnn==2.4.0"),
    ),
    "a plugin from before Linux had one": (
        npu(),
        HEXAGON,
        {"providers": {QNN: "1.9"}},
        f"{QNN} 2, and the machine 1.9.{AGENT}",
    ),
    "Windows ML's SDK": (
        npu(),
        saying(HEXAGON, "6:2.45.0:5.45.0:0.0.0:73:0"),
        NOT_FROM_PIP,
        f"QNN's SDK 2.51.0, and the machine 2.45.0.{AGENT}",
    ),
    "Windows ML's OpenVINO": (
        cpu(),
        CPU,
        {"providers": {OPENVINO: "1.8.69.0"}},
        f"{OPENVINO} 2, and the machine 1.8.69.0.{AGENT}",
    ),
    "an older SDK": (
        npu(),
        saying(HEXAGON, "6:2.48.40:5.48.0:0.0.0:73:0"),
        NOT_FROM_PIP,
        "QNN's SDK 2.51.0, and the machine 2.48.40." + ADD.format("onnxruntime-qnn==2.4.0"),
    ),
    "no plugin": (npu(), HEXAGON, {"providers": {}}, f"{QNN} 2, and the machine none."),
    "versions of a named target": (npu(), CPU, {"wanted": V73, "providers": {}}, f"{QNN} 2, and the machine none."),
    "the platform": (cpu(), CPU, WINDOWS_ON_ARM, "the platform linux-x86_64, and the machine windows-arm64."),
    "the driver": (real_npu("4512"), INTEL_NPU, {}, "NPU_DRIVER_VERSION 4512, and the machine 4778."),
    "a declared library": (declared(), DECLARED | {"library": "def"}, {}, "the library abc, and the machine def."),
    "a declared device's metadata": (declared(), DECLARED | {"details": {}}, {}, "firmware 7, and the machine none."),
    "two things, and no package to add": (
        declared(),
        DECLARED | {"library": "def"},
        WINDOWS,
        "the library abc, and the machine def, and the platform linux-x86_64, and the machine windows-amd64.",
    ),
}


@pytest.mark.parametrize(("offered", "device", "fields", "difference"), DIFFERENCES.values(), ids=DIFFERENCES)
def test_a_machine_is_told_what_differs(offered, device, fields, difference):
    reason = f"For {offered['name']}, the toolchain 'default' has {difference}"
    assert fit(device, catalog=Catalog(default=[offered]), **fields) == ([], [reason])


def test_each_toolchain_is_named_and_none_is_advised_if_one_has_the_versions():
    (reason,) = fit(CPU, catalog=Catalog(default=[cpu()], other=[cpu(plugin="1")]), **WINDOWS_ON_ARM)[1]
    assert "the toolchain 'default' has the platform" in reason
    assert f"; the toolchain 'other' has {OPENVINO} 1" in reason
    assert "Add one" not in reason


@pytest.mark.parametrize("provider", [OPENVINO, QNN])
def test_a_declared_target_of_a_built_in_vendor_follows_the_plugins_rules(provider):
    catalog, device = Catalog(default=[declared(provider)]), DECLARED | {"provider": provider}
    assert fit(device, catalog=catalog) == (["acme"], [])
    assert fit(device | {"library": "def"}, catalog=catalog)[0] == []
    assert fit(device, catalog=catalog, **WINDOWS)[0] == []
    # No client calls QNN's own check.
    assert bool(fit(saying(device | {"library": "def"}, "any"), catalog=catalog)[0]) == (provider == OPENVINO)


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
