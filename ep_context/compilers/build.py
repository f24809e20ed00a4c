"""The compile step, from `prepared.onnx` to the artifact folder."""

import importlib

from ep_context.compilers.artifact import finish
from ep_context.steps.messages import Built, CompileRequest


def run(request: CompileRequest) -> list[Built]:
    # Only one route's vendor library is loaded: the other's would count against the memory goal.
    route = importlib.import_module(f"ep_context.compilers.{request['route']}")
    return [finish(draft, request["recipe"]["target"]) for draft in route.compile_models(request)]
