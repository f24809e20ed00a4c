"""Choose sizes for a model's free dimensions, some of which depend on others, and tell whether its pools fit them."""

import heapq
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import onnx
from onnx import helper

from ep_context import attributes
from ep_context.compile.inputs.roles import Roles
from ep_context.signature import Shape, is_static, true_inputs

SizeRule = tuple[int | str, ...]
"""A size as a sum of numbers and of other dimensions."""
SizeRules = dict[str, SizeRule]

# Head sizes, sizes of images that can be halved many times, and enough sound for a spectrogram.
_USUAL_SIZES = (64, 128, 32, 224, 1, 256, 80, 96, 3, 1024)
_LARGEST_GUESS = 4096
_MAX_SINGLES = 12


class Sizes(NamedTuple):
    """The sizes that a case tries first. Successive dimensions are `step` apart, so that a swap of two shows."""

    batch: int
    past: int
    new: int
    other: int
    step: int = 0


class Dimensions:
    def __init__(self, shapes: Mapping[str, Shape], roles: Roles) -> None:
        self._shapes = {
            name: [f"{name}[{axis}]" if size is None else size for axis, size in enumerate(shape)]
            for name, shape in shapes.items()
        }
        self.names = list(dict.fromkeys(s for shape in self._shapes.values() for s in shape if isinstance(s, str)))
        masks = [name for name in shapes if roles.of_inputs[name].name == "mask"]
        caches = [name for name in shapes if roles.of_inputs[name].name == "cache"]
        self._batch = {shape[0] for shape in self._shapes.values() if len(shape) > 1}
        self._batch.update(name for name in self.names if "batch" in name.lower())

        axes = {name: roles.cache_axis(name) for name in caches}
        past = [self._shapes[name][axis] for name, axis in axes.items() if axis is not None and shapes[name][1:]]
        self._past = past or [name for name in self.names if "past" in name.lower() and "+" not in name]
        steps = [shape for name, shape in self._shapes.items() if name not in (*masks, *caches) and shape[1:]]
        # Beside an encoder's output, the decoder's own tokens have fewer axes.
        self._new = min(steps, key=lambda shape: (isinstance(shape[1], int), len(shape)))[1] if steps else 1
        unmasked = {size for name, shape in self._shapes.items() if name not in masks for size in shape}
        self._totals = {self._shapes[name][-1] for name in masks if self._past and shapes[name]} - unmasked
        self._learnt: SizeRules = {}

    @property
    def has_cache(self) -> bool:
        return any(isinstance(size, str) for size in self._past)

    def search(self, wanted: Sizes) -> "SizeSearch":
        """Start from what the names and the graph suggest, and from what earlier searches found."""
        guess = {name: self._guess(name, wanted, position) for position, name in enumerate(self.names)}
        return SizeSearch(guess, self._learnt)

    def shapes(self, sizes: Mapping[str, int]) -> dict[str, list[int]]:
        """Return each input's shape, given the sizes of the free dimensions."""
        return {name: [_size(size, sizes) for size in shape] for name, shape in self._shapes.items()}

    def steps(self, sizes: Mapping[str, int]) -> tuple[int, int]:
        """Return how many steps of a sequence are in the cache, and how many are new."""
        return _size(self._past[0], sizes) if self._past else 0, _size(self._new, sizes)

    def _guess(self, name: str, wanted: Sizes, position: int) -> SizeRule:
        terms = [int(term) if term.isdecimal() else term for term in map(str.strip, name.split("+"))]
        if name in self._past:
            return (wanted.past,)
        if name in self._totals:
            return (self._past[0], self._new)
        if terms[1:] and all(isinstance(term, int) or term in self.names for term in terms):
            return tuple(terms)
        if name in self._batch:
            return (wanted.batch,)
        return (wanted.new,) if name == self._new and self._past else (wanted.other + wanted.step * position,)


class SizeSearch:
    """A best-first search, in which the sizes that got the model furthest are varied next."""

    def __init__(self, guess: SizeRules, learnt: SizeRules) -> None:
        self._guess = guess
        self._learnt = learnt
        self._serial_numbers = itertools.count()
        self._queue: list[tuple[int, int, SizeRules]] = []
        self._tried: set[tuple[int, ...]] = set()
        self._furthest = -1
        self._errors_seen: set[tuple[int, str]] = set()
        self._rules = self._best = guess | learnt if _resolve(guess | learnt) is not None else guess

    @property
    def sizes(self) -> dict[str, int]:
        return _resolve(self._rules) or dict.fromkeys(self._rules, 1)

    def succeed(self) -> None:
        """Remember the sizes that worked, so that later searches start from them."""
        self._learnt.update((name, rule) for name, rule in self._rules.items() if rule != self._guess[name])

    def fail(self, progress: int, message: str) -> bool:
        """Go on to other sizes, given how many nodes ran and what the error said. Returns whether any are left."""
        self._tried.add(tuple(self.sizes.values()))
        # One node can have several errors, each of which shows only once the one before is met.
        error = (progress, re.sub(r"\d+", "", message))
        if progress >= self._furthest and error not in self._errors_seen:
            self._errors_seen.add(error)
            self._furthest, self._best = progress, self._rules
            for change in _changes(self.sizes, message):
                heapq.heappush(
                    self._queue, (-len(self._errors_seen), next(self._serial_numbers), {**self._rules, **change})
                )
        while self._queue:
            rules = heapq.heappop(self._queue)[2]
            sizes = _resolve(rules)
            if sizes is not None and tuple(sizes.values()) not in self._tried:
                self._rules = rules
                return True
        self._rules = self._best
        return False


def _changes(sizes: Mapping[str, int], message: str) -> Iterator[Mapping[str, SizeRule]]:
    """Yield changes that may get past an error, the likeliest first."""
    numbers = list(dict.fromkeys(int(each) for each in re.findall(r"\b\d{1,9}\b", message)))[:8]
    guesses = [number for number in (*reversed(numbers), *_USUAL_SIZES) if 0 < number <= _LARGEST_GUESS]
    # Beyond a few, dimensions are the like ones of many layers, and only change together.
    singles = list(sizes) if len(sizes) <= _MAX_SINGLES else []
    for suspects in ([name for name in sizes if sizes[name] in numbers], list(sizes)):
        alone = [name for name in suspects if name in singles]
        for name in alone:
            others = [other for other in sizes if other != name]
            sums = [*itertools.combinations(others, 2), *((other,) for other in others)]
            yield from ({name: terms} for terms in sums if sum(sizes[term] for term in terms) in numbers)
        yield from ({name: (number,)} for number in guesses for name in alone)
        # An image's height and width have to change together too.
        for size, number in itertools.product(list(dict.fromkeys(sizes[name] for name in suspects))[:4], guesses):
            yield {name: (number,) for name in sizes if sizes[name] == size}
    for number in _USUAL_SIZES:
        yield {name: (number,) for name in sizes if sizes[name] > 3}
    for name, *terms in itertools.islice(itertools.permutations(singles, 3), 200):
        yield from ({name: tuple(terms)}, {name: (terms[0],)})


def _resolve(rules: SizeRules) -> dict[str, int] | None:
    """Return each dimension's size; None if the rules go round in a circle."""
    sizes: dict[str, int] = {}
    while len(sizes) < len(rules):
        known = len(sizes)
        for name, rule in rules.items():
            if all(isinstance(term, int) or term in sizes for term in rule):
                sizes[name] = sum(_size(term, sizes) for term in rule)
        if len(sizes) == known:
            return None
    return {name: sizes[name] for name in rules}


def _size(size: int | str, sizes: Mapping[str, int]) -> int:
    return size if isinstance(size, int) else sizes[size]


class Kernels:
    """The CPU provider does not complain of an input that is too small for a pool."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        is_free = not all(is_static(value.type) for value in true_inputs(model.graph))
        pools = [node for node in model.graph.node if node.op_type in ("AveragePool", "LpPool", "MaxPool")]
        self._pools = {f"{node.output[0]}/epcache.pooled": node for node in pools if is_free}

    def watched(self) -> onnx.ModelProto:
        """Return a copy of the model that also gives the shape of each pool's input."""
        copy = onnx.ModelProto()
        copy.CopyFrom(self._model)
        copy.graph.node.extend(helper.make_node("Shape", node.input, [name]) for name, node in self._pools.items())
        copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self._pools)
        return copy

    def fit(self, outputs: Mapping[str, Any]) -> bool:
        """Return whether every kernel fitted, given the outputs of the watched model."""
        sizes = (zip(outputs[name][2:], least_sizes(node), strict=False) for name, node in self._pools.items())
        return all(size >= least for pairs in sizes for size, least in pairs)


def least_sizes(pool: onnx.NodeProto) -> list[int]:
    """Return the least size of each spatial axis that holds the node's kernel, with its padding."""
    kernel, dilations, pads = (
        list(found.ints) if (found := attributes.find(pool, name)) else []
        for name in ("kernel_shape", "dilations", "pads")
    )
    if attributes.text(pool, "auto_pad").startswith("SAME"):
        return [1] * len(kernel)
    spans = ((size - 1) * step + 1 for size, step in zip(kernel, dilations or [1] * len(kernel), strict=False))
    return [max(span - sum(pads[axis :: len(kernel)]), 1) for axis, span in enumerate(spans)]
