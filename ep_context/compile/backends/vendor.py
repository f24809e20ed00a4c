"""What the service asks of a vendor before and around a compile. `interface.py` has the compile itself.

The serving process imports this module and each folder's `vendor.py`, so they load no vendor's library and no onnx.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from ep_context.compile.messages import Prover, Route, Target

Differences = dict[str, tuple[str, str | None]]
"""By what a message calls it: the value that a target was built for, and the value that a machine has."""

COMPATIBILITY = "compatibility"
"""Among a device's details: the string that its provider gives a model which it compiles there."""
CHANGES_AT_BOOT = ("DEVICE_LUID", "LUID")
"""Keys of a device's metadata that say nothing of what it is."""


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


class Traits(NamedTuple):
    """What a vendor knows of one of its targets."""

    platforms: Collection[str] | None
    """The systems and architectures that load a result; None for all."""
    has_own_check: bool
    """Whether the provider's own check can decide, on a machine, in place of any comparison here."""
    compiler_heap: CompilerHeap | None = None
    """For a plain model, if that has been measured."""
    heap_per_source_byte: float = 6
    """What to reserve for a build. Stock tools take about six."""
    route_setting: str | None = None
    """The setting that can hold the target to one route."""
    route_provers: Mapping[Route, Prover] = {}
    """For a route whose library can also run what it compiles. It needs less memory than the plugin."""
    checked_unproven: str | None = None
    """What a compile has checked, where nothing can load its result."""
    shared_blob_obstacle: str | None = None
    """Why the target's prover cannot load a blob that several models share."""

    def loads_on(self, platform: str) -> bool:
        """Return whether a result loads on a system and architecture."""
        return self.platforms is None or platform in self.platforms

    def is_checked_on(self, device: DeviceFacts | None) -> bool:
        """Return whether the provider's own check decides for that device."""
        return bool(self.has_own_check and device and device.details.get(COMPATIBILITY))


class Template(NamedTuple):
    """A listed name that stands for many targets, and cannot be built itself."""

    name: str
    pattern: str
    """Of the names that fill it in."""
    hint: str
    """A sentence on how to do that."""
    known: Mapping[str, str]
    """Some such names, each with the hardware that it is for."""
    fill: Callable[[Target, str], Target]
    """Returns the target of such a name from the listed one, or raises `ModelError`."""


class WindowsPlugin(NamedTuple):
    """A plugin whose build for Windows compiles without the device."""

    module: str
    registration: str
    device_keys: tuple[str, ...]
    """The metadata that tells its devices apart."""


class Packages(NamedTuple):
    """The distributions that a toolchain holds for one vendor."""

    plugin: str | None = None
    libraries: tuple[str, ...] = ()
    """The vendor's others."""
    for_steps: tuple[str, ...] = ()
    """Those that its backends import besides. Every toolchain gets them, in the service's own versions."""
    version_keys: tuple[str, ...] = ()
    """The entries of a fingerprint that are versions, besides the runtime's and the plugin's."""
    oldest_plugin: str = "0"
    """The first version for Linux."""
    newest_runtimes: Mapping[str, str] = {}
    """For each version of the plugin that does not load in every ONNX Runtime, the newest that it does."""
    bundled: Callable[[Path], dict[str, str]] | None = None
    """Returns the versions that `libraries` must have beside the plugin that is installed in a folder."""
    unversioned: str | None = None
    """What the plugin's library calls its version in every release."""
    windows: WindowsPlugin | None = None


class Vendor:
    """The rules for any plugin execution provider. A vendor's subclass overrides those that differ.

    A subclass also gets the targets that the configuration declares for its provider. So it reads no key that those
    lack, and leaves to this class what it does not recognise.
    """

    provider = ""
    title = ""
    """What people call it."""
    folder = "plugin"
    """The package beside this module. It has `targets.add_targets`, and for each route a module with a `BACKEND`."""
    packages = Packages()
    template: Template | None = None
    may_lack_floats = False
    """Whether some of its devices take only quantised models."""
    no_device_hint = ""
    """A clause on why its plugin may find no device."""
    telemetry_opt_outs: Mapping[str, str] = {}
    """Environment variables that are set before any of its libraries is imported."""
    inherited_variables: tuple[str, ...] = ()
    """Environment variables that pass from the service to its steps."""
    route_imports: Mapping[Route, tuple[str, ...]] = {}
    """For a route that compiles without ONNX Runtime, the modules in `folder` that a launcher of its own imports."""
    names_blob_in_every_node = False
    """Whether, in the separate form, each node that shares a blob must name its file, and not only the first."""
    is_genai_device = False
    """Whether onnxruntime-genai takes its provider for the whole model's device, which the decoder must then have."""

    def traits(self, target: Target) -> Traits:
        """Return what is known of a target. Where no rule is, a result loads only on its own platform."""
        return Traits([target["fingerprint"]["platform"]], has_own_check=is_declared(target))

    def check(self, target: Target, options: Mapping[str, str], arithmetic: str | None = None) -> None:
        """Raise `ModelError` if the hardware cannot follow well-formed options, or run a model that computes so."""

    def device_targets(self, device: DeviceFacts, machine: MachineFacts, *, is_real: bool) -> list[Target]:
        """Return what another machine builds with a device, which unless it `is_real` only compiles or emulates.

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

    def match(self, target: Target, device: DeviceFacts, machine: MachineFacts) -> Match | None:
        """Return how a device with the target's provider and type asks for it; None if it is for other hardware."""
        built = target["fingerprint"]
        if not is_declared(target):
            return Match(target["name"]) if built.get("device_id") == device.device_id else None
        if built["device"] == f"{target['device']} {device.vendor_id}:{device.device_id}":
            return Match(target["name"])
        return Match(target["name"], rank=1, is_stopgap=True) if self.traits(target).is_checked_on(device) else None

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

    def advice(self, device: DeviceFacts, offered: Sequence[Target]) -> str:
        """Return the choices of a device that none of the `offered` targets of its kind is for, as sentences."""
        return ""

    def plugin_for(self, machine: MachineFacts, device: DeviceFacts | None) -> str | None:
        """Return the version of the plugin whose results a machine loads; None if no toolchain can have one."""
        version = machine.providers.get(self.provider, "")
        is_too_old = version_numbers(version) < version_numbers(self.packages.oldest_plugin)
        return None if is_too_old or is_from_windows_ml(version) else version

    def options_on(self, platform: str, options: Mapping[str, str]) -> dict[str, str]:
        """Return a result's provider options as a machine of that system needs them."""
        return dict(options)

    def genai_provider(self, provider: str, device: str, options: Mapping[str, str]) -> dict[str, object]:
        """Return the entry of `provider_options` with which onnxruntime-genai opens a result that has these facts."""
        return {provider: {**options, "device_filtering_options": {"hardware_device_type": device.upper()}}}


def is_declared(target: Target) -> bool:
    """Return whether `target` comes from the configuration, and so is known only by what its device says."""
    return "library" in target["fingerprint"]


def is_windows(platform: str) -> bool:
    """Return whether a machine's platform, such as `windows-arm64`, is a Windows."""
    return platform.startswith("windows")


def is_from_windows_ml(version: str) -> bool:
    """Return whether a plugin's version is that of a Windows package, which has four numbers and is on no index."""
    return bool(re.fullmatch(r"[0-9]+(\.[0-9]+){3}", version))


def version_numbers(version: str) -> list[int]:
    """Return a version's first three numbers, to compare it by."""
    return [*map(int, re.findall("[0-9]{1,9}", version)), 0, 0, 0][:3]


def unequal(compared: Differences) -> Differences:
    """Return the entries whose two values differ."""
    return {what: (ours, theirs) for what, (ours, theirs) in compared.items() if ours != theirs}
