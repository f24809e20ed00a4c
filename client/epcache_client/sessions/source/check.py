"""Compare what the application's own provider makes of a source with the CPU provider, before any of it is used."""

from typing import Any

from epcache_base.problems import Problem
from epcache_client.local.onnx_file import Summary
from epcache_client.sessions.configuration import Configuration, quiet
from epcache_client.sessions.runtime import Runtime
from epcache_client.sessions.source.reference import Reference
from epcache_client.sessions.source.source import Source
from epcache_client.vendors import vendor_named
from epcache_client.vendors.interface import ProviderChoice

TOLERANCES = {"f32": 1e-3, "f16": 0.1, "bf16": 0.1, "quantised": 0.3}
"""With no model of rounding, these are wider than a server's."""

_HALF_TYPES = {10, 16}
_QUANTISED_WORDS = ("quantize", "qlinear", "integer", "nbits", "qattention", "qgemm", "bnb4")
_NO_CPU_FALLBACK = "session.disable_cpu_ep_fallback"


class SourceCheck:
    """It runs the source on the CPU provider as it is made, and keeps only the outputs."""

    def __init__(
        self, runtime: Runtime, source: Source, configuration: Configuration, summary: Summary, dims: dict[str, int]
    ) -> None:
        self._source = source
        self._summary = summary
        self._reference = Reference(runtime.run_options, source.ranges)
        try:
            options = quiet(source.options(configuration, dims))
            options.add_session_config_entry("session.disable_prepacking", "1")  # which would copy the weights
            if _NO_CPU_FALLBACK in options.entries:
                options.add_session_config_entry(_NO_CPU_FALLBACK, "0")
            session = runtime.open(source.model(), None, options)
        except Exception as error:
            self._reference.gap = f"no output was compared, since the CPU provider does not load the source: {error}"
        else:
            self._reference.run(session, summary)

    @property
    def has_compared(self) -> bool:
        return self._reference.has_outputs

    @property
    def gap(self) -> Problem | None:
        """What a result that passes still lacks."""
        gap = self._reference.gap
        detail = f"What was compiled here is used, but {gap}. With require='outputs' it would not be."
        return Problem("unproven", detail) if gap else None

    def objection(self, session: Any, choice: ProviderChoice) -> Problem | None:
        """Return why the provider's session must not be used; None if it may be."""
        source, arithmetic = self._source, arithmetic_of(choice, self._summary)
        if not (self.has_compared or source.allows_unproven or choice.device == "cpu"):
            way_out = "A server may prove it on samples, or allow_unproven=True accepts it."
            return Problem("unproven", f"It runs on the CPU, as {self._reference.gap}. {way_out}")
        if fault := vendor_named(choice.provider).unseen_fault(self._summary.operators):
            return Problem("output_mismatch", f"It runs on the CPU, since {fault}. A server repairs that.")
        tolerance = TOLERANCES[arithmetic] if source.tolerance is None else source.tolerance
        try:
            difference = self._reference.difference(session, tolerance, is_exact=arithmetic == "f32")
        except Exception as error:
            return Problem(
                "compile_failed", f"It runs on the CPU, since what {choice.provider} compiled fails: {error}"
            )
        if not difference:
            return None
        detail = f"It runs on the CPU, since what {choice.provider} compiled differs from the source: {difference}."
        return Problem("output_mismatch", f"{detail} A server may repair it, or a larger `tolerance` accepts it.")


def arithmetic_of(choice: ProviderChoice, summary: Summary) -> str:
    """Return the coarser of the model's arithmetic and the provider's, as a key of `TOLERANCES`."""
    if any(word in operator.lower() for operator in summary.operators for word in _QUANTISED_WORDS):
        return "quantised"
    if summary.element_types & _HALF_TYPES:
        return "f16"
    return "f32" if vendor_named(choice.provider).computes_in_float32(choice) else "f16"
