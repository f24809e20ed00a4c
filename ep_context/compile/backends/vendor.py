"""What the service asks of a vendor before and around a compile. `interface.py` has the compile itself.

The serving process imports this module and each folder's `vendor.py`, so they load no vendor's library and no onnx.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from ep_context.compile.messages import Prover, Route, Target

Requirements = dict[str, tuple[str, str | None]]
"""By what a message calls it: the value that a target was built for, and the value that a machine has."""


class DeviceFacts(Protocol):
    """What a client reports of one of its devices."""

    isa: str | None
    soc_model: str | None
    vendor_id: str | None
    device_id: str | None
    library: str | None
    details: dict[str, str]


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
        """Return the target of a name that matches the template. `template` is left as it is."""
        return {**template, "name": name}

    def route_setting(self, target: Target) -> str | None:
        """Return the name of the setting that can hold `target` to one route, if there is one."""
        return None

    # Which machines fit them

    no_device_hint = ""
    """A clause on why its plugin may find no device."""

    def suits(self, target: Target, device: DeviceFacts) -> bool:
        """Return whether `target` is for the hardware of a device that has its provider and its type."""
        built = target["fingerprint"]
        if is_declared(target):
            return built["device"] == f"{target['device']} {device.vendor_id}:{device.device_id}"
        return built.get("device_id") == device.device_id

    def is_preferred(self, target: Target, device: DeviceFacts) -> bool:
        """Return whether a target that suits `device` goes before the others that do."""
        return True

    def name_for(self, target: Target, device: DeviceFacts) -> str:
        """Return the name under which `device` asks for a target that suits it. This fills a template in."""
        return target["name"]

    def requirements(self, target: Target, device: DeviceFacts, plugin: str | None) -> Requirements:
        """Return what must be equal on `device`, beyond the versions of the runtime and of the plugin's package.

        `plugin` is the machine's version of that package. An entry under the provider's name replaces its comparison.
        """
        if not is_declared(target):
            return {}
        built = target["fingerprint"]
        details = {key.removeprefix("device."): value for key, value in built.items() if key.startswith("device.")}
        return {
            target["provider"]: (built["plugin"], device.details.get("version", plugin)),
            "the library": (built["library"], device.library or built["library"]),
            **{key: (value, device.details.get(key)) for key, value in details.items()},
        }

    def needs_same_platform(self, target: Target) -> bool:
        """Return whether a result loads only on the system and the architecture that built it."""
        return True

    # What a toolchain holds

    package: str | None = None
    """The distribution that has its plugin."""
    step_packages: tuple[str, ...] = ()
    """Other distributions that its backends import. Every toolchain gets them, in the service's own versions."""

    def owns_package(self, name: str) -> bool:
        """Return whether a toolchain's listing shows the distribution `name` as this vendor's."""
        return name == self.package

    def matching_versions(self, site: Path, installed: Mapping[str, str]) -> dict[str, str]:
        """Return the version that each other distribution must have, beside those `installed` in the folder `site`."""
        return {}

    # What a compile needs

    telemetry_opt_outs: Mapping[str, str] = {}
    """Environment variables that are set before any of its libraries is imported."""
    inherited_variables: tuple[str, ...] = ()
    """Environment variables that pass from the service to its steps."""
    route_imports: Mapping[Route, tuple[str, ...]] = {}
    """For a route that compiles without ONNX Runtime, the modules in `folder` that a launcher of its own imports."""
    budget_routes_hint = ""
    """A phrase for the routes and targets that can keep to a memory budget."""
    names_blob_in_every_node = False
    """Whether, in the separate form, each node that shares a blob must name its file, and not only the first."""

    def heap_per_source_byte(self, target: Target) -> float:
        """Return the bytes of heap that a compile takes for each byte of the source. Stock tools take about six."""
        return 6

    def budget_route(self, target: Target) -> Route | None:
        """Return the route by which `target` keeps to a memory budget, if it has one here."""
        return None

    # How a result is proven

    def prover(self, target: Target, *, has_budget: bool) -> Prover | None:
        """Return what loads a result on this machine, if anything can."""
        return target["prover"]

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

    def genai_provider(self, provider: str, device: str, options: Mapping[str, str]) -> dict[str, object]:
        """Return the entry of `provider_options` with which onnxruntime-genai opens a result that has these facts."""
        return {provider: {**options, "device_filtering_options": {"hardware_device_type": device.upper()}}}


def is_declared(target: Target) -> bool:
    """Return whether `target` comes from the configuration, and so is known only by what its device says."""
    return "library" in target["fingerprint"]
