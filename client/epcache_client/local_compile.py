"""Have the application's own provider compile a source into a folder, and check the result against the source."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from epcache_client.builtin_targets import OPENVINO, ProviderChoice
from epcache_client.configuration import Configuration
from epcache_client.local_cache import CacheRecord
from epcache_client.names import is_placeholder
from epcache_client.onnx_file import Summary, summary_of
from epcache_client.output_check import Reference
from epcache_client.problems import Problem, as_problem
from epcache_client.runtime import Runtime

if TYPE_CHECKING:
    from epcache_client.local_build import Source

TOLERANCES = {"f32": 1e-3, "f16": 0.1, "bf16": 0.1, "quantised": 0.3}
"""The same as in a server's proof."""

_MODEL_NAME = "model_ctx.onnx"
_CONTEXT = "EPContext"
_HALF_TYPES = {10, 16}
_QUANTISED_WORDS = ("quantize", "qlinear", "integer", "nbits", "qattention", "qgemm", "bnb4")
_RANDOM_PREFIXES = ("Random", "Bernoulli", "Multinomial", "Dropout")
_NO_CPU_FALLBACK = "session.disable_cpu_ep_fallback"
_FATAL_ONLY = 4


class LocalCompile:
    """The source on the CPU provider, the compiler and the result are in memory one after the other."""

    def __init__(self, runtime: Runtime, source: "Source", configuration: Configuration) -> None:
        if source.choice is None:
            raise ValueError("the CPU provider compiles nothing")
        self._runtime = runtime
        self._source = source
        self._choice = choice = source.choice
        self._configuration = configuration
        self._summary = summary_of(source.path)
        self._dims = dims_of(source.shapes, self._summary) | source.dims
        self.record: CacheRecord = {"model": _MODEL_NAME, "provider": choice.provider, "device": choice.device}
        """What a later start needs to load the result. It has a `problem` if outputs could not be compared."""
        self.record["provider_options"] = choice.options

    def write_to(self, folder: Path) -> None:
        """Write the EPContext model and its files. Raises `Problem` if there is no result that may be used."""
        if _CONTEXT in self._summary.operators:
            raise Problem("already_compiled", "It is an EPContext model already.")
        model = folder / _MODEL_NAME
        self._compile(model)
        reference = self._reference() if self._source.compares else None
        # Raised out here, so that no traceback keeps a session, whose files Windows could not delete. It is a copy,
        # or this frame and the problem would hold each other.
        if problem := self._check(model, reference):
            raise as_problem(problem)
        if reference and reference.gap:
            detail = f"What was compiled here is used, but {reference.gap}. With require='outputs' it would not be."
            self.record["problem"] = Problem("unproven", detail).document()

    def _compile(self, model: Path) -> None:
        provider, source = self._choice.provider, self._source
        try:
            self._runtime.compile(source.model(), self._choice, source.options(self._configuration, self._dims), model)
        except Exception as error:
            raise Problem("not_compiled", f"{provider} writes no EPContext model of it: {error}") from None
        result = summary_of(model)
        if _CONTEXT not in result.operators:
            free = sorted(set().union(*self._summary.dimension_names.values()) - self._dims.keys())
            free = [name for name in free if not is_placeholder(name)]
            advice = f" It may need `dims` for {', '.join(free)}." if free else ""
            raise Problem("nothing_compiled", f"{provider} compiles no part of it.{advice}")
        self.record["compatibility"] = result.metadata.get(f"ep_compatibility_info.{provider}")

    def _reference(self) -> Reference:
        reference = Reference(self._runtime.run_options, self._source.ranges)
        try:
            options = _quiet(self._source.options(self._configuration, self._dims))
            options.add_session_config_entry("session.disable_prepacking", "1")  # which would copy the weights
            if _NO_CPU_FALLBACK in options.entries:
                options.add_session_config_entry(_NO_CPU_FALLBACK, "0")
            session = self._runtime.open(self._source.model(), None, options)
        except Exception as error:
            reference.gap = f"no output was compared, since the CPU provider does not load the source: {error}"
        else:
            may_be_random = any(each.startswith(_RANDOM_PREFIXES) for each in self._summary.operators)
            reference.run(session, may_be_random=may_be_random)
        return reference

    def _check(self, model: Path, reference: Reference | None) -> Problem | None:
        provider, arithmetic = self._choice.provider, arithmetic_of(self._choice, self._summary)
        tolerance = TOLERANCES[arithmetic] if self._source.tolerance is None else self._source.tolerance
        try:
            session = self._runtime.open(model, self._choice, _quiet(self._configuration.for_artifact()))
        except Exception as error:
            return Problem("load_failed", f"{provider} does not load the EPContext model that it wrote: {error}")
        try:
            difference = reference and reference.difference(session, tolerance, is_exact=arithmetic == "f32")
        except Exception as error:
            return Problem("compile_failed", f"It runs on the CPU, since what {provider} compiled fails: {error}")
        if difference:
            detail = f"It runs on the CPU, since what {provider} compiled differs from the source: {difference}."
            return Problem("output_mismatch", f"{detail} A server may repair it, or a larger `tolerance` accepts it.")
        return None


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


def arithmetic_of(choice: ProviderChoice, summary: Summary) -> str:
    """Return the coarser of the model's arithmetic and the provider's, as a key of `TOLERANCES`."""
    if any(word in operator.lower() for operator in summary.operators for word in _QUANTISED_WORDS):
        return "quantised"
    if summary.element_types & _HALF_TYPES:
        return "f16"
    if choice.provider == OPENVINO:  # unless it is told otherwise, it takes 16 bits where it can
        return "f32" if re.search(r'PRECISION_HINT":\s*"f32"', choice.options.get("load_config", "")) else "f16"
    return "f32" if choice.device == "cpu" else "f16"


def _quiet(options: Any) -> Any:
    """Keep a session that the application never sees out of its log and its profiles."""
    options.log_severity_level, options.enable_profiling = _FATAL_ONLY, False
    return options
