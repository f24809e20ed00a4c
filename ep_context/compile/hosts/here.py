"""This process as the host of a plugin."""

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from ep_context.compile.graph.runtime import RUNTIME_ERRORS, explain, run_session
from ep_context.compile.hosts.interface import Compilation, Host, Runner
from ep_context.compile.messages import Plugin, Timing
from epcache_base import plugins
from epcache_base.problems import ModelError
from epcache_base.timing import median_time

TOO_SLOW = "takes too long to be timed within a small share of the compile"


class Here(Host):
    def compile(
        self, piece: onnx.ModelProto, source: Path, folder: Path, options: Mapping[str, str], how: Compilation
    ) -> None:
        """Compile in this process."""
        source.write_bytes(piece.SerializeToString())
        configured = plugins.configure(self._on_device(options), how["entries"], how["log_level"])
        output, level = (folder / how["output"]).absolute(), how["optimisation"]
        plugins.compile_to_file(
            ort, source.absolute(), configured, output, optimisation=level, large_bytes=how["large_bytes"]
        )

    def open(self, model: Path, options: Mapping[str, str]) -> Runner:
        """Open a session in this process."""
        session = plugins.open_on_provider(ort, model, self._on_device(options), self.target["provider"])
        return functools.partial(run_session, session)

    def time(self, run: Runner, feed: Mapping[str, Any], seconds: float) -> Timing | str:
        """Time the runs from this process."""
        return median_of(run, feed, seconds)

    def machine(self) -> str | None:
        """Return the CPU's name, and how many cores this process has."""
        if plugins.is_emulated():
            return None
        name = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
        return f"{name[1] if name else os.uname().machine}, {len(os.sched_getaffinity(0))} logical cores"

    def _on_device(self, provider_options: Mapping[str, str]) -> Any:
        """Return session options that put the target's device first."""
        target, plugin = self.target, self.target["plugin"]
        for device in plugin_devices(plugin["registration"], plugin["library"]) if plugin else []:
            if plugin and device.ep_name == target["provider"] and _is_device_of(plugin, device):
                options = ort.SessionOptions()
                options.add_provider_for_devices([device], dict(provider_options))
                return options
        raise ModelError("target_unavailable", f"The provider offers no device for {target['name']} here.")


@functools.cache
def plugin_devices(registration: str, library: str) -> list[Any]:
    """Register a plugin library, once, and return the devices that it adds."""
    return plugins.register_library(ort, registration, library)


def plugin_of(device: Any, registration: str, match: tuple[str, ...] = ()) -> Plugin:
    """Return how another process finds `device` again. `match` has the metadata keys that may tell it from others."""
    return {
        "library": device.ep_metadata["library_path"],
        "registration": registration,
        "device_type": plugins.device_kind(device),
        "device_metadata": {key: device.ep_metadata[key] for key in match if key in device.ep_metadata},
    }


def _is_device_of(plugin: Plugin, device: Any) -> bool:
    has_metadata = plugin["device_metadata"].items() <= device.ep_metadata.items()
    return bool(has_metadata and plugin["device_type"] == plugins.device_kind(device))


def median_of(run_once: Runner, feed: Mapping[str, Any], seconds: float) -> Timing | str:
    """Return the median time of several runs, or why `seconds` do not give one."""
    try:
        median = median_time(lambda: run_once(feed), seconds)
    except RUNTIME_ERRORS as error:
        return f"fails while it is timed: {explain(error)}"
    return {"seconds": median.seconds, "runs": median.runs} if median else TOO_SLOW


HOST = Here
