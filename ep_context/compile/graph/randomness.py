"""Find the values that differ from run to run."""

from collections.abc import Container

import onnx

from ep_context.walk import all_nodes, nested_nodes, values_read

RANDOM_OPERATORS = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}


def draws_random_numbers(node: onnx.NodeProto) -> bool:
    """Return whether `node`, or one nested in it, is random.

    Dropout counts if it has a `training_mode` input; preparation removes those that are switched off.
    """
    return any(
        inner.op_type in RANDOM_OPERATORS or (inner.op_type == "Dropout" and any(inner.input[2:]))
        for inner in nested_nodes([node])
    )


def has_generator(node: onnx.NodeProto) -> bool:
    """Return whether `node`, or one nested in it, makes random values, as a Dropout does not."""
    return any(inner.op_type in RANDOM_OPERATORS for inner in nested_nodes([node]))


def active_dropouts(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Return the Dropout nodes whose `training_mode` is anything but an initializer that is false."""
    off = {"", *(tensor.name for tensor in model.graph.initializer if tensor.raw_data == b"\0")}
    return [node for node in all_nodes(model) if node.op_type == "Dropout" and not off.issuperset(node.input[2:])]


def random_values(graph: onnx.GraphProto, held: Container[str] = ()) -> set[str]:
    """Return the values of a sorted graph that depend on random numbers, other than the draws that are `held`."""
    random: set[str] = set()
    for node in graph.node:
        draws = draws_random_numbers(node) and node.output[0] not in held
        if draws or (random and not random.isdisjoint(values_read(node))):
            random.update(node.output)
    return random
