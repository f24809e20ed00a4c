"""Trace the nodes of a result back to the source's, though a provider renames and fuses those that it hands back."""

from collections.abc import Collection, Container, Iterable

import onnx

from ep_context.compile.cutting import Cutter
from ep_context.walk import is_context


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

    def of(self, index: int) -> list[int]:
        """Return the source's nodes that a node of the result stands for, or has a part in."""
        result, reached, seen, unvisited = self.result, [], {index}, [index]
        # A value that the provider made up leads to one of the source's.
        while unvisited:
            for name in filter(None, result.nodes[unvisited.pop()].output):
                if name in self._originals:
                    reached.append(self._originals[name])
                    continue
                readers = set(result.readers.get(name, ())) - seen
                unvisited += [reader for reader in readers if not is_context(result.nodes[reader])]
                seen |= readers
        return nodes_behind(self.source, reached, self._visible)


def nodes_behind(source: Cutter, outputs: Iterable[str], visible: Container[str]) -> list[int]:
    """Return the source's nodes that make `outputs` from the values that are still `visible` in the result."""
    found, unvisited = set[int](), list(outputs)
    while unvisited:
        index = source.maker.get(unvisited.pop())
        if index is not None and index not in found and index not in source.constant:
            found.add(index)
            unvisited += [name for name in source.reads[index] if name not in visible]
    return sorted(found)
