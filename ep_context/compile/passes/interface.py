"""Settle a model's inputs: which are fed, which may be left out, which become constants, and their shapes."""

from pathlib import Path
from typing import NamedTuple

import onnx

from ep_context.compile.graph.defaults import note_default
from ep_context.compile.graph.shapes import shapes_agree
from ep_context.compile.inputs.samples import StatedInputs
from ep_context.compile.messages import PrepareRequest
from ep_context.compile.passes import shapes as shaping
from ep_context.compile.passes.declared_sizes import free_declared_sizes
from ep_context.compile.passes.optional_inputs import defaults_of
from ep_context.compile.passes.stated_values import check_ranges, constants_for, make_constant, require_inputs
from ep_context.signature import Shape, is_static, shape_of, true_inputs


class Interface(NamedTuple):
    source: bytes
    """The model that results are compared with. It takes what the artifact takes, and declares nothing stale."""
    stated: StatedInputs
    weights: list[str]
    """The inputs that were taken for weights."""
    shapes_fixed: dict[str, Shape]
    suits_every_target: bool


def settle_inputs(model: onnx.ModelProto, request: PrepareRequest) -> Interface:
    """Apply the request to the model's inputs. One that has a default loses its initializer, and gets a note of it.

    Raises `ModelError` for a shape, a range or a value that does not fit the model, or a shape that the target lacks.
    """
    graph, shapes, is_for_static = model.graph, request["shapes"], request["static_shapes"]
    ranges, fixed = request.get("ranges", {}), request.get("fixed", {})
    named, required = [*shapes, *ranges, *fixed], [value.name for value in true_inputs(graph)]
    defaults = defaults_of(model, Path(request["folder"]), named)
    source = onnx.ModelProto()
    source.CopyFrom(model)
    _remove_initializers(graph, set(defaults))
    inputs = {value.name: value for value in true_inputs(graph)}
    weights = [value.name for value in graph.input if value.name not in inputs]
    # Any scalar can be fixed, since a weight becomes a constant anyway.
    fixable = inputs | {value.name: value for value in graph.input if value.name in fixed}
    require_inputs([*shapes, *ranges], inputs, graph)
    require_inputs(list(fixed), fixable, graph)
    check_ranges(inputs, ranges)

    before = {name: shape_of(value.type) for name, value in inputs.items()}
    has_sums = shaping.has_open_sums(model, request["dims"])
    sizes = shaping.fix_shapes(model, request["dims"], shapes, static=is_for_static)
    has_free_default = False
    for name in sorted(defaults.keys() - fixed.keys()):
        value, default = inputs[name], defaults[name]
        fits = shapes_agree(value.type, onnx.helper.make_tensor_type_proto(default.data_type, default.dims))
        if not fits and name in shapes:  # so the input must be fed
            _remove_initializers(source.graph, {name})
            continue
        has_free_default |= fits and not is_static(value.type)
        if is_for_static or not fits:
            shaping.set_shape(value, default.dims)
        note_default(value, default)
    constants = constants_for(fixable, fixed)
    after = {name: shape_of(value.type) for name, value in inputs.items() if name not in fixed}
    make_constant(model, constants)
    if is_for_static:
        shaping.require_static_inputs(model, sizes)

    shaping.drop_placeholders(source, shaping.ambiguous_names(source.graph, shapes))
    free_declared_sizes(source)
    make_constant(source, constants)
    return Interface(
        source.SerializeToString(),
        StatedInputs(required, {name: list(ends) for name, ends in ranges.items()}, dict(fixed)),
        [name for name in weights if name not in fixed],
        {name: shape for name, shape in after.items() if shape is not None and shape != before[name]},
        not (has_sums or has_free_default) and all(is_static(value.type) for value in true_inputs(graph)),
    )


def _remove_initializers(graph: onnx.GraphProto, names: set[str]) -> None:
    for position in reversed(range(len(graph.initializer))):
        if graph.initializer[position].name in names:
            del graph.initializer[position]
