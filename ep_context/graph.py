"""The context graph: an ONNX model that takes payloads over by move."""

from collections.abc import Mapping, Sequence

import onnx
from onnx import helper

from ep_context.payload import MovedError, Payload
from ep_context.stream import ModelStream, chunks_of, is_placeholder, new_placeholder, splice

CONTEXT_OP = "EPContext"
CONTEXT_DOMAIN = "com.microsoft"

AttributeValue = int | float | str | bytes | Payload


class ContextNode:
    """An `EPContext` node on its way into a graph. It takes over any `Payload` among its attributes."""

    def __init__(
        self, name: str, inputs: Sequence[str], outputs: Sequence[str], attributes: Mapping[str, AttributeValue]
    ) -> None:
        self.name = name
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        self._attributes: dict[str, AttributeValue] | None = {
            key: value.move() if isinstance(value, Payload) else value for key, value in attributes.items()
        }

    @property
    def attributes(self) -> dict[str, AttributeValue]:
        """The attributes, until the node is added to a graph; from then on this raises `MovedError`."""
        if self._attributes is None:
            raise MovedError(f"the attributes of node {self.name!r} were moved into a graph")
        return self._attributes


class ContextGraph:
    """An ONNX model whose large values stay on disk.

    `skeleton` is an ordinary `ModelProto`, yours to edit, in which a short placeholder stands for each
    payload. The graph keeps the proto that it is given and does not copy it.
    """

    def __init__(self, skeleton: onnx.ModelProto) -> None:
        self._skeleton: onnx.ModelProto | None = skeleton
        self._payloads: dict[bytes, Payload] = {}

    @property
    def skeleton(self) -> onnx.ModelProto:
        return self._require_unconsumed()

    def attach(self, payload: Payload) -> bytes:
        """Take `payload` over. Put the returned placeholder in one bytes field of the skeleton."""
        self._require_unconsumed()
        placeholder = new_placeholder()
        self._payloads[placeholder] = payload.move()
        return placeholder

    def detach(self, value: bytes) -> Payload | None:
        """Move out the payload that a field's `value` stands for; None if the field holds real bytes.

        Overwrite or clear the field afterwards, or writing the graph raises `MovedError`.
        """
        return None if self._held(value) is None else self._payloads.pop(value).move()

    def size_of(self, value: bytes) -> int:
        """Return how many bytes a field's `value` stands for, placeholder or not. Changes nothing."""
        payload = self._held(value)
        return len(value) if payload is None else payload.size

    def add_node(self, node: ContextNode, subgraph: onnx.GraphProto | None = None) -> None:
        """Append `node` to the main graph, or to a `subgraph` of the skeleton, by moving its attributes.

        No payload is read or copied. The node is left without attributes.
        """
        graph = self.skeleton.graph if subgraph is None else subgraph
        proto = helper.make_node(CONTEXT_OP, node.inputs, node.outputs, node.name, domain=CONTEXT_DOMAIN)
        for key, value in sorted(node.attributes.items()):
            small = self.attach(value) if isinstance(value, Payload) else value
            proto.attribute.append(helper.make_attribute(key, small))
        node._attributes = None
        graph.node.append(proto)
        if all(opset.domain != CONTEXT_DOMAIN for opset in self.skeleton.opset_import):
            self.skeleton.opset_import.append(helper.make_opsetid(CONTEXT_DOMAIN, 1))

    def to_proto(self) -> onnx.ModelProto:
        """Copy the graph, with every payload read in, to a new `ModelProto`. The graph stays usable.

        Use this for small models, or when a function needs a real proto. It holds each payload in
        memory twice at its peak. To write a model out, use `into_stream`.
        """
        serialised = bytearray()
        for part in splice(self.skeleton.SerializeToString(), self._payloads):
            for chunk in chunks_of(part):
                serialised += chunk
        return onnx.ModelProto.FromString(memoryview(serialised))  # type: ignore[arg-type]

    def into_stream(self) -> ModelStream:
        """Consume the graph and return the serialised proto as a stream. No payload is copied.

        Use this to write a model of any size to a file, a socket or an object store. Afterwards the
        graph raises `MovedError`. A model past `MAX_MODEL_BYTES` raises `ModelError` (`too_large`) and
        leaves the graph as it was.
        """
        stream = ModelStream(splice(self.skeleton.SerializeToString(), self._payloads))
        self._skeleton = None
        self._payloads.clear()
        return stream

    def _held(self, value: bytes) -> Payload | None:
        self._require_unconsumed()
        if is_placeholder(value) and value not in self._payloads:
            raise MovedError("this placeholder's payload was moved out of the graph")
        return self._payloads.get(value)

    def _require_unconsumed(self) -> onnx.ModelProto:
        if self._skeleton is None:
            raise MovedError("this graph was consumed by into_stream()")
        return self._skeleton
