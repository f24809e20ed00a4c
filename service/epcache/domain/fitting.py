"""Which targets a machine can load, best first, and why not the others."""

from collections.abc import Iterator
from typing import NamedTuple

from ep_context.compile.backends.openvino import PROVIDER as OPENVINO
from ep_context.compile.backends.openvino.instruction_sets import INSTRUCTION_SETS
from ep_context.compile.backends.qnn import PROVIDER as QNN
from ep_context.compile.messages import QNN_ANY_SOC, Target
from epcache.domain.errors import Outage, Problem
from epcache.domain.targets import Targets
from epcache_client.model_wire import Device, Machine
from epcache_client.spec import DEFAULT_TOOLCHAIN, Options

_PREFERENCE = ("npu", "gpu", "cpu")
_PACKAGES = {OPENVINO: "onnxruntime-ep-openvino", QNN: "onnxruntime-qnn"}
_NOT_OF_THE_DEVICE = ("plugin", "openvino", "onnxruntime", "platform", "provider", "device", "isa", "device_id")


class Fit(NamedTuple):
    toolchain: str
    target: str


class Fits(NamedTuple):
    fits: list[Fit]
    reasons: list[str]


def find_fits(targets: Targets, machine: Machine, wanted: str | None) -> Fits:
    """A target that is asked for by name may be for other hardware, as an emulator's is. Versions must still agree."""
    found = Fits([], [])
    if wanted:
        _choose_toolchain(found, machine, list(_named(targets, wanted)))
        return found
    offered = [
        (toolchain, target)
        for toolchain in targets.catalog.toolchains()
        for target in _offer(targets, toolchain, found.reasons)
    ]
    for device in sorted(machine.devices, key=lambda each: _PREFERENCE.index(each.device)):
        suited = [(toolchain, _named_for(target, device)) for toolchain, target in offered if _suits(target, device)]
        suited.sort(key=lambda pair: pair[1]["fingerprint"].get("soc_model") not in (device.soc_model, "N"))
        if not suited:
            hardware = device.isa or device.soc_model or device.device_id or "of an unknown kind"
            found.reasons.append(f"No target here is for {device.provider}'s {device.device} ({hardware}).")
        for name in dict.fromkeys(target["name"] for _, target in suited):
            same = [(toolchain, target) for toolchain, target in suited if target["name"] == name]
            _choose_toolchain(found, machine, same, device)
    if not machine.devices:
        found.reasons.append("No provider has a device on the machine; OpenVINO's needs an Intel one.")
    return found


def _offer(targets: Targets, toolchain: str, reasons: list[str]) -> list[Target]:
    try:
        return targets.catalog.offer(toolchain)["targets"]
    except Problem as problem:
        if isinstance(problem, Outage) or problem.code == "no_worker":
            raise
        reasons.append(problem.detail)
        return []


def _named(targets: Targets, name: str) -> Iterator[tuple[str, Target]]:
    problems = []
    toolchains = targets.catalog.toolchains() or [DEFAULT_TOOLCHAIN]
    for toolchain in toolchains:
        try:
            yield toolchain, targets.resolve(Options(target=name, toolchain=toolchain))["target"]
        except Outage:
            raise
        except Problem as problem:
            problems.append(problem)
    if len(problems) == len(toolchains):
        raise problems[0]


def _suits(target: Target, device: Device) -> bool:
    fingerprint = target["fingerprint"]
    if (target["provider"], target["device"]) != (device.provider, device.device):
        return False
    if "isa" in fingerprint:
        known = INSTRUCTION_SETS.get(device.isa or "")
        return fingerprint["isa"] == (known.reported_as if known else device.isa)
    if target["name"] == QNN_ANY_SOC:
        return bool(device.soc_model and device.soc_model.isdigit() and device.soc_model.isascii())
    if "soc_model" in fingerprint:
        return fingerprint["soc_model"] == device.soc_model or target["name"].endswith(f"-htp-{device.isa}")
    if "library" in fingerprint:
        return fingerprint["device"] == f"{device.device} {device.vendor_id}:{device.device_id}"
    if "npu_platform" in fingerprint:
        return fingerprint["npu_platform"] == device.details.get("npu_platform")
    return fingerprint.get("device_id") == device.device_id


def _named_for(target: Target, device: Device) -> Target:
    return {**target, "name": f"qnn-soc-{device.soc_model}"} if target["name"] == QNN_ANY_SOC else target


def _choose_toolchain(
    found: Fits, machine: Machine, choices: list[tuple[str, Target]], device: Device | None = None
) -> None:
    differences = []
    for toolchain, target in choices:
        if not (difference := _difference(target, machine, device)):
            found.fits.append(Fit(toolchain, target["name"]))
            return
        differences.append(f"the toolchain {toolchain!r} {difference}")
    target, remedy = choices[0][1], ""
    version, package = machine.providers.get(target["provider"]), _PACKAGES.get(target["provider"])
    if version and package and all(_versions_differ(each, machine) for _, each in choices):
        remedy = f" Add one: `epcache toolchain add NAME {package}=={version} onnxruntime=={machine.onnxruntime}`."
    found.reasons.append(f"For {target['name']}, {'; '.join(differences)}.{remedy}")


def _versions_differ(target: Target, machine: Machine) -> bool:
    built = target["fingerprint"]
    return (built["plugin"], built["onnxruntime"]) != (machine.providers.get(target["provider"]), machine.onnxruntime)


def _difference(target: Target, machine: Machine, chosen: Device | None) -> str | None:
    built, provider = target["fingerprint"], target["provider"]
    own = [each for each in machine.devices if (each.provider, each.device) == (provider, target["device"])]
    device = chosen or next(iter(own), None)
    plugin = machine.providers.get(provider)
    compared = {"ONNX Runtime": (built["onnxruntime"], machine.onnxruntime), provider: (built["plugin"], plugin)}
    if "library" in built and device:  # a declared provider, which is known only by what its device says
        compared[provider] = (built["plugin"], device.details.get("version", plugin))
        compared["the library"] = (built["library"], device.library or built["library"])
        details = {key.removeprefix("device."): value for key, value in built.items() if key.startswith("device.")}
        compared |= {key: (value, device.details.get(key)) for key, value in details.items()}
    elif provider == OPENVINO and device and "npu_platform" not in built:
        drivers = {key: value for key, value in built.items() if key not in _NOT_OF_THE_DEVICE}
        compared |= {key: (value, device.details.get(key)) for key, value in drivers.items()}
    # A QNN blob is code for the NPU, whatever its host is.
    if chosen and "soc_model" not in built:
        compared["the platform"] = (built["platform"], machine.platform)
    unequal = [
        f"{what} {ours}, and the machine {theirs or 'none'}"
        for what, (ours, theirs) in compared.items()
        if ours != theirs
    ]
    return f"has {', and '.join(unequal)}" if unequal else None
