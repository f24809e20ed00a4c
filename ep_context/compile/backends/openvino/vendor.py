"""OpenVINO's rules for the service."""

from collections.abc import Mapping
from pathlib import Path

from ep_context.compile.backends.openvino import PROVIDER
from ep_context.compile.backends.openvino.instruction_sets import INSTRUCTION_SETS
from ep_context.compile.backends.openvino.versions import bundled_openvino, newest_runtime_for
from ep_context.compile.backends.vendor import DeviceFacts, Requirements, Vendor, is_declared
from ep_context.compile.messages import Prover, Route, Target

_NOT_OF_THE_DRIVER = ("plugin", "openvino", "onnxruntime", "platform", "provider", "device", "isa", "device_id")


class OpenVino(Vendor):
    provider = PROVIDER
    folder = "openvino"
    no_device_hint = "OpenVINO's needs an Intel one"
    package = "onnxruntime-ep-openvino"
    step_packages = ("pymongo",)  # for its bson module
    telemetry_opt_outs = {"OPENVINO_TELEMETRY_OPTOUT": "1"}
    inherited_variables = ("ONEDNN_MAX_CPU_ISA",)
    route_imports = {"native": ("native", "runtime")}
    budget_routes_hint = "the native route to OpenVINO's CPU targets"
    names_blob_in_every_node = True
    is_genai_device = True

    def route_setting(self, target: Target) -> str | None:
        """Return `openvino_route` for a CPU, the only device with two routes."""
        return "openvino_route" if target["device"] == "cpu" else None

    def suits(self, target: Target, device: DeviceFacts) -> bool:
        """Match a CPU by its instruction set, a cross-compiled NPU by its platform, and any other device by its id."""
        built = target["fingerprint"]
        if "isa" in built:
            known = INSTRUCTION_SETS.get(device.isa or "")
            return built["isa"] == (known.reported_as if known else device.isa)
        if "npu_platform" in built:
            return built["npu_platform"] == device.details.get("npu_platform")
        return super().suits(target, device)

    def requirements(self, target: Target, device: DeviceFacts, plugin: str | None) -> Requirements:
        """Require the driver that compiled. A cross-compiled blob was made without one."""
        built = target["fingerprint"]
        if is_declared(target) or "npu_platform" in built:
            return super().requirements(target, device, plugin)
        return {key: (value, device.details.get(key)) for key, value in built.items() if key not in _NOT_OF_THE_DRIVER}

    def owns_package(self, name: str) -> bool:
        """Count the `openvino` packages as well as the plugin."""
        return super().owns_package(name) or (name.startswith("openvino") and "telemetry" not in name)

    def matching_versions(self, site: Path, installed: Mapping[str, str]) -> dict[str, str]:
        """Pin the `openvino` that the plugin bundles, and a runtime that can load the plugin."""
        if self.package not in installed:
            return {}
        versions = {"openvino": bundled_openvino(site / "onnxruntime_ep_openvino")}
        if runtime := newest_runtime_for(installed[self.package]):
            versions["onnxruntime"] = runtime
        return versions

    def heap_per_source_byte(self, target: Target) -> float:
        """Expect little more than one blob of the CPU targets."""
        return 1.1 if target["name"].startswith("openvino-cpu-") else super().heap_per_source_byte(target)

    def budget_route(self, target: Target) -> Route | None:
        """Return the native route, where the target has it."""
        return "native" if "native" in target["routes"] else None

    def prover(self, target: Target, *, has_budget: bool) -> Prover | None:
        """Prove by the `openvino` package under a budget, since the plugin loads every partition at once."""
        return "openvino" if has_budget and target["prover"] else target["prover"]

    def screening_prover(self, route: Route) -> Prover | None:
        """Let the library that compiles also judge, so that the verdicts are the same with the plugin and without."""
        return "openvino" if route == "native" else None

    def genai_provider(self, provider: str, device: str, options: Mapping[str, str]) -> dict[str, object]:
        """Choose the device by `device_type`, without which onnxruntime-genai takes the CPU."""
        return {"OpenVINO": {**options, "device_type": device.upper()}}


VENDOR = OpenVino()
