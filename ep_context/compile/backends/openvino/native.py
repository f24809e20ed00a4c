"""The native route: the `openvino` package compiles, and the graph and container are written here."""

import json
import time
from pathlib import Path

import onnx
from onnx import helper

from ep_context import tensors
from ep_context.compile.artifact import Draft
from ep_context.compile.backends.openvino.container import write_container
from ep_context.compile.backends.openvino.known_faults import known_faults
from ep_context.compile.backends.openvino.runtime import Compiled, OpenVino, RejectedError
from ep_context.compile.backends.openvino.versions import container_format
from ep_context.compile.cutting import Cutter, Run
from ep_context.compile.messages import PREPARED_MODEL, CompileRequest
from ep_context.compile.options import OPENVINO
from ep_context.compile.placement import Placement
from ep_context.errors import ModelError
from ep_context.forms import BLOB, DEPENDENCIES_KEY
from ep_context.graph import AttributeValue, ContextGraph, ContextNode
from ep_context.inspection import COMPATIBILITY_PREFIX
from ep_context.payload import Payload
from ep_context.walk import operator_name


def compile_models(request: CompileRequest) -> list[Draft]:
    return [_NativeBuild(request, Path(folder), key).run() for folder, key in request["keys"].items()]


class _NativeBuild:
    """Compiles one partition at a time; each blob is on disk, and its memory freed, before the next."""

    def __init__(self, request: CompileRequest, folder: Path, key: str) -> None:
        self._request = request
        self._folder = folder
        self._key = key
        self._fingerprint = request["recipe"]["target"]["fingerprint"]
        self._cutter = Cutter(onnx.load(folder / PREPARED_MODEL, load_external_data=False))
        self._openvino = OpenVino(request["recipe"], folder)
        self._placement = Placement(self._cutter, self._openvino, known_faults(self._cutter.model, folder))
        self._done: set[int] = set()
        self._pieces: list[list[int] | ContextNode] = []
        self._partitions: dict[str, Compiled] = {}
        self._seconds = 0.0
        self._digests: dict[Path, str] = {}

    def run(self) -> Draft:
        on_cpu, max_bytes = self._placement.on_cpu, self._request["partition_bytes"]
        self._refuse_oversized_nodes()
        # A run that fails moves nodes to the CPU, and what is left is cut afresh.
        while not all(map(self._place, self._cutter.runs(self._done, on_cpu, max_bytes))):
            pass
        nodes = self._cutter.nodes
        reasons = {operator_name(nodes[index]): reason for index, reason in reversed(on_cpu.items())}
        return Draft(self._folder, self._assemble(), self._folder, reasons, self._seconds, self._digests)

    def _place(self, run: Run) -> bool:
        if run.on_cpu:
            self._pieces.append(run.nodes)
        elif not (self._placement.check_boundary(run.nodes) and self._compile(run.nodes)):
            return False
        self._done.update(run.nodes)
        return True

    def _compile(self, run: list[int]) -> bool:
        # The plugin finds partitions by name across a whole process, so names must differ between models.
        name = f"epcache_{self._key[:16]}_{len(self._partitions)}"
        print(f"Compiling partition {len(self._partitions) + 1}: {len(run)} nodes")
        started = time.perf_counter()
        try:
            compiled = self._openvino.compile(self._cutter.submodel(run, self._placement.types), name)
        except RejectedError as rejection:
            print(f"OpenVINO rejected it: {rejection}")
            self._placement.blame(run, rejection)
            return False
        self._seconds += time.perf_counter() - started
        self._placement.learn_types(compiled.output_types)
        self._partitions[name] = compiled
        attributes: dict[str, AttributeValue] = {
            "embed_mode": 1,
            "main_context": 0,
            "source": OPENVINO,
            "partition_name": name,
            "ep_sdk_version": ".".join(self._fingerprint["openvino"].split(".")[:2]),
        }
        self._pieces.append(ContextNode(name, *self._cutter.boundary(run), attributes))
        return True

    def _assemble(self) -> ContextGraph:
        cutter, source = self._cutter, self._cutter.model
        graph = ContextGraph(onnx.ModelProto(ir_version=source.ir_version, opset_import=source.opset_import))
        output = graph.skeleton.graph
        constant_outputs = [cutter.maker[n] for n in cutter.graph_outputs if cutter.maker.get(n) in cutter.constant]
        left = [index for piece in self._pieces if isinstance(piece, list) for index in piece] + constant_outputs
        output.node.extend(cutter.nodes[i] for i in cutter.with_constants(left) if i in cutter.constant)
        weights = {*cutter.weights_of(left), *(name for name in cutter.graph_outputs if name in cutter.weights)}
        output.initializer.extend(cutter.weights[name] for name in sorted(weights))
        if contexts := [piece for piece in self._pieces if isinstance(piece, ContextNode)]:
            self._declare_compatibility(graph.skeleton)
            container = self._folder / "container.bin"
            blobs = {name: each.blob.move() for name, each in self._partitions.items()}
            self._digests[container] = write_container(container, blobs, container_format(self._fingerprint["plugin"]))
            contexts[0].attributes.update({"main_context": 1, BLOB: Payload(container)})
        for piece in self._pieces:
            if isinstance(piece, ContextNode):
                graph.add_node(piece)
            else:
                output.node.extend(cutter.nodes[index] for index in piece)
        types = self._placement.types
        inner = (name for node in output.node for name in node.output if name not in cutter.graph_outputs)
        output.value_info.extend(helper.make_value_info(name, types[name]) for name in inner if name in types)
        return graph

    def _declare_compatibility(self, model: onnx.ModelProto) -> None:
        requirements = next(iter(self._partitions.values())).requirements
        compatibility = {
            "ovep_compat_ver": "1.0",
            "ovep_ver": self._fingerprint["plugin"],
            "ovep_bin_ver": container_format(self._fingerprint["plugin"]),
            "ov_compat_string": requirements,
        }
        entries = {
            COMPATIBILITY_PREFIX + OPENVINO: json.dumps(compatibility, separators=(",", ":")),
            DEPENDENCIES_KEY: "",
        }
        helper.set_model_props(model, entries)

    def _refuse_oversized_nodes(self) -> None:
        room = self._request["weight_room"]
        if room is None:
            return
        for index, node in enumerate(self._cutter.nodes):
            size = sum(tensors.byte_size(self._cutter.weights[name]) for name in self._cutter.weights_of([index]))
            if size > room:
                raise ModelError(
                    "budget_too_small",
                    f"No cut meets the memory budget: the {node.op_type} node {node.name or node.output[0]!r} alone "
                    f"has {size >> 20:,} MiB of weights, and the budget leaves {room >> 20:,} MiB for them. "
                    f"Raise memory_budget by at least {((size - room) >> 20) + 1:,} MiB.",
                )
