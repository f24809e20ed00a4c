"""The native route: the `openvino` package compiles, and the plugin's nodes and container are written here."""

import json
from collections.abc import Sequence
from pathlib import Path

import onnx

from ep_context.compile.backends.interface import CompiledPiece, RejectedError
from ep_context.compile.backends.openvino import PROVIDER
from ep_context.compile.backends.openvino.common import OpenVinoBackend
from ep_context.compile.backends.openvino.container import container_format
from ep_context.forms import BLOB, DEPENDENCIES_KEY
from ep_context.graph import AttributeValue, ContextNode
from ep_context.inspection import COMPATIBILITY_PREFIX
from ep_context.payload import Payload


class NativeOpenVino(OpenVinoBackend):
    # `runtime` is imported when it is needed, which a step that finds all its verdicts cached never does.

    def compile(self, piece: onnx.ModelProto, name: str, *, last: bool = False) -> CompiledPiece:
        """Compile `piece` into one context node, with the attributes and metadata that the plugin would write."""
        from ep_context.compile.backends.openvino import runtime

        fingerprint = self.recipe["target"]["fingerprint"]
        imitates = bool(self.recipe["target"]["environment"])
        compiled = runtime.compile_piece(piece, self.folder, name, self.properties, imitates=imitates)
        attributes: dict[str, AttributeValue] = {
            BLOB: compiled.blob,
            "source": PROVIDER,
            "partition_name": name,
            "ep_sdk_version": ".".join(fingerprint["openvino"].split(".")[:2]),
        }
        inputs, outputs = ([value.name for value in values] for values in (piece.graph.input, piece.graph.output))
        compatibility = {
            "ovep_compat_ver": "1.0",
            "ovep_ver": fingerprint["plugin"],
            "ovep_bin_ver": container_format(fingerprint["plugin"]),
            "ov_compat_string": compiled.requirements,
        }
        metadata = {
            COMPATIBILITY_PREFIX + PROVIDER: json.dumps(compatibility, separators=(",", ":")),
            DEPENDENCIES_KEY: "",
        }
        return CompiledPiece([ContextNode(name, inputs, outputs, attributes)], [], compiled.output_types, metadata)

    def takes(self, piece: onnx.ModelProto) -> bool:
        """Return whether `piece` can be converted, which tells without a compile."""
        from ep_context.compile.backends.openvino import runtime

        try:
            runtime.read_piece(piece, self.folder)
        except RejectedError:
            return False
        return True

    def check(self, piece: onnx.ModelProto, like: RejectedError) -> None:
        """Try `piece` as the earlier one was tried: only convert it, if that is where it failed."""
        from ep_context.compile.backends.openvino import runtime

        if like.while_reading:
            runtime.read_piece(piece, self.folder)
        else:
            super().check(piece, like)

    def link(self, contexts: Sequence[ContextNode]) -> dict[Path, str]:
        """Move the pieces' blobs into one container, which uses up their files."""
        values = {node.name: node.attributes[BLOB] for node in contexts}
        blobs = {name: value for name, value in values.items() if isinstance(value, Payload)}
        return self.link_container(contexts, blobs, drain=True)


BACKEND = NativeOpenVino
