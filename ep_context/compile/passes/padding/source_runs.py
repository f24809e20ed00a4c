"""Run the source on generated inputs of chosen sizes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto

from ep_context.compile.graph.runtime import RUNTIME_ERRORS, cpu_session, explain, run_session
from ep_context.compile.inputs.generation import InputGenerator
from ep_context.compile.inputs.hints import hints_for
from ep_context.compile.inputs.samples import Feed
from ep_context.compile.messages import SOURCE_MODEL
from ep_context.compile.passes.draft import Draft
from ep_context.signature import shape_of, true_inputs
from epcache_base.problems import ModelError

Sizes = Mapping[str, int]


class Filling(NamedTuple):
    """One way to pad an input."""

    value: float
    real: float | None = None
    """For a mask, what it then has at the places that count."""


class SourceRuns:
    def __init__(self, draft: Draft, sizes: Sizes) -> None:
        """`sizes` are those that the draft has for the dimensions to pad. Raises `cannot_pad`."""
        source = onnx.load(draft.folder / SOURCE_MODEL, load_external_data=False)
        try:
            self.session = cpu_session(source.SerializeToString(), draft.folder)
        except RUNTIME_ERRORS as error:
            raise ModelError("invalid_model", f"ONNX Runtime refuses the model: {explain(error)}") from None
        declared = {value.name: shape_of(value.type) or [] for value in source.graph.input}
        self._required = [value.name for value in true_inputs(source.graph)]
        _refuse_sums({name: declared[name] for name in self._required}, sizes)
        self.axes = {
            name: [dim if isinstance(dim, str) and dim in sizes else None for dim in declared[name]]
            for name in self._required
            if not sizes.keys().isdisjoint(declared[name])
        }
        """For each input that is padded, the dimension on each axis."""
        model = _with_free_axes(draft.proto, self.axes)
        inputs = {value.name: value for value in true_inputs(model.graph)}
        self.shapes = {
            name: shape_of(value.type)
            for name, value in inputs.items()
            if name in self.axes or sizes.keys().isdisjoint(declared[name])
        }
        """Of each input that the graph can be given, with the padded dimensions by name."""
        self._elements = {name: value.type.tensor_type.elem_type for name, value in inputs.items()}
        self._hints = hints_for(model, draft.folder)
        self._generator = InputGenerator(model, hints=self._hints)
        self._roles = {name: role.name for name, role in self._generator.roles.of_inputs.items()}

    def fillings(self, name: str) -> list[Filling]:
        """Return the ways to pad an input, the likeliest first, within any range that the user has stated."""
        dtype = onnx.helper.tensor_dtype_to_np_dtype(self._elements[name])
        if dtype.kind not in "biuf":
            raise ModelError("cannot_pad", f"The input {name!r} does not hold plain numbers, so it cannot be padded.")
        far_below = [-10_000] if dtype.kind == "f" else []  # adds up to no weight, and float16 holds it
        if self._roles[name] == "mask" or self._elements[name] == TensorProto.BOOL:
            found = [Filling(0, real=1), Filling(1, real=0), *(Filling(each, real=0) for each in far_below)]
        else:
            # A model that finds its own padding compares with the pad id.
            compared = [int(each) for each in self._hints[name].compared[:3] if each >= 0 and dtype.kind != "f"]
            found = [Filling(each) for each in dict.fromkeys([*compared, 0, *(far_below or [1])])]
        low, high = self._hints[name].stated or (-np.inf, np.inf)
        return [each for each in found if low <= each.value <= high] or [Filling(low)]

    def feed(self, sizes: Sizes, fillings: Mapping[str, Filling], *, is_plain: bool) -> Feed:
        """Return inputs with no padding of ours. Unless they are plain, they have both signs, and a mask has gaps."""
        generated = self._generator.at(sizes, is_plain=is_plain)
        feed = {name: generated[name] for name in self._required}
        for name, array in feed.items():
            if (filling := fillings.get(name)) and filling.real is not None:
                feed[name] = np.where(array, filling.real, filling.value).astype(array.dtype)
            elif self._roles[name] == "length":
                lengths = [size for dim, size in sizes.items() if dim not in self.axes.get(name, ())]
                feed[name] = np.full_like(array, lengths[-1]) if lengths else array
        return feed

    def run(self, feed: Feed) -> dict[str, Any] | str:
        """Return the outputs, or else why the source does not take these inputs."""
        try:
            return run_session(self.session, feed)
        except RUNTIME_ERRORS as error:
            return explain(error)


def _refuse_sums(shapes: Mapping[str, list[Any]], sizes: Sizes) -> None:
    for name, shape in shapes.items():
        for dim in (each for each in shape if isinstance(each, str) and each not in sizes):
            if terms := sizes.keys() & map(str.strip, dim.split("+")):
                cause = f"The input {name!r} has the dimension {dim!r}, which grows with {min(terms)!r}"
                raise ModelError("cannot_pad", f"{cause} and is not padded with it. Fix the sizes instead (dim).")


def _with_free_axes(model: onnx.ModelProto, axes: Mapping[str, list[str | None]]) -> onnx.ModelProto:
    """Return a copy in which the padded axes have their names again. Its other sizes stay as the request fixed them."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    copy.graph.ClearField("value_info")
    for value in copy.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    for value in (each for each in copy.graph.input if each.name in axes):
        for dim, name in zip(value.type.tensor_type.shape.dim, axes[value.name], strict=True):
            if name:
                dim.dim_param = name
    return copy
