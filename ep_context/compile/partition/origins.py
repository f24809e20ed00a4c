"""Trace the nodes of a result back to the source's, though a provider renames and fuses those that it hands back."""

from collections import Counter
from collections.abc import Collection, Container, Iterable

import onnx

from ep_context.compile.graph.cutting import Cutter
from ep_context.walk import is_context

_MAX_FUSED = 12
"""The most nodes that ONNX Runtime makes one of."""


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
