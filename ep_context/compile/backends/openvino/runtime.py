"""The `openvino` package: compile a piece to a file, and run one from a file."""

import functools
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from ep_context.compile.backends.interface import RejectedError, Runner, Values, WrongShapeError
from ep_context.compile.backends.openvino import EXACT_ACTIVATIONS
from ep_context.compile.graph.shapes import shapes_agree, types_agree
from ep_context.payload import Payload
from ep_context.signature import describe_type
from epcache_base.problems import ModelError

# `openvino` imports its converter if it can. That takes much of its time, brings its telemetry, and is not used here.
sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]

import openvino as ov  # noqa: E402
import openvino.opset13 as ops  # noqa: E402

_UNCONVERTED = re.compile(r"No conversion rule found for operations: (.+)")
_NOISE = re.compile(r"^(Exception from|Check '.*' failed at|FrontEnd API failed|Summary:|Model wasn't fully).*", re.M)
_FRONTEND_ERRORS = tuple(
    getattr(ov.frontend, f"{kind}Failure") for kind in ("General", "OpConversion", "OpValidation", "NotImplemented")
)
_LANES = 16

_core = functools.cache(ov.Core)


class CompiledBlob(NamedTuple):
    blob: Payload
    output_types: dict[str, onnx.TypeProto]
    requirements: str


def read_piece(piece: onnx.ModelProto, folder: Path) -> Any:
    """Convert `piece` to OpenVINO's own form, with its weights mapped and not loaded. Raises `RejectedError`."""
    path = folder / "partition.onnx"
    path.unlink(missing_ok=True)  # an earlier one may still be mapped
    path.write_bytes(piece.SerializeToString())
    try:
        converted = _core().read_model(path)
    except (RuntimeError, *_FRONTEND_ERRORS) as error:
        raise _rejection(error, while_reading=True) from None
    # The plugin refuses such a partition, though `openvino` itself would run it.
    for value, port in zip(piece.graph.output, converted.outputs, strict=True):
        found = _onnx_type(port)
        if not types_agree(found, value.type):
            reason = f"it makes {value.name!r} {describe_type(found)} instead of {describe_type(value.type)}"
            raise (RejectedError if shapes_agree(found, value.type) else WrongShapeError)(reason, while_reading=True)
    return converted


def compile_piece(
    piece: onnx.ModelProto, folder: Path, name: str, properties: Mapping[str, str], *, imitates: bool
) -> CompiledBlob:
    """Compile `piece` into a file. OpenVINO's cache streams the blob there; `export_model` would copy it.

    `imitates` says that this CPU is held to a lower instruction set than its own.
    """
    converted = read_piece(piece, folder)
    if imitates:
        _spell_out_odd_norms(converted)
    # As the model's own option it travels in the blob, whatever options an application opens that with.
    for option, value in EXACT_ACTIVATIONS.items():
        converted.set_rt_info(value, ["runtime_options", option])
    cache = folder / name
    shutil.rmtree(cache, ignore_errors=True)
    try:
        compiled = _core().compile_model(converted, "CPU", {**properties, "CACHE_DIR": str(cache)})
    except RuntimeError as error:
        raise _rejection(error, while_reading=False) from None
    # The plugin binds by name, and OpenVINO can lose one where it removes a node that does nothing.
    for ports, values in ((compiled.inputs, piece.graph.input), (compiled.outputs, piece.graph.output)):
        if lost := {value.name for value in values}.difference(*(port.names for port in ports)):
            raise RejectedError(f"it loses the name of {min(lost)!r}")
    wanted, used = properties["INFERENCE_PRECISION_HINT"], compiled.get_property("INFERENCE_PRECISION_HINT")
    if used.get_type_name() != wanted:
        raise ModelError(
            "unsupported_precision", f"OpenVINO computes in {used.get_type_name()}, not {wanted}, for this target."
        )
    (file,) = cache.glob("*.blob")
    file.chmod(0o600)  # the container drains it
    with file.open("rb") as stream:
        header = stream.readline()
    types = {value.name: _onnx_type(port) for value, port in zip(piece.graph.output, converted.outputs, strict=True)}
    return CompiledBlob(Payload(file, len(header)), types, requirements_of(compiled))


def load_blob(blob: Payload, outputs: list[str], properties: Mapping[str, str]) -> Runner:
    """Import a blob from its mapped file."""
    mapped = np.memmap(blob.path, np.uint8, "c", blob.offset, blob.size)
    tensor = ov.Tensor(mapped, shared_memory=True)
    compiled = _core().import_model(tensor, "CPU", dict(properties))

    def run(inputs: Mapping[str, Any], _keep_mapped: object = (mapped, tensor)) -> Values:
        # ONNX Runtime gives int64 as C's `long long`, a NumPy type that OpenVINO does not know.
        results = compiled({name: array.view(array.dtype.str) for name, array in inputs.items()})
        return {name: results[compiled.output(name)] for name in outputs}

    return run


def requirements_of(compiled: Any) -> str:
    """Return the version and instruction set that a blob needs. Before 2026.4, OpenVINO records neither."""
    name = "RUNTIME_REQUIREMENTS"
    return str(compiled.get_property(name)) if name in compiled.get_property("SUPPORTED_PROPERTIES") else ""


def own_instruction_set() -> str:
    """Return the set that OpenVINO writes into its blobs here, which only a compiled model tells."""
    parameter = ops.parameter([1], ov.Type.f32)
    compiled = _core().compile_model(ov.Model([ops.relu(parameter)], [parameter]), "CPU")
    return requirements_of(compiled).partition("isa=")[2].split(";")[0]


def _rejection(error: Exception, *, while_reading: bool) -> RejectedError:
    listed = _UNCONVERTED.search(str(error))
    lacking = {name.strip().split("-")[0] for name in listed[1].split(",")} if listed else set()
    reason = " ".join(_NOISE.sub("", str(error)).split())[:300]
    return RejectedError(reason, while_reading=while_reading, lacking=lacking)


def _onnx_type(port: Any) -> onnx.TypeProto:
    shape, element = port.get_partial_shape(), port.get_element_type()
    sizes = None if shape.rank.is_dynamic else [dim.get_length() if dim.is_static else None for dim in shape]
    if element == ov.Type.bf16:  # which it would give as NumPy's float16
        return helper.make_tensor_type_proto(onnx.TensorProto.BFLOAT16, sizes)
    known = 0 if element.is_dynamic() else helper.np_dtype_to_tensor_dtype(element.to_dtype())
    return helper.make_tensor_type_proto(known, sizes)


def _spell_out_odd_norms(model: Any) -> None:
    """Keep a normalisation of an odd width out of OpenVINO's own kernel for it. The model is changed in place.

    Where only oneDNN is held to a lower instruction set, as in an application, that kernel still uses AVX-512 for the
    last few values, and crashes. The `Abs` of a variance changes no value, but no fusion expects it.
    """
    for node in model.get_ordered_ops():
        kind = node.get_type_name()
        if kind == "MVN" and node.get_attributes().get("normalize_variance") and _is_odd(node):
            node.output(0).replace(_spelled_out(node).output(0))
        elif kind == "ReduceMean" and _is_odd(node) and _is_square(node.input_value(0).get_node()):
            readers = node.output(0).get_target_inputs()
            unfused = ops.absolute(node.output(0))
            for reader in (each for each in readers if each.get_node().get_type_name() != "Result"):
                reader.replace_source_output(unfused.output(0))


def _is_square(node: Any) -> bool:
    if node.get_type_name() == "Power":
        exponent = node.input_value(1).get_node()
        return exponent.get_type_name() == "Constant" and set(exponent.get_vector()) == {2}
    return bool(node.get_type_name() == "Multiply" and node.input_value(0) == node.input_value(1))


def _is_odd(node: Any) -> bool:
    shape, axes = node.get_input_partial_shape(0), node.input_value(1).get_node() if node.get_input_size() > 1 else None
    if axes is None or not node.get_element_type().is_real():
        return False
    if shape.rank.is_dynamic or axes.get_type_name() != "Constant":
        return bool(shape.rank.is_dynamic or shape[-1].is_dynamic or shape[-1].get_length() % _LANES)
    sizes = [shape[int(axis)] for axis in axes.get_vector()]
    return any(size.is_dynamic for size in sizes) or bool(np.prod([size.get_length() for size in sizes]) % _LANES)


def _spelled_out(norm: Any) -> Any:
    x, axes, how = norm.input_value(0), norm.input_value(1), norm.get_attributes()
    centred = ops.subtract(x, ops.reduce_mean(x, axes, True))
    variance = ops.absolute(ops.reduce_mean(ops.multiply(centred, centred), axes, True))
    epsilon = ops.constant(how["eps"], norm.get_element_type())
    if how["eps_mode"].lower() == "inside_sqrt":
        return ops.divide(centred, ops.sqrt(ops.add(variance, epsilon)))
    return ops.divide(centred, ops.add(ops.sqrt(variance), epsilon))
