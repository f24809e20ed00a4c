"""What one step may reach: its job's folder, its toolchain, and the devices that its target needs."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from ep_context.compile.backends.plugin import wine
from ep_context.compile.backends.vendor import is_agents
from ep_context.compile.messages import Target
from ep_context.compile.sandbox import Policy
from epcache.config.sandbox import base_policy
from epcache.config.settings import Settings
from epcache.worker.toolchains import Toolchain

# Patterns below /dev, by the kind of device.
_DEVICES = {
    "gpu": ("dri", "dxg", "kfd", "nvidia*", "nvhost*", "nvmap", "kgsl*"),
    "npu": ("accel", "fastrpc*", "dma_heap", "ion"),
}


def policy_for(
    settings: Settings, toolchain: Toolchain, folder: Path, private_folder: Path | None, devices: list[Path]
) -> Policy | None:
    """Return the policy for a step that works in `folder`; None if steps are not confined."""
    policy = base_policy(settings)
    if policy is None:
        return None
    programs = [*settings.emulator[:1], *((wine.programs() or ()) if toolchain.platform else ())]
    policy["read"] += [str(each) for program in programs for each in _installation_of(program)]
    policy["read"] += [str(toolchain.folder)] if toolchain.folder else []
    policy["write"] += map(str, [folder, *devices])
    policy["private"] += [str(private_folder)] if private_folder else []
    policy["local_sockets"] = bool(devices or private_folder)
    return policy


def devices_for(target: Target) -> list[Path]:
    """Return the device files that a compile or a proof for `target` needs."""
    is_here = target["plugin"] and not is_agents(target["fingerprint"])
    return _devices(_DEVICES.get(target["device"], ())) if is_here else []


def all_devices() -> list[Path]:
    """Return the files of every kind of device, for the probe, which reads no model."""
    return [path for patterns in _DEVICES.values() for path in _devices(patterns)]


def _devices(patterns: Iterable[str]) -> list[Path]:
    return sorted(path for pattern in patterns for path in Path("/dev").glob(pattern))


def _installation_of(program: str) -> list[Path]:
    found = shutil.which(program)
    if found is None:
        return []
    folder = Path(found).resolve().parent
    return [folder, *(folder.parent / each for each in ("lib", "lib64", "share/wine"))]
