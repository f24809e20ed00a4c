"""Turn what a route made into an artifact: the separate form, and a plan of the embedded one."""

import functools
import re
import shutil
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import onnx
from onnx import helper

from ep_context.compile.messages import (
    ARTIFACT_FOLDER,
    ARTIFACT_MODEL,
    EMBEDDED_FRAME,
    PREPARED_MODEL,
    Built,
    CpuOperator,
    Embedded,
    File,
    Target,
)
from ep_context.errors import ModelError
from ep_context.files import sha256_of, write_chunks
from ep_context.forms import DEPENDENCIES_KEY, read_embedded, write_separate
from ep_context.graph import ContextGraph
from ep_context.inspection import COMPATIBILITY_PREFIX
from ep_context.paths import file_beside
from ep_context.signature import is_static
from ep_context.walk import all_nodes, context_nodes, is_context, operator_name


class Draft(NamedTuple):
    folder: Path
    graph: ContextGraph
    files_folder: Path
    """Where the files lie that the graph names."""
    reasons: Mapping[str, str]
    """Why an operator was left on the CPU, where that is known."""
    compile_seconds: float
    digests: Mapping[Path, str]
    """Of the files that were hashed as they were written."""


def finish(draft: Draft, target: Target) -> Built:
    """Consume the draft's graph into the artifact folder."""
    model = draft.graph.skeleton
    partitions = len(context_nodes(model))
    left = Counter(operator_name(node) for node in all_nodes(model) if not is_context(node))
    cpu_operators: list[CpuOperator] = [
        {"operator": operator, "count": count, "reason": draft.reasons.get(operator)}
        for operator, count in left.most_common()
    ]
    prepared = onnx.load(draft.folder / PREPARED_MODEL, load_external_data=False)
    if not partitions:
        raise _nothing_compiled(target, cpu_operators, prepared.graph)
    _restore_interface(model, prepared)
    del prepared
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    compatibility = metadata.get(COMPATIBILITY_PREFIX + target["provider"])
    _check_instruction_set(compatibility, target)

    output = draft.folder / ARTIFACT_FOLDER / ARTIFACT_MODEL
    shutil.rmtree(output.parent, ignore_errors=True)
    output.parent.mkdir()
    find_file = functools.partial(file_beside, draft.files_folder / ARTIFACT_MODEL)
    digests = write_separate(draft.graph, output, find_file, link=True, known=draft.digests)
    embedded, refusal = None, None
    try:
        if partitions > 1 and not target["embeds_partitions"]:
            raise ModelError(
                "cannot_embed",
                f"The result has {partitions} partitions, and {target['provider']} is not known to load several "
                "from one embedded blob. Use the separate form (do not embed).",
            )
        embedded = _plan_embedded(output, digests, draft.folder / EMBEDDED_FRAME)
    except ModelError as error:
        refusal = (error.code, error.detail)
    return {
        "files": [_file(output.with_name(name), digest) for name, digest in digests.items()],
        "embedded": embedded,
        "embed_refusal": refusal,
        "compatibility": compatibility,
        "partitions": partitions,
        "cpu_operators": cpu_operators,
        "compile_seconds": draft.compile_seconds,
    }


def _check_instruction_set(compatibility: str | None, target: Target) -> None:
    """The proof runs under the same limit as the compiler, so it would not notice a limit that was ignored."""
    built = re.search(r'isa=([^;"]+)', compatibility or "")
    if built and built[1] != target["fingerprint"].get("isa", built[1]):
        raise ModelError("compile_failed", f"OpenVINO built for {built[1]!r}, which is not {target['name']}.")


def _restore_interface(model: onnx.ModelProto, prepared: onnx.ModelProto) -> None:
    """Providers reorder inputs, drop unused ones, and stamp the newest versions that they know."""
    for field in ("input", "output"):
        model.graph.ClearField(field)
        getattr(model.graph, field).extend(getattr(prepared.graph, field))
    model.graph.name = prepared.graph.name
    model.ir_version, model.domain, model.model_version = prepared.ir_version, prepared.domain, prepared.model_version
    model.producer_name = "epcache"
    for field in ("producer_version", "doc_string"):
        model.ClearField(field)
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
    size, digest = stream.size, sha256_of(stream)
    parts = stream.into_parts()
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
    return {"size": size, "sha256": digest, "frame": _file(frame, frame_digest), "spans": spans}


def _file(path: Path, digest: str) -> File:
    return {"name": path.name, "size": path.stat().st_size, "sha256": digest}


def _nothing_compiled(target: Target, left: list[CpuOperator], graph: onnx.GraphProto) -> ModelError:
    listed = "; ".join(each["operator"] + (f" ({each['reason']})" if each["reason"] else "") for each in left[:10])
    free = any(value.type.HasField("tensor_type") and not is_static(value.type) for value in graph.input)
    advice = "Fix its shapes (dim, shape), choose another target," if free else "Choose another target,"
    return ModelError(
        "nothing_compiled",
        f"No node of the model was compiled for {target['name']}. Left on the CPU: {listed or 'no node at all'}. "
        f"{advice} or run the source as it is.",
    )
