"""OpenVINO's rules for the service."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from ep_context.compile.backends.openvino import PROVIDER
from ep_context.compile.backends.openvino.devices import (
    DEVICE_FACT,
    DEVICE_KEYS,
    INSTRUCTION_SETS,
    PROCESSORS,
    VIRTUAL_REGISTRATION,
    accelerator,
    at_or_below,
    cpu_target,
    name_of,
)
from ep_context.compile.backends.vendor import (
    COMPATIBILITY,
    CompilerHeap,
    DeviceFacts,
    Differences,
    MachineFacts,
    Match,
    Packages,
    Traits,
    Vendor,
    WindowsPlugin,
    is_declared,
    unequal,
)
from ep_context.compile.messages import Target

_MODULE = "onnxruntime_ep_openvino"
_X86 = {"linux-x86_64", "windows-amd64"}


class OpenVino(Vendor):
    provider = PROVIDER
    title = "OpenVINO"
    folder = "openvino"
    no_device_hint = "OpenVINO's needs an Intel one"
    packages = Packages(
        plugin="onnxruntime-ep-openvino",
        libraries=("openvino",),
        for_steps=("pymongo",),  # for its bson module
        version_keys=("openvino",),
        oldest_plugin="1.4.0",
        # These declare no upper bound, but call an experimental function that ONNX Runtime 1.31 dropped.
        newest_runtimes={"1.7.0": "1.30.0", "1.8.0": "1.30.0"},
        bundled=lambda site: {"openvino": bundled_openvino(site / _MODULE)},
        windows=WindowsPlugin(_MODULE, VIRTUAL_REGISTRATION, DEVICE_KEYS),
    )
    telemetry_opt_outs = {"OPENVINO_TELEMETRY_OPTOUT": "1"}
    inherited_variables = ("ONEDNN_MAX_CPU_ISA",)
    route_imports = {"native": ("native", "runtime")}
    names_blob_in_every_node = True
    is_genai_device = True

    def traits(self, target: Target) -> Traits:
        """Know the CPU, whose blob is a graph, and the cross-compiled NPUs, whose blob is their own code."""
        built, traits = target["fingerprint"], super().traits(target)
        if target["device"] == "cpu":
            traits = traits._replace(route_setting="openvino_route", route_provers={"native": "openvino"})
        platforms = _X86 if built["platform"] in _X86 else traits.platforms
        if "isa" in built:
            return traits._replace(
                platforms=platforms, compiler_heap=CompilerHeap(96 << 20, 1), heap_per_source_byte=1.1
            )
        if "npu_platform" in built:
            checked = "each partition has a whole blob, and the compiler names that platform in the result"
            heap = CompilerHeap(288 << 20, 1.5)  # with the Windows Python around the compiler
            return traits._replace(platforms=platforms, compiler_heap=heap, checked_unproven=checked)
        return traits

    def device_targets(self, device: DeviceFacts, machine: MachineFacts, *, is_real: bool) -> list[Target]:
        """Return the one target of a device. A CPU has none before plugin 1.8, which tells its instruction set."""
        bundled = requirement_in(device.details.get(COMPATIBILITY, ""), "ov")
        versions = {"plugin": machine.providers.get(PROVIDER, ""), "openvino": bundled or "unknown"}
        if device.device != "cpu":
            return [accelerator(device.device, device.device_id or "", device.details, versions)]
        return [{**cpu_target(name_of(device.isa), device.isa, versions), "prover": "provider"}] if device.isa else []

    def match(self, target: Target, device: DeviceFacts, machine: MachineFacts) -> Match | None:
        """Match a CPU by its instruction set, a cross-compiled NPU by its platform, and any other device by its id."""
        built = target["fingerprint"]
        if "isa" in built:
            known = INSTRUCTION_SETS.get(device.isa or "")
            return Match(target["name"]) if built["isa"] == (known.reported_as if known else device.isa) else None
        if "npu_platform" in built:
            # A real NPU calls its platform its architecture. It comes second, as a worker with that NPU can prove.
            platform = device.details.get("DEVICE_ARCHITECTURE") or device.details.get("npu_platform")
            is_same = built["npu_platform"] == platform if platform else built["device_id"] == device.device_id
            return Match(target["name"], rank=1) if is_same else None
        return super().match(target, device, machine)

    def differences(self, target: Target, machine: MachineFacts, device: DeviceFacts | None) -> Differences:
        """Require the OpenVINO that compiled, in whichever plugin, and the driver of a device that compiled."""
        built, found = target["fingerprint"], super().differences(target, machine, device)
        if is_declared(target) or not device:
            return found
        # A plugin that tells its OpenVINO is 1.8 or later, and reads every container so far.
        if bundled := requirement_in(device.details.get(COMPATIBILITY, ""), "ov"):
            found = unequal({"OpenVINO": (built["openvino"], bundled)})
        return found | unequal({key: (built[key], device.details.get(key)) for key in built if DEVICE_FACT.search(key)})

    def advice(self, device: DeviceFacts, offered: Sequence[Target]) -> str:
        """Tell a CPU how to act as a lower one that is offered, and an NPU how to get a compiler."""
        if device.device == "npu":
            names = ", ".join(PROCESSORS)
            return f"`epcache toolchain add NAME --platform windows-amd64` adds the platforms {names}."
        own = next((name for name, each in INSTRUCTION_SETS.items() if device.isa in (name, each.reported_as)), None)
        if device.device != "cpu" or not device.isa:
            return ""
        reported = {target["fingerprint"].get("isa") for target in offered}
        # A set that the table lacks is newer than all in it, but only AVX2 is sure to be a part of it.
        reachable = at_or_below(own or "avx2")
        lower = [each for name, each in INSTRUCTION_SETS.items() if name in reachable and each.reported_as in reported]
        choices = ["start an agent or a worker on such a CPU", "let the client compile it there"]
        if lower:
            choices.insert(0, f"run the application with ONEDNN_MAX_CPU_ISA={lower[-1].limit}, which is slower")
        return f"A blob loads only on its own instruction set, so {', or '.join(choices)}."

    def genai_provider(self, provider: str, device: str, options: Mapping[str, str]) -> dict[str, object]:
        """Choose the device by `device_type`, without which onnxruntime-genai takes the CPU."""
        return {"OpenVINO": {**options, "device_type": device.upper()}}


def bundled_openvino(plugin_folder: Path) -> str:
    """Return the version of OpenVINO in the plugin's folder: `libopenvino.so.2641` is 2026.4.1."""
    digits = next(plugin_folder.glob("libopenvino.so.[0-9][0-9][0-9][0-9]")).suffix[1:]
    return f"20{digits[:2]}.{digits[2]}.{digits[3]}"


def requirement_in(compatibility: str, field: str) -> str | None:
    """Return a field of OpenVINO's own part of a compatibility string: `ov`, `isa` or `npu`."""
    found = re.search(rf'[;\[]{field}=([^;"\]]+)', compatibility)
    return found[1] if found else None


VENDOR = OpenVino()
