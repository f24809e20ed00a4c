"""QNN's rules for the service."""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ep_context.compile.backends.qnn import ANY_SOC, PROVIDER
from ep_context.compile.backends.qnn.socs import (
    SOCS,
    Soc,
    all_targets,
    describe,
    hardware_options,
    least_vtcm_mb,
    numbers_for,
    numbers_named,
    runs_on,
)
from ep_context.compile.backends.vendor import (
    COMPATIBILITY,
    CompilerHeap,
    DeviceFacts,
    Differences,
    MachineFacts,
    Match,
    Packages,
    Template,
    Traits,
    Vendor,
    is_declared,
    is_from_windows_ml,
    is_windows,
    unequal,
    version_numbers,
)
from ep_context.compile.messages import Target
from epcache_base.problems import ModelError

_SOC_PREFIX = "qnn-soc-"
_DEFAULT_VTCM_MB = 4
_UNKNOWN_SDK = "unknown"
_BACKEND = "libQnnHtp.so"  # another machine finds its own
_SHARED_BLOB_OBSTACLE = "QNN's emulator crashes on any blob of shared weights"
_PLUGINS_BY_SDK = {"2.51": "2.7.0", "2.50": "2.6.0", "2.49": "2.5.0", "2.48": "2.4.0", "2.47": "2.3.0"}
# A compatibility string is BACKEND:SDK:API:BLOB:ARCH:DRIVER, or v2:BACKEND:SDK:API:ARCH:SOC:VTCM:DRIVER.
_SDK = re.compile(r"(?:v2:)?[0-9]+:([0-9]+\.[0-9]+\.[0-9]+):")


class _Npu(NamedTuple):
    """What is known of a device."""

    soc_model: int | None
    arch: int | None

    @property
    def soc(self) -> Soc | None:
        return SOCS.get(self.soc_model or 0)


def _fill_in(template: Target, name: str) -> Target:
    """Put the SoC's number, generation and VTCM into the provider's options and the fingerprint."""
    number, target = _number_in(name), copy.deepcopy(template)
    target["name"] = f"{_SOC_PREFIX}{number}"
    target["options"] |= hardware_options(number)
    target["fingerprint"] |= hardware_options(number)
    return target


class Qnn(Vendor):
    provider = PROVIDER
    title = "QNN"
    folder = "qnn"
    packages = Packages(plugin="onnxruntime-qnn", version_keys=("sdk",), unversioned="0.1.0", oldest_plugin="2.3.0")
    template = Template(
        name=ANY_SOC,
        pattern=_SOC_PREFIX + "[A-Za-z]{0,3}[1-9][0-9]{0,3}[A-Za-z]{0,2}",
        hint=f"In {ANY_SOC}, N is Qualcomm's number for the SoC, or its part number.",
        known={f"{_SOC_PREFIX}{number}": describe(soc) for number, soc in SOCS.items()},
        fill=_fill_in,
    )
    may_lack_floats = True

    def traits(self, target: Target) -> Traits:
        """Know the NPU's compiler, whose blob loads on any system. A declared target may have another backend."""
        # The plugin's own check reads the last session's provider, even a freed one.
        traits = super().traits(target)._replace(has_own_check=False)
        if target["prover"] == "emulator":
            traits = traits._replace(shared_blob_obstacle=_SHARED_BLOB_OBSTACLE)
        if is_declared(target):
            return traits
        return traits._replace(platforms=None, compiler_heap=CompilerHeap(112 << 20, 2.25))

    def device_targets(self, device: DeviceFacts, machine: MachineFacts, *, is_real: bool) -> list[Target]:
        """Return those that a real NPU is the very hardware for. Without one, the plugin compiles for all."""
        versions = {"plugin": machine.providers.get(PROVIDER, "")}
        versions["sdk"] = _sdk_in(device.details.get(COMPATIBILITY, "")) or _UNKNOWN_SDK
        if not is_real:
            has_emulator = machine.platform == "linux-x86_64"
            return list(all_targets(versions, _BACKEND, "emulator" if has_emulator else None))
        npu, (*generations, template) = _identify(device, machine), all_targets(versions, _BACKEND, "provider")
        own = [_fill_in(template, f"{_SOC_PREFIX}{npu.soc_model}")] if npu.soc_model else []
        for target in own:
            target["hardware"] = describe(npu.soc) if npu.soc else f"the SoC {npu.soc_model}"
        for target in generations:
            if (found := self.match(target, device, machine)) and not found.is_stopgap:
                target["options"] |= found.options
                target["fingerprint"] |= found.options
                own.append(target)
        return own

    def check(self, target: Target, options: Mapping[str, str], arithmetic: str | None = None) -> None:
        """Refuse more VTCM than the SoC is known to have, and floats for a SoC without float16."""
        soc = soc_of(target)
        if soc and soc.published_vtcm_mb and "vtcm_mb" in options:
            asked = int(options["vtcm_mb"]) or _DEFAULT_VTCM_MB
            if asked > soc.vtcm_mb:
                cause = f"The option 'vtcm_mb' asks for {asked} MB, and {soc.title} has {soc.vtcm_mb}"
                raise ModelError("option_not_allowed", f"{cause}, so it would refuse the blob. Leave the option out.")
        if soc and not soc.has_float16 and arithmetic not in (None, "quantised"):
            raise ModelError(
                "unsupported_precision",
                f"The model is not quantised, and the NPU of {target['name']}, {soc.title}, has no float16. Quantise "
                "it (--quantize w8a16 --calibration DIR), or run it on the CPU.",
            )

    def match(self, target: Target, device: DeviceFacts, machine: MachineFacts) -> Match | None:
        """Offer the very SoC, then its generation, then older generations, and never more VTCM than it has."""
        if is_declared(target):
            return super().match(target, device, machine)
        npu, built_for = _identify(device, machine), soc_of(target)
        if target["name"] == ANY_SOC:
            return Match(f"{_SOC_PREFIX}{npu.soc_model}", rank=1) if npu.soc_model else None
        if not (built_for and npu.arch and runs_on(built_for.arch, npu.arch)):
            return None
        if built_for == npu.soc:
            return Match(target["name"])
        age = npu.arch - built_for.arch
        found = Match(target["name"], rank=2 + age, is_stopgap=age > 0)
        asked = int(target["fingerprint"].get("vtcm_mb", _DEFAULT_VTCM_MB))
        if npu.soc:
            has_all = asked <= npu.soc.vtcm_mb and npu.soc.has_float16 >= built_for.has_float16
            return found if has_all else None
        # The generation alone does not tell how much a chip has.
        least = least_vtcm_mb(npu.arch)
        return found._replace(options={"vtcm_mb": str(least)}) if asked > least else found

    def differences(self, target: Target, machine: MachineFacts, device: DeviceFacts | None) -> Differences:
        """Require an SDK that is no older than the blob's. The plugin compares their APIs, which rise with them."""
        built, plugin = target["fingerprint"], machine.providers.get(PROVIDER)
        if is_declared(target) or not plugin:
            return super().differences(target, machine, device)
        sdk = _sdk_in(device.details.get(COMPATIBILITY, "")) if device else None
        if sdk and built["sdk"] != _UNKNOWN_SDK:
            return {} if _is_no_newer(built["sdk"], sdk) else {"QNN's SDK": (built["sdk"], sdk)}
        if is_from_windows_ml(plugin) or is_from_windows_ml(built["plugin"]):  # its numbers are of another kind
            return unequal({PROVIDER: (built["plugin"], plugin)})
        fits = plugin == self.packages.unversioned or _is_no_newer(built["plugin"], plugin)
        return {} if fits else {PROVIDER: (built["plugin"], plugin)}

    def plugin_for(self, machine: MachineFacts, device: DeviceFacts | None) -> str | None:
        """Return the newest whose SDK the machine has, if it tells that. Its own plugin may be of no index."""
        if device and (sdk := _sdk_in(device.details.get(COMPATIBILITY, ""))):
            return next((plugin for own, plugin in _PLUGINS_BY_SDK.items() if _is_no_newer(own, sdk)), None)
        return super().plugin_for(machine, device)

    def advice(self, device: DeviceFacts, offered: Sequence[Target]) -> str:
        """Tell a description that names no known chip how to."""
        if device.isa or numbers_for(device.soc_model or "") or numbers_named(device.soc_model or ""):
            return ""
        return "Give its `soc_model`: a number, a part number or a name from `epcache targets`. Or give its `isa`."

    def options_on(self, platform: str, options: Mapping[str, str]) -> dict[str, str]:
        """Name the backend as the system does, since `libQnnHtp.so` is `QnnHtp.dll` on Windows."""
        if not (is_windows(platform) and "backend_path" in options):
            return dict(options)
        return {**options, "backend_path": re.sub(r"^lib(.+)\.so$", r"\1.dll", options["backend_path"])}

    def genai_provider(self, provider: str, device: str, options: Mapping[str, str]) -> dict[str, object]:
        """Set no device filter, which would hide the emulator."""
        return {"QNN": dict(options)}


def _sdk_in(compatibility: str) -> str | None:
    """Return the version of the SDK that wrote a string of either format."""
    found = _SDK.match(compatibility)
    return found[1] if found else None


def _is_no_newer(version: str, other: str) -> bool:
    """Compare two versions as the plugin does, by their first two numbers."""
    return version_numbers(version)[:2] <= version_numbers(other)[:2]


def soc_of(target: Target) -> Soc | None:
    """Return the SoC that a target is built for, if it is a known one."""
    number = target["fingerprint"].get("soc_model", "")
    return SOCS.get(int(number)) if number.isdecimal() else None


def _number_in(name: str) -> int:
    """Return the number of the SoC that a target's name means. Raises `unknown_target` unless that is just one."""
    text = name.removeprefix(_SOC_PREFIX)
    numbers = numbers_for(text)
    if len(numbers) == 1:
        return numbers[0]
    if numbers:
        choices = " or ".join(f"{_SOC_PREFIX}{number} for {SOCS[number].title}" for number in numbers)
        raise ModelError("unknown_target", f"{text} is a part number, which several SoCs have. Choose {choices}.")
    way_out = "Give Qualcomm's number for the SoC, such as 60; `epcache targets` lists them."
    raise ModelError("unknown_target", f"{text} looks like a part number, but of no SoC that is known here. {way_out}")


def _identify(device: DeviceFacts, machine: MachineFacts) -> _Npu:
    given = device.soc_model or device.details.get("part_number") or device.details.get("name", "")
    numbers = numbers_for(given.strip().removeprefix(_SOC_PREFIX)) or numbers_named(given)
    generation = re.fullmatch("v?([0-9]{2,3})", (device.isa or "").lower())
    arch = int(generation[1]) if generation else None
    # The plugin tells only the generation, but each has had just one SoC for Windows.
    if len(numbers) != 1 and is_windows(machine.platform):
        numbers = [soc.number for soc in SOCS.values() if soc.is_for_laptops and soc.arch == arch]
    if len(numbers) != 1:
        return _Npu(None, arch)
    return _Npu(numbers[0], SOCS[numbers[0]].arch if numbers[0] in SOCS else arch)


VENDOR = Qnn()
