"""Have the application's own provider compile a source into a folder, and check the result against the source."""

from pathlib import Path

from epcache_base.dimensions import is_placeholder
from epcache_base.problems import Problem, as_problem
from epcache_client.local.onnx_file import Summary, summary_of
from epcache_client.protocol.verification import Verified
from epcache_client.sessions.configuration import Configuration, quiet
from epcache_client.sessions.runtime import Runtime
from epcache_client.sessions.source.check import SourceCheck
from epcache_client.sessions.source.source import Source
from epcache_client.vendors.interface import ProviderChoice


class LocalCompile:
    """The source on the CPU provider, the compiler and the result are in memory one after the other."""

    def __init__(self, runtime: Runtime, source: Source, choice: ProviderChoice, configuration: Configuration) -> None:
        self._runtime = runtime
        self._source = source
        self._choice = choice
        self._configuration = configuration
        self._summary = summary_of(source.path)
        self._dims = dims_of(source.shapes, self._summary) | source.dims
        self.compatibility: str | None = None
        self.verified: Verified = "load"
        self.gap: Problem | None = None
        """These three describe the written result. The gap says which outputs could not be compared."""

    def write_to(self, model: Path) -> None:
        """Write the EPContext model with its files. Raises `Problem` if there is no result that may be used."""
        if self._summary.is_compiled:
            raise Problem("already_compiled", "It is an EPContext model already.")
        self._compile(model)
        source, check = self._source, None
        if source.compares:
            check = SourceCheck(self._runtime, source, self._configuration, self._summary, self._dims)
        # Raised out here, so that no traceback keeps a session, whose files Windows could not delete. It is a copy,
        # or this frame and the problem would hold each other.
        if problem := self._objection(model, check):
            raise as_problem(problem)
        if check:
            self.verified, self.gap = "outputs" if check.has_compared else "load", check.gap

    def _compile(self, model: Path) -> None:
        provider, source = self._choice.provider, self._source
        try:
            self._runtime.compile(source.model(), self._choice, source.options(self._configuration, self._dims), model)
        except Exception as error:
            raise Problem("not_compiled", f"{provider} writes no EPContext model of it: {error}") from None
        result = summary_of(model)
        if not result.is_compiled:
            free = sorted(set().union(*self._summary.dimension_names.values()) - self._dims.keys())
            free = [name for name in free if not is_placeholder(name)]
            advice = f" It may need `dims` for {', '.join(free)}." if free else ""
            raise Problem("nothing_compiled", f"{provider} compiles no part of it.{advice}")
        self.compatibility = result.metadata.get(f"ep_compatibility_info.{provider}")

    def _objection(self, model: Path, check: SourceCheck | None) -> Problem | None:
        try:
            session = self._runtime.open(model, self._choice, quiet(self._configuration.for_artifact()))
        except Exception as error:
            detail = f"{self._choice.provider} does not load the EPContext model that it wrote: {error}"
            return Problem("load_failed", detail)
        return check.objection(session, self._choice) if check else None


def dims_of(shapes: dict[str, list[int]], summary: Summary) -> dict[str, int]:
    """Return the sizes that `shapes` gives to named dimensions. ONNX Runtime can fix no others."""
    sizes: dict[str, set[int]] = {}
    for name, shape in shapes.items():
        for dimension, size in zip(summary.dimension_names.get(name, []), shape, strict=False):
            sizes.setdefault(dimension, set()).add(size)
    # A size for a placeholder would also reach the inputs that have it for another dimension.
    unsized = (names for name, names in summary.dimension_names.items() if name not in shapes)
    shared = {"", *(name for names in unsized for name in names if is_placeholder(name))}
    return {dimension: min(found) for dimension, found in sizes.items() if dimension not in shared and len(found) == 1}
