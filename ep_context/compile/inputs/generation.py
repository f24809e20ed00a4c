"""Generate sets of inputs that a model accepts, and that differ in the ways that bring faults out."""

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from ep_context.compile.graph.constants import weight_names
from ep_context.compile.graph.runtime import RUNTIME_ERRORS, explain, failed_node
from ep_context.compile.graph.shapes import all_types, shapes_agree, type_of
from ep_context.compile.inputs import arguments, values
from ep_context.compile.inputs.dimensions import Dimensions, Sizes
from ep_context.compile.inputs.hints import Hint
from ep_context.compile.inputs.roles import DATA, Roles
from ep_context.compile.inputs.samples import Feed
from ep_context.compile.inputs.variations import Variation, vary
from ep_context.signature import shape_of, true_inputs
from ep_context.walk import all_nodes

_VALUES: dict[str, Callable[[values.Slot], values.Array]] = {
    "boxes": values.boxes,
    "count": values.count,
    "flag": values.flag,
    "fraction": values.positive,
    "index": values.index,
    "length": values.length,
    "mask": values.mask,
    "position": values.position,
    "positive": values.positive,
    "zero_point": values.zero_point,
}
_ARGUMENTS: dict[str, Callable[[values.Slot], values.Array]] = {
    "axes": arguments.axes,
    "factors": arguments.factors,
    "output_size": arguments.output_size,
    "pads": arguments.pads,
    "parts": arguments.parts,
    "range": arguments.range_bound,
    "region": arguments.region,
    "shape": arguments.shape,
    "window": arguments.window,
}
_MAX_TRIES = 300
_MAX_FLAGS = 4


class Profile(NamedTuple):
    """What sets one case apart."""

    sizes: Sizes
    is_plain: bool
    flags: bool | str
    """What all flags are, or the name of the only one that is true."""


_PLAIN = Profile(Sizes(batch=1, past=0, new=7, other=33), is_plain=True, flags=False)
_PADDED = Profile(Sizes(batch=2, past=12, new=1, other=16), is_plain=False, flags=True)
_UNEVEN = Profile(Sizes(batch=1, past=5, new=1, other=19, step=3), is_plain=False, flags=False)


class Generated(NamedTuple):
    description: str
    feed: Feed
    outputs: dict[str, Any]


class RejectedInputsError(Exception):
    """The model accepted none of the inputs that were tried. The message is its first error."""


class TooSmallError(ValueError):
    """The model ran, but on sizes that leave no room for one of its kernels."""

    def __init__(self, outputs: dict[str, Any]) -> None:
        super().__init__("a pool's kernel is larger than its input")
        self.outputs = outputs


class InputGenerator:
    """Everything is seeded, so one model always gets the same inputs."""

    def __init__(
        self, model: onnx.ModelProto, ran: onnx.ModelProto | None = None, hints: Mapping[str, Hint] | None = None
    ) -> None:
        """Read the roles and dimensions of `model`. `ran` is the model whose errors are read, if that is another."""
        self._model = model
        self._ran = ran or model
        self._inputs = {value.name: value.type for value in true_inputs(model.graph)}
        self._hints = hints or dict.fromkeys(self._inputs, Hint())
        self._types = all_types(model)
        self._weights = weight_names(model.graph)
        self.roles = Roles(model)
        shapes = {name: shape_of(_element_type(each)) for name, each in self._inputs.items()}
        self.unranked = [name for name, shape in shapes.items() if shape is None]
        self._dimensions = Dimensions({name: shape or [] for name, shape in shapes.items()}, self.roles)
        self.has_arguments = any(role.name in _ARGUMENTS for role in self.roles.of_inputs.values())

    def profiles(self) -> list[Profile]:
        """Return the kinds of case that suit this model, the plainest first."""
        found = [_PLAIN, _PADDED]
        if self._dimensions.has_cache:
            found.append(_UNEVEN._replace(is_plain=True, flags=True))
        elif self._dimensions.names:
            found.append(_UNEVEN)
        roles = self.roles.of_inputs
        if self.has_arguments or any(role.name == "count" for role in roles.values()):
            found += [_UNEVEN, _PADDED, _UNEVEN, _PADDED]
        flags = [name for name, role in roles.items() if role.name == "flag"]
        return found + [_PADDED._replace(flags=name) for name in flags[:_MAX_FLAGS] if flags[1:]]

    def generate(self, number: int, run: Callable[[Feed], dict[str, Any]], seconds: float) -> Generated:
        """Return the case of the profile with that number, with what `run` gives for it.

        Other sizes and values are tried for as long as `run` raises, and for `seconds` at most.
        """
        profile, deadline, first_error = self.profiles()[number], time.monotonic() + seconds, None
        search, gives_up, too_small = self._dimensions.search(profile.sizes), False, None
        for attempt in range(_MAX_TRIES):
            feed = self._feed(profile, search.sizes, seed=number * _MAX_TRIES + attempt, is_last=gives_up)
            try:
                outputs = run(feed)
                self._require_declared_shapes(outputs)
            except RUNTIME_ERRORS as error:
                first_error = first_error or explain(error)
                if isinstance(error, TooSmallError) and not too_small:
                    too_small = Generated(self._describe(profile, search.sizes), feed, error.outputs)
                node, message = failed_node(error)
                if gives_up or time.monotonic() > deadline:
                    break
                has_sizes_left = search.fail(self._positions.get(node, 0), message)
                gives_up = attempt == _MAX_TRIES - 2 or not (has_sizes_left or self.has_arguments)
            else:
                search.succeed()
                return Generated(self._describe(profile, search.sizes), feed, outputs)
        if too_small:  # at every size, so it is how the model was made
            return too_small
        raise RejectedInputsError(first_error)

    def at(self, sizes: Mapping[str, int], *, is_plain: bool) -> Feed:
        """Return inputs in which these dimensions have these sizes, whether or not the model takes them."""
        profile = _PLAIN if is_plain else _PADDED
        all_sizes = {**self._dimensions.search(profile.sizes).sizes, **sizes}
        return self._feed(profile, all_sizes, seed=2 * sum(sizes.values()) + is_plain, is_last=False)

    def vary(self, variation: Variation, feed: Feed) -> Feed | None:
        """Return `feed` with the variation's values; None if that suits none of the inputs."""
        return vary(variation, feed, self.roles.of_inputs, self._hints, self.tables)

    @functools.cached_property
    def tables(self) -> dict[str, int]:
        """How many rows an input can look up, where it looks up a table of a fixed size."""
        roles, shape = self.roles.of_inputs, functools.partial(self._shape_of, sizes={}, shapes={})
        return {name: rows for name, role in roles.items() if (rows := values.smallest_table(role, shape))}

    def _shape_of(self, name: str, sizes: Mapping[str, int], shapes: Mapping[str, list[int]]) -> list[int | None]:
        declared = shapes.get(name) or shape_of(self._types.get(name, onnx.TypeProto())) or []
        return [sizes.get(size) if isinstance(size, str) else size for size in declared]

    @functools.cached_property
    def _positions(self) -> dict[str, int]:
        return {node.name: position for position, node in enumerate(all_nodes(self._ran)) if node.name}

    def _require_declared_shapes(self, outputs: Mapping[str, Any]) -> None:
        """Raise ValueError if a generated argument gave an output another shape than its declared one."""
        if not self.has_arguments:
            return
        for value in self._model.graph.output:
            made = outputs.get(value.name)
            if isinstance(made, np.ndarray) and not shapes_agree(type_of(made), value.type):
                raise ValueError(f"they do not give {value.name!r} the shape that the model declares")

    def _feed(self, profile: Profile, sizes: Mapping[str, int], seed: int, *, is_last: bool) -> Feed:
        """Return one set of inputs. With `is_last`, every integer is 1, in case a role was misread."""
        shapes, (past, new) = self._dimensions.shapes(sizes), self._dimensions.steps(sizes)
        feed, random = {}, np.random.default_rng(seed)
        for name, declared in self._inputs.items():
            slot = values.Slot(
                role=self.roles.of_inputs[name],
                dtype=helper.tensor_dtype_to_np_dtype(_element_type(declared).tensor_type.elem_type),
                shape=shapes[name],
                random=random,
                node_seed=seed,
                shape_of=functools.partial(self._shape_of, sizes=sizes, shapes=shapes),
                is_weight=self._weights.__contains__,
                past=past,
                new=new,
                is_plain=profile.is_plain,
                flag=profile.flags in (True, name),
            )
            hint = self._hints[name]
            array = np.ones(slot.shape, slot.dtype) if is_last and slot.dtype.kind in "iu" else _fill(slot, hint)
            feed[name] = _contain(hint.limit(array), declared)
        return feed

    def _describe(self, profile: Profile, sizes: Mapping[str, int]) -> str:
        past, new = self._dimensions.steps(sizes)
        roles, parts = {role.name for role in self.roles.of_inputs.values()}, []
        if self._dimensions.has_cache and (not past or new == 1):
            parts.append("a decoding step" if past else "a prompt with an empty cache")
        else:
            parts.append("free sizes" if sizes else "fixed sizes")
        if not roles.isdisjoint((DATA, "cache")):
            parts.append("positive values" if profile.is_plain else "values of both signs")
        if "mask" in roles and not profile.is_plain:
            parts.append("padded")
        if "flag" in roles:
            flags = profile.flags
            parts.append(f"only {flags!r} on" if isinstance(flags, str) else "flags on" if flags else "flags off")
        return ", ".join(parts)


def _fill(slot: values.Slot, hint: Hint) -> values.Array:
    try:
        make = (_VALUES | _ARGUMENTS).get(slot.role.name)
        if hint.default is not None and list(hint.default.shape) == slot.shape and slot.dtype.kind != "b":
            array = hint.default
        else:
            array = make(slot) if make else _data(slot, hint)
        return np.array(array).reshape(slot.shape).astype(slot.dtype)
    except (ValueError, IndexError, KeyError, ZeroDivisionError):
        # The input is rearranged on its way to the node, or the shapes around that are unknown.
        return np.ones(slot.shape, slot.dtype)


def _data(slot: values.Slot, hint: Hint) -> values.Array:
    if slot.dtype.kind == "f":
        return hint.fit(values.data(slot))
    if slot.dtype.kind in "iu" and hint.stated:
        return slot.random.integers(int(hint.stated[0]), int(hint.stated[1]), slot.shape, slot.dtype, endpoint=True)
    # A single number that is compared with a constant is a setting, such as a sample rate.
    if slot.dtype.kind in "iu" and slot.count == 1 and hint.compared and slot.is_plain:
        return np.array(hint.compared[-1])
    return values.data(slot)


def _element_type(container: onnx.TypeProto) -> onnx.TypeProto:
    if container.HasField("map_type"):
        return helper.make_tensor_type_proto(container.map_type.value_type.tensor_type.elem_type, [])
    if container.HasField("optional_type"):
        return _element_type(container.optional_type.elem_type)
    return _element_type(container.sequence_type.elem_type) if container.HasField("sequence_type") else container


def _contain(element: Any, container: onnx.TypeProto) -> Any:
    if container.HasField("map_type"):
        return {"1" if container.map_type.key_type == TensorProto.STRING else 1: element.item()}
    if container.HasField("optional_type"):
        return _contain(element, container.optional_type.elem_type)
    if container.HasField("sequence_type"):
        return [_contain(element, container.sequence_type.elem_type)] * 2
    return element
