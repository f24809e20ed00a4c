"""Trace the nodes of a result back to the source's, and from that tell how much of its arithmetic is compiled.

A provider renames and fuses the nodes that it hands back.
"""

from collections import Counter
from collections.abc import Collection, Container, Iterable
from typing import NamedTuple

import onnx

from ep_context.compile.graph.arithmetic import Arithmetic, Work, computes, is_network, total
from ep_context.compile.graph.cutter import Cutter
from ep_context.walk import is_context

_MAX_FUSED = 12
"""The most nodes that ONNX Runtime makes one of."""
_NEXT_TO_NONE = 0.01
_FILTER_BANK_LAYERS = 3
"""A spectrogram has so many, and float16 cannot hold it. Its repair is the right result, however little is left."""


class Origins:
    """Nodes go by their index in `source` or in `result`."""

    def __init__(self, source: Cutter, compiled: onnx.ModelProto, pieces: Collection[str]) -> None:
        """`pieces` are the names that a backend puts before the values that only one piece knows."""
        self.source, self.result = source, Cutter(compiled)
        self.partitions = [index for index, node in enumerate(self.result.nodes) if is_context(node)]
        self.result.find_constants(excluding=set(self.partitions))
        self._originals: dict[str, str] = {}
        for name in self.result.maker:
            piece, _, inner = name.partition("/")
            original = inner if piece in pieces and name not in source.maker else name
            if original in source.maker:
                self._originals[name] = original
        self._visible = set(self._originals.values())
        counts = Counter(node.name for node in source.nodes)
        self._named = {(node.name, node.op_type): n for n, node in enumerate(source.nodes) if counts[node.name] == 1}

    def on_cpu(self) -> set[int]:
        """Return the source's nodes that the result runs on the CPU, but for those that only prepare weights."""
        others = set(range(len(self.result.nodes))).difference(self.partitions, self.result.constant)
        return {origin for index in others for origin in self.of(index)}

    def of(self, index: int) -> list[int]:
        """Return the source's nodes that a node of the result stands for, or has a part in."""
        node = self.result.nodes[index]
        if is_context(node):
            return nodes_behind(self.source, self._reached(index), self._visible)
        if node.name and (node.name, node.op_type) in self._named:
            return [self._named[node.name, node.op_type]]
        # Its inputs may have lost their names too, so the way back ends at a node like itself, or soon.
        found = list(dict.fromkeys(self.source.maker[name] for name in self._reached(index)))
        for position, origin in enumerate(found):
            if self.source.nodes[origin].op_type in (node.op_type, node.op_type.replace("Gemm", "MatMul")):
                return found[: position + 1]
            if position >= _MAX_FUSED:
                return found[:1]
            hidden = (self.source.maker.get(name) for name in self.source.reads[origin] if name not in self._visible)
            found += [each for each in hidden if each is not None and each not in self.source.constant]
        return found

    def _reached(self, index: int) -> list[str]:
        """Return the source's values that a node makes. One that the provider made up stands for those after it."""
        result, reached, seen, unvisited = self.result, [], {index}, [index]
        while unvisited:
            for name in filter(None, result.nodes[unvisited.pop()].output):
                if name in self._originals:
                    reached.append(self._originals[name])
                    continue
                readers = set(result.readers.get(name, ())) - seen
                unvisited += [reader for reader in readers if not is_context(result.nodes[reader])]
                seen |= readers
        return reached


def nodes_behind(source: Cutter, outputs: Iterable[str], visible: Container[str]) -> list[int]:
    """Return the source's nodes that make `outputs` from the values that are still `visible` in the result."""
    found, unvisited = set[int](), list(outputs)
    while unvisited:
        index = source.maker.get(unvisited.pop())
        if index is not None and index not in found and index not in source.constant:
            found.add(index)
            unvisited += [name for name in source.reads[index] if name not in visible]
    return sorted(found)


class Coverage(NamedTuple):
    share: float
    on_cpu: dict[int, Work]
    """By the index of a source node. It leaves out those that are compiled."""

    def is_next_to_none(self, *, has_repairs: bool) -> bool:
        """Return whether a network is left on the CPU, and the partitions do hardly anything."""
        left = total(self.on_cpu.values())
        is_filter_bank = has_repairs and left.layers <= _FILTER_BANK_LAYERS
        return self.share < _NEXT_TO_NONE and is_network(left) and not is_filter_bank


def coverage_of(origins: Origins) -> Coverage:
    """Compare the arithmetic of a result's partitions with that of its nodes on the CPU."""
    source, result = origins.source, origins.result
    if origins.partitions and len(origins.partitions) == len(result.nodes):
        return Coverage(1.0, {})
    work = Arithmetic(source.model).work
    left = {index: origins.of(index) for index, node in enumerate(result.nodes) if computes(node)}
    compiled = {origin for index in origins.partitions for origin in origins.of(index)}
    compiled.difference_update(*left.values())
    done, whole = total(work[index] for index in compiled).operations, total(work).operations
    # A node that the provider made up, between two partitions, took its work out of what they seem to do.
    if made_up := [index for index, found in left.items() if not found and index not in result.constant]:
        after = Arithmetic(result.model).work
        done = max(done - total(after[index] for index in made_up).operations, 0)
    on_cpu = {index: each for index, each in enumerate(work) if index not in compiled}
    return Coverage(done / whole if whole else float(bool(origins.partitions)), on_cpu)
