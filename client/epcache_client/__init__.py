"""Start from a compiled model with `session` or from a folder with `bundle`, and use an epcache server with `Client`.

The names in `__all__` are the public interface. Submodules are private and may change.
"""

import importlib
from typing import TYPE_CHECKING

from epcache_client.problems import Problem

if TYPE_CHECKING:
    from epcache_client.api import Client
    from epcache_client.bundle_wire import BundleRequest, BundleResult
    from epcache_client.bundles import bundle
    from epcache_client.folder_models import open_model
    from epcache_client.model_wire import Device, Machine, ModelVersion, Publication, Resolved, ResolveRequest
    from epcache_client.runtime import register_provider, this_machine
    from epcache_client.sessions import session
    from epcache_client.wire import BatchRequest, Build, CompileResult, Job

    Answer, Order, Wish = CompileResult, BatchRequest, ResolveRequest

__all__ = [
    "Answer",
    "BatchRequest",
    "Build",
    "BundleRequest",
    "BundleResult",
    "Client",
    "CompileResult",
    "Device",
    "Job",
    "Machine",
    "ModelVersion",
    "Order",
    "Problem",
    "Publication",
    "ResolveRequest",
    "Resolved",
    "Wish",
    "bundle",
    "open_model",
    "register_provider",
    "session",
    "this_machine",
]

# A start from the local cache would spend longer on importing httpx and pydantic than on the model.
_MODULES = {
    "Client": "api",
    "bundle": "bundles",
    "open_model": "folder_models",
    "session": "sessions",
    **dict.fromkeys(["register_provider", "this_machine"], "runtime"),
    **dict.fromkeys(["BundleRequest", "BundleResult"], "bundle_wire"),
    **dict.fromkeys(["BatchRequest", "Build", "CompileResult", "Job"], "wire"),
    **dict.fromkeys(["Device", "Machine", "ModelVersion", "Publication", "Resolved", "ResolveRequest"], "model_wire"),
}
_RELEASED_ALIASES = {"Answer": "CompileResult", "Order": "BatchRequest", "Wish": "ResolveRequest"}


def __getattr__(name: str) -> object:
    name = _RELEASED_ALIASES.get(name, name)
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
