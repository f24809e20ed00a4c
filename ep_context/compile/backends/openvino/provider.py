"""OpenVINO by its plugin: the only route to its GPUs and NPUs, and the second one to its CPUs."""

from collections.abc import Sequence
from pathlib import Path

import onnxruntime as ort

from ep_context.compile.backends.openvino.common import EXACT_ACTIVATIONS, OpenVinoBackend
from ep_context.compile.backends.openvino.container import read_container
from ep_context.compile.backends.plugin.provider import PluginBackend, blob_file
from ep_context.graph import ContextNode


class OpenVinoPlugin(OpenVinoBackend, PluginBackend):
    optimisation = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # OpenVINO folds weights itself
    compiles_subgraphs = True

    @property
    def properties(self) -> dict[str, str]:
        return super().properties | (EXACT_ACTIVATIONS if self.recipe["target"]["device"] == "cpu" else {})

    def link(self, contexts: Sequence[ContextNode]) -> dict[Path, str]:
        """Give the nodes their one blob, after merging the containers if there are several."""
        files = dict.fromkeys(filter(None, map(blob_file, contexts)))
        if len(files) == 1:
            return super().link(contexts)
        blobs = {name: blob for file in files for name, blob in read_container(file).items()}
        return self.link_container(contexts, blobs, drain=False)


BACKEND = OpenVinoPlugin
