"""The targets that one copy of QNN's plugin can compile for. It needs no device for any."""

from collections.abc import Iterator, Mapping

from ep_context.compile.backends.qnn import ANY_SOC, PROVIDER
from ep_context.compile.backends.qnn.socs import GENERATIONS, describe, hardware_options
from ep_context.compile.messages import Prover, Target

_ALLOWED_OPTIONS = {
    "htp_graph_finalization_optimization_mode": "[0-3]",
    "offload_graph_io_quantization": "[01]",
    "vtcm_mb": "[0-9]{1,2}",
}


def all_targets(versions: Mapping[str, str], backend_path: str, prover: Prover | None) -> Iterator[Target]:
    """Yield a target for each generation, and then the template for any SoC."""
    kinds = [(f"qnn-htp-v{arch}", hardware_options(soc.number), describe(soc)) for arch, soc in GENERATIONS.items()]
    for name, options, hardware in [*kinds, (ANY_SOC, {"soc_model": "N"}, "one SoC, by its number or part number")]:
        yield {
            "name": name,
            "provider": PROVIDER,
            "device": "npu",
            "fingerprint": {**versions, "device": "npu", **options},
            "routes": ["provider"],
            "plugin": None,
            "options": {"backend_path": backend_path, **options},
            "allowed_options": _ALLOWED_OPTIONS,
            "environment": {},
            "precisions": ["f16"],
            "static_shapes": True,
            "shares_weights": True,
            "embeds_partitions": True,
            "prover": prover,
            "hardware": hardware,
        }
