"""Which targets a machine can load, best first, and why not the others. Each vendor has the rules for its hardware."""

from typing import NamedTuple

from ep_context.compile.backends import VENDORS, vendor_for
from ep_context.compile.messages import Target
from epcache.domain.errors import Outage, Problem
from epcache.domain.targets import Targets
from epcache_client.model_wire import Device, Machine
from epcache_client.spec import DEFAULT_TOOLCHAIN, BuildSpec

_PREFERENCE = ("npu", "gpu", "cpu")


class Fit(NamedTuple):
    toolchain: str
    target: str


class Fits(NamedTuple):
    fits: list[Fit]
    reasons: list[str]


def find_fits(targets: Targets, machine: Machine, wanted: str | None) -> Fits:
    """Return the targets that `machine` can load, best first, and why it cannot load others.

    A target that is `wanted` by name may be for other hardware, as an emulator's is. Versions must still agree.
    """
    found = Fits([], [])
    if wanted:
        _choose_toolchain(found, machine, _by_toolchain(targets, wanted), None)
        return found
    offered = _offered(targets, found.reasons)
    for device in sorted(machine.devices, key=lambda each: _PREFERENCE.index(each.device)):
        vendor = vendor_for(device.provider)
        suited = [pair for pair in offered if _same_kind(pair[1], device) and vendor.suits(pair[1], device)]
        by_name: dict[str, dict[str, Target]] = {}
        for toolchain, target in sorted(suited, key=lambda pair: not vendor.is_preferred(pair[1], device)):
            name = vendor.name_for(target, device)
            by_name.setdefault(name, {})[toolchain] = {**target, "name": name}
        for choices in by_name.values():
            _choose_toolchain(found, machine, choices, device)
        if not suited:
            hardware = device.isa or device.soc_model or device.device_id or "of an unknown kind"
            found.reasons.append(f"No target here is for {device.provider}'s {device.device} ({hardware}).")
    if not machine.devices:
        hints = "".join(f"; {vendor.no_device_hint}" for vendor in VENDORS if vendor.no_device_hint)
        found.reasons.append(f"No provider has a device on the machine{hints}.")
    return found


def _offered(targets: Targets, reasons: list[str]) -> list[tuple[str, Target]]:
    """Return every toolchain's targets. A toolchain that does not work adds to `reasons` instead."""
    offered = []
    for toolchain in targets.catalog.toolchains():
        try:
            offered += [(toolchain, target) for target in targets.catalog.offer(toolchain)["targets"]]
        except Problem as problem:
            if isinstance(problem, Outage) or problem.code == "no_worker":
                raise
            reasons.append(problem.detail)
    return offered


def _by_toolchain(targets: Targets, name: str) -> dict[str, Target]:
    """Return the target of that name in each toolchain that has it. If none has, raise the first one's refusal."""
    choices, problems = {}, []
    for toolchain in targets.catalog.toolchains() or [DEFAULT_TOOLCHAIN]:
        try:
            choices[toolchain] = targets.resolve(BuildSpec(target=name, toolchain=toolchain))["target"]
        except Outage:
            raise
        except Problem as problem:
            problems.append(problem)
    if not choices:
        raise problems[0]
    return choices


def _choose_toolchain(found: Fits, machine: Machine, choices: dict[str, Target], device: Device | None) -> None:
    """Add to `found` the first toolchain whose target the machine can load, or else how each one differs."""
    differences, has_right_versions = [], False
    for toolchain, target in choices.items():
        difference = _difference(target, machine, device)
        if not difference:
            found.fits.append(Fit(toolchain, target["name"]))
            return
        differences.append(f"the toolchain {toolchain!r} has {difference}")
        built, plugin = target["fingerprint"], machine.providers.get(target["provider"])
        has_right_versions |= (built["plugin"], built["onnxruntime"]) == (plugin, machine.onnxruntime)
    first, remedy = next(iter(choices.values())), ""
    version, package = machine.providers.get(first["provider"]), vendor_for(first["provider"]).package
    if version and package and not has_right_versions:
        remedy = f" Add one: `epcache toolchain add NAME {package}=={version} onnxruntime=={machine.onnxruntime}`."
    found.reasons.append(f"For {first['name']}, {'; '.join(differences)}.{remedy}")


def _difference(target: Target, machine: Machine, matched: Device | None) -> str:
    """Describe what the target needs and the machine lacks. `matched` is None for a target that was named."""
    built, provider = target["fingerprint"], target["provider"]
    vendor, plugin = vendor_for(provider), machine.providers.get(provider)
    compared = {"ONNX Runtime": (built["onnxruntime"], machine.onnxruntime), provider: (built["plugin"], plugin)}
    device = matched or next((each for each in machine.devices if _same_kind(target, each)), None)
    if device:
        compared |= vendor.requirements(target, device, plugin)
    if matched and vendor.needs_same_platform(target):
        compared["the platform"] = (built["platform"], machine.platform)
    unequal = ((what, ours, theirs) for what, (ours, theirs) in compared.items() if ours != theirs)
    return ", and ".join(f"{what} {ours}, and the machine {theirs or 'none'}" for what, ours, theirs in unequal)


def _same_kind(target: Target, device: Device) -> bool:
    return (target["provider"], target["device"]) == (device.provider, device.device)
