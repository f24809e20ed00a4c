"""The provider route: ONNX Runtime's `ModelCompiler` compiles each piece with a plugin execution provider."""

import contextlib
import functools
import shutil
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnxruntime as ort
from onnx import helper

from ep_context import attributes, tensors
from ep_context.compile.backends.interface import Backend, CompiledPiece, RejectedError
from ep_context.compile.backends.plugin.log import complaints, logging_to, tag_nodes
from ep_context.compile.backends.plugin.outer_constants import lift_weights, sink_constants
from ep_context.compile.graph.names import rename_values, shortened
from ep_context.compile.graph.runtime import RUNTIME_ERRORS, explain
from ep_context.compile.hosts import compiling_host
from ep_context.compile.hosts.interface import Compilation
from ep_context.forms import BLOB
from ep_context.graph import ContextGraph, ContextNode
from ep_context.payload import Payload
from ep_context.reader import LARGE_BYTES, read_graph
from ep_context.signature import value_types
from ep_context.walk import all_nodes, all_tensors, context_nodes, is_context
from epcache_base.files import sha256_of_chunks
from epcache_base.paths import file_within

_VERBOSE_LOG, _DEFAULT_LOG = 0, 3


class PluginBackend(Backend):
    # Most providers need their weights folded for them, at the cost of a copy.
    optimisation = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    compiles_subgraphs = False
    needs_quantised_cuts = True

    def compile(self, piece: onnx.ModelProto, name: str, *, last: bool = False) -> CompiledPiece:
        """Have the provider compile `piece` into a folder, and move the nodes out of what it wrote."""
        return self._compile_with(piece, name, self.session_entries(last=last), _DEFAULT_LOG)

    def why_handed_back(self, piece: onnx.ModelProto) -> dict[str, str]:
        """Offer `piece` again with a verbose log, and return the reasons that are in it.

        The first compile is not logged so, as that costs time and megabytes for every model, and most need no reason.
        """
        log, ids = self.folder / "offered.log", tag_nodes(piece)
        with logging_to(log), contextlib.suppress(RejectedError):
            # A backend of its own keeps the piece out of a group's blob.
            type(self)(self.recipe, self.folder)._compile_with(piece, "offered", {}, _VERBOSE_LOG)
        reasons = self.reasons_in(log.read_text(errors="replace"), piece.graph.node)
        return {ids[index]: f"{self.vendor} says: {shortened(reason)}" for index, reason in reasons.items()}

    def reasons_in(self, log: str, nodes: Sequence[onnx.NodeProto]) -> dict[int, str]:
        """Return why the provider did not take the tagged `nodes`, by their index, from its verbose log."""
        return complaints(log, len(nodes))

    def _compile_with(
        self, piece: onnx.ModelProto, name: str, entries: dict[str, str], log_level: int
    ) -> CompiledPiece:
        # Providers derive partition names from both file names.
        source, output = self.folder / f"{name}.onnx", self.output_folder(name) / f"{name}_ctx.onnx"
        if not self.compiles_subgraphs:
            sink_constants(piece, self.folder)
        compilation: Compilation = {
            "output": output.name,
            "entries": entries,
            "log_level": log_level,
            "large_bytes": LARGE_BYTES,
            "optimisation": int(self.optimisation),
        }
        try:
            host = compiling_host(self.recipe["target"])
            seconds = host.compile(piece, source, output.parent, self.compile_options(piece), compilation)
        except RUNTIME_ERRORS as error:
            raise RejectedError(explain(error)) from None
        return _take_apart(read_graph(output), output.parent.absolute(), name)._replace(seconds=seconds)

    def compile_options(self, piece: onnx.ModelProto) -> dict[str, str]:
        """Return the provider's options for compiling one piece. Opening the result may need fewer."""
        return self.provider_options()

    def output_folder(self, name: str) -> Path:
        """Return an empty folder for a piece, since ONNX Runtime overwrites nothing."""
        shutil.rmtree(self.folder / name, ignore_errors=True)
        (self.folder / name).mkdir()
        return self.folder / name

    def session_entries(self, *, last: bool) -> dict[str, str]:
        """Return the session's configuration entries for one piece. `last` marks a model's last of a shared blob."""
        return {}

    def link(self, contexts: Sequence[ContextNode]) -> dict[Path, str]:
        """Give each node the file that it names as a payload, and return the files' digests."""
        digests: dict[Path, str] = {}
        for node in contexts:
            if path := blob_file(node):
                node.attributes.update({"embed_mode": 1, BLOB: Payload(path)})
                if path not in digests:
                    digests[path] = sha256_of_chunks(Payload(path).chunks())
        return digests


def blob_file(node: ContextNode) -> Path | None:
    """Return the file that a node names until it is linked."""
    location = node.attributes.get(BLOB)
    return Path(location) if isinstance(location, str) else None


def _take_apart(graph: ContextGraph, folder: Path, name: str) -> CompiledPiece:
    """Move the nodes out of the model that the provider wrote into `folder`."""
    model = graph.skeleton
    lift_weights(model)
    for tensor in all_tensors(model):
        if tensors.is_external(tensor):
            span = tensors.external_payload(tensor, functools.partial(file_within, folder, folder))
            tensors.point_at(tensor, str(span.path), span.offset, span.size)
            continue
        payload = graph.detach(tensor.raw_data)
        if payload:
            values = tensors.raw_values(tensor, payload)
            tensors.hold_inline(tensor, values.read() if isinstance(values, Payload) else b"".join(values))
    for attribute in (each for node in all_nodes(model) if not is_context(node) for each in node.attribute):
        payload = graph.detach(attribute.s)
        if payload:
            attribute.s = payload.read()

    # Other pieces may have weights and values of the same names. Those that a blob knows must keep theirs.
    bound = {value.name for value in (*model.graph.input, *model.graph.output)}
    bound.update(value for node in context_nodes(model) for value in (*node.input, *node.output))
    inner = [tensor.name for tensor in model.graph.initializer] + [n for node in model.graph.node for n in node.output]
    rename_values(model.graph, {value: f"{name}/{value}" for value in inner if value and value not in bound})
    return CompiledPiece(
        nodes=[_context_node(node, graph, folder) if is_context(node) else node for node in model.graph.node],
        weights=model.graph.initializer,
        types=value_types(model.graph),
        metadata={entry.key: entry.value for entry in model.metadata_props},
        opsets={opset.domain: opset.version for opset in model.opset_import},
    )


def _context_node(node: onnx.NodeProto, graph: ContextGraph, folder: Path) -> ContextNode:
    attributes.remove(node, "onnx_model_filename")
    values = {each.name: graph.detach(each.s) or helper.get_attribute_value(each) for each in node.attribute}
    if not attributes.integer(node, "embed_mode", default=1) and (location := attributes.text(node, BLOB)):
        values[BLOB] = str(file_within(folder, folder, location))
    return ContextNode(node.name, node.input, node.output, values)


BACKEND = PluginBackend
