"""What one step may reach: its job's folder, its toolchain, and the devices that its target needs."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from ep_context.compile.hosts import HERE, host_name, wine
from ep_context.compile.messages import Target
from epcache.config.sandbox import base_policy
from epcache.config.settings import Settings
from epcache.steps.toolchains import Toolchain
from epcache_base.sandbox.devices import KINDS
from epcache_base.sandbox.policy import Policy


def policy_for(
    settings: Settings, toolchain: Toolchain, folder: Path, private_folder: Path | None, devices: Sequence[str]
) -> Policy | None:
    """Return the policy for a step that works in `folder` with these kinds of device; None if it is not confined."""
    policy = base_policy(settings)
    if policy is None:
        return None
    programs = [*settings.emulator[:1], *((wine.programs() or ()) if toolchain.platform else ())]
    policy["read"] += [str(each) for program in programs for each in _installation_of(program)]
    policy["read"] += [str(toolchain.folder)] if toolchain.folder else []
    policy["write"].append(str(folder))
    policy["private"] += [str(private_folder)] if private_folder else []
    policy["devices"] += devices
    return policy


def devices_for(target: Target) -> list[str]:
    """Return the kinds of device that a compile or a proof for `target` needs."""
    is_here = target["plugin"] and host_name(target) == HERE
    return [target["device"]] if is_here and target["device"] in KINDS else []


def _installation_of(program: str) -> list[Path]:
    found = shutil.which(program)
    if found is None:
        return []
    folder = Path(found).resolve().parent
    return [folder, *(folder.parent / each for each in ("lib", "lib64", "share/wine"))]
