"""Fix the sizes of a model's inputs."""

from collections.abc import Mapping, Sequence

import onnx

from ep_context.errors import ModelError
from ep_context.signature import Shape, describe_type, is_static, shape_of, true_inputs
from ep_context.walk import all_graphs


def fix_shapes(
    model: onnx.ModelProto, dims: Mapping[str, int], shapes: Mapping[str, Sequence[int]]
) -> dict[str, Shape]:
    """Apply sizes by dimension name and by whole input. Returns the new shape of each input that changed."""
    inputs = {value.name: value for value in true_inputs(model.graph)}
    before = {name: shape_of(value.type) for name, value in inputs.items()}
    names = sorted({size for shape in before.values() for size in shape or [] if isinstance(size, str)})
    if unknown := sorted(set(dims) - set(names)):
        valid = f"Its dimensions are {_listed(names)}" if names else "It has no named dimensions"
        raise ModelError(
            "unknown_dimension",
            f"The model has no dimension {_listed(unknown)}. {valid}; its inputs are "
            f"{_described(list(inputs.values()))}. To fix an unnamed one, give the whole shape: shape=INPUT=1x3.",
        )
    sizes = dict(dims)
    for name, shape in shapes.items():
        if name not in inputs:
            raise ModelError(
                "unknown_input", f"The model has no input {name!r}. Its inputs are {_listed(list(inputs))}."
            )
        _fix_whole(inputs[name], shape, sizes)
    for graph in all_graphs(model):
        for value in (*graph.input, *graph.output, *graph.value_info):
            for dim in value.type.tensor_type.shape.dim:
                if dim.dim_param in sizes:
                    dim.dim_value = sizes[dim.dim_param]
                elif dim.dim_value < 0:
                    dim.ClearField("dim_value")  # some exporters write -1 for a free dimension
    after = {name: shape_of(value.type) for name, value in inputs.items()}
    return {name: shape for name, shape in after.items() if shape is not None and shape != before[name]}


def require_static_inputs(model: onnx.ModelProto) -> None:
    """Raise `dynamic_shape` unless all inputs are fixed. Some targets would compile nothing and call it success."""
    free = [value for value in true_inputs(model.graph) if not is_static(value.type)]
    if not free:
        return
    if others := [value for value in free if not value.type.HasField("tensor_type")]:
        raise ModelError(
            "dynamic_shape",
            f"This target compiles fixed shapes only, and these inputs are not tensors, so they have none: "
            f"{_described(others)}. Export the model with tensors as inputs, or choose another target.",
        )
    fixes: list[str] = []
    for value in free:
        shape = shape_of(value.type)
        if shape is not None and None not in shape:
            fixes += [f"dim={size}=N" for size in shape if isinstance(size, str)]
        else:
            example = "x".join(str(size) if isinstance(size, int) else "N" for size in shape or ["N", "N"])
            fixes.append(f"shape={value.name}={example}")
    raise ModelError(
        "dynamic_shape",
        f"This target compiles fixed shapes only, and these inputs are not fixed: {_described(free)}. "
        f"Give sizes for N in: {', '.join(dict.fromkeys(fixes))} (--dim and --shape on the command line).",
    )


def _fix_whole(value: onnx.ValueInfoProto, shape: Sequence[int], sizes: dict[str, int]) -> None:
    declared = shape_of(value.type)
    fits = value.type.HasField("tensor_type") and (declared is None or len(declared) == len(shape))
    for old, new in zip(declared or [], shape, strict=False):
        if isinstance(old, str) and sizes.setdefault(old, new) != new:
            raise ModelError("invalid_shape", f"Dimension {old!r} is given as both {sizes[old]} and {new}.")
        fits = fits and (not isinstance(old, int) or old == new)
    if not fits:
        raise ModelError(
            "invalid_shape",
            f"The shape {list(shape)} does not fit input {_described([value])}. Only free dimensions can be set.",
        )
    dims = [onnx.TensorShapeProto.Dimension(dim_value=size) for size in shape]
    value.type.tensor_type.shape.CopyFrom(onnx.TensorShapeProto(dim=dims))


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))


def _described(values: Sequence[onnx.ValueInfoProto]) -> str:
    return ", ".join(f"{value.name!r} {describe_type(value.type)}" for value in values)
