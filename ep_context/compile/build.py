"""The compile step, from `prepared.onnx` to the artifact folder."""

import importlib

from ep_context.compile.artifact import finish
from ep_context.compile.messages import Built, CompileRequest


def run(request: CompileRequest) -> list[Built]:
    # Only one route's vendor library is loaded: the other's would count against the memory goal.
    module = {"native": "openvino.native", "provider": "plugin.provider"}[request["route"]]
    route = importlib.import_module(f"ep_context.compile.backends.{module}")
    return [finish(draft, request["recipe"]["target"]) for draft in route.compile_models(request)]
