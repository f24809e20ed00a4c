"""OpenVINO by its plugin: the only route to its GPUs and NPUs, and the second one to its CPUs."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnxruntime as ort

from ep_context.compile.backends.openvino import EXACT_ACTIVATIONS
from ep_context.compile.backends.openvino.common import OpenVinoBackend
from ep_context.compile.backends.openvino.container import read_container
from ep_context.compile.backends.plugin.provider import PluginBackend, blob_file
from ep_context.graph import ContextNode
from ep_context.payload import Payload
from epcache_base.problems import ModelError

_NPU_MARK = b"OVNPU"  # the last bytes of a blob


class OpenVinoPlugin(OpenVinoBackend, PluginBackend):
    optimisation = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # OpenVINO folds weights itself
    compiles_subgraphs = True

    @property
    def properties(self) -> dict[str, str]:
        return super().properties | (EXACT_ACTIVATIONS if self.recipe["target"]["device"] == "cpu" else {})

    def link(self, contexts: Sequence[ContextNode]) -> dict[Path, str]:
        """Give the nodes their one blob, after merging the containers if there are several."""
        files = dict.fromkeys(filter(None, map(blob_file, contexts)))
        is_cross_compiled = "npu_platform" in self.recipe["target"]["fingerprint"]
        if len(files) == 1 and not is_cross_compiled:
            return super().link(contexts)
        blobs = {name: blob for file in files for name, blob in read_container(file).items()}
        if is_cross_compiled:
            _require_npu_blobs(contexts, blobs)
        return super().link(contexts) if len(files) == 1 else self.link_container(contexts, blobs, drain=False)


def _require_npu_blobs(contexts: Sequence[ContextNode], blobs: Mapping[str, Payload]) -> None:
    """Raise `compile_failed` unless each partition has a whole blob for an NPU. Nothing here can load one."""
    for node in contexts:
        name = node.attributes["partition_name"]
        blob = blobs.get(name.decode()) if isinstance(name, bytes) else None
        end = blob and Payload(blob.path, blob.offset + blob.size - len(_NPU_MARK), len(_NPU_MARK)).read()
        if end != _NPU_MARK:
            raise ModelError("compile_failed", f"OpenVINO wrote no whole NPU blob for the partition {node.name!r}.")


BACKEND = OpenVinoPlugin
