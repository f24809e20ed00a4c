"""Read and change a node's attributes by name."""

import onnx
from onnx import helper


def find(node: onnx.NodeProto, name: str) -> onnx.AttributeProto | None:
    """Return the node's attribute of that name, if it has one."""
    return next((attribute for attribute in node.attribute if attribute.name == name), None)


def integer(node: onnx.NodeProto, name: str, default: int) -> int:
    """Return an integer attribute, or `default` if the node lacks it."""
    attribute = find(node, name)
    return default if attribute is None else attribute.i


def raw(node: onnx.NodeProto, name: str) -> bytes:
    """Return a string attribute's bytes, which are empty if the node lacks it."""
    attribute = find(node, name)
    return b"" if attribute is None else attribute.s


def text(node: onnx.NodeProto, name: str) -> str:
    """Return a string attribute as text, which is empty if the node lacks it."""
    return raw(node, name).decode(errors="replace")


def put(node: onnx.NodeProto, name: str, value: int | str | bytes) -> None:
    """Set an attribute, in place of any of that name."""
    attribute = find(node, name)
    if attribute is None:
        attribute = node.attribute.add()
    attribute.CopyFrom(helper.make_attribute(name, value))


def remove(node: onnx.NodeProto, name: str) -> None:
    """Remove an attribute, if the node has it."""
    attribute = find(node, name)
    if attribute is not None:
        node.attribute.remove(attribute)
