"""Where a piece is compiled or run: here, under Wine, or on an agent. The serving process may import this module."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ep_context.compile.messages import CheckRequest, Target

if TYPE_CHECKING:
    from ep_context.compile.hosts.interface import Host, Platform

HERE, WINE, AGENT = "here", "wine", "agent"
"""Each is a module in this folder, with a `HOST`."""
AGENTS_MARK = {"compiled_by": "agent"}
"""In the fingerprint of an agent's target, so that no agent's blob is ever stored under the key of a worker's."""


def is_agents(fingerprint: Mapping[str, str]) -> bool:
    """Return whether an agent compiles for the target with this fingerprint."""
    return AGENTS_MARK.items() <= fingerprint.items()


def host_name(target: Target) -> str:
    """Return where the target's pieces are compiled."""
    if is_agents(target["fingerprint"]):
        return AGENT
    return WINE if target["plugin"] and "windows_folder" in target["plugin"] else HERE


def compiling_host(target: Target) -> "Host":
    """Return the host that compiles for a target."""
    return _host(host_name(target), target)


def running_host(request: CheckRequest) -> "Host":
    """Return the host that runs results for a check."""
    return _host(request.get("host", HERE), request["recipe"]["target"])


def platform_of(toolchain: Path) -> "Platform":
    """Return what a toolchain for another platform compiles for."""
    platform: Platform = importlib.import_module(f"{__name__}.{WINE}").platform_of(toolchain)
    return platform


def _host(name: str, target: Target) -> "Host":
    host: Host = importlib.import_module(f"{__name__}.{name}").HOST(target)
    return host
