"""ONNX Runtime as the optimiser, and as the reference."""

import contextlib
import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as bindings

from ep_context.compile.graph.names import shortened
from epcache_base.problems import ModelError

# The bindings' exceptions share no base class.
RUNTIME_ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    ValueError,
    *(kind for kind in vars(bindings).values() if isinstance(kind, type) and issubclass(kind, Exception)),
)

_MAX_FOLDED_BYTES = 1 << 20
_UNKNOWN_OPERATOR = re.compile(
    r"(?P<domain>[^\s:]*):(?P<op>\S+)\(-?\d+\) is not a registered function/op|No Op registered for (?P<plain>\S+)"
)
_NOISE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from \S+ failed:|/\S+\.(?:cc|h):\d+ .*?\) ")
# The checker lists every input and output of the node that it blames.
_NODE_SIGNATURE = re.compile(r'\(("[^"]*"), (\w+), "[^"]*", -?\d+\) : \(.*?\) -> \(.*?\) , Error')
_FAILED_NODE = re.compile(r"while running \S+ node\. Name:'(.*?)' Status Message:")

ort.set_default_logger_severity(3)

# Listed on import, which a launcher does once for all its steps.
_SIGNATURES: dict[tuple[str, str], dict[int, list[str]]] = defaultdict(dict)
for _schema in bindings.get_all_operator_schema():
    _SIGNATURES[_schema.domain, _schema.name][_schema.since_version] = [each.name for each in _schema.inputs]


def operator_names() -> set[str]:
    """Return every operator that ONNX Runtime knows, with and without its domain."""
    return {name for domain, operator in _SIGNATURES for name in (operator, f"{domain}.{operator}".lstrip("."))}


def formal_inputs(domain: str, operator: str, opset: int) -> list[str]:
    """Return what an operator's schema calls its inputs."""
    versions = _SIGNATURES.get((domain, operator), {})
    return versions.get(max((version for version in versions if version <= opset), default=0), [])


def failed_node(error: Exception) -> tuple[str, str]:
    """Return the name of the innermost node that an error of a run blames, and what it says of it."""
    *before, message = _FAILED_NODE.split(_without_noise(error))
    return before[-1] if before else "", message


def explain(error: Exception) -> str:
    """Return ONNX Runtime's message without its status code and source positions, and cut if it is long."""
    return shortened(_without_noise(error))


def _without_noise(error: Exception) -> str:
    return _NODE_SIGNATURE.sub(r"\2 \1:", " ".join(_NOISE.sub("", str(error)).split()))


def optimise(model: Path, output: Path, skipped: Sequence[str], max_folded_bytes: int, weights_file: str = "") -> None:
    """Write `model` after the basic optimisations, which keep to standard operators.

    A session would also insert the casts that the CPU's kernels want; `ModelCompiler` stops before that. With a
    `weights_file`, large weights are folded too, and go there.
    """
    # Gemm between two Reshapes hides from the compilers the patterns that they fuse.
    disabled = ["MatMulAddFusion", *skipped]
    largest = max_folded_bytes if weights_file else min(max_folded_bytes, _MAX_FOLDED_BYTES)
    options = session_options(
        {
            "optimization.constant_folding_max_output_size_in_bytes": str(largest),
            "optimization.disable_specified_optimizers": ";".join(disabled),
        }
    )
    level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    try:
        compiler = ort.ModelCompiler(options, model, True, weights_file or None, graph_optimization_level=level)
        compiler.compile_to_file(str(output))
    except RUNTIME_ERRORS as error:
        if found := _UNKNOWN_OPERATOR.search(str(error)):
            operator = found["plain"] or f"{found['domain']}.{found['op']}".lstrip(".")
            raise ModelError(
                "unknown_operator",
                f"ONNX Runtime {ort.__version__} has no operator {operator!r} in the model's operator set, so "
                "nothing could run the result. Export the model with standard operators.",
            ) from None
        raise ModelError("invalid_model", f"ONNX Runtime refuses the model: {explain(error)}") from None


def cpu_session(model: Path | bytes, weights_folder: Path | None = None, *, optimised: bool = False) -> Any:
    """Return a session on the CPU provider that maps the weights. Only if it is `optimised` may it copy some."""
    # A thread that spins between runs would take a core from the vendor's code, or from another job.
    entries = {"session.disable_prepacking": "1", "session.intra_op.allow_spinning": "0"}
    if weights_folder is not None:
        entries["session.model_external_initializers_file_folder_path"] = str(weights_folder)
    options = session_options(entries)
    if not optimised:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    # The graph's own order, so that an error tells how far the run got.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.log_severity_level = 4  # every error is raised too, and many are expected
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)


def run_session(session: Any, feed: Mapping[str, Any], options: Any = None) -> dict[str, Any]:
    """Run a session, and return every output by name."""
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed, options), strict=True))


@contextlib.contextmanager
def stopping_after(seconds: float) -> Iterator[Any]:
    """Yield options under which every run fails, between two of its nodes, once that time is over."""
    options = ort.RunOptions()
    timer = threading.Timer(seconds, setattr, (options, "terminate", True))
    timer.start()
    try:
        yield options
    finally:
        timer.cancel()


def session_options(entries: Mapping[str, str]) -> Any:
    """Return session options with these configuration entries."""
    options = ort.SessionOptions()
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    return options
