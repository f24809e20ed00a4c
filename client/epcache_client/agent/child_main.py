"""An agent's child: the only process that loads ONNX Runtime and the vendors' libraries.

It reads requests from its standard input and writes a reply to each, all as lines of JSON. What the libraries print
goes to its standard error. `child.py` is the other side.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from epcache_base import plugins, sandbox
from epcache_base.digests import digest_of
from epcache_base.memory import release_freed_memory
from epcache_base.plugins import is_emulated
from epcache_base.problems import Problem
from epcache_base.sandbox.policy import Policy
from epcache_base.timing import median_time
from epcache_client.agent import system
from epcache_client.sessions.runtime import Runtime, register_provider

OUTPUTS = "outputs.npz"

Reply = dict[str, Any]


class _Host:
    """Each public method is a request."""

    def __init__(self) -> None:
        self._devices: list[Any] = []
        self._session: Any = None

    def start(self, providers: dict[str, str], policy: Policy | None, is_required: bool) -> Reply:
        """Confine this process, and only then register the plugins.

        Returns why it is not confined, and a value that changes with any plugin, a driver or the runtime.
        """
        obstacle = sandbox.obstacle() if policy else "EPCACHE_SANDBOX is off"
        if obstacle and is_required:
            return {"outcome": "unable", "detail": obstacle, "unconfined": obstacle}
        if policy and not obstacle:
            sandbox.confine(policy)
        for name, library in providers.items():
            register_provider(name, library)
        self._runtime = Runtime(None)
        self._real, self._compilers = self._runtime.for_agent()
        self._devices = [*self._real, *self._compilers]
        return {"identity": digest_of(self._runtime.identity()), "unconfined": obstacle}

    def describe(self) -> Reply:
        """Return the fields of an `Announcement` that only this process knows."""
        return {
            "machine": self._runtime.describe() | {"devices": list(map(self._runtime.lasting_facts, self._real))},
            "compilers": list(map(self._runtime.lasting_facts, self._compilers)),
            "is_emulated": is_emulated(),
            "plugin_errors": self._runtime.plugin_errors,
        }

    def compile(self, device: int, options: dict[str, str], model: str, output: str, how: dict[str, Any]) -> Reply:
        """Write an EPContext model, with its files beside it."""
        session_options = plugins.configure(self._session_options(device, options), how["entries"], how["log_level"])
        settings = {"optimisation": how["optimisation"], "large_bytes": how["large_bytes"]}
        plugins.compile_to_file(sys.modules["onnxruntime"], Path(model), session_options, Path(output), **settings)
        return {}

    def load(self, device: int, options: dict[str, str], model: str) -> Reply:
        """Open a compiled model as an application would, but with no fallback to the CPU provider."""
        session_options, provider = self._session_options(device, options), self._devices[device].ep_name
        self._session = plugins.open_on_provider(sys.modules["onnxruntime"], Path(model), session_options, provider)
        return {}

    def unload(self) -> Reply:
        """Free the open model, and its files."""
        self._session = None
        return {}

    def run(self, inputs: str, output_folder: str, timing_seconds: float | None) -> Reply:
        """Save the outputs of one run or, with `timing_seconds`, time several."""
        from epcache_base.value_files import load_values, save_values

        feed, session = load_values(Path(inputs)), self._session
        if timing_seconds:
            median = median_time(lambda: session.run(None, feed), timing_seconds)
            return {"timing": median._asdict() if median else None}
        names = (output.name for output in session.get_outputs())
        save_values(Path(output_folder, OUTPUTS), dict(zip(names, session.run(None, feed), strict=True)))
        return {}

    def _session_options(self, device: int, provider_options: dict[str, str]) -> Any:
        options = sys.modules["onnxruntime"].SessionOptions()
        options.log_severity_level = 3
        self._runtime.add_device(options, self._devices[device], provider_options)
        return options


def main() -> None:
    """Answer requests until there are no more."""
    system.bind_to_parent()
    replies, host = os.fdopen(os.dup(1), "w"), _Host()
    os.dup2(2, 1)
    # In a virtual environment on Windows, the process that the agent started is only a launcher of this one.
    print(json.dumps({"pid": os.getpid()}), file=replies, flush=True)
    for line in sys.stdin:
        (name, arguments), started = json.loads(line), time.perf_counter()
        try:
            reply = {"outcome": "done", **getattr(host, name)(**arguments)}
        except MemoryError:
            reply = {"outcome": "out_of_memory"}
        except (OSError, Problem) as error:
            reply = {"outcome": "unable", "detail": str(error)}
        except Exception as error:  # the bindings' exceptions share no base class
            reply = {"outcome": "error", "detail": str(error)}
        print(json.dumps({**reply, "seconds": time.perf_counter() - started}), file=replies, flush=True)
        release_freed_memory()
    os._exit(0)  # unloading the vendors' libraries takes time, and some crash while they do it


if __name__ == "__main__":
    main()
