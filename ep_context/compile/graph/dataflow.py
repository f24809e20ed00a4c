"""Follow the values in tensors, as opposed to their shapes, through a graph and its subgraphs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import onnx

from ep_context.walk import all_nodes, subgraphs

# Which inputs' values can show in an operator's output, where not all can: the others are indices, axes or sizes.
_CARRIERS = {
    operator: positions
    for positions, operators in {
        (): "ArgMax ArgMin ConstantOfShape NonMaxSuppression NonZero Shape Size",
        (0,): "Compress CumSum Expand Gather GatherElements GatherND ReduceMax ReduceMin ReduceProd ReduceSum "
        "Reshape Resize Slice Split Squeeze Tile TopK Trilu Unsqueeze",
        (0, 2): "Pad Range ScatterElements ScatterND",
        (2,): "OneHot",
    }.items()
    for operator in operators.split()
}


def carried_inputs(node: onnx.NodeProto) -> list[str]:
    """Return the node's inputs whose values can show in its output."""
    positions = _CARRIERS.get(node.op_type, range(len(node.input)))
    return [name for position, name in enumerate(node.input) if name and position in positions]


class Dataflow:
    """Values go by name, so two subgraphs that use the same name share the results for it."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._after: dict[str, list[str]] = defaultdict(list)
        self._before: dict[str, list[str]] = defaultdict(list)
        for node in all_nodes(model):
            if bodies := list(subgraphs(node)):
                for body in bodies:
                    self._link_body(node, body)
            else:
                # A remainder is no larger than its divisor, and TopK's second output is indices.
                sources = node.input[1:] if node.op_type == "Mod" else carried_inputs(node)
                made = node.output[:1] if node.op_type == "TopK" else node.output
                self._link((source, name) for source in sources for name in made)

    def downstream(self, names: Iterable[str], through: Callable[[str], bool]) -> set[str]:
        """Return `names` and what is made from them, as far as `through` holds for each value on the way."""
        return _reach(self._after, names, through)

    def upstream(self, names: Iterable[str], through: Callable[[str], bool]) -> set[str]:
        """Return `names` and what they are made from, as far as `through` holds for each value on the way."""
        return _reach(self._before, names, through)

    def _link_body(self, node: onnx.NodeProto, body: onnx.GraphProto) -> None:
        inputs, outputs = [value.name for value in body.input], [value.name for value in body.output]
        # A loop's body starts with its counter and its condition, and returns the condition first.
        first_input, first_output = (2, 1) if node.op_type == "Loop" else (0, 0)
        self._link(zip(node.input[first_input:], inputs[first_input:], strict=False))
        self._link(zip(outputs[first_output:], inputs[first_input:], strict=False))
        self._link(zip(outputs[first_output:], node.output, strict=False))

    def _link(self, pairs: Iterable[tuple[str, str]]) -> None:
        for source, made in filter(all, pairs):
            self._after[source].append(made)
            self._before[made].append(source)


def _reach(edges: Mapping[str, list[str]], names: Iterable[str], through: Callable[[str], bool]) -> set[str]:
    found, unvisited = set[str](), list(names)
    while unvisited:
        name = unvisited.pop()
        if name not in found and through(name):
            found.add(name)
            unvisited += edges.get(name, ())
    return found
