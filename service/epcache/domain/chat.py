"""What a folder from onnxruntime-genai's builder means for a target that needs fixed shapes: a pipeline.

Its decoder gives a prompt graph and a step graph. The embeddings and the head stay on the CPU.
"""

import json
import posixpath
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from ep_context.compile.messages import (
    DEFAULT_CONTEXT,
    DEFAULT_WINDOW,
    EMBEDDINGS_MODEL,
    HEAD_MODEL,
    ChatNames,
    ChatPipeline,
    Target,
)
from epcache.domain.genai import parse_config, stages_of
from epcache_base.problems import Problem, listing
from epcache_client.protocol.builds import Build
from epcache_client.protocol.layout import GENAI_CONFIG
from epcache_client.protocol.reports import Conversation
from epcache_client.protocol.spec import BuildSpec

CHAT_OPTIONS = ("prompt_window", "context_length", "attention")
PARTITION_BYTES = 768 << 20
"""For each blob of a decoder. An NPU's compiler takes about ten times the size of 4-bit weights."""
SPLIT_TOLERANCE, COMPILED_TOLERANCE = 0.02, 0.1
_FOR_THE_WHOLE_DECODER = ("shapes", "buckets", "ranges", "fix", "quantize")


class Decoder(NamedTuple):
    """What a configuration says of a model that holds a decoder's cache, or is another stage of its pipeline."""

    context_length: int | None
    other_sections: list[str]
    is_stage: bool = False
    has_cache: bool = True
    tokens: int | None = None
    """How many a stage always gets at once."""


def is_config(path: str) -> bool:
    """Return whether a folder's file is onnxruntime-genai's configuration."""
    return posixpath.basename(path) == GENAI_CONFIG


def decoders_in(configs: Mapping[str, bytes]) -> dict[str, Decoder]:
    """Return the decoders that these configurations name, by their paths in the folder. Raises `invalid_bundle`."""
    found = {}
    for path, content in configs.items():
        model = parse_config(content)["model"]
        if not isinstance(decoder := model.get("decoder"), dict):
            continue
        others = [name for name, each in model.items() if name != "decoder" and _is_section(each)]
        whole = Decoder(_whole_number(model.get("context_length")), others)
        window, inputs = _part(decoder, "sliding_window"), _part(decoder, "inputs")
        tokens = _whole_number(window.get("window_size")) if window.get("slide_inputs", True) else None
        cache = str(inputs.get("past_key_names", "past_key_values.%d.key")).partition("%")[0]
        named = {decoder.get("filename"): whole} if isinstance(decoder.get("filename"), str) else {}
        for _, stage in stages_of(decoder, "model.decoder"):
            has_cache = any(str(name).startswith(cache) for name in stage.get("inputs") or [])
            own = (
                1 if stage.get("run_on_prompt") is False else tokens if stage.get("run_on_token_gen") is False else None
            )
            named[str(stage.get("filename"))] = whole._replace(is_stage=True, has_cache=has_cache, tokens=own)
        for name, each in named.items():
            found[posixpath.normpath(posixpath.join(posixpath.dirname(path), str(name).replace("\\", "/")))] = each
    return found


def wants_pipeline(request: BuildSpec, target: Target) -> bool:
    """Return whether a chat model becomes a pipeline. A window asks for one on a target that needs none."""
    return target["static_shapes"] or bool(request.prompt_window)


def require_decoder(build: Build) -> None:
    """Raise `invalid_request` if a build has a chat model's options, and is no graph of one."""
    if not build.decoder_graph and (given := [name for name in CHAT_OPTIONS if getattr(build, name)]):
        raise Problem("invalid_request", f"{listing(given)} is for a folder with a {GENAI_CONFIG}. Give that folder.")


def graphs_of_decoder(path: str, build: Build, decoder: Decoder) -> dict[str, Build]:
    """Return the builds for a model of a pipeline, by their paths in the bundle. A stage without a cache has none."""
    if not decoder.has_cache:
        return {}
    given = [name for name in _FOR_THE_WHOLE_DECODER if getattr(build, name)]
    if given := given + ["dims"] * (not decoder.is_stage and not _are_batches(build.dims)):
        raise Problem(
            "invalid_request",
            f"{path!r} is a chat model's decoder, which onnxruntime-genai could not run with {listing(given)}. Drop "
            "that. Its sizes are set by prompt_window and context_length.",
        )
    limit = decoder.context_length
    if limit and (build.context_length or 0) > limit:
        raise Problem("invalid_request", f"context_length is {build.context_length}, and {path!r} has only {limit}.")
    own: dict[str, Any] = {"samples": {}, "attention": build.attention or "cpu"}
    if decoder.is_stage:
        if not decoder.tokens:
            raise _unsupported(path, "it is a stage that gets any number of tokens at once")
        return {
            path: build.model_copy(
                update=own | {"decoder_graph": "given", "prompt_window": decoder.tokens, "context_length": limit}
            )
        }
    if decoder.other_sections:
        raise _unsupported(path, f"its {GENAI_CONFIG} also has {listing(decoder.other_sections)}")
    context = build.context_length or min(limit or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
    own |= {"dims": {}, "prompt_window": build.prompt_window or DEFAULT_WINDOW, "context_length": context}
    return {
        _beside(path, f"{graph}.onnx"): build.model_copy(
            update=own | {"decoder_graph": graph, "name": posixpath.basename(_beside(path, f"{graph}.onnx"))}
        )
        for graph in ("prompt", "step")
    }


def companion_path(decoder: str, name: str) -> str:
    """Return where a file that was made beside a decoder's graphs lies in the bundle."""
    is_model = name in (EMBEDDINGS_MODEL, HEAD_MODEL)
    return _beside(decoder, name) if is_model else posixpath.join(posixpath.dirname(decoder), name)


def pipeline_in(preparation: Mapping[str, Any]) -> ChatPipeline | None:
    """Return the pipeline that a prompt graph's report describes."""
    return cast(ChatPipeline | None, preparation.get("pipeline"))


def pipeline_config(config: bytes, filename: str, pipeline: ChatPipeline) -> bytes:
    """Return the configuration with the pipeline in place of the decoder `filename`, if it names that."""
    document = parse_config(config)
    model, decoder = document["model"], _part(document["model"], "decoder")
    if posixpath.normpath(str(decoder.get("filename")).replace("\\", "/")) != filename:
        return config
    stages = {
        "embeddings": {**pipeline["embeddings"], "output_names_forwarder": {ChatNames.AFTER: ChatNames.BEFORE}},
        "prompt": {**pipeline["layers"], "run_on_token_gen": False},
        "step": {**pipeline["layers"], "run_on_prompt": False},
        "head": {**pipeline["head"], "is_lm_head": True},
    }
    for key in ("filename", "shared_initializers"):
        decoder.pop(key, None)
    decoder["session_options"] = _part(decoder, "session_options") | {"provider_options": []}
    decoder["pipeline"] = [
        {name: {"filename": _beside(filename, f"{name}.onnx"), **each} for name, each in stages.items()}
    ]
    lengths = {"past_sequence_length": ChatNames.PAST_LENGTH, "total_sequence_length": ChatNames.TOTAL_LENGTH}
    decoder["inputs"] = _part(decoder, "inputs") | lengths
    decoder["sliding_window"] = {"window_size": pipeline["window"], "alignment": "left", "slide_key_value_cache": False}
    # With a real token as the padding, that token would end a prompt wherever it stands in it.
    model |= {"type": "decoder-pipeline", "pad_token_id": -1, "context_length": pipeline["context_length"]}
    search = _part(document, "search")
    longest = min(_whole_number(search.get("max_length")) or pipeline["context_length"], pipeline["context_length"])
    document["search"] = search | {"max_length": longest, "past_present_share_buffer": True, "num_beams": 1}
    return json.dumps(document).encode()


def require_agreement(chat: Conversation) -> None:
    """Raise if the pipeline's scores are further from the source's than they may be."""
    for each in (each for each in chat.on_cpu if each.error > SPLIT_TOLERANCE):
        cause = f"Split into a pipeline, the decoder's scores are off by {each.error:.3g} after {each.description}"
        raise Problem(
            "unsupported_decoder", f"{cause}, with nothing compiled. Its architecture is not understood here."
        )
    for each in (each for each in chat.compiled if each.error > chat.tolerance):
        raise Problem(
            "output_mismatch",
            f"In a chat, the compiled pipeline's scores are off by {each.error:.3g} after {each.description}, and "
            f"{chat.tolerance:g} is allowed. Keep the attention on the CPU, or allow that error (tolerance).",
            error=each.error,
        )


def _unsupported(path: str, cause: str) -> Problem:
    detail = f"onnxruntime-genai could not generate from {path!r} with fixed shapes, as {cause}"
    return Problem(
        "unsupported_decoder", f"{detail}. Keep it as it is (exclude), or choose a target that takes free shapes."
    )


def _beside(decoder: str, ending: str) -> str:
    return f"{decoder[: -len('.onnx')]}.{ending}"


def _is_section(entry: object) -> bool:
    return isinstance(entry, dict) and bool({"filename", "pipeline"} & entry.keys())


def _part(parent: Mapping[str, Any], name: str) -> dict[str, Any]:
    found = parent.get(name)
    return found if isinstance(found, dict) else {}


def _whole_number(value: object) -> int | None:
    return value if isinstance(value, int) and 0 < value < 2**31 else None


def _are_batches(dims: Mapping[str, int]) -> bool:
    """Return whether `dims` only say what a pipeline has anyway: a batch of one."""
    return all("batch" in name and size == 1 for name, size in dims.items())
