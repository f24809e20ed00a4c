"""What the service asks of a vendor before and around a compile. `interface.py` has the compile itself.

The serving process imports this module and each folder's `vendor.py`, so they load no vendor's library and no onnx.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from ep_context.compile.messages import Plugin, Prover, Route, Target, WindowsDevice

Differences = dict[str, tuple[str, str | None]]
"""By what a message calls it: the value that a target was built for, and the value that a machine has."""

COMPATIBILITY = "compatibility"
"""Among a device's details: the string that its provider gives a model which it compiles there."""
CHANGES_AT_BOOT = ("DEVICE_LUID", "LUID")
"""Keys of a device's metadata that say nothing of what it is."""
AGENTS_MARK = {"compiled_by": "agent"}
"""In the fingerprint of an agent's target, so that no agent's blob is ever stored under the key of a worker's."""


class DeviceFacts(Protocol):
    """What a client reports of one of its devices."""

    @property
    def device(self) -> str: ...

    provider: str
    isa: str | None
    soc_model: str | None
    vendor_id: str | None
    device_id: str | None
    library: str | None
    details: dict[str, str]


class MachineFacts(Protocol):
    """What a client reports of its runtime."""

    onnxruntime: str
    platform: str
    providers: dict[str, str]


class Match(NamedTuple):
    """How a device asks for a target that is for its hardware."""

    name: str
    """With a template filled in."""
    rank: int = 0
    """Lower goes first."""
    options: Mapping[str, str] = {}
    """The provider options without which the result might not load there."""
    is_stopgap: bool = False
    """It is for older hardware, and no help where the right target has refused the model."""


class CompilerHeap(NamedTuple):
    """What a compile step takes for one partition. A budget's cuts follow from it and are in no key, so it is fixed."""

    base: int
    """For its code, whatever the model."""
    per_weight_byte: float


class Vendor:
    """The rules for any plugin execution provider. A vendor's subclass overrides those that differ.

    A subclass also gets the targets that the configuration declares for its provider, and the targets that workers of
    an earlier release offer. So it reads no key that those lack, and leaves to this class what it does not recognise.
    """

    provider = ""
    folder = "plugin"
    """The package beside this module. It has `targets.add_targets`, and for each route a module with a `BACKEND`."""

    # Which targets it has

    template: str | None = None
    """A listed name that stands for many targets, and cannot be built itself."""
    template_hint = ""
    """A sentence on how to fill the template in."""
    may_lack_floats = False
    """Whether some of its devices take only quantised models."""

    def matches_template(self, name: str) -> bool:
        """Return whether `name` is one of the targets that the template stands for."""
        return False

    def fill_template(self, template: Target, name: str) -> Target:
        """Return the target of a name that matches the template, or raise `ModelError`. `template` is left as it is."""
        return {**template, "name": name}

    def template_names(self) -> dict[str, str]:
        """Return the known names that fill the template in, each with the hardware that it is for."""
        return {}

    def check_options(self, target: Target, options: Mapping[str, str]) -> None:
        """Raise `ModelError` if the target's hardware cannot follow a request's options, which are well formed."""

    def check_arithmetic(self, target: Target, arithmetic: str) -> None:
        """Raise `ModelError` if the target's hardware cannot run a model that computes in this way."""

    def agent_targets(self, device: DeviceFacts, machine: MachineFacts, *, is_real: bool) -> list[Target]:
        """Return what an agent builds with a device, which unless it `is_real` only compiles or emulates.

        The fingerprints need not have the provider, the runtime and the platform.
        """
        details = {key: value for key, value in device.details.items() if key not in (COMPATIBILITY, *CHANGES_AT_BOOT)}
        vendor = re.sub("[^a-z0-9]+", "-", device.provider.removesuffix("ExecutionProvider").lower()).strip("-")
        fingerprint = {
            "plugin": device.details.get("version", machine.providers.get(device.provider, "")),
            "library": device.library or "",
            "device": f"{device.device} {device.vendor_id}:{device.device_id}",
            **{f"device.{key}": value for key, value in details.items()},
        }
        target: Target = {
            "name": f"{vendor[:48] or 'plugin'}-{device.device}",
            "provider": device.provider,
            "device": device.device,
            "fingerprint": fingerprint,
            "routes": ["provider"],
            "plugin": None,
            "options": {},
            "allowed_options": {},
            "environment": {},
            # Nothing tells what such a provider computes in, so these only choose the tolerance.
            "precisions": ["f32", "f16"] if device.device == "cpu" and is_real else ["f16", "f32"],
            "static_shapes": device.device == "npu" or not is_real,
            "shares_weights": False,
            "embeds_partitions": False,
            "prover": "provider" if is_real else "emulator",
        }
        return [target]

    def route_setting(self, target: Target) -> str | None:
        """Return the name of the setting that can hold `target` to one route, if there is one."""
        return None

    # Which machines fit them

    no_device_hint = ""
    """A clause on why its plugin may find no device."""
    has_safe_check = True
    """Whether a client can put a result to the provider's own compatibility check."""

    def match(self, target: Target, device: DeviceFacts, machine: MachineFacts) -> Match | None:
        """Return how a device with the target's provider and type asks for it; None if it is for other hardware."""
        built = target["fingerprint"]
        if not is_declared(target):
            return Match(target["name"]) if built.get("device_id") == device.device_id else None
        if built["device"] == f"{target['device']} {device.vendor_id}:{device.device_id}":
            return Match(target["name"])
        return Match(target["name"], rank=1, is_stopgap=True) if self.checks_for_itself(target, device) else None

    def checks_for_itself(self, target: Target, device: DeviceFacts | None) -> bool:
        """Return whether the provider's own check decides, on the machine, in place of any comparison here."""
        return bool(is_declared(target) and self.has_safe_check and device and device.details.get(COMPATIBILITY))

    def differences(self, target: Target, machine: MachineFacts, device: DeviceFacts | None) -> Differences:
        """Return what keeps the machine's software from loading a result. Where no rule is known, all must be equal.

        `device` is None if the target was named, and the machine has no device of its kind.
        """
        built, provider = target["fingerprint"], target["provider"]
        compared: Differences = {provider: (built["plugin"], machine.providers.get(provider))}
        if device and is_declared(target):
            compared[provider] = (built["plugin"], device.details.get("version", machine.providers.get(provider)))
            compared["the library"] = (built["library"], device.library or built["library"])
            details = {key.removeprefix("device."): built[key] for key in built if key.startswith("device.")}
            compared |= {key: (details[key], device.details.get(key)) for key in details if key not in CHANGES_AT_BOOT}
        return unequal(compared)

    def loads_on(self, target: Target, platform: str) -> bool:
        """Return whether a result loads on a system and architecture. Where no rule is known, only on its own."""
        return platform == target["fingerprint"]["platform"]

    def requirement_for(self, machine: MachineFacts) -> str | None:
        """Return what a toolchain must have to suit the machine's plugin, as for pip."""
        version = machine.providers.get(self.provider)
        return f"{self.package}=={version}" if version and self.package else None

    def advice(self, device: DeviceFacts, offered: Sequence[Target]) -> str:
        """Return the choices of a device that none of the `offered` targets of its kind is for, as sentences."""
        return ""

    # What a toolchain holds

    package: str | None = None
    """The distribution that has its plugin."""
    version_keys: tuple[str, ...] = ("onnxruntime", "plugin")
    """The entries of a fingerprint that are versions."""
    windows_plugin: tuple[str, str] | None = None
    """If its plugin for Windows compiles without the device: the package's module, and the name to register it by."""
    step_packages: tuple[str, ...] = ()
    """Other distributions that its backends import. Every toolchain gets them, in the service's own versions."""

    def windows_target(self, device: WindowsDevice, plugin: Plugin) -> Target:
        """Return the target for a device that its `windows_plugin` lists."""
        raise NotImplementedError

    def owns_package(self, name: str) -> bool:
        """Return whether a toolchain's listing shows the distribution `name` as this vendor's."""
        return name == self.package

    def matching_versions(self, site: Path, installed: Mapping[str, str]) -> dict[str, str]:
        """Return the version that each other distribution must have, beside those `installed` in the folder `site`."""
        return self.matching_runtime(installed)

    def matching_runtime(self, installed: Mapping[str, str]) -> dict[str, str]:
        """Return the version that ONNX Runtime must have, if the `installed` plugin does not load in every one."""
        return {}

    # What a compile needs

    telemetry_opt_outs: Mapping[str, str] = {}
    """Environment variables that are set before any of its libraries is imported."""
    inherited_variables: tuple[str, ...] = ()
    """Environment variables that pass from the service to its steps."""
    route_imports: Mapping[Route, tuple[str, ...]] = {}
    """For a route that compiles without ONNX Runtime, the modules in `folder` that a launcher of its own imports."""
    names_blob_in_every_node = False
    """Whether, in the separate form, each node that shares a blob must name its file, and not only the first."""

    def heap_per_source_byte(self, target: Target) -> float:
        """Return the bytes of heap to reserve for each byte of the source. Stock tools take about six."""
        return 6

    def compiler_heap(self, target: Target) -> CompilerHeap | None:
        """Return what its compiler needs for a plain model; None if that has not been measured."""
        return None

    def budget_route(self, target: Target) -> Route:
        """Return the route that builds under a memory budget. The first needs the least."""
        return target["routes"][0]

    # How a result is proven

    def prover(self, target: Target, *, has_budget: bool) -> Prover | None:
        """Return what loads a result on this machine, if anything can."""
        return target["prover"]

    def unproven_reason(self, target: Target) -> str:
        """Return why a target without a prover has no proof, and what is checked all the same."""
        return f"the builder has no device that loads {target['name']}"

    def screening_prover(self, route: Route) -> Prover | None:
        """Return what runs the single nodes that `route` compiles, if that is not the prover of the whole result."""
        return None

    def shared_blob_obstacle(self, target: Target) -> str | None:
        """Return why the target's prover cannot load a blob that several models share, if it cannot."""
        return None

    # How an application opens a result

    is_genai_device = False
    """Whether onnxruntime-genai takes its provider for the whole model's device, which the decoder must then have."""

    def portable_options(self, device: str, options: Mapping[str, str]) -> dict[str, str]:
        """Return a result's provider options for a file that any system may read."""
        return dict(options)

    def options_on(self, options: Mapping[str, str], platform: str) -> dict[str, str]:
        """Return a result's provider options as a machine of that system needs them."""
        return dict(options)

    def genai_provider(self, provider: str, device: str, options: Mapping[str, str]) -> dict[str, object]:
        """Return the entry of `provider_options` with which onnxruntime-genai opens a result that has these facts."""
        return {provider: {**options, "device_filtering_options": {"hardware_device_type": device.upper()}}}


def is_declared(target: Target) -> bool:
    """Return whether `target` comes from the configuration, and so is known only by what its device says."""
    return "library" in target["fingerprint"]


def is_agents(fingerprint: Mapping[str, str]) -> bool:
    """Return whether an agent compiles for the target with this fingerprint."""
    return AGENTS_MARK.items() <= fingerprint.items()


def is_windows(platform: str) -> bool:
    """Return whether a machine's platform, such as `windows-arm64`, is a Windows."""
    return platform.startswith("windows")


def unequal(compared: Differences) -> Differences:
    """Return the entries whose two values differ."""
    return {what: (ours, theirs) for what, (ours, theirs) in compared.items() if ours != theirs}
