"""The adopt step: prepare a quantised model in its source's place, and keep inputs on which to hold it to that."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ep_context.compile.graph.runtime import RUNTIME_ERRORS, cpu_session, explain, run_session
from ep_context.compile.inputs.calibration import fitted, read_calibration
from ep_context.compile.inputs.padding import Padding
from ep_context.compile.inputs.prepared_cases import PreparedCase
from ep_context.compile.inputs.stated_values import StatedInputs
from ep_context.compile.messages import PREPARED_MODEL, SOURCE_MODEL, AdoptRequest, Identified
from ep_context.compile.passes import step as prepare
from ep_context.compile.passes.transforms.inputs import settle_inputs
from ep_context.compile.quantise.float_model import size_fixed_inputs
from ep_context.signature import true_inputs
from epcache_base.problems import ModelError

_SIZED_MODEL = "sized.onnx"


def run(request: AdoptRequest) -> Identified:
    """Replace the prepared float model by the quantised one, with the same sizes for its inputs."""
    folder, quantised = Path(request["folder"]), request["quantised"]
    inputs = list(onnx.load(folder / PREPARED_MODEL, load_external_data=False).graph.input)
    _keep_held_out(request, inputs)
    stated, types = StatedInputs.read(folder), {value.name: value.type for value in inputs}
    model = onnx.load(folder / quantised["model"], "protobuf", load_external_data=False)
    for value in model.graph.input:
        value.type.CopyFrom(types[value.name])
    (folder / _SIZED_MODEL).write_bytes(model.SerializeToString())
    options: dict[str, Any] = {**request["options"], "quantize": None, "fix": {}, "ranges": {}, "cpu": request["cpu"]}
    own = request.copy()
    own["model"], own["files"], own["options"] = _SIZED_MODEL, quantised["files"], options
    prepared = prepare.run(own)
    stated.write(folder)
    return prepared


def _keep_held_out(request: AdoptRequest, inputs: list[onnx.ValueInfoProto]) -> None:
    """Write each held-out input in the sizes of `inputs`, with the float model's outputs apart from any padding's."""
    draft, _ = prepare.open_draft(request)
    size_fixed_inputs(draft)
    settle_inputs(draft)
    calibration = read_calibration(draft.folder, request["calibration"], true_inputs(draft.proto.graph))
    session, padding = cpu_session(draft.folder / SOURCE_MODEL), Padding.read(draft.folder)
    for number, example in enumerate(calibration.held_out):
        own = example.read()
        if number % 2:  # a bucket gets shorter inputs, whatever the calibration data is like
            own = {name: padding.shortened(name, array) for name, array in own.items()}
        feed = fitted({name: padding.fitted(name, array) for name, array in own.items()}, inputs)
        try:
            wanted = run_session(session, feed)
            if any(feed[name].size > own[name].size for name in feed):
                unpadded = run_session(session, own)
                wanted = {name: leading_part(value, unpadded[name]) for name, value in wanted.items()}
        except RUNTIME_ERRORS as error:
            cause = f"The model rejects the calibration inputs in the sizes that are compiled: {explain(error)}"
            raise ModelError("invalid_calibration", cause) from None
        PreparedCase(f"held-out calibration input {number + 1}", feed, wanted).write(draft.folder, number)


def leading_part(value: Any, like: Any) -> Any:
    """Return as much of a tensor as `like` has along each axis."""
    is_alike = isinstance(value, np.ndarray) and value.ndim == np.ndim(like) > 0
    return value[tuple(map(slice, like.shape))] if is_alike else value
