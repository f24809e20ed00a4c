"""An agent's flags and variables, checked."""

import argparse
import os
import socket
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field

from epcache_base.memory import total_memory
from epcache_base.problems import Problem
from epcache_client.agent.child import Limits
from epcache_client.agent.confinement import Confinement, read_confinement
from epcache_client.protocol.agents import Label
from epcache_client.protocol.spec import Bytes, StrictModel, validated
from epcache_client.sessions.entry_points import server_and_token


class AgentSettings(NamedTuple):
    server: str
    token: str
    name: str
    targets: Sequence[str]
    providers: Mapping[str, str]
    """The library of each plugin that is to be registered, by its provider's name."""
    limits: Limits
    work_dir: Path
    confinement: Confinement


class _Values(StrictModel):
    name: Annotated[Label, Field(min_length=1)]
    memory: Bytes
    timeout: float = Field(gt=0, allow_inf_nan=False)


def read_settings(flags: argparse.Namespace) -> AgentSettings:
    """Return the settings that the command line and the environment give. Raises `Problem`."""
    server, token = server_and_token(flags.server, None)
    if not server:
        raise Problem("invalid_request", "No server is named. Give --server, or set EPCACHE_SERVER.")
    if not token:
        raise Problem("unauthorized", "Set EPCACHE_TOKEN to a token from `epcache token create NAME --scope agent`.")
    given = {"name": flags.name or socket.gethostname(), "memory": flags.memory or total_memory() * 3 // 4}
    values = validated(_Values, {**given, "timeout": flags.timeout})
    caches = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME") or "~/.cache"
    work_dir = Path(os.path.expanduser(flags.work_dir or Path(caches, "epcache-agent"))).absolute()
    providers = dict(map(_provider, flags.provider))
    limits = Limits(int(values.memory), values.timeout)
    confinement = read_confinement(server, providers, work_dir)
    return AgentSettings(server, token, values.name, flags.target, providers, limits, work_dir, confinement)


def _provider(flag: str) -> tuple[str, str]:
    name, _, library = flag.partition("=")
    path = Path(os.path.expanduser(library)).absolute()
    if not (name and library):
        raise Problem("invalid_request", f"--provider takes NAME=LIBRARY, not {flag!r}.")
    if not path.is_file():
        raise Problem("not_found", f"The library of {name}, {path}, is not a file.")
    return name, str(path)
