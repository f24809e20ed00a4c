"""What OpenVINO's two routes have in common."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import onnx

from ep_context import attributes
from ep_context.compile.backends.interface import Backend, Runner
from ep_context.compile.backends.openvino.container import container_format, read_container, write_container
from ep_context.compile.backends.openvino.known_faults import known_faults
from ep_context.compile.backends.openvino.vendor import requirement_in
from ep_context.compile.hosts.interface import Host
from ep_context.compile.messages import Prover
from ep_context.forms import BLOB
from ep_context.graph import ContextNode
from ep_context.payload import Payload
from epcache_base.problems import ModelError


class OpenVinoBackend(Backend):
    @property
    def properties(self) -> dict[str, str]:
        """Left to itself, OpenVINO computes in bfloat16 on a CPU that has it."""
        return {"INFERENCE_PRECISION_HINT": self.recipe["precision"]}

    def provider_options(self) -> dict[str, str]:
        """Return the target's options, with `properties` as the plugin's `load_config`."""
        options = super().provider_options()
        options.setdefault("load_config", json.dumps({self.recipe["target"]["device"].upper(): self.properties}))
        return options

    def known_faults(self, model: onnx.ModelProto) -> dict[int, str]:
        """Return the nodes that OpenVINO accepts and then computes wrongly."""
        return known_faults(model, self.folder)

    def checked_compatibility(self, reported: str) -> str:
        """Raise `compile_failed` if the blob is for another instruction set or NPU than the target's."""
        # The proof runs under the same limit as the compiler, so it would not notice a limit that was ignored.
        target = self.recipe["target"]
        for field, key in (("isa", "isa"), ("npu", "npu_platform")):
            built = requirement_in(reported, field)
            if built and built != target["fingerprint"].get(key, built):
                raise ModelError("compile_failed", f"OpenVINO built for {built!r}, which is not {target['name']}.")
        return reported

    def opener(self, prover: Prover | None, host: Host) -> Callable[[Path], Runner]:
        """Return what loads an artifact with the `openvino` package if that is the prover, or else with the plugin."""
        if prover != "openvino":
            return super().opener(prover, host)
        # Imported here, since a compile by the native route loads no ONNX Runtime.
        # An import during the load would count as the artifact's start-up time.
        from ep_context.compile.backends.openers import Piecewise
        from ep_context.compile.backends.openvino.runtime import load_blob

        def load(folder: Path, piece: onnx.ModelProto) -> Runner:
            """Load the one context node of `piece`. The plugin has no device on AMD."""
            (node,) = piece.graph.node
            blobs = read_container(folder / attributes.text(node, BLOB))
            return load_blob(blobs[attributes.text(node, "partition_name")], list(node.output), self.properties)

        return lambda model: Piecewise(model, functools.partial(load, model.parent), one_at_a_time=False)

    def link_container(
        self, contexts: Sequence[ContextNode], blobs: Mapping[str, Payload], *, drain: bool
    ) -> dict[Path, str]:
        """Move `blobs` into one container on the first node: the plugin looks for every partition in one file."""
        path, version = self.folder / "container.bin", container_format(self.recipe["target"]["fingerprint"]["plugin"])
        digest = write_container(path, blobs, version, drain=drain)
        for node in contexts:
            node.attributes.pop(BLOB, None)
            node.attributes.update({"embed_mode": 1, "main_context": 0})
        contexts[0].attributes.update({"main_context": 1, BLOB: Payload(path)})
        return {path.absolute(): digest}
