"""Read, build and stream ONNX EPContext models without holding their blobs in memory.

The names in `__all__` are the public interface. Submodules are private and may change.
"""

import importlib
import os
from typing import TYPE_CHECKING

from ep_context.compile.backends import VENDORS as _VENDORS
from ep_context.payload import MovedError, Payload
from ep_context.stream import MAX_MODEL_BYTES, ModelStream
from epcache_base.problems import ModelError

# The runtimes report home unless told otherwise before they are imported. Nothing above imports one.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
for _vendor in _VENDORS:
    os.environ.update(_vendor.telemetry_opt_outs)

if TYPE_CHECKING:
    from ep_context.conversion import embed, extract
    from ep_context.graph import ContextGraph, ContextNode
    from ep_context.inspection import inspect_model
    from ep_context.reader import read_graph

__all__ = [
    "MAX_MODEL_BYTES",
    "ContextGraph",
    "ContextNode",
    "ModelError",
    "ModelStream",
    "MovedError",
    "Payload",
    "embed",
    "extract",
    "inspect_model",
    "read_graph",
]

# These need onnx, which a process that only moves bytes should not pay for.
_LAZY = {
    "ContextGraph": "graph",
    "ContextNode": "graph",
    "embed": "conversion",
    "extract": "conversion",
    "inspect_model": "inspection",
    "read_graph": "reader",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
