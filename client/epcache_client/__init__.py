"""Start from a compiled model with `session`, and use an epcache server with `Client`.

The names in `__all__` are the public interface. Submodules are private and may change.
"""

import importlib
from typing import TYPE_CHECKING

from epcache_client.problems import Problem

if TYPE_CHECKING:
    from epcache_client.api import Client
    from epcache_client.model_wire import Device, Machine, ModelVersion, Publication, Resolved, Wish
    from epcache_client.runtime import this_machine
    from epcache_client.sessions import session
    from epcache_client.wire import Answer, Build, Job, Order

__all__ = [
    "Answer",
    "Build",
    "Client",
    "Device",
    "Job",
    "Machine",
    "ModelVersion",
    "Order",
    "Problem",
    "Publication",
    "Resolved",
    "Wish",
    "session",
    "this_machine",
]

# A start from the local cache would spend longer on importing httpx and pydantic than on the model.
_LAZY = {
    "Client": "api",
    "session": "sessions",
    "this_machine": "runtime",
    **dict.fromkeys(["Answer", "Build", "Job", "Order"], "wire"),
    **dict.fromkeys(["Device", "Machine", "ModelVersion", "Publication", "Resolved", "Wish"], "model_wire"),
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
