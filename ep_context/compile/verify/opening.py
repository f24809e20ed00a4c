"""Where a compiled model is run for a check: on this machine, or on an agent."""

import functools
from collections.abc import Callable
from pathlib import Path

from ep_context.compile.backends.interface import Backend, Runner
from ep_context.compile.backends.plugin.on_agent import AgentSession
from ep_context.compile.messages import CheckRequest


def opener_for(backend: Backend, request: CheckRequest, *, one_at_a_time: bool = False) -> Callable[[Path], Runner]:
    """Return what loads an artifact from its own files. `one_at_a_time` is as for `Backend.opener`."""
    if request.get("runs_on_agent"):
        return functools.partial(AgentSession, options=backend.provider_options())
    return backend.opener(request["prover"], one_at_a_time=one_at_a_time)
