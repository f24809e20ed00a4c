"""Cut a prepared graph into runs of nodes that are compiled together or left on the CPU."""

import heapq
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx
from onnx import helper

from ep_context import tensors
from ep_context.compile.graph.operators import draws_random_numbers
from ep_context.walk import values_read


class Run(NamedTuple):
    nodes: list[int]
    on_cpu: bool
    is_full: bool = False
    """Whether it ends only because it may hold no more weights."""


class Cutter:
    """Knows who makes and who reads each value of a topologically sorted graph. Nodes go by their index.

    A node that depends on weights alone, such as a weight's DequantizeLinear, belongs to no run: it
    goes along with each run that needs it, so that no weight ever crosses a cut as an activation.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.nodes = list(model.graph.node)
        self.reads = [values_read(node) for node in self.nodes]
        self.weights = {tensor.name: tensor for tensor in model.graph.initializer}
        self.maker = {name: index for index, node in enumerate(self.nodes) for name in node.output if name}
        self.readers: dict[str, list[int]] = defaultdict(list)
        for index, names in enumerate(self.reads):
            for name in names:
                self.readers[name].append(index)
        self.graph_outputs = {value.name for value in model.graph.output}
        self.constant: set[int] = set()
        self.find_constants(excluding=())

    def find_constants(self, excluding: Collection[int]) -> None:
        """Set `constant` to the nodes that depend on weights alone, apart from those in `excluding`."""
        self.constant = set()
        for index, node in enumerate(self.nodes):
            from_weights = all(
                name in self.weights or self.maker.get(name) in self.constant for name in self.reads[index]
            )
            if from_weights and index not in excluding and not draws_random_numbers(node):
                self.constant.add(index)

    def runs(self, done: Collection[int], on_cpu: Collection[int], max_bytes: int | None) -> Iterator[Run]:
        """Yield the nodes that are not `done`, in as few runs as a greedy order gives.

        A run is all on the CPU or all compiled. A compiled one ends before its weights pass `max_bytes`.
        """
        waiting = {index: 0 for index in range(len(self.nodes)) if index not in done and index not in self.constant}
        awaiting: dict[int, list[int]] = defaultdict(list)
        for index in waiting:
            for maker in {self.maker.get(name, -1) for name in self._awaited(index, on_cpu)} & waiting.keys():
                awaiting[maker].append(index)
                waiting[index] += 1
        ready: dict[bool, list[int]] = {False: [], True: []}
        for index, missing in waiting.items():
            if not missing:
                ready[index in on_cpu].append(index)
        while ready[False] or ready[True]:
            run = Run([], on_cpu=not ready[False])
            queue, held, cost = ready[run.on_cpu], set[str](), 0
            while queue:
                if max_bytes is not None and not run.on_cpu:
                    added = set(self.weights_of([queue[0]])) - held
                    cost += self.compiled_bytes(added)
                    if added and run.nodes and cost > max_bytes:
                        run = run._replace(is_full=True)
                        break
                    held |= added
                index = heapq.heappop(queue)
                run.nodes.append(index)
                for reader in awaiting[index]:
                    waiting[reader] -= 1
                    if not waiting[reader]:
                        heapq.heappush(ready[reader in on_cpu], reader)
            yield run

    def ending_quantised(self, run: Sequence[int], on_cpu: Collection[int]) -> list[int]:
        """Return `run` with the QuantizeLinear nodes after it, and without the DequantizeLinear nodes at its end.

        A provider computes a node in integers only if it sees both, so a cut belongs between the two.
        """
        inside = set(run)
        for reader in {reader for index in run for reader in self._readers_of(index)}.difference(on_cpu):
            makers = {self.maker[name] for name in self.reads[reader] if name in self.maker} - self.constant
            if self.nodes[reader].op_type == "QuantizeLinear" and makers <= inside:
                inside.add(reader)
        for index in (each for each in run if self.nodes[each].op_type == "DequantizeLinear"):
            if (readers := self._readers_of(index)) and inside.isdisjoint(readers):
                inside.remove(index)
        return sorted(inside or run)

    def with_constants(self, run: Iterable[int]) -> list[int]:
        """Return `run` and the constant nodes behind it, in the graph's order."""
        found, unvisited = set(run), list(run)
        while unvisited:
            for name in self.reads[unvisited.pop()]:
                maker = self.maker.get(name)
                if maker is not None and maker in self.constant and maker not in found:
                    found.add(maker)
                    unvisited.append(maker)
        return sorted(found)

    def with_ancestors(self, nodes: Collection[int]) -> list[int]:
        """Return `nodes` and all that they depend on, in the graph's order."""
        found = set(nodes)
        for index in range(max(nodes, default=-1), -1, -1):
            if index in found:
                found.update(self.maker[name] for name in self.reads[index] if name in self.maker)
        return sorted(found)

    def weights_of(self, run: Sequence[int]) -> list[str]:
        """Return the names of the weights that `run` reads, directly or through constant nodes."""
        names = (name for index in self.with_constants(run) for name in self.reads[index])
        return list(dict.fromkeys(name for name in names if name in self.weights))

    def compiled_bytes(self, weights: Iterable[str]) -> int:
        """Return the size of weights once they are compiled. A compiler may widen narrow ones to float32."""
        return sum(
            max(tensors.byte_size(self.weights[name]), 4 * math.prod(self.weights[name].dims)) for name in weights
        )

    def boundary(self, run: Sequence[int]) -> tuple[list[str], list[str]]:
        """Return the values that `run` takes from outside, and those that it hands out."""
        inside = set(self.with_constants(run))
        read = (name for index in run for name in self.reads[index])
        inputs = [name for name in read if name not in self.weights and self.maker.get(name) not in inside]
        outputs = [
            name
            for index in run
            for name in self.nodes[index].output
            if name in self.graph_outputs or any(reader not in inside for reader in self.readers.get(name, ()))
        ]
        return list(dict.fromkeys(inputs)), outputs

    def submodel(self, run: Sequence[int], types: Mapping[str, onnx.TypeProto]) -> onnx.ModelProto:
        """Return `run` as a model of its own. Its large weights still point into the same folder."""
        inputs, outputs = (
            [helper.make_value_info(name, types.get(name, onnx.TypeProto())) for name in names]
            for names in self.boundary(run)
        )
        nodes = [self.nodes[index] for index in self.with_constants(run)]
        weights = [self.weights[name] for name in self.weights_of(run)]
        graph = helper.make_graph(nodes, self.model.graph.name, inputs, outputs, weights)
        # A provider takes no node after one whose shape it cannot infer.
        opaque = {name for node in nodes if node.domain for name in node.output} - {value.name for value in outputs}
        graph.value_info.extend(helper.make_value_info(name, types[name]) for name in sorted(opaque) if name in types)
        return onnx.ModelProto(ir_version=self.model.ir_version, opset_import=self.model.opset_import, graph=graph)

    def _awaited(self, index: int, on_cpu: Collection[int]) -> list[str]:
        """Return the values that a node waits for.

        A DequantizeLinear waits for all that its reader does. In an earlier run, it would leave that node in float.
        """

        def dequantises(each: int) -> bool:
            return each >= 0 and self.nodes[each].op_type == "DequantizeLinear" and len({*self._readers_of(each)}) == 1

        if not dequantises(index) or index in on_cpu or (reader := self._readers_of(index)[0]) in on_cpu:
            return self.reads[index]
        sources = ((name, self.maker.get(name, -1)) for name in self.reads[reader])
        return [each for name, maker in sources for each in (self.reads[maker] if dequantises(maker) else [name])]

    def _readers_of(self, index: int) -> list[int]:
        return [reader for name in self.nodes[index].output for reader in self.readers.get(name, ())]
