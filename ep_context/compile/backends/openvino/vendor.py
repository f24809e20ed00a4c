"""OpenVINO's rules for the service."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ep_context.compile.backends.openvino import PROVIDER
from ep_context.compile.backends.openvino.devices import (
    DEVICE_FACT,
    PROCESSORS,
    VIRTUAL_REGISTRATION,
    accelerator,
    cpu_target,
    finding_again,
)
from ep_context.compile.backends.openvino.instruction_sets import INSTRUCTION_SETS, at_or_below, name_of
from ep_context.compile.backends.openvino.versions import bundled_openvino, newest_runtime_for, requirement_in
from ep_context.compile.backends.vendor import (
    COMPATIBILITY,
    CompilerHeap,
    DeviceFacts,
    Differences,
    MachineFacts,
    Match,
    Vendor,
    is_declared,
    unequal,
)
from ep_context.compile.messages import Plugin, Prover, Route, Target, WindowsDevice

_X86 = {"linux-x86_64", "windows-amd64"}


class OpenVino(Vendor):
    provider = PROVIDER
    folder = "openvino"
    no_device_hint = "OpenVINO's needs an Intel one"
    package = "onnxruntime-ep-openvino"
    version_keys = (*Vendor.version_keys, "openvino")
    windows_plugin = ("onnxruntime_ep_openvino", VIRTUAL_REGISTRATION)
    step_packages = ("pymongo",)  # for its bson module
    telemetry_opt_outs = {"OPENVINO_TELEMETRY_OPTOUT": "1"}
    inherited_variables = ("ONEDNN_MAX_CPU_ISA",)
    route_imports = {"native": ("native", "runtime")}
    names_blob_in_every_node = True
    is_genai_device = True

    def agent_targets(self, device: DeviceFacts, machine: MachineFacts, *, is_real: bool) -> list[Target]:
        """Return the one target of a device. A CPU has none before plugin 1.8, which tells its instruction set."""
        bundled = requirement_in(device.details.get(COMPATIBILITY, ""), "ov")
        versions = {"plugin": machine.providers.get(PROVIDER, ""), "openvino": bundled or "unknown"}
        if device.device != "cpu":
            return [accelerator(device.device, device.device_id or "", device.details, versions)]
        return [{**cpu_target(name_of(device.isa), device.isa, versions), "prover": "provider"}] if device.isa else []

    def route_setting(self, target: Target) -> str | None:
        """Return `openvino_route` for a CPU, the only device with two routes."""
        return "openvino_route" if target["device"] == "cpu" else None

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

    def loads_on(self, target: Target, platform: str) -> bool:
        """Add the other x86-64 system for a CPU's blob, which is a graph, and a cross-compiled NPU's, its own code."""
        built = target["fingerprint"]
        if "isa" in built or "npu_platform" in built:
            return {platform, built["platform"]} <= _X86 or super().loads_on(target, platform)
        return super().loads_on(target, platform)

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

    def windows_target(self, device: WindowsDevice, plugin: Plugin) -> Target:
        """Return the target for an NPU platform."""
        versions = {**device["versions"], "openvino": requirement_in(device["compatibility"], "ov") or "unknown"}
        target = accelerator(device["device_type"], device["device_id"], device["metadata"], versions)
        return {**target, "plugin": finding_again(plugin, device["metadata"])}

    def unproven_reason(self, target: Target) -> str:
        """Add what the compile has checked of a cross-compiled blob."""
        checked = "; each partition has a whole blob, and the compiler names that platform in the result"
        return super().unproven_reason(target) + (checked if "npu_platform" in target["fingerprint"] else "")

    def owns_package(self, name: str) -> bool:
        """Count the `openvino` packages as well as the plugin."""
        return super().owns_package(name) or (name.startswith("openvino") and "telemetry" not in name)

    def matching_versions(self, site: Path, installed: Mapping[str, str]) -> dict[str, str]:
        """Pin the `openvino` that the plugin bundles, and a runtime that can load the plugin."""
        if self.package not in installed:
            return {}
        return {"openvino": bundled_openvino(site / "onnxruntime_ep_openvino"), **self.matching_runtime(installed)}

    def matching_runtime(self, installed: Mapping[str, str]) -> dict[str, str]:
        """Hold the runtime back for the plugins that need it."""
        runtime = newest_runtime_for(installed.get(self.package, ""))
        return {"onnxruntime": runtime} if runtime else {}

    def heap_per_source_byte(self, target: Target) -> float:
        """Expect little more than one blob of the CPU targets."""
        return 1.1 if target["name"].startswith("openvino-cpu-") else super().heap_per_source_byte(target)

    def compiler_heap(self, target: Target) -> CompilerHeap | None:
        """Know the CPU's compiler, and the NPU's compiler with the Windows Python around it."""
        if "isa" in target["fingerprint"]:
            return CompilerHeap(96 << 20, 1)
        return CompilerHeap(288 << 20, 1.5) if "npu_platform" in target["fingerprint"] else None

    def prover(self, target: Target, *, has_budget: bool) -> Prover | None:
        """Prove by the `openvino` package where it compiles under a budget, since it needs less than the plugin."""
        return "openvino" if has_budget and target["prover"] and "native" in target["routes"] else target["prover"]

    def screening_prover(self, route: Route) -> Prover | None:
        """Let the library that compiles also judge, so that the verdicts are the same with the plugin and without."""
        return "openvino" if route == "native" else None

    def genai_provider(self, provider: str, device: str, options: Mapping[str, str]) -> dict[str, object]:
        """Choose the device by `device_type`, without which onnxruntime-genai takes the CPU."""
        return {"OpenVINO": {**options, "device_type": device.upper()}}


VENDOR = OpenVino()
