"""ONNX Runtime as the optimiser, as the reference, and as the host of a plugin."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as bindings

from ep_context.compile.messages import Plugin, Recipe
from ep_context.compile.options import provider_options
from ep_context.errors import ModelError

# The bindings' exceptions share no base class.
RUNTIME_ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    ValueError,
    *(kind for kind in vars(bindings).values() if isinstance(kind, type) and issubclass(kind, Exception)),
)

_MAX_FOLDED_BYTES = 1 << 20
_UNKNOWN_OPERATOR = re.compile(
    r"(?P<domain>[^\s:]*):(?P<op>\S+)\(-?\d+\) is not a registered function/op|No Op registered for (?P<plain>\S+)"
)
_NOISE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from \S+ failed:|/\S+\.(?:cc|h):\d+ .*?\) ")

ort.set_default_logger_severity(3)


def explain(error: Exception) -> str:
    """ONNX Runtime's message without its status code and source positions."""
    return " ".join(_NOISE.sub("", str(error)).split())


def optimise(model: Path, output: Path, skipped: Sequence[str]) -> None:
    """Write `model` after the basic optimisations, which keep to standard operators.

    A session would also insert the casts that the CPU's kernels want; `ModelCompiler` stops before that.
    """
    # Gemm between two Reshapes hides from the compilers the patterns that they fuse.
    disabled = ["MatMulAddFusion", *skipped]
    options = _session_options(
        {
            "optimization.constant_folding_max_output_size_in_bytes": str(_MAX_FOLDED_BYTES),
            "optimization.disable_specified_optimizers": ";".join(disabled),
        }
    )
    level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    try:
        ort.ModelCompiler(options, model, True, graph_optimization_level=level).compile_to_file(str(output))
    except RUNTIME_ERRORS as error:
        if found := _UNKNOWN_OPERATOR.search(str(error)):
            operator = found["plain"] or f"{found['domain']}.{found['op']}".lstrip(".")
            raise ModelError(
                "unknown_operator",
                f"ONNX Runtime {ort.__version__} has no operator {operator!r} in the model's operator set, so "
                "nothing could run the result. Export the model with standard operators.",
            ) from None
        raise ModelError("invalid_model", f"ONNX Runtime refuses the model: {explain(error)}") from None


def cpu_session(model: Path | bytes, weights_folder: Path | None = None) -> Any:
    """A session on the CPU provider that maps the weights and never copies them."""
    entries = {"session.disable_prepacking": "1"}
    if weights_folder is not None:
        entries["session.model_external_initializers_file_folder_path"] = str(weights_folder)
    options = _session_options(entries)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)


def run_session(session: Any, feed: Mapping[str, Any]) -> dict[str, Any]:
    """Every output, by name."""
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))


@functools.cache
def plugin_devices(registration: str, library: str) -> list[Any]:
    """Register a plugin library and return the devices that it adds."""
    ort.register_execution_provider_library(registration, library)
    return [device for device in ort.get_ep_devices() if device.ep_metadata.get("library_path") == library]


def plugin_options(recipe: Recipe, entries: Mapping[str, str]) -> Any:
    """Session options that put the target's device first."""
    target, plugin = recipe["target"], recipe["target"]["plugin"]
    devices = [
        device
        for device in (plugin_devices(plugin["registration"], plugin["library"]) if plugin else [])
        if plugin
        and device.ep_name == target["provider"]
        and plugin["device_metadata"].items() <= device.ep_metadata.items()
        and plugin["device_type"] == device_type(device)
    ]
    if not devices:
        raise ModelError("target_unavailable", f"The provider offers no device for {target['name']} here.")
    options = _session_options(entries)
    options.add_provider_for_devices(devices[:1], provider_options(recipe))
    return options


def plugin_session(model: Path, recipe: Recipe) -> Any:
    """Open a compiled model as an application would, but with no fallback to the CPU provider."""
    session = ort.InferenceSession(model, plugin_options(recipe, {}), enable_fallback=False)
    if recipe["target"]["provider"] not in session.get_providers():
        raise RuntimeError(f"the session runs on {session.get_providers()}")
    return session


def plugin_of(device: Any, registration: str, match: tuple[str, ...] = ()) -> Plugin:
    return {
        "library": device.ep_metadata["library_path"],
        "registration": registration,
        "device_type": device_type(device),
        "device_metadata": {key: device.ep_metadata[key] for key in match},
    }


def device_type(device: Any) -> str:
    return str(device.device.type.name).lower()


def _session_options(entries: Mapping[str, str]) -> Any:
    options = ort.SessionOptions()
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    return options
