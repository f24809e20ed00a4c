"""Find the prepared nodes that a request's `cpu` means. It names operators and nodes as the source has them."""

import difflib
from collections.abc import Sequence

import onnx

from ep_context.compile.graph.names import node_id
from ep_context.compile.graph.runtime import operator_names
from ep_context.walk import all_nodes, nested_nodes, operator_name, values_read
from epcache_base.problems import ModelError


class Selection:
    def __init__(self, source: onnx.ModelProto, names: Sequence[str]) -> None:
        """Look `names` up in the source. An operator that this model lacks is no error."""
        self._names = set(names)
        known = {name for node in all_nodes(source) for name in _names_of(node)} if names else set()
        self._unknown = self._names - known - operator_names()
        self._known = known
        self._values = {name for node in source.graph.node for name in node.output} if names else set()
        self._results = {name for node in source.graph.node if self._is_named(node) for name in node.output}

    def ids_in(self, prepared: onnx.GraphProto) -> list[str]:
        """Return the nodes that are named, that hold a named one, or that took the place of one.

        Raises `ModelError` (`unknown_node`) for a name that is neither an operator nor a node.
        """
        # A report names nodes as they are prepared, so those names count too.
        known = {name for node in nested_nodes(prepared.node) for name in _names_of(node)} if self._unknown else set()
        if unknown := sorted(self._unknown - known):
            close = difflib.get_close_matches(unknown[0], [*self._known, *operator_names()], 1)
            raise ModelError(
                "unknown_node",
                f"{unknown[0]!r} (cpu) is no operator type, and the model has no node with that name or first output."
                + (f" Did you mean {close[0]!r}?" if close else ""),
            )
        wanted, found = set(self._results), []
        for node in reversed(prepared.node):
            stands_in = not wanted.isdisjoint(node.output)
            if stands_in:
                wanted.update(name for name in values_read(node) if name not in self._values)
            if stands_in or self._is_named(node):
                found.append(node_id(node))
        return found[::-1]

    def _is_named(self, node: onnx.NodeProto) -> bool:
        return bool(self._names) and any(not self._names.isdisjoint(_names_of(each)) for each in nested_nodes([node]))


def _names_of(node: onnx.NodeProto) -> set[str]:
    return {node.op_type, operator_name(node), node.name, node_id(node)} - {""}
