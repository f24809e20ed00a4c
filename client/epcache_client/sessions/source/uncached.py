"""Open a source as it is: on the CPU provider, or on another once that is checked."""

from typing import Any, NamedTuple

from epcache_base.problems import Problem, as_problem
from epcache_client.protocol.verification import Verified
from epcache_client.sessions.configuration import Configuration
from epcache_client.sessions.runtime import Runtime
from epcache_client.sessions.source.source import Source
from epcache_client.vendors.interface import ProviderChoice


class Opened(NamedTuple):
    session: Any
    origin: str
    problem: Problem | None
    verified: Verified


def open_source(runtime: Runtime, source: Source, configuration: Configuration) -> Opened:
    """Open the source as ONNX Runtime would by itself.

    That is on the CPU provider if there is no other, or if that one fails or differs from it.
    """
    problem, model = None, source.model()
    if source.choice:
        opened = _on_provider(runtime, source, source.choice, configuration)
        if isinstance(opened, Opened):
            return opened
        problem = opened
    return Opened(runtime.open(model, None, source.options(configuration, source.dims)), "cpu", problem, "outputs")


def _on_provider(
    runtime: Runtime, source: Source, choice: ProviderChoice, configuration: Configuration
) -> Opened | Problem:
    check = None
    if source.compares:
        from epcache_client.local.onnx_file import summary_of
        from epcache_client.sessions.source.check import SourceCheck

        summary = summary_of(source.path)
        # The CPU provider cannot run a model that is compiled already, so the application has no other choice.
        check = None if summary.is_compiled else SourceCheck(runtime, source, configuration, summary, source.dims)
    try:
        session = runtime.open(source.model(), choice, source.options(configuration, source.dims))
    except Exception as error:
        return Problem("compile_failed", f"{choice.provider} fails on it, so it runs on the CPU: {error}")
    if check and (objection := check.objection(session, choice)):
        return as_problem(objection)
    return Opened(
        session, "source", check.gap if check else None, "outputs" if check and check.has_compared else "load"
    )
