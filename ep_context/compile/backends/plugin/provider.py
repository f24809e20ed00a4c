"""The provider route: ONNX Runtime's `ModelCompiler` with a plugin execution provider."""

import mmap
import time
from pathlib import Path

import onnx
import onnxruntime as ort

from ep_context import attributes
from ep_context.compile.artifact import Draft
from ep_context.compile.backends.openvino.known_faults import known_faults
from ep_context.compile.backends.plugin.outer_constants import lift_weights, sink_constants
from ep_context.compile.messages import PREPARED_MODEL, CompileRequest, Recipe
from ep_context.compile.options import OPENVINO
from ep_context.compile.runtime import RUNTIME_ERRORS, explain, plugin_options
from ep_context.errors import ModelError
from ep_context.forms import BLOB
from ep_context.reader import LARGE_BYTES, read_graph
from ep_context.walk import context_nodes


def compile_models(request: CompileRequest) -> list[Draft]:
    """Compile each model into one folder, where the last of a group leaves the blob that all share."""
    recipe, folders = request["recipe"], [Path(folder) for folder in request["keys"]]
    shared = folders[0] / "provider"
    shared.mkdir(exist_ok=True)
    drafts = []
    for folder, key in zip(folders, request["keys"].values(), strict=True):
        entries = {}
        if len(folders) > 1:
            entries = {"ep.share_ep_contexts": "1", "ep.stop_share_ep_contexts": str(int(folder == folders[-1]))}
        # Providers derive partition names from both file names, and names must differ between models.
        source, output = folder / f"{key[:16]}.onnx", shared / f"epcache_{key[:16]}.onnx"
        model = onnx.load(folder / PREPARED_MODEL, load_external_data=False)
        if "native" in recipe["target"]["routes"]:
            _refuse_known_faults(model, folder)
        if recipe["target"]["provider"] != OPENVINO:  # which compiles subgraphs with their outer constants
            sink_constants(model, folder)
        source.write_bytes(model.SerializeToString())
        del model
        started = time.perf_counter()
        _compile(source, output, recipe, entries)
        seconds = time.perf_counter() - started
        graph = read_graph(output)
        lift_weights(graph.skeleton)
        for node in context_nodes(graph.skeleton):
            attributes.remove(node, "onnx_model_filename")
        drafts.append(Draft(folder, graph, shared, {}, seconds, {}))
    if len(drafts) > 1:
        for draft in drafts:
            _require_partitions_in_blob(draft)
    return drafts


def _refuse_known_faults(model: onnx.ModelProto, folder: Path) -> None:
    """As the native route's fallback, this one must not compile what that one kept on the CPU for being wrong."""
    for index, reason in known_faults(model, folder).items():
        operator = model.graph.node[index].op_type
        raise ModelError("compile_failed", f"The provider route cannot keep {operator} on the CPU, and {reason}.")


def _require_partitions_in_blob(draft: Draft) -> None:
    """No emulator loads a shared blob, so check at least that it names each model's partitions."""
    nodes = context_nodes(draft.graph.skeleton)
    missing = {attributes.raw(node, "partition_name") for node in nodes}
    for location in filter(None, (attributes.text(node, BLOB) for node in nodes)):
        if (path := draft.files_folder / location).is_file():
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as blob:
                missing = {name for name in missing if blob.find(name) < 0}
    if missing:
        raise ModelError("compile_failed", "The shared blob lacks a model of the group. Compile each model alone.")


def _compile(source: Path, output: Path, recipe: Recipe, entries: dict[str, str]) -> None:
    # OpenVINO folds weights itself. Other providers need that done for them, at the cost of a copy.
    levels = ort.GraphOptimizationLevel
    level = levels.ORT_DISABLE_ALL if recipe["target"]["provider"] == OPENVINO else levels.ORT_ENABLE_BASIC
    try:
        ort.ModelCompiler(
            plugin_options(recipe, entries),
            source.absolute(),
            external_initializers_file_path=f"{output.stem}.data",
            external_initializers_size_threshold=LARGE_BYTES,
            graph_optimization_level=level,
        ).compile_to_file(str(output.absolute()))
    except RUNTIME_ERRORS as error:
        target = recipe["target"]
        raise ModelError(
            "compile_failed", f"{target['provider']} could not compile the model for {target['name']}: {explain(error)}"
        ) from None
