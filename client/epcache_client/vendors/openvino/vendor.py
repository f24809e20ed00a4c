"""OpenVINO's plugin on an application's machine."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from epcache_client.vendors.interface import ProviderChoice, Vendor

ANY_CPU = "openvino-cpu"


class OpenVino(Vendor):
    provider = "OpenVINOExecutionProvider"
    package = "onnxruntime_ep_openvino"
    needs = "It works only with Intel's hardware."
    kind_key = "ov_device"
    telemetry_opt_outs = {"OPENVINO_TELEMETRY_OPTOUT": "1"}
    variables = ("ONEDNN_MAX_CPU_ISA", "OV_CPU_MAX_ISA")

    def owns(self, device: Any) -> bool:
        return bool(device.ep_name.partition(".")[0] == self.provider)  # as in OpenVINOExecutionProvider.AUTO

    def is_alias(self, device: Any) -> bool:
        return "ov_meta_device" in device.ep_metadata  # such as AUTO

    def choice_for(self, target: str, precision: str | None) -> ProviderChoice | None:
        found = re.fullmatch(r"openvino-(cpu|gpu|npu)(-.+)?", target)
        return ProviderChoice(self.provider, found[1], self.options_for(found[1], precision)) if found else None

    def options_for(self, kind: str, precision: str | None) -> dict[str, str]:
        hint = {"INFERENCE_PRECISION_HINT": precision or ("f16" if kind == "npu" else "f32")}
        return {"load_config": json.dumps({kind.upper(): hint})}

    def hardware_in(self, compatibility: str, kind: str) -> dict[str, str | None]:
        if kind != "cpu":
            return {}
        requirements = json.loads(compatibility)["ov_compat_string"]
        return {"isa": requirements.partition("isa=")[2].split(";")[0] or None}

    def cross_compiler_name(self, library: Path) -> str | None:
        # Only the plugin for Windows has this compiler.
        return f"{self.provider}.virtual" if any(library.parent.glob("*npu_compiler*")) else None

    def is_cross_compiler(self, device: Any) -> bool:
        return "npu_platform" in device.ep_metadata

    def computes_in_float32(self, choice: ProviderChoice) -> bool:
        # Unless it is told otherwise, it takes 16 bits where it can.
        return bool(re.search(r'PRECISION_HINT":\s*"f32"', choice.options.get("load_config", "")))

    def unseen_fault(self, operators: Collection[str]) -> str | None:
        is_skewed = any(each.startswith("RandomNormal") for each in operators)
        return "OpenVINO's normal random numbers are skewed" if is_skewed else None
