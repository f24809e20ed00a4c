"""Decide which nodes the backend gets, and say of each other node why it stays on the CPU."""

import bisect
from collections.abc import Collection, Iterable, Mapping, Sequence

import onnx
from onnx import TensorProto

from ep_context import tensors
from ep_context.compile.backends.interface import Backend, RejectedError
from ep_context.compile.graph.arithmetic import Arithmetic, is_network, total
from ep_context.compile.graph.cutter import Cutter
from ep_context.compile.graph.names import node_id, node_label
from ep_context.signature import describe_type, is_static, shape_of, value_types
from ep_context.walk import nested_nodes, operator_name
from epcache_base.problems import ModelError

INDEPENDENT = "it does not depend on the model's inputs"
_SLIVER = "it has next to no arithmetic, and compiling it would take one more partition"
_MAX_SEARCHES = 64
"""Of those that take a compile for each try."""
_NEGLIGIBLE = 1e-4
"""Of the arithmetic that the backend gets. Handing values to a device and back takes longer than that."""


class Placement:
    """Starts with every node on the backend but those that are `kept`, by their ids, and learns the rest."""

    def __init__(self, cutter: Cutter, backend: Backend, kept: Mapping[str, str]) -> None:
        self.on_cpu: dict[int, str] = {}
        self.types = value_types(cutter.model.graph)
        self._cutter = cutter
        self._backend = backend
        self._searches = 0
        self._move({index: kept[name] for index, name in enumerate(map(node_id, cutter.nodes)) if name in kept})
        self._whatever_the_shapes = {index for index, reason in self.on_cpu.items() if "shape" not in reason}

    def may_turn_on_shapes(self, index: int) -> bool:
        """Return whether a node that is not compiled might be, if the model's shapes were fixed."""
        return index not in self._whatever_the_shapes

    def move_slivers(self) -> None:
        """Move the nodes that would cost a partition, and do next to none of the work."""
        self._move(dict.fromkeys(_slivers(self._cutter, self.on_cpu, self.types), _SLIVER))

    def check_boundary(self, run: Sequence[int]) -> bool:
        """Return whether every value into and out of `run` can cross a cut. If not, move the nodes at fault."""
        inputs, outputs = self._cutter.boundary(run)
        moved = dict.fromkeys(() if inputs else run, INDEPENDENT)
        for name in outputs:
            if name in self.types and (obstacle := _obstacle(self.types[name])):
                moved[self._cutter.maker[name]] = f"its output {name!r} {obstacle}"
            elif name in self.types and 0 in (shape_of(self.types[name]) or []):
                moved[self._cutter.maker[name]] = f"its output {name!r} is empty, which the plugin cannot return"
        outside = set(inputs)
        for index in run:
            if index not in moved and (reason := self._unfit_input(index, outside)):
                moved[index] = reason
            if index in moved:
                outside.update(self._cutter.nodes[index].output)
        self._move(moved)
        return not moved

    def learn_types(self, types: Mapping[str, onnx.TypeProto]) -> None:
        """Note the types that a vendor found: it often knows a rank that ONNX's inference does not."""
        for name, found in types.items():
            if name not in self.types:
                self.types[name] = found
            elif shape_of(self.types[name]) is None and shape_of(found) is not None:
                self.types[name].tensor_type.shape.CopyFrom(found.tensor_type.shape)

    def move_rejected(self, run: Sequence[int], rejection: RejectedError) -> None:
        """Move at least one node of the rejected `run` to the CPU."""
        nodes, vendor = self._cutter.nodes, self._backend.vendor
        lacking = {
            index: f"{vendor} has no {operator_name(node)}"
            for index in self._cutter.with_constants(run)
            for node in nested_nodes([nodes[index]])
            if operator_name(node) in rejection.lacking
        }
        if lacking:
            self._whatever_the_shapes.update(lacking)
            self._move(lacking)
            return
        # The message names no node, so find the shortest start of the run that fails in the same way.
        position = bisect.bisect_left(range(len(run) - 1), True, key=lambda n: bool(self._try(run[: n + 1], rejection)))
        culprit = run[position]
        if not rejection.while_reading:
            self._searches += 1
        if self._searches > _MAX_SEARCHES:
            raise ModelError(
                "compile_failed",
                f"{vendor} refuses more than {_MAX_SEARCHES} kinds of node, the last being the "
                f"{nodes[culprit].op_type} node {node_label(nodes[culprit])!r}: {rejection} "
                "Keep those operators on the CPU (cpu).",
            )
        moved = {culprit: f"{vendor} refuses it: {self._try(run[: position + 1], rejection) or rejection}"}
        # Nodes of the same operator probably fail too, and one trial each is far cheaper than one search each.
        for index in run[position + 1 :]:
            alike = nodes[index].op_type == nodes[culprit].op_type
            fed = set(self._cutter.boundary([index])[0]) if alike else set()
            if not fed or self._unfit_input(index, fed):
                continue
            error = self._try([index], rejection)
            if error:
                moved[index] = f"{vendor} refuses it: {error}"
        self._move(moved)

    def _try(self, run: Sequence[int], like: RejectedError) -> str | None:
        try:
            self._backend.check(self._cutter.submodel(run, self.types), like)
        except RejectedError as error:
            return str(error)
        return None

    def _unfit_input(self, index: int, outside: set[str]) -> str | None:
        for name in self._cutter.reads[index]:
            if name in outside:
                if name in self.types and (obstacle := _obstacle(self.types[name])):
                    return f"its input {name!r} {obstacle}"
                if name not in self.types or shape_of(self.types[name]) is None:
                    return f"the rank of its input {name!r} is unknown"
        return None

    def _move(self, reasons: dict[int, str]) -> None:
        self.on_cpu.update(reasons)
        if not self._cutter.constant.isdisjoint(reasons):
            self._cutter.find_constants(excluding=self.on_cpu)


def _obstacle(value_type: onnx.TypeProto) -> str | None:
    """Return why a value cannot cross a cut, if it cannot."""
    element = value_type.tensor_type.elem_type
    if not value_type.HasField("tensor_type") or element == TensorProto.STRING:
        return "is not a tensor of numbers"
    if element > TensorProto.BFLOAT16:  # the types of 8 bits and fewer that came after it
        return f"is {describe_type(value_type)}, a type that an EPContext node cannot have"
    return None


def leading_on_cpu(cutter: Cutter, done: Collection[int], on_cpu: Collection[int]) -> list[int]:
    """Return the nodes on the CPU that can run before any more is compiled, and so need not part two partitions."""
    found: dict[int, None] = {}
    for index in sorted(each for each in on_cpu if each not in done):
        makers = (cutter.maker[name] for name in cutter.reads[index] if name in cutter.maker)
        if all(maker in found or maker in done or maker in cutter.constant for maker in makers):
            found[index] = None
    return list(found)


def _slivers(cutter: Cutter, on_cpu: Collection[int], types: Mapping[str, onnx.TypeProto]) -> list[int]:
    """Return the nodes that save a partition by joining those `on_cpu`. Only a network has any.

    A partition ends because nodes on the CPU wait for some of its values. If those take next to no arithmetic, as an
    attention mask does, the CPU can make them too, and the rest of the partition joins the next.
    """
    runs = list(cutter.runs(set(leading_on_cpu(cutter, (), on_cpu)), on_cpu, None)) if on_cpu else []
    compiled = [position for position, run in enumerate(runs) if not run.on_cpu]
    if len(compiled) < 2:
        return []
    arithmetic = Arithmetic(cutter.model)
    offered = total(arithmetic.work[index] for position in compiled for index in runs[position].nodes)
    if not is_network(offered):
        return []

    def is_sliver(nodes: set[int]) -> bool:
        # A size that crossed a cut would hide the shapes after it from the compiler.
        made = (name for index in nodes for name in cutter.nodes[index].output)
        crossing = (n for n in made if any(r not in nodes and r not in on_cpu for r in cutter.readers.get(n, ())))
        return (
            total(arithmetic.work[index] for index in nodes).operations <= offered.operations * _NEGLIGIBLE
            and not any(tensors.is_external(cutter.weights[name]) for name in cutter.weights_of(list(nodes)))
            and all(name in types and is_static(types[name]) and arithmetic.is_data(name) for name in crossing)
        )

    found, partition = set[int](), set[int]()
    for position in compiled:
        partition.update(runs[position].nodes)
        awaited = partition if position == compiled[-1] else _ancestors(cutter, runs[position + 1].nodes, partition)
        if is_sliver(awaited):
            found |= awaited
            partition -= awaited
        else:
            partition = set()
    return sorted(found)


def _ancestors(cutter: Cutter, nodes: Iterable[int], among: Collection[int]) -> set[int]:
    found, unvisited = set[int](), list(nodes)
    while unvisited:
        for name in cutter.reads[unvisited.pop()]:
            if (maker := cutter.maker.get(name, -1)) in among and maker not in found:
                found.add(maker)
                unvisited.append(maker)
    return found
