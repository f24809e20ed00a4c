"""Fix the sizes of a model's inputs, for the pass in `inputs.py`."""

import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import onnx

from ep_context.compile.graph.names import described, first_few, listed
from ep_context.compile.graph.shapes import set_shape
from ep_context.signature import Shape, is_static, shape_of, true_inputs
from ep_context.walk import all_graphs
from epcache_base.dimensions import is_placeholder
from epcache_base.problems import ModelError


def fix_shapes(
    model: onnx.ModelProto, dims: Mapping[str, int], shapes: Mapping[str, Sequence[int]], *, static: bool = False
) -> dict[str, int]:
    """Apply sizes by dimension name and by whole input, and drop placeholders. Returns the sizes by name.

    With `static`, a dimension that is named as a sum follows from its terms.
    """
    inputs = {value.name: value for value in true_inputs(model.graph)}
    spelled = [dim for value in inputs.values() for dim in value.type.tensor_type.shape.dim if dim.dim_param]
    _require_dimensions(set(dims) - {dim.dim_param for dim in spelled}, inputs.values())
    ambiguous = ambiguous_names(model.graph, shapes)
    # `dims` may name a placeholder. It then stands for the inputs' dimensions of that name that no shape gives.
    for value in (each for name, each in inputs.items() if name not in shapes):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in dims and (dim.dim_param in ambiguous or is_placeholder(dim.dim_param)):
                dim.dim_value = dims[dim.dim_param]
    drop_placeholders(model, ambiguous)
    sizes = {name: size for name, size in dims.items() if name not in ambiguous and not is_placeholder(name)}
    names = _dimension_names(inputs.values())
    for name, shape in shapes.items():
        _fix_whole(inputs[name], shape, sizes)
    for name in names:
        if static and _is_sum_of(name, sizes):
            sizes.setdefault(name, sum(int(term) if term.isdecimal() else sizes[term] for term in _terms(name)))
    for dim in _all_dimensions(model):
        if dim.dim_param in sizes:
            dim.dim_value = sizes[dim.dim_param]
    return sizes


def ambiguous_names(graph: onnx.GraphProto, shapes: Mapping[str, Sequence[int]]) -> set[str]:
    """Return the names that one input has on several axes, to which its shape gives several sizes."""
    found = set()
    for value in (each for each in graph.input if each.name in shapes):
        first: dict[str, int] = {}
        for name, size in zip(shape_of(value.type) or [], shapes[value.name], strict=False):
            if isinstance(name, str) and first.setdefault(name, size) != size:
                found.add(name)
    return found


def drop_placeholders(model: onnx.ModelProto, ambiguous: Collection[str]) -> None:
    """Leave such dimensions without a name. A runtime takes two of one name for equal, whatever the name is."""
    for dim in _all_dimensions(model):
        is_nameless = dim.HasField("dim_param") and (dim.dim_param in ambiguous or is_placeholder(dim.dim_param))
        if is_nameless or dim.dim_value < 0:  # some exporters write -1 for a free dimension
            dim.ClearField("value")


def _all_dimensions(model: onnx.ModelProto) -> Iterator[onnx.TensorShapeProto.Dimension]:
    for graph in all_graphs(model):
        for value in (*graph.input, *graph.output, *graph.value_info):
            yield from value.type.tensor_type.shape.dim


def _dimension_names(inputs: Iterable[onnx.ValueInfoProto]) -> list[str]:
    return sorted({size for value in inputs for size in shape_of(value.type) or [] if isinstance(size, str)})


def _require_dimensions(unknown: Collection[str], inputs: Collection[onnx.ValueInfoProto]) -> None:
    if not unknown:
        return
    names = _dimension_names(inputs)
    valid = f"Its dimensions are {listed(names)}" if names else "It has no named dimensions"
    unnamed = [value for value in inputs if None in (shape_of(value.type) or [])]
    more = f" To fix the unnamed ones in {described(unnamed)}, give the whole shape: --shape INPUT=1x3."
    raise ModelError(
        "unknown_dimension", f"The model has no dimension {listed(sorted(unknown))}. {valid}.{more if unnamed else ''}"
    )


def has_open_sums(model: onnx.ModelProto, dims: Collection[str]) -> bool:
    """Return whether an input has a dimension that is named as a sum, and is not among `dims`."""
    sizes = (size for value in true_inputs(model.graph) for size in shape_of(value.type) or [])
    return any(isinstance(size, str) and "+" in size and size not in dims for size in sizes)


def require_static_inputs(model: onnx.ModelProto, fixed: Collection[str]) -> None:
    """Raise `dynamic_shape` unless all inputs are fixed. Some targets would compile nothing and call it success."""
    free = [value for value in true_inputs(model.graph) if not is_static(value.type)]
    if not free:
        return
    if others := [value for value in free if not value.type.HasField("tensor_type")]:
        raise ModelError(
            "dynamic_shape",
            f"This target compiles fixed shapes only, and these inputs are not tensors, so they have none: "
            f"{described(others)}. Export the model with tensors as inputs, or choose another target.",
        )
    shapes = {value.name: shape_of(value.type) for value in free}
    unnamed = {name: shape or [None, None] for name, shape in shapes.items() if shape is None or None in shape}
    users: dict[str, list[str]] = {}
    for name, shape in shapes.items():
        for size in dict.fromkeys(shape or []):
            if isinstance(size, str) and name not in unnamed:
                users.setdefault(size, []).append(name)
    known = {*users, *fixed}
    users = {size: names for size, names in users.items() if not _is_sum_of(size, known)}
    flags = [f"--dim {shlex.quote(f'{size}=N')}" for size in users]
    flags += [f"--shape {shlex.quote(f'{name}={_template(shape)}')}" for name, shape in unnamed.items()]
    places = [f"{size} in {listed(names, room=50)}" for size, names in users.items()]
    places += [f"sizes without a name in {listed(unnamed, room=50)}"] if unnamed else []
    raise ModelError(
        "dynamic_shape",
        f"This target compiles fixed shapes only. Give a size for each N: {first_few(flags, ' ', room=200)} "
        f"(dim and shape over HTTP). Not fixed: {first_few(places, '; ', room=220)}.",
    )


def _terms(name: str) -> list[str]:
    return [term.strip() for term in name.split("+")]


def _is_sum_of(name: str, known: Collection[str]) -> bool:
    """Return whether a dimension is named as a sum, such as `past + new`, of numbers and of `known` dimensions."""
    return "+" in name and all(term.isdecimal() or term in known for term in _terms(name))


def _template(shape: Shape) -> str:
    return "x".join(str(size) if isinstance(size, int) else "N" for size in shape)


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
            f"The shape {list(shape)} does not fit input {described([value])}. Only free dimensions can be set.",
        )
    set_shape(value, shape)
