"""Turn an assembled graph into an artifact: the separate form, and a plan of the embedded one."""

import functools
import shutil
from collections.abc import Mapping
from pathlib import Path

import onnx
from onnx import helper

from ep_context.compile.backends import vendor_for
from ep_context.compile.backends.interface import Backend
from ep_context.compile.messages import (
    ARTIFACT_FOLDER,
    ARTIFACT_MODEL,
    EMBEDDED_FRAME,
    PREPARED_MODEL,
    ArtifactFile,
    Built,
    CpuOperator,
    Embedded,
    ModelPlan,
)
from ep_context.compile.partition.builder import AssembledModel, Builder
from ep_context.compile.partition.origins import Origins, coverage_of
from ep_context.compile.partition.refusal import nothing_compiled
from ep_context.compile.partition.report import cpu_operators, flow_of
from ep_context.forms import DEPENDENCIES_KEY, read_embedded, write_separate
from ep_context.inspection import COMPATIBILITY_PREFIX
from ep_context.walk import all_nodes, context_nodes
from epcache_base.files import write_chunks
from epcache_base.paths import file_within
from epcache_base.problems import ModelError


def finish(builder: Builder, backend: Backend, plan: ModelPlan) -> Built:
    """Write the artifact folder and describe it. Uses `builder` up; raises `ModelError` if next to nothing compiled."""
    assembled = builder.assemble()
    model, folder, target = assembled.graph.skeleton, backend.folder, backend.recipe["target"]
    partitions = len(context_nodes(model))
    origins = Origins(assembled.source, model, assembled.pieces)
    coverage = coverage_of(origins)

    def left() -> list[CpuOperator]:
        """Ask the vendor for its reasons. That is more work, so it waits until the result has been checked."""
        reasons = builder.reasons(origins.on_cpu())
        return cpu_operators(origins, reasons, plan["repairs"], f"{backend.vendor} does not take it")

    # A user who places nodes by hand gets what was asked for.
    if not partitions or (coverage.is_next_to_none(has_repairs=bool(plan["repairs"])) and not plan["cpu"]):
        raise nothing_compiled(builder, backend, plan, coverage, left())
    flow = flow_of(assembled.source, model, {repair["output"] for repair in plan["repairs"]})
    prepared = onnx.load(folder / PREPARED_MODEL, load_external_data=False)
    _restore_description(model, prepared)
    del prepared
    compatibility = None
    for entry in model.metadata_props:
        if entry.key == COMPATIBILITY_PREFIX + target["provider"]:
            compatibility = entry.value = backend.checked_compatibility(entry.value)

    output = folder / ARTIFACT_FOLDER / ARTIFACT_MODEL
    digests = write_assembled(assembled, folder, output)
    embedded, refusal = None, None
    try:
        if partitions > 1 and not target["embeds_partitions"]:
            raise ModelError(
                "cannot_embed",
                f"The result has {partitions} partitions, and {target['provider']} is not known to load several "
                "from one embedded blob. Use the separate form (do not embed).",
            )
        embedded = _plan_embedded(output, digests, folder / EMBEDDED_FRAME)
    except ModelError as error:
        refusal = (error.code, error.detail)
    return {
        "files": [_file(output.with_name(name), digest) for name, digest in digests.items()],
        "embedded": embedded,
        "embed_refusal": refusal,
        "compatibility": compatibility,
        "provider_options": backend.provider_options(),
        "flow": flow,
        "partitions": partitions,
        "is_cut_by_size": builder.is_cut_by_size,
        "cpu_operators": left(),
        "compute_share": coverage.share,
        "compile_seconds": assembled.compile_seconds,
    }


def write_assembled(assembled: AssembledModel, folder: Path, output: Path) -> dict[str, str]:
    """Consume the assembled graph into the separate form, alone in a new folder. Returns each file's SHA-256."""
    shutil.rmtree(output.parent, ignore_errors=True)
    output.parent.mkdir()
    find_file = functools.partial(file_within, folder.parent, folder)  # a group's files lie in its first model's folder
    return write_separate(assembled.graph, output, find_file, vendor_for, link=True, known=assembled.digests)


def _restore_description(model: onnx.ModelProto, prepared: onnx.ModelProto) -> None:
    """Keep what the source says of itself, and list no operator set that an older runtime would refuse in vain."""
    model.domain, model.model_version = prepared.domain, prepared.model_version
    model.producer_name = "epcache"
    # The plugin loads a model without its own entry of this name, and an application may need the source's.
    own = (entry for entry in prepared.metadata_props if entry.key == DEPENDENCIES_KEY)
    entries = (*prepared.metadata_props, *model.metadata_props, *own)
    helper.set_model_props(model, {entry.key: entry.value for entry in entries})
    domains = {"", *(node.domain for node in all_nodes(model))}
    used = {opset.domain: opset.version for opset in model.opset_import if opset.domain in domains}
    model.ClearField("opset_import")
    model.opset_import.extend(helper.make_opsetid(*opset) for opset in sorted(used.items()))


def _plan_embedded(model: Path, digests: Mapping[str, str], frame: Path) -> Embedded:
    """Write the small parts of the embedded form to `frame`, and list the spans that make up the whole."""
    stream = read_embedded(model).into_stream()
    size, parts = stream.size, stream.into_parts()
    frame.unlink(missing_ok=True)
    frame_digest = write_chunks(frame, (part for part in parts if isinstance(part, bytes)))
    spans: list[tuple[str, int, int]] = []
    position = 0
    for part in parts:
        if not isinstance(part, bytes):
            spans.append((digests[part.path.name], part.offset, part.size))
            continue
        start = spans.pop()[1] if spans and spans[-1][0] == frame_digest else position
        position += len(part)
        spans.append((frame_digest, start, position - start))
    return {"size": size, "frame": _file(frame, frame_digest), "spans": spans}


def _file(path: Path, digest: str) -> ArtifactFile:
    return {"name": path.name, "size": path.stat().st_size, "sha256": digest}
