"""Find what to pad each input with and how to slice each output, and prove on the source that the answers stay."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from ep_context.compile.graph.names import listed
from ep_context.compile.graph.operators import is_quantised
from ep_context.compile.inputs.padding import Padding
from ep_context.compile.passes.draft import Changes, Draft
from ep_context.compile.passes.padding.lengths import Slice, last_where, slice_for
from ep_context.compile.passes.padding.source_runs import Filling, Sizes, SourceRuns
from ep_context.signature import Shape, shape_of
from ep_context.walk import all_nodes
from epcache_base.error_measure import difference, has_finite_values
from epcache_base.problems import ModelError

_TOLERANCE, _COARSE_TOLERANCE = 1e-3, 2e-2
"""A longer sum is rounded in another order. In a quantised or a float16 source, that tips some values by a step."""
_MAX_WAYS = 64
_WAY_OUT = "Fix the size instead (dim), or export the model with a mask that it applies wherever it mixes positions."


class _Objection(NamedTuple):
    passed: int
    """How many cases came before it."""
    error: float
    description: str


def prove_padding(draft: Draft) -> Changes | None:
    """For the graph of one bucket, report how shorter inputs are padded and its outputs sliced. It changes no node.

    Raises `cannot_pad` if no padding keeps the source's outputs.
    """
    sizes = {dim: size for dim, (size,) in draft.options["buckets"].items()}
    if not sizes:
        return None
    model = draft.proto
    is_half = any(tensor.data_type == TensorProto.FLOAT16 for tensor in model.graph.initializer)
    tolerance = _COARSE_TOLERANCE if is_half or any(map(is_quantised, all_nodes(model))) else _TOLERANCE
    runs = SourceRuns(draft, sizes)
    proof = _Proof(runs, sizes, tolerance)
    padding = proof.padding()
    padding.write(draft.folder)
    session, declared = runs.session, {value.name: shape_of(value.type) for value in model.graph.output}
    described: dict[str, Any] = {
        "sizes": sizes,
        "least": proof.least,
        "inputs": {name: {"shape": shape, "pad": padding.values.get(name)} for name, shape in runs.shapes.items()},
        "outputs": {name: [each._asdict() for each in rules] for name, rules in proof.slices.items()},
        "proven_at": proof.cases,
        "source": {
            "inputs": [{"name": each.name, "type": each.type, "shape": each.shape} for each in session.get_inputs()],
            "outputs": [
                _described(each, declared[each.name], proof.slices.get(each.name, [])) for each in session.get_outputs()
            ],
            "fix": draft.options["fix"],
        },
    }
    return {"padding": described}


def _described(output: Any, declared: Shape | None, slices: list[Slice]) -> dict[str, Any]:
    """Return an output as the user's model has it. The copy that is run here has lost the sizes that it declared."""
    sliced, shape = {each.axis for each in slices}, list(output.shape)
    for axis, size in enumerate(declared if declared and len(declared) == len(shape) else []):
        if shape[axis] is None and axis not in sliced:
            shape[axis] = size
    return {"name": output.name, "type": output.type, "shape": shape}


class _Proof:
    def __init__(self, runs: SourceRuns, sizes: Sizes, tolerance: float) -> None:
        self._runs = runs
        self._sizes = sizes
        self._tolerance = tolerance
        self._shapes: dict[tuple[int, ...], dict[str, tuple[int, ...]] | str] = {}
        if isinstance(full := self._shapes_at(sizes), str):
            raise ModelError("cannot_pad", f"The source does not run at {_spelled(sizes)}: {full}")
        self._full = full
        self.least = {dim: self._least_of(dim) for dim in sizes}
        """The smallest size of each dimension that the source takes."""
        self.slices: dict[str, list[Slice]] = {}
        for dim in sizes:
            self._add_slices(dim)
        self.cases = [each for each in self._wanted_cases() if not isinstance(self._shapes_at(each), str)]

    def padding(self) -> Padding:
        """Return the first way to pad that keeps every output in every case."""
        names, objections = list(self._runs.axes), []
        ways = sorted(
            itertools.islice(itertools.product(*(enumerate(self._runs.fillings(name)) for name in names)), 1 << 14),
            key=lambda way: sum(rank for rank, _ in way),
        )
        for way in ways[:_MAX_WAYS]:
            fillings = {name: filling for name, (_, filling) in zip(names, way, strict=True)}
            values = {name: each.value for name, each in fillings.items()}
            padding = Padding(self._sizes, self._runs.axes, values, self.least)
            if not (objection := self._objection(padding, fillings)):
                return padding
            objections.append(objection)
        nearest = min(objections, key=lambda each: (-each.passed, each.error))
        if any(each.real is not None for each in fillings.values()):
            cause = (
                "Something in the model reads the padded places in spite of its mask, as a mean over the length does"
            )
        else:
            cause = "No input is a mask that hides the padded places"
        raise ModelError(
            "cannot_pad",
            f"Padding {listed(self._sizes)} changes the source's outputs, whatever the inputs are padded with. "
            f"{cause}. At best, {nearest.description}. {_WAY_OUT}",
        )

    def _objection(self, padding: Padding, fillings: Mapping[str, Filling]) -> _Objection | None:
        compared: set[str] = set()
        for number, (sizes, is_plain) in enumerate(itertools.product(self.cases, (False, True))):
            feed = self._runs.feed(sizes, fillings, is_plain=is_plain)
            if isinstance(wanted := self._runs.run(feed), str):
                continue
            where = f"with {_spelled(sizes)} padded to {_spelled(self._sizes)}"
            found = self._runs.run({name: padding.fitted(name, array) for name, array in feed.items()})
            if isinstance(found, str):
                return _Objection(number, np.inf, f"{where}, the source fails: {found.rstrip('.')}")
            for name in (each for each in wanted if has_finite_values(wanted[each])):
                off = difference(self._sliced(name, found[name], sizes), wanted[name])
                if off["error"] > self._tolerance:
                    self._require_repeatable(name, feed, wanted[name])
                    return _Objection(number, off["error"], f"{where}, {name!r} differs: {off['description']}")
                compared.add(name)
        if self.cases and (
            unseen := [each.name for each in self._runs.session.get_outputs() if each.name not in compared]
        ):
            return _Objection(-1, np.inf, f"the source gives no numbers to compare for {listed(unseen)}")
        return None

    def _require_repeatable(self, name: str, feed: dict[str, Any], first: Any) -> None:
        again = self._runs.run(feed)
        if not isinstance(again, str) and difference(again[name], first)["error"] > self._tolerance:
            cause = f"The source's output {name!r} differs from run to run, so padding cannot be shown to keep it"
            raise ModelError("cannot_pad", f"{cause}. Fix the size instead (dim).")

    def _sliced(self, name: str, output: Any, sizes: Sizes) -> Any:
        for rule in self.slices.get(name, ()):
            output = output[(slice(None),) * rule.axis + (slice(rule.length(sizes[rule.dim])),)]
        return output

    def _wanted_cases(self) -> list[dict[str, int]]:
        """Return the sizes to prove at: all dimensions at their shortest, and then each one at several sizes."""

        def shorter(dim: str) -> Iterator[int]:
            least, size = self.least[dim], self._sizes[dim]
            return (each for each in (least, least + 1, size // 3, size // 2 + 1, size - 1) if least <= each < size)

        cases = [self.least, *({**self._sizes, dim: each} for dim in self._sizes for each in shorter(dim))]
        return [dict(each) for each in dict.fromkeys(tuple(case.items()) for case in cases if case != self._sizes)]

    def _shapes_at(self, sizes: Sizes) -> dict[str, tuple[int, ...]] | str:
        """Return the shape of each output that is a tensor, or else why the source does not take these sizes."""
        key = tuple(sizes[dim] for dim in self._sizes)
        if key not in self._shapes:
            found = self._runs.run(self._runs.feed(sizes, {}, is_plain=True))
            is_error = isinstance(found, str)
            tensors = {} if isinstance(found, str) else {n: v.shape for n, v in found.items() if hasattr(v, "shape")}
            self._shapes[key] = str(found) if is_error else tensors
        return self._shapes[key]

    def _least_of(self, dim: str) -> int:
        def is_refused(size: int) -> bool:
            return isinstance(self._shapes_at({**self._sizes, dim: size}), str)

        return (last_where(is_refused, 1, self._sizes[dim] - 1) or 0) + 1 if is_refused(1) else 1

    def _add_slices(self, dim: str) -> None:
        """Add a rule for each axis of an output that is shorter when `dim` is."""
        least, size = self.least[dim], self._sizes[dim]

        def length_at(name: str, axis: int, each: int) -> int:
            shapes = self._shapes_at({**self._sizes, dim: each})
            if isinstance(shapes, str):
                raise ModelError("cannot_pad", f"The source runs at {dim}={least}, but not at {each}: {shapes}")
            if len(shapes[name]) != len(self._full[name]):
                raise ModelError("cannot_pad", f"The output {name!r} has another rank at {dim}={each}. {_WAY_OUT}")
            return shapes[name][axis]

        for name, shape in self._full.items():
            for axis in (each for each in range(len(shape)) if length_at(name, each, least) != shape[each]):
                at, others = functools.partial(length_at, name, axis), self.slices.setdefault(name, [])
                rule = slice_for(axis, dim, at, least, size) if at(least) < shape[axis] else None
                checked = (case[dim] for case in self._wanted_cases())
                if (
                    not rule
                    or any(each.axis == axis for each in others)
                    or any(rule.length(n) != at(n) for n in checked)
                ):
                    raise ModelError(
                        "cannot_pad",
                        f"The length of axis {axis} of the output {name!r} does not follow from {dim!r} alone in even "
                        f"steps, so it cannot be sliced back. It is {at(least)} at {least}, and {shape[axis]} at "
                        f"{size}. Fix the size instead (dim).",
                    )
                others.append(rule)


def _spelled(sizes: Sizes) -> str:
    return ", ".join(f"{dim}={size}" for dim, size in sizes.items())
