"""Read and change a node's attributes by name."""

import onnx
from onnx import helper


def find(node: onnx.NodeProto, name: str) -> onnx.AttributeProto | None:
    return next((attribute for attribute in node.attribute if attribute.name == name), None)


def integer(node: onnx.NodeProto, name: str, default: int) -> int:
    attribute = find(node, name)
    return default if attribute is None else attribute.i


def raw(node: onnx.NodeProto, name: str) -> bytes:
    attribute = find(node, name)
    return b"" if attribute is None else attribute.s


def text(node: onnx.NodeProto, name: str) -> str:
    return raw(node, name).decode(errors="replace")


def put(node: onnx.NodeProto, name: str, value: int | str | bytes) -> None:
    attribute = find(node, name)
    if attribute is None:
        attribute = node.attribute.add()
    attribute.CopyFrom(helper.make_attribute(name, value))


def remove(node: onnx.NodeProto, name: str) -> None:
    attribute = find(node, name)
    if attribute is not None:
        node.attribute.remove(attribute)
