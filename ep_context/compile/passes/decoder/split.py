"""The pass that makes one graph of a chat model's pipeline, and the stages around it."""

from pathlib import Path

import numpy as np
import onnx

from ep_context import attributes
from ep_context.compile.graph.operators import ATTENTION
from ep_context.compile.graph.runtime import RUNTIME_ERRORS, explain
from ep_context.compile.inputs.capture import open_on_cpu
from ep_context.compile.inputs.prepared_cases import PreparedCase
from ep_context.compile.inputs.samples import Feed
from ep_context.compile.messages import DEFAULT_CONTEXT, DEFAULT_WINDOW, WHOLE_DECODER, ChatPipeline, Stage
from ep_context.compile.messages import ChatNames as Names
from ep_context.compile.passes.decoder import ends, layers
from ep_context.compile.passes.decoder.anatomy import (
    PAST,
    PRESENT,
    Anatomy,
    anatomy_of,
    attention_nodes,
    settle_rotary_tables,
    unsupported,
)
from ep_context.compile.passes.draft import Changes, Draft
from ep_context.compile.passes.source.digests import content_digest
from ep_context.compile.passes.transforms.flat_graph import flatten
from ep_context.signature import shape_of, true_inputs
from epcache_base.problems import ModelError

_EARLIER_TOKENS = 7


def kept_on_cpu(draft: Draft) -> list[str]:
    """Return the operators and nodes that the options keep on the CPU."""
    options = draft.options
    return [*options["cpu"], *([ATTENTION] if options["decoder_graph"] and options["attention"] != "npu" else [])]


def split_decoder(draft: Draft) -> Changes | None:
    """Leave only the layers of a decoder, for a window of tokens or for one. Raises `unsupported_decoder`."""
    options = draft.options
    if not options["decoder_graph"]:
        return None
    # Only attention on the CPU has a free size, and no compiler gets that.
    draft.static_shapes = draft.suits_every_target = False
    window, context = options["prompt_window"] or DEFAULT_WINDOW, options["context_length"] or DEFAULT_CONTEXT
    if options["decoder_graph"] == "given":
        _fix_given(draft, window, context)
        return None
    if window < 2:
        raise ModelError("invalid_request", "A prompt_window needs at least 2 tokens: the step graph is the one for 1.")
    if len(true_inputs(draft.proto.graph)) < len(draft.proto.graph.input):
        raise unsupported("some of its inputs have defaults, as an adapter's weights do")
    flatten(draft)
    model = draft.proto
    anatomy = anatomy_of(model)
    _write_reference(model, anatomy, draft.folder)
    limit = settle_rotary_tables(model, anatomy.mask)
    graph = layers.layers_of(model, anatomy)
    context = layers.cut_tables(graph, min(context, limit or context))
    if 2 * window > context:
        cause = f"A prompt_window of {window} needs a context of at least {2 * window} tokens, and this has {context}"
        raise ModelError("invalid_request", f"{cause}. Make the window smaller, or context_length larger.")
    embeddings, head = ends.embeddings_of(model, anatomy), ends.head_of(model, anatomy)
    tokens = window if options["decoder_graph"] == "prompt" else 1
    cache_length = context if options["attention"] == "npu" else None
    _write_case(draft, graph, embeddings, anatomy, tokens, cache_length)
    layers.fix_sizes(graph, tokens, cache_length)
    # The ends are stored with this graph, so its key has to cover them.
    digests = " ".join(content_digest(each, draft.weights) for each in (embeddings, head))
    graph.metadata_props.extend([*model.metadata_props, onnx.StringStringEntryProto(key="epcache.ends", value=digests)])
    draft.proto = graph
    if options["decoder_graph"] != "prompt":
        return None
    caches = (zip(node.input[PAST], node.output[PRESENT], strict=True) for node in attention_nodes(graph))
    pipeline: ChatPipeline = {
        "window": window,
        "context_length": context,
        "embeddings": _stage(embeddings),
        "layers": _stage(graph),
        "head": _stage(head),
        "caches": dict(pair for each in caches for pair in each),
        "files": ends.save_ends(embeddings, head, draft.folder),
    }
    return {"pipeline": dict(pipeline)}


def _write_reference(model: onnx.ModelProto, anatomy: Anatomy, folder: Path) -> None:
    """Have the layers compute exactly, in place, and write the decoder that the pipeline is held against."""
    in_head = {name for node in ends.head_of(model, anatomy).graph.node for name in node.output}
    for node in (each for each in model.graph.node if each.op_type == "MatMulNBits" and each.output[0] not in in_head):
        attributes.remove(node, "accuracy_level")  # with it, the CPU provider rounds far more than an NPU does
    (folder / WHOLE_DECODER).write_bytes(model.SerializeToString())


def _write_case(
    draft: Draft,
    graph: onnx.ModelProto,
    embeddings: onnx.ModelProto,
    anatomy: Anatomy,
    tokens: int,
    cache_length: int | None,
) -> None:
    """Keep inputs as a chat gives them to the graph. Random states would lack the huge values that real ones have."""
    logits = next(value for value in draft.proto.graph.output if value.name == anatomy.logits)
    vocabulary, random = (shape_of(logits.type) or [None])[-1], np.random.default_rng(0)
    if not isinstance(vocabulary, int):
        raise unsupported("it does not state the size of its vocabulary")
    element = onnx.helper.tensor_dtype_to_np_dtype(embeddings.graph.input[0].type.tensor_type.elem_type)

    def embedded(count: int, before: int) -> Feed:
        counts = dict.fromkeys((Names.BEFORE, Names.PAST_LENGTH), np.full((1, 1), before, np.int32))
        try:
            run = open_on_cpu(embeddings, draft.folder)
            return run({anatomy.tokens: random.integers(vocabulary, size=(1, count), dtype=element), **counts})
        except RUNTIME_ERRORS as error:
            raise unsupported(f"the CPU provider cannot run its embeddings: {explain(error).rstrip('.')}") from None

    first = tokens if tokens > 1 else min(_EARLIER_TOKENS, (cache_length or DEFAULT_CONTEXT) - 1)
    feed = layers.first_feed(graph, first, embedded(first, 0), cache_length)
    if tokens == 1:
        feed = layers.next_feed(graph, draft.folder, feed, embedded(1, first))
    PreparedCase("a decoding step" if tokens == 1 else f"a prompt of {tokens} tokens", feed).write(draft.folder, 0)


def _fix_given(draft: Draft, tokens: int, context: int) -> None:
    """Fix the sizes of a graph that already is a stage of a pipeline."""
    model = draft.proto
    ends_of_graph = {value.name for value in (*model.graph.input, *model.graph.output)}
    needed = {name for node in attention_nodes(model) for name in (*node.input[3:7], *node.output[PRESENT])}
    if not needed or not needed <= ends_of_graph:
        raise unsupported(f"it is a stage whose attention is not {ATTENTION} with its lengths as inputs")
    cache_length = context if draft.options["attention"] == "npu" else None
    layers.fix_sizes(model, tokens, cache_length)
    counts = (shape[1] for value in model.graph.input if len(shape := shape_of(value.type) or []) == 3)
    count = int(next(counts, None) or tokens)
    PreparedCase(f"random states of {count} tokens", layers.first_feed(model, count, {}, cache_length)).write(
        draft.folder, 0
    )


def _stage(model: onnx.ModelProto) -> Stage:
    return {"inputs": [each.name for each in model.graph.input], "outputs": [each.name for each in model.graph.output]}
