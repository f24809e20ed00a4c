"""A source on this machine, and opening it as it is: on the CPU provider, or on another once that is checked."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from epcache_base.problems import Problem, as_problem
from epcache_client.protocol.verification import Verified
from epcache_client.sessions.configuration import Configuration, weights_folder_of
from epcache_client.sessions.runtime import Runtime
from epcache_client.vendors.targets import ProviderChoice

if TYPE_CHECKING:
    from epcache_client.local.onnx_file import Constant


class Source(NamedTuple):
    """A model on this machine, and how to compile it."""

    path: Path
    entry: str | None
    """The entry that holds it, for a name."""
    choice: ProviderChoice | None
    """None for the CPU provider."""
    dims: dict[str, int]
    shapes: dict[str, list[int]]
    compares: bool
    tolerance: float | None
    ranges: dict[str, list[float]]
    fix: dict[str, float]
    allows_unproven: bool = False

    def constants(self) -> list["Constant"]:
        """Return the fixed inputs. Raises `Problem` if `fix` or `ranges` does not fit the model."""
        if not (self.fix or self.ranges):
            return []
        from epcache_client.sessions.source.stated_inputs import constants_for

        return constants_for(self.path, self.fix, self.ranges, self.dims, self.shapes)

    def model(self) -> Path | bytes:
        """Return what the runtime opens: the file or, if inputs are fixed, a copy that has constants for them."""
        if not self.fix:
            return self.path
        from epcache_client.local.onnx_file import with_constants

        return with_constants(self.path, self.constants())

    def options(self, configuration: Configuration, dims: dict[str, int]) -> Any:
        """Return new session options for `model`."""
        options = configuration.for_source(dims)
        if self.fix:
            from epcache_client.sessions.source.stated_inputs import add_weight_files

            add_weight_files(options, self.path, Path(weights_folder_of(options) or self.path.parent))
        return options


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
