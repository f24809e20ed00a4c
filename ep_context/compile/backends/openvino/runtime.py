"""The `openvino` package: compile a partition to a file, and run one from a file."""

import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import openvino as ov
from onnx import helper

from ep_context.compile.messages import Recipe
from ep_context.compile.options import openvino_properties
from ep_context.errors import ModelError
from ep_context.payload import Payload

_UNCONVERTED = re.compile(r"No conversion rule found for operations: (.+)")
_NOISE = re.compile(r"^(Exception from|Check '.*' failed at|FrontEnd API failed|Summary:|Model wasn't fully).*", re.M)


class RejectedError(Exception):
    """OpenVINO cannot take some node of a partition."""

    def __init__(self, error: Exception | str, *, while_reading: bool) -> None:
        super().__init__(" ".join(_NOISE.sub("", str(error)).split())[:300])
        self.while_reading = while_reading
        listed = _UNCONVERTED.search(str(error))
        self.unconverted = {name.strip().split("-")[0] for name in listed[1].split(",")} if listed else set()


class Compiled(NamedTuple):
    blob: Payload
    output_types: dict[str, onnx.TypeProto]
    requirements: str


class OpenVino:
    def __init__(self, recipe: Recipe, folder: Path) -> None:
        self._core = ov.Core()
        self._recipe = recipe
        self._folder = folder

    def read(self, model: onnx.ModelProto) -> Any:
        """Convert a partition. Its weights are mapped, not loaded."""
        path = self._folder / "partition.onnx"
        path.unlink(missing_ok=True)  # an earlier one may still be mapped
        path.write_bytes(model.SerializeToString())
        try:
            return self._core.read_model(path)
        except (RuntimeError, ov.frontend.GeneralFailure, ov.frontend.OpConversionFailure) as error:
            raise RejectedError(error, while_reading=True) from None

    def compile(self, model: onnx.ModelProto, name: str) -> Compiled:
        """Compile a partition. OpenVINO's cache streams the blob to a file; `export_model` would copy it."""
        converted = self.read(model)
        cache = self._folder / name
        shutil.rmtree(cache, ignore_errors=True)
        try:
            properties = {**openvino_properties(self._recipe), "CACHE_DIR": str(cache)}
            compiled = self._core.compile_model(converted, "CPU", properties)
        except RuntimeError as error:
            raise RejectedError(error, while_reading=False) from None
        # The plugin binds by name, and OpenVINO can lose one where it removes a node that does nothing.
        for ports, values in ((compiled.inputs, model.graph.input), (compiled.outputs, model.graph.output)):
            if lost := {value.name for value in values}.difference(*(port.names for port in ports)):
                raise RejectedError(f"it loses the name of {min(lost)!r}", while_reading=False)
        precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        if precision != self._recipe["precision"]:
            raise ModelError(
                "unsupported_precision",
                f"OpenVINO computes in {precision}, not {self._recipe['precision']}, for this target.",
            )
        (file,) = cache.glob("*.blob")
        with file.open("rb") as stream:
            header = stream.readline()
        ports = zip(model.graph.output, converted.outputs, strict=True)
        types = {value.name: _onnx_type(port) for value, port in ports}
        return Compiled(Payload(file, len(header)), types, requirements_of(compiled))

    def load(self, blob: Payload, outputs: list[str]) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
        """Import a blob from its mapped file, and return a function that runs it on inputs by name."""
        mapped = np.memmap(blob.path, np.uint8, "c", blob.offset, blob.size)
        tensor = ov.Tensor(mapped, shared_memory=True)
        compiled = self._core.import_model(tensor, "CPU", openvino_properties(self._recipe))

        def run(inputs: Mapping[str, Any], _keep_mapped: object = (mapped, tensor)) -> dict[str, Any]:
            # ONNX Runtime gives int64 as C's `long long`, a NumPy type that OpenVINO does not know.
            results = compiled({name: array.view(array.dtype.str) for name, array in inputs.items()})
            return {name: results[compiled.output(name)] for name in outputs}

        return run


def requirements_of(compiled: Any) -> str:
    """The version and instruction set that a blob needs. Before 2026.4, OpenVINO records neither."""
    name = "RUNTIME_REQUIREMENTS"
    return str(compiled.get_property(name)) if name in compiled.get_property("SUPPORTED_PROPERTIES") else ""


def _onnx_type(port: Any) -> onnx.TypeProto:
    shape = port.get_partial_shape()
    sizes = None if shape.rank.is_dynamic else [dim.get_length() if dim.is_static else None for dim in shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(port.get_element_type().to_dtype()), sizes)
