"""The probe step: find which targets this interpreter and machine can build for."""

import platform
from pathlib import Path

import onnxruntime as ort

from ep_context.compile.backends import add_built_in_targets
from ep_context.compile.backends.plugin.targets import add_windows_targets, declared_target
from ep_context.compile.graph.runtime import RUNTIME_ERRORS, explain
from ep_context.compile.messages import Probed, ProbeRequest

_PLUGIN_ERRORS: tuple[type[Exception], ...] = (*RUNTIME_ERRORS, ImportError, AttributeError, OSError)


def run(request: ProbeRequest) -> Probed:
    """Return the built-in targets, or the one that is declared, and why any are unavailable."""
    system = f"{platform.system()}-{platform.machine()}".lower()
    found: Probed = {"targets": [], "unavailable": {}, "aliases": {}}
    if "windows_folder" in request:
        add_windows_targets(found, Path(request["windows_folder"]))
    elif request["declared"] is None:
        add_built_in_targets(found, request["default"])
    else:
        name, declared = request["declared"]
        try:
            found["targets"].append(declared_target(name, declared))
        except _PLUGIN_ERRORS as error:
            found["unavailable"][name] = explain(error)
    for target in found["targets"]:
        own = {"provider": target["provider"], "onnxruntime": ort.__version__, "platform": system}
        target["fingerprint"] |= {key: value for key, value in own.items() if key not in target["fingerprint"]}
    return found
