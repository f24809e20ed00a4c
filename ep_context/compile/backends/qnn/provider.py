"""QNN's plugin, which can also compile several models into one blob with shared weights."""

import json
import mmap
import re
from collections.abc import Sequence
from pathlib import Path

import onnx

from ep_context.compile.backends.plugin.log import tagged_in, untagged
from ep_context.compile.backends.plugin.provider import PluginBackend, blob_file
from ep_context.compile.backends.qnn.vendor import soc_of
from ep_context.compile.graph.dataflow import Dataflow
from ep_context.compile.graph.names import IN_PLACE
from ep_context.compile.graph.operators import ATTENTION, MOVING
from ep_context.forms import BLOB
from ep_context.graph import ContextNode
from epcache_base.problems import ModelError

_ARCH = re.compile(rb";arch=([0-9]+)")
_NO_ARCH = re.compile(r"^(v2(?::[^:]+){3}):0:")  # in a compatibility string, for which a device refuses the blob
# In the verbose log.
_VERDICT = re.compile(r"Validation (PASSED|FAILED) for .*\n((?:\t.*\n?)*)")
_REASON = re.compile(r"REASON : (.+?)(?:\.(?=[A-Z])|$)", re.M)
_INVALID = re.compile(r"backendValidateOpConfig\(\) failed for node .* of type `(\w+)` with error code (\d+)")
_CONFIGURATION = "Qnn_OpConfig node name"
_TENSOR = re.compile(r"dataType=QNN_DATATYPE_(\w+) rank=(\d+)")
_LONE_QUANTISER = re.compile(r"QNN EP does not support a single Quantize/Dequantize node in a partition")


class QnnBackend(PluginBackend):
    needs_fused_norms = True
    explains_each_node = True
    updates_caches_in_place = True
    _group_folder: Path | None = None
    _closes_group = False
    _arch = 0

    @property
    def has_floats(self) -> bool:
        soc = soc_of(self.recipe["target"])
        return not soc or soc.has_float16

    def known_faults(self, model: onnx.ModelProto) -> dict[int, str]:
        """Return the sum and the logarithm of a loss. Generated labels are never the sure ones, on which it is tiny."""
        flow, nodes = Dataflow(model), model.graph.node
        makers = {name: index for index, node in enumerate(nodes) for name in node.output}

        def made_by(name: str, *operators: str) -> bool:
            return name in makers and nodes[makers[name]].op_type in operators

        picked = (node.input[0] for node in nodes if node.op_type == "GatherElements")
        before = flow.upstream(picked, lambda name: made_by(name, "Log", "Sub", *MOVING))
        logs = [name for name in before if made_by(name, "Log") and made_by(nodes[makers[name]].input[0], "ReduceSum")]
        reason = "float16 holds no sum just above 1, so the loss of a sure class would be 0"
        return {makers[each]: reason for name in logs for each in (name, nodes[makers[name]].input[0])}

    def share_blob(self, folder: Path, *, closes_group: bool) -> None:
        """Compile into the group's blob in `folder` from now on."""
        folder.mkdir(exist_ok=True)
        self._group_folder, self._closes_group = folder, closes_group

    def compile_options(self, piece: onnx.ModelProto) -> dict[str, str]:
        """Opt in to attention on the NPU where that is asked for. The provider leaves it to the CPU otherwise."""
        if not any(IN_PLACE in node.name for node in piece.graph.node):
            return super().compile_options(piece)
        (affinity := self.folder / "affinity.json").write_text(json.dumps({"op_type": {ATTENTION: "HTP"}}))
        return super().compile_options(piece) | {"op_affinity": str(affinity.absolute())}

    def output_folder(self, name: str) -> Path:
        """Return the group's folder, or else an empty one for the piece."""
        return self._group_folder or super().output_folder(name)

    def session_entries(self, *, last: bool) -> dict[str, str]:
        """Return the entries that keep a shared blob open until its last piece."""
        if self._group_folder is None:
            return {}
        return {"ep.share_ep_contexts": "1", "ep.stop_share_ep_contexts": str(int(last and self._closes_group))}

    def reasons_in(self, log: str, nodes: Sequence[onnx.NodeProto]) -> dict[int, str]:
        """Return the reasons that the provider lists, or its complaint if it did not get as far as the nodes."""
        return listed_reasons(log, nodes) or super().reasons_in(log, nodes)

    def link(self, contexts: Sequence[ContextNode]) -> dict[Path, str]:
        """Give the nodes their blobs. Only the first node of a shared one carries it."""
        sharing: dict[Path | None, list[ContextNode]] = {}
        blob = None
        for node in contexts if self._group_folder else ():
            blob = blob_file(node) or blob
            sharing.setdefault(blob, []).append(node)
        for blob, nodes in sharing.items():
            _require_partitions(blob, nodes)
            # Each piece names the one blob, which the plugin would load once for each.
            for node in (each for each in nodes[1:] if blob_file(each)):
                node.attributes["main_context"] = 0
                del node.attributes[BLOB]
        self._arch = _arch_of(next(filter(None, map(blob_file, contexts))))
        return super().link(contexts)

    def checked_compatibility(self, reported: str) -> str:
        """Add the blob's generation, which the plugin knows only from an option that it refuses for the newest."""
        return _NO_ARCH.sub(rf"\1:{self._arch}:", reported)


def listed_reasons(log: str, nodes: Sequence[onnx.NodeProto]) -> dict[int, str]:
    """Return the reason for each of the tagged `nodes` that fails the provider's validation, by its index."""
    reasons, start = dict[int, str](), 0
    for verdict in _VERDICT.finditer(log):
        before, start = log[start : verdict.start()], verdict.end()
        if verdict[1] == "FAILED" and (listed := _REASON.search(verdict[2])):
            for index in tagged_in(verdict[2]):
                reasons.setdefault(index, _invalid_configuration(before) or untagged(listed[1]))
    if lone := _LONE_QUANTISER.search(log):
        quantisers = (index for index, node in enumerate(nodes) if node.op_type.lower().endswith("quantizelinear"))
        reasons = dict.fromkeys(quantisers, lone[0]) | reasons
    return reasons


def _invalid_configuration(log: str) -> str | None:
    """Describe what the NPU's own library refused, if it did. The provider then lists only that something failed."""
    if not (invalid := _INVALID.search(log)):
        return None
    # The parameters, which come after the inputs and outputs, are tensors too.
    configuration = log[: invalid.start()].rpartition(_CONFIGURATION)[2].partition("node_params")[0]
    found = _TENSOR.findall(configuration)
    types = " and ".join(dict.fromkeys(kind for kind, _ in found))
    operands = f" on {types} of rank {max(int(rank) for _, rank in found)}" if found else ""
    return f"{invalid[1]}{operands} fails the NPU's validation with error {invalid[2]}"


def _arch_of(path: Path) -> int:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as blob:
        found = _ARCH.search(blob)
        return int(found[1]) if found else 0


def _require_partitions(path: Path | None, contexts: Sequence[ContextNode]) -> None:
    """Raise `ModelError` unless a shared blob names each of the model's partitions. No emulator can check more."""
    names = [node.attributes["partition_name"] for node in contexts]
    if path and path.is_file():
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as blob:
            if all(isinstance(name, bytes) and blob.find(name) >= 0 for name in names):
                return
    raise ModelError("compile_failed", "The shared blob lacks a model of the group. Compile each model alone.")


BACKEND = QnnBackend
