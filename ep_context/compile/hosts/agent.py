"""An agent as the host of a plugin: it compiles a piece, or runs an artifact."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import onnx

from ep_context import tensors
from ep_context.compile.graph.runtime import explain
from ep_context.compile.hosts.agent_calls import Answer, Call, call_agent
from ep_context.compile.hosts.interface import Compilation, Host, Runner, Values
from ep_context.compile.messages import Timing
from ep_context.walk import all_tensors
from epcache_base.problems import ModelError
from epcache_base.value_files import load_values, save_values

_INPUTS, _OUTPUTS = "inputs.npz", "outputs.npz"


class OnAgent(Host):
    max_trial_runs = 64  # each is a round trip
    timing_slack = 4  # the agent's own limit ends the runs first, unless one of them hangs

    def compile(
        self, piece: onnx.ModelProto, source: Path, folder: Path, options: Mapping[str, str], how: Compilation
    ) -> float:
        """Send the weights as the files that they lie in, which the agent then keeps for the task's other pieces."""
        sent, names = onnx.ModelProto(), dict[str, str]()
        sent.CopyFrom(piece)
        for tensor in filter(tensors.is_external, all_tensors(sent)):
            span = tensors.external_payload(tensor, source.parent.joinpath)
            name = names.setdefault(str(span.path.absolute()), f"weights{len(names)}.data")
            tensors.point_at(tensor, name, span.offset, span.size)
        source.write_bytes(sent.SerializeToString())
        answer = _call(
            {
                "model": source.name,
                "files": {source.name: str(source.absolute()), **{name: path for path, name in names.items()}},
                "options": dict(options),
                "output_folder": str(folder.absolute()),
                "compilation": how,
            }
        )
        if not (folder / how["output"]).is_file():
            raise ModelError("compile_failed", "The agent's compiler reported no error, and wrote no model.")
        return answer["seconds"]

    def open(self, model: Path, options: Mapping[str, str]) -> Runner:
        """Have the agent load the model."""
        return _Session(model, options)

    def time(self, run: Runner, feed: Mapping[str, Any], seconds: float) -> Timing | str:
        """Have the agent time the runs, so that the way there does not count."""
        return cast(_Session, run).time(feed, seconds)


class _Session:
    """A compiled model that an agent has loaded. It is a `Runner`, and like one it raises RuntimeError."""

    def __init__(self, model: Path, options: Mapping[str, str]) -> None:
        """Load `model`, which is alone in its folder with its files."""
        # The agent may need them again after a trial has deleted its own.
        self._kept = tempfile.TemporaryDirectory(dir=Path.cwd(), prefix="session-")
        self._folder = Path(self._kept.name)
        files = {}
        for file in model.parent.iterdir():
            (self._folder / file.name).hardlink_to(file)
            files[file.name] = str(self._folder / file.name)
        self._load: Call = {
            "model": model.name,
            "files": files,
            "options": dict(options),
            "output_folder": str(self._folder),
        }
        self.load_seconds = _call(self._load)["load_seconds"] or 0.0

    def __call__(self, feed: Mapping[str, Any]) -> Values:
        """Run the model, and return its outputs by name."""
        outputs = self._folder / _OUTPUTS
        _call(self._running_on(feed))
        try:
            return load_values(outputs)
        except Exception as error:  # whatever is wrong with the file, it says nothing about the model
            raise ModelError("interrupted", f"The agent's outputs cannot be read: {error!r}.") from None
        finally:
            outputs.unlink(missing_ok=True)

    def time(self, feed: Mapping[str, Any], seconds: float) -> Timing | str:
        """Return the median time of a run on the device, or why there is none."""
        try:
            answer = _call({**self._running_on(feed), "timing_seconds": seconds})
        except RuntimeError as error:
            return f"fails while it is timed: {explain(error)}"
        return answer["timing"] or "takes too long to be timed"

    def _running_on(self, feed: Mapping[str, Any]) -> Call:
        inputs = self._folder / _INPUTS
        inputs.unlink(missing_ok=True)
        save_values(inputs, feed)
        return {**self._load, "files": {**self._load["files"], _INPUTS: str(inputs)}, "inputs": _INPUTS}


def _call(call: Call) -> Answer:
    answer = call_agent(call)
    if answer["outcome"] == "error":
        raise RuntimeError(answer["detail"])
    return answer


HOST = OnAgent
