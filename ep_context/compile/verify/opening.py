"""Where and how a compiled model is run for a check: on this machine or on an agent, whole or piece by piece."""

import functools
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnx

from ep_context import attributes, tensors
from ep_context.compile.backends.interface import Backend, Runner, Values
from ep_context.compile.hosts.agent import AgentSession
from ep_context.compile.hosts.piecewise import Piecewise, open_timed
from ep_context.compile.messages import ARTIFACT_MODEL, CheckRequest
from ep_context.forms import BLOB
from ep_context.walk import all_tensors, context_nodes

_Opener = Callable[[Path], Runner]


def opener_for(backend: Backend, request: CheckRequest) -> _Opener:
    """Return what loads an artifact from its own files."""
    if request.get("runs_on_agent"):
        whole: _Opener = functools.partial(AgentSession, options=backend.provider_options())
    else:
        whole = backend.opener(request["prover"])
    if not request.get("one_at_a_time"):
        return whole
    return lambda model: Piecewise(model, functools.partial(_Part, whole, model.parent), one_at_a_time=True)


class _Part:
    """Some nodes of an artifact, opened as an artifact of their own. It is a `Runner`."""

    def __init__(self, opener: _Opener, artifact_folder: Path, model: onnx.ModelProto) -> None:
        self._kept = tempfile.TemporaryDirectory(dir=artifact_folder.parent, prefix="part-")
        path = Path(self._kept.name, ARTIFACT_MODEL)
        blobs = {attributes.text(node, BLOB) for node in context_nodes(model)}
        weights = {tensors.location_of(tensor) for tensor in all_tensors(model) if tensors.is_external(tensor)}
        for name in filter(None, blobs | weights):
            path.with_name(name).hardlink_to(artifact_folder / name)
        path.write_bytes(model.SerializeToString())
        self._run, self.load_seconds = open_timed(lambda: opener(path))

    def __call__(self, feed: Mapping[str, Any]) -> Values:
        return self._run(feed)
