"""Keep a normalisation of an odd width out of OpenVINO's own kernel for it.

Where only oneDNN is held to a lower instruction set, that kernel still uses AVX-512 for the last few values, and
crashes. Applications run in that way too, so it would not do to hold the rest of OpenVINO back for the proof alone.
"""

from typing import Any

import numpy as np
import openvino.opset13 as ops

_LANES = 16


def spell_out_odd_norms(model: Any) -> None:
    """Change a converted model in place. The `Abs` of a variance changes no value, but no fusion expects it."""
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
