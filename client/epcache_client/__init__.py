"""Start from a compiled model with `session` or from a folder with `bundle`, and use an epcache server with `Client`.

The names in `__all__` are the public interface. Submodules are private and may change.
"""

import importlib
from typing import TYPE_CHECKING

from epcache_base.problems import Problem

if TYPE_CHECKING:
    from epcache_client.http.client import Client
    from epcache_client.protocol.builds import BatchRequest, Build, CompileResult, Job, Resolved
    from epcache_client.protocol.bundles import BundleRequest, BundleResult
    from epcache_client.protocol.models import Device, Machine, ModelVersion, Publication, ResolveRequest
    from epcache_client.sessions.entry_points import bundle, session
    from epcache_client.sessions.folder_models import open_model
    from epcache_client.sessions.runtime import register_provider, this_machine
    from epcache_client.sessions.windows_ml import install_providers

__all__ = [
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
    "Problem",
    "Publication",
    "ResolveRequest",
    "Resolved",
    "bundle",
    "install_providers",
    "open_model",
    "register_provider",
    "session",
    "this_machine",
]

# A start from the local cache would spend longer on importing httpx and pydantic than on the model.
_MODULES = {
    "Client": "http.client",
    "bundle": "sessions.entry_points",
    "install_providers": "sessions.windows_ml",
    "open_model": "sessions.folder_models",
    "session": "sessions.entry_points",
    **dict.fromkeys(["register_provider", "this_machine"], "sessions.runtime"),
    **dict.fromkeys(["BundleRequest", "BundleResult"], "protocol.bundles"),
    **dict.fromkeys(["BatchRequest", "Build", "CompileResult", "Job", "Resolved"], "protocol.builds"),
    **dict.fromkeys(["Device", "Machine", "ModelVersion", "Publication", "ResolveRequest"], "protocol.models"),
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
