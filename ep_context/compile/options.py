"""The provider options that a result is compiled with, and should be opened with."""

import json

from ep_context.compile.messages import Recipe

OPENVINO = "OpenVINOExecutionProvider"
QNN = "QNNExecutionProvider"


def openvino_properties(recipe: Recipe) -> dict[str, str]:
    """Left to itself, OpenVINO computes in bfloat16 on a CPU that has it."""
    return {"INFERENCE_PRECISION_HINT": recipe["precision"]}


def provider_options(recipe: Recipe) -> dict[str, str]:
    target = recipe["target"]
    options = {**target["options"], **recipe["options"]}
    if target["provider"] == OPENVINO:
        options.setdefault("load_config", json.dumps({target["device"].upper(): openvino_properties(recipe)}))
    return options
