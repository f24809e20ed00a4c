"""QNN's rules for the service."""

import copy
import re
from collections.abc import Mapping

from ep_context.compile.backends.qnn import ANY_SOC, PROVIDER
from ep_context.compile.backends.vendor import DeviceFacts, Vendor
from ep_context.compile.messages import Target

_SOC_PREFIX = "qnn-soc-"
_SOC_TARGET = re.compile(_SOC_PREFIX + "[1-9][0-9]{0,3}")


class Qnn(Vendor):
    provider = PROVIDER
    folder = "qnn"
    template = ANY_SOC
    template_hint = f"In {ANY_SOC}, N is Qualcomm's number for the SoC."
    may_lack_floats = True  # the oldest NPUs do
    package = "onnxruntime-qnn"

    def matches_template(self, name: str) -> bool:
        """Accept `qnn-soc-` and a number of up to four digits."""
        return _SOC_TARGET.fullmatch(name) is not None

    def fill_template(self, template: Target, name: str) -> Target:
        """Put the SoC's number into the provider's options and the fingerprint."""
        target = copy.deepcopy(template)
        target["name"] = name
        target["options"]["soc_model"] = target["fingerprint"]["soc_model"] = name.removeprefix(_SOC_PREFIX)
        return target

    def suits(self, target: Target, device: DeviceFacts) -> bool:
        """Match by the SoC's number or by its Hexagon generation. The template suits any SoC that has a number."""
        built = target["fingerprint"]
        if target["name"] == ANY_SOC:
            return bool(device.soc_model and device.soc_model.isdigit() and device.soc_model.isascii())
        if "soc_model" in built:
            return built["soc_model"] == device.soc_model or target["name"].endswith(f"-htp-{device.isa}")
        return super().suits(target, device)

    def is_preferred(self, target: Target, device: DeviceFacts) -> bool:
        """Prefer a blob for the very SoC to one for its generation."""
        return target["fingerprint"].get("soc_model") in (device.soc_model, "N")

    def name_for(self, target: Target, device: DeviceFacts) -> str:
        """Fill the template in with the device's SoC."""
        return f"{_SOC_PREFIX}{device.soc_model}" if target["name"] == ANY_SOC else target["name"]

    def needs_same_platform(self, target: Target) -> bool:
        """Return False for a SoC's blob, which is code for the NPU whatever its host is."""
        return "soc_model" not in target["fingerprint"]

    def shared_blob_obstacle(self, target: Target) -> str | None:
        """Return that the emulator cannot load one. A real NPU can."""
        if target["prover"] != "emulator":
            return None
        return "QNN's emulator crashes on any blob of shared weights; to check a model's numbers, compile it alone"

    def portable_options(self, device: str, options: Mapping[str, str]) -> dict[str, str]:
        """Name the backend by its type, since its file differs on Windows."""
        portable = {name: value for name, value in options.items() if name != "backend_path"}
        return {**portable, "backend_type": "htp" if device == "npu" else device}

    def genai_provider(self, provider: str, device: str, options: Mapping[str, str]) -> dict[str, object]:
        """Set no device filter, which would hide the emulator."""
        return {"QNN": self.portable_options(device, options)}


VENDOR = Qnn()
