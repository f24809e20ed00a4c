"""Read what a provider logs. It tells nobody else why it leaves a node alone."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import onnx

from ep_context.compile.graph.names import node_id

_STDERR = 2
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_ENTRY = re.compile(r"\[([EW]):onnxruntime:[^\]]*\] (.+)")
_REFUSAL = re.compile(r"fail|unsupported|not supported", re.I)
_TAG = re.compile(r"[`'\"\[]?[\w/]*?epcache_node_(\d+)_[\w/]*[`'\"\]]?")


@contextlib.contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Send the process's standard error, where the runtime's libraries write, into a file."""
    original = os.dup(_STDERR)
    try:
        with path.open("wb") as file:
            os.dup2(file.fileno(), _STDERR)
        yield
    finally:
        os.dup2(original, _STDERR)
        os.close(original)


def tag_nodes(piece: onnx.ModelProto) -> list[str]:
    """Name each node so that a log gives it away, also within the name of a fused one. Returns their ids."""
    for index, node in enumerate(piece.graph.node):
        node.name = f"epcache_node_{index}_"
    return list(map(node_id, piece.graph.node))


def tagged_in(text: str) -> list[int]:
    """Return the indices of the nodes that `text` names."""
    return [int(index) for index in _TAG.findall(text)]


def untagged(text: str) -> str:
    """Return `text` without the nodes' names, so that it reads the same for all nodes with one cause."""
    return " ".join(_TAG.sub("", text).split()).replace(" .", ".").rstrip(" .:,")


def complaints(log: str, nodes: int) -> dict[int, str]:
    """Return for each node the first error that names it, or else the first warning that it was refused.

    If no node is named, the first complaint is about them all.
    """
    entries = sorted(_ENTRY.findall(_COLOURS.sub("", log)), key=lambda entry: entry[0] != "E")
    texts = [text for level, text in entries if level == "E" or _REFUSAL.search(text)]
    named = {index: untagged(text) for text in reversed(texts) for index in tagged_in(text)}
    return dict.fromkeys(range(nodes), untagged(texts[0])) if texts and not named else named
