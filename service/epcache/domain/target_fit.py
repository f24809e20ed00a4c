"""Which targets a machine can load, best first, and why not the others. Each vendor has the rules for its hardware."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ep_context.compile.backends import VENDORS, vendor_for
from ep_context.compile.backends.vendor import Match, is_windows
from ep_context.compile.messages import Target
from epcache.domain.errors import Outage
from epcache.domain.targets import Targets
from epcache_base.plugins import PREFERENCE
from epcache_base.problems import Problem
from epcache_client.protocol.models import Device, Machine
from epcache_client.protocol.spec import DEFAULT_TOOLCHAIN


class Fit(NamedTuple):
    toolchain: str
    target: str
    options: Mapping[str, str] = {}
    is_stopgap: bool = False
    """These two are as in a vendor's `Match`."""

    @property
    def fields(self) -> dict[str, Any]:
        """Those that a build has too."""
        return {"toolchain": self.toolchain, "target": self.target}


class Fits(NamedTuple):
    fits: list[Fit]
    reasons: list[str]


class _Choice(NamedTuple):
    toolchain: str
    target: Target
    match: Match


def find_fits(targets: Targets, machine: Machine, wanted: str | None) -> Fits:
    """Return the targets that `machine` can load, best first, and why it cannot load others.

    A target that is `wanted` by name may be for other hardware, as an emulator's is. Its versions must still suit.
    """
    found = Fits([], [])
    if wanted:
        _choose_toolchain(found, machine, _named(targets, wanted), None)
        return found
    offered = targets.of_all_toolchains(found.reasons)
    for device in sorted(machine.devices, key=lambda each: PREFERENCE.index(each.device)):
        vendor, of_its_kind = vendor_for(device.provider), [pair for pair in offered if _same_kind(pair[1], device)]
        suited = [_Choice(*pair, match) for pair in of_its_kind if (match := vendor.match(pair[1], device, machine))]
        by_name: dict[str, list[_Choice]] = {}
        for choice in sorted(suited, key=lambda each: each.match.rank):
            by_name.setdefault(choice.match.name, []).append(choice)
        for choices in by_name.values():
            _choose_toolchain(found, machine, choices, device)
        if not suited:
            hardware = device.isa or device.soc_model or device.device_id or "of an unknown kind"
            advice = vendor.advice(device, [target for _, target in of_its_kind])
            reason = f"No target here is for {device.provider}'s {device.device} ({hardware}). {advice}"
            found.reasons.append(reason.strip())
    if not machine.devices:
        hints = "".join(f"; {vendor.no_device_hint}" for vendor in VENDORS if vendor.no_device_hint)
        found.reasons.append(f"No provider has a device on the machine{hints}.")
    return found


def _named(targets: Targets, name: str) -> list[_Choice]:
    """Return the target of that name in each toolchain that has it. If none has, raise the first one's refusal."""
    choices, problems = [], []
    for toolchain in targets.catalog.toolchains() or [DEFAULT_TOOLCHAIN]:
        try:
            target = targets.find(name, toolchain)
            choices.append(_Choice(toolchain, target, Match(target["name"])))
        except Outage:
            raise
        except Problem as problem:
            problems.append(problem)
    if not choices:
        raise problems[0]
    return choices


def _choose_toolchain(found: Fits, machine: Machine, choices: list[_Choice], device: Device | None) -> None:
    """Add to `found` a toolchain whose target the machine can load, or else how each one differs."""
    first = choices[0]
    vendor, plugin = vendor_for(first.target["provider"]), machine.providers.get(first.target["provider"])

    def distance(choice: _Choice) -> tuple[bool, bool]:
        built = choice.target["fingerprint"]
        return built["plugin"] != plugin, built["onnxruntime"] != machine.onnxruntime

    differences = []
    # A proof with the machine's own versions says most.
    for toolchain, target, match in sorted(choices, key=distance):
        difference = _difference(target, machine, device)
        if not difference:
            found.fits.append(Fit(toolchain, match.name, match.options, match.is_stopgap))
            return
        differences.append(f"the toolchain {toolchain!r} has {difference}")
    if first.match.is_stopgap and found.reasons:  # it would repeat what was said of the right target
        return
    remedy = ""
    if (
        plugin
        and vendor.packages.plugin
        and all(choice.target["fingerprint"]["plugin"] != plugin for choice in choices)
    ):
        remedy = f" {_way_to_toolchain(first.target, machine, device)}"
    found.reasons.append(f"For {first.match.name}, {'; '.join(differences)}.{remedy}")


def _way_to_toolchain(target: Target, machine: Machine, matched: Device | None) -> str:
    vendor = vendor_for(target["provider"])
    device = matched or next((each for each in machine.devices if _same_kind(target, each)), None)
    if not (version := vendor.plugin_for(machine, device)):
        return (
            "No package for a server has the machine's versions, as is so under Windows ML. Run `epcache-client agent` "
            "on one such machine, and it compiles for all of them."
        )
    built_on = target["fingerprint"]["platform"]
    platform = f" --platform {built_on}" if is_windows(built_on) else ""
    return f"Add one: `epcache toolchain add NAME {vendor.packages.plugin}=={version}{platform}`."


def _difference(target: Target, machine: Machine, matched: Device | None) -> str:
    """Describe what the target needs and the machine lacks. `matched` is None for a target that was named."""
    vendor = vendor_for(target["provider"])
    device = matched or next((each for each in machine.devices if _same_kind(target, each)), None)
    if vendor.traits(target).is_checked_on(device):
        return ""
    unequal = vendor.differences(target, machine, device)
    if matched and not vendor.traits(target).loads_on(machine.platform):
        unequal["the platform"] = (target["fingerprint"]["platform"], machine.platform)
    parts = (f"{what} {ours}, and the machine {theirs or 'none'}" for what, (ours, theirs) in unequal.items())
    return ", and ".join(parts)


def _same_kind(target: Target, device: Device) -> bool:
    return (target["provider"], target["device"]) == (device.provider, device.device)
