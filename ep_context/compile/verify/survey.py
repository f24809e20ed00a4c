"""What is known of a model before any vendor runs it: its cases, and how far each of its values reaches."""

import functools
import math
from collections.abc import Iterable
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from ep_context.compile.backends.interface import Runner
from ep_context.compile.graph.constants import Constants
from ep_context.compile.graph.cutter import Cutter
from ep_context.compile.graph.operators import FUNCTIONS, MOVING
from ep_context.compile.graph.runtime import RUNTIME_ERRORS
from ep_context.compile.graph.shapes import all_types, element_of
from ep_context.compile.inputs.capture import open_on_cpu
from ep_context.compile.inputs.hints import Interval
from ep_context.compile.messages import PREPARED_MODEL, CheckRequest
from ep_context.compile.process.journal import Journal
from ep_context.compile.verify.bounds import Bounds, union
from ep_context.compile.verify.choices import Choices
from ep_context.compile.verify.reference import Case, Reference

LAST_POSITION = 32_767
"""Where no table and no range limits a position, it is tested up to here."""
_SWOLLEN_FACTOR, _SWOLLEN_SIZE = 8, 256
_ENDS = {"ReduceMin": "/epcache.lowest", "ReduceMax": "/epcache.highest"}


class Survey:
    """Each part is worked out when it is first needed. The journal keeps what was run for the later steps."""

    def __init__(self, request: CheckRequest) -> None:
        self.request = request
        self.folder = Path(request["model"]["folder"])
        self.journal = Journal(self.folder, request["deadline"])
        self.is_asked = bool(request["generate"] or request["samples"])
        """Whether any outputs are to be compared."""

    def prepared(self) -> onnx.ModelProto:
        """Return a copy of the prepared model that may be changed."""
        return onnx.load(self.folder / PREPARED_MODEL, load_external_data=False)

    @functools.cached_property
    def cutter(self) -> Cutter:
        return Cutter(self.prepared())

    @functools.cached_property
    def types(self) -> dict[str, onnx.TypeProto]:
        return all_types(self.cutter.model)

    def element(self, name: str) -> int:
        """Return a value's element type, which is `UNDEFINED` if the graph states none."""
        return element_of(name, self.types)

    @functools.cached_property
    def constants(self) -> Constants:
        return Constants(self.cutter.model.graph, self.folder)

    def has_weights(self, index: int) -> bool:
        """Return whether the node is a layer of learned weights, quantised or not."""
        return any(map(self.constants.is_matrix, self.cutter.weights_of([index])))

    @functools.cached_property
    def choices(self) -> Choices:
        return Choices(self.cutter, self.types, self.constants)

    @functools.cached_property
    def shares(self) -> set[str]:
        """The values that still are a softmax's shares, though they may be moved, scaled or averaged."""
        found = set[str]()
        for node, reads in zip(self.cutter.nodes, self.cutter.reads, strict=True):
            keeps_them = node.op_type not in ("Conv", "Gemm", "HardSigmoid", "MatMul", "Sigmoid", "Tanh")
            if node.op_type == "Softmax" or (keeps_them and not found.isdisjoint(reads)):
                found.update(node.output)
        return found

    @functools.cached_property
    def reference(self) -> Reference:
        return Reference(self.request, self.cutter.model, self.journal)

    @functools.cached_property
    def bounds(self) -> Bounds:
        generator, known = self.reference.generator, dict[str, Interval]()
        for name, role in generator.roles.of_inputs.items():
            is_integer = name not in self.choices.continuous
            if stated := self.reference.hints[name].stated:
                known[name] = stated
            elif role.name == "mask" and is_integer:
                known[name] = 0, 1
            elif role.name == "position" or (name in generator.tables and not any(use.offset for use in role.uses)):
                known[name] = 0, generator.tables.get(name, LAST_POSITION + 1) - 1
        return Bounds(self.cutter, self.types, self.constants, known)

    @functools.cached_property
    def cases(self) -> list[Case]:
        """Those that the source ran, samples first, without the guesses that the model is plainly not made for."""
        if not self.is_asked:
            return []
        found = self.reference.cases(generated=self.request["generate"], samples=True)
        sure = [case for case in found if not case.is_guess]
        return [case for case in found if not (case.is_guess and self._swells(case, sure))]

    @functools.cached_property
    def seen(self) -> dict[str, Interval]:
        """The lowest and the highest number of each observed float value, over all cases."""
        return self._joined(self.cases)

    def observed(self, case: Case) -> dict[str, Interval]:
        """Return the same for one case. A value that was empty has its lowest above its highest."""
        work, seconds = functools.partial(self._observe, case), self.request["source_seconds"]
        outcome = self.journal.attempt(f"observe {case.name}", work, seconds=seconds)
        return outcome if isinstance(outcome, dict) else {}

    def observe_all(self) -> None:
        """Run what `seen` needs now, and free its session before others are opened."""
        self._joined(self.cases)
        vars(self).pop("_observer", None)

    def _joined(self, cases: Iterable[Case]) -> dict[str, Interval]:
        joined: dict[str, Interval] = {}
        for case in cases:
            for name, ends in self.observed(case).items():
                joined[name] = union([joined.get(name, ends), ends])
        return joined

    def _swells(self, guess: Case, others: list[Case]) -> bool:
        """Return whether a layer makes far larger values than on other inputs. A trained network's stay moderate."""
        usual, seen, maker = self._joined(others), self.observed(guess), self.cutter.maker
        layers = [name for name in seen if name in usual and name in maker and self.has_weights(maker[name])]
        limits = {name: max(_SWOLLEN_FACTOR * peak_of(usual[name]), _SWOLLEN_SIZE) for name in layers}
        return not layers or any(peak_of(seen[name]) > limits[name] for name in layers)

    def _observe(self, case: Case) -> dict[str, Interval]:
        try:
            ends = self._observer(case.read()[0]) if self._watched else {}
        except RUNTIME_ERRORS:
            return {}
        pairs = {name: [float(ends[name + suffix]) for suffix in _ENDS.values()] for name in self._watched}
        return {
            name: (low, high) for name, (low, high) in pairs.items() if not math.isnan(low) and not math.isnan(high)
        }

    @functools.cached_property
    def _watched(self) -> dict[str, None]:
        """The floats that a node computes, that a function reads, or that the model returns."""
        names = [value.name for value in self.cutter.model.graph.output]
        for node in self.cutter.nodes:
            names += [
                *(node.input if node.op_type in FUNCTIONS else ()),
                *(() if node.op_type in MOVING else node.output),
            ]
        floats = (name for name in names if self.element(name) in (TensorProto.FLOAT, TensorProto.FLOAT16))
        fixed = self.cutter.constant
        return {
            name: None for name in floats if name not in self.constants and self.cutter.maker.get(name) not in fixed
        }

    @functools.cached_property
    def _observer(self) -> Runner:
        model = self.prepared()
        graph = model.graph

        def watchers(names: Iterable[str]) -> list[onnx.NodeProto]:
            watched = (name for name in names if name in self._watched)
            return [
                helper.make_node(op, [name], [name + end], keepdims=0) for name in watched for op, end in _ENDS.items()
            ]

        for field in ("node", "output"):
            graph.ClearField(field)
        graph.node.extend(watchers(value.name for value in graph.input))
        for node in self.cutter.nodes:  # each right after its value, which is then freed as early as before
            graph.node.extend([node, *watchers(node.output)])
        graph.output.extend(onnx.ValueInfoProto(name=name + end) for name in self._watched for end in _ENDS.values())
        return open_on_cpu(model, self.folder)


def peak_of(interval: Interval) -> float:
    """Return the largest magnitude in an interval; 0 if it is empty."""
    return max(-interval[0], interval[1], 0)
