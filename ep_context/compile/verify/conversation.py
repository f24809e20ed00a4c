"""The converse step: hold a chat with a pipeline as onnxruntime-genai would, and compare its scores with the source's.

The whole chat runs with the layers on the CPU provider, which proves the split. Then as much of it as there is time for
runs with the compiled layers.
"""

import functools
import json
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from ep_context.compile.backends import backend_for
from ep_context.compile.backends.interface import Runner
from ep_context.compile.backends.openers import opener_for
from ep_context.compile.graph.runtime import RUNTIME_ERRORS, cpu_session, explain, run_session
from ep_context.compile.inputs.prepared_cases import PreparedCase
from ep_context.compile.messages import (
    ARTIFACT_FOLDER,
    ARTIFACT_MODEL,
    EMBEDDINGS_MODEL,
    HEAD_MODEL,
    SOURCE_MODEL,
    WHOLE_DECODER,
    CheckRequest,
    Conversed,
    ConverseRequest,
    Exchange,
)
from ep_context.compile.messages import ChatNames as Names
from ep_context.compile.process.journal import Journal, Unfinished
from ep_context.compile.verify.failures import describe_end
from ep_context.signature import shape_of
from epcache_base.error_measure import difference
from epcache_base.memory import release_freed_memory
from epcache_base.problems import ModelError

_SHORT_PROMPT = 9
_ENDS = {"memory": "the memory ran out", "timeout": "the time ran out", "no_time": "the time ran out"}


class _Turn(NamedTuple):
    description: str
    tokens: Any
    scores: Any
    """The source's, for the token after these."""


def run(request: ConverseRequest) -> Conversed:
    """Return the error of each exchange. Raises `ModelError` if the pipeline cannot hold the chat at all."""
    folder = _folder_of(request["prompt"])
    try:
        turns = list(_chat_with_source(request))
        on_cpu = list(_exchanges(request, turns, lambda graph: _open(_folder_of(graph) / SOURCE_MODEL)))
    except RUNTIME_ERRORS as error:
        raise ModelError("unsupported_decoder", f"The decoder does not run as a pipeline: {explain(error)}") from None
    if not request["prompt"]["prover"]:
        return {"on_cpu": on_cpu, "compiled": [], "stopped": "nothing here can load the compiled graphs"}
    record, ends_at = folder / f"conversation-{request['prompt']['round']}.json", time.monotonic() + request["seconds"]

    def work() -> str | None:
        """Each exchange is written down at once, since the process may be ended in the next."""
        done, started = list[Exchange](), time.monotonic()
        try:
            for exchange in _exchanges(request, turns, _open_compiled):
                done.append(exchange)
                record.write_text(json.dumps(done))
                if len(done) < len(turns) and time.monotonic() + (time.monotonic() - started) / len(done) > ends_at:
                    return _ENDS["timeout"]
        except RUNTIME_ERRORS as error:
            raise ModelError("output_mismatch", f"The compiled graphs fail in a chat: {explain(error)}") from None
        return None

    journal = Journal(folder, request["prompt"]["deadline"])
    stopped = journal.attempt(record.name, work, seconds=2 * request["seconds"])
    if isinstance(stopped, Unfinished):
        if stopped.cause == "crash":
            raise ModelError("output_mismatch", f"In a chat, the result {describe_end(stopped)}.")
        stopped = _ENDS[stopped.cause]
    return {"on_cpu": on_cpu, "compiled": json.loads(record.read_text()) if record.exists() else [], "stopped": stopped}


def _chat_with_source(request: ConverseRequest) -> Iterator[_Turn]:
    """Yield random prompts, each followed by the source's own next tokens."""
    pipeline, path = request["pipeline"], _folder_of(request["prompt"]) / WHOLE_DECODER
    source, window, random = _open(path), pipeline["window"], np.random.default_rng(0)
    graph = onnx.load(path, load_external_data=False).graph
    dtypes = {each.name: helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type) for each in graph.input}
    tokens_name, (logits,) = pipeline["embeddings"]["inputs"][0], pipeline["head"]["outputs"]
    vocabulary = int(next((shape_of(each.type) or [0])[-1] or 0 for each in graph.output if each.name == logits))
    prompts = {
        "a prompt shorter than the window": min(_SHORT_PROMPT, window - 1),
        "a second turn as long as the window": window,
        "a third turn longer than the window": window + window // 2,
    }
    # A layer with a short window moves within its cache, which therefore has to have its room from the start.
    caches, length, padded = _empty_caches(request, sum(prompts.values()) + 2 * len(prompts)), 0, 0

    def scores_after(tokens: Any) -> Any:
        nonlocal length
        length += tokens.size
        known = {tokens_name: tokens, "position_ids": np.arange(length - tokens.size, length)[None]}
        rest = {name: known.get(name, np.ones((1, length))) for name in dtypes if name not in caches}
        outputs = source(caches | {name: array.astype(dtypes[name]) for name, array in rest.items()})
        caches.update({past: outputs[present] for past, present in pipeline["caches"].items()})
        return outputs[logits][0, -1].copy()

    for number, (description, count) in enumerate(prompts.items()):
        steps = 1 if number else 2
        padded += -(-count // window) * window + steps
        if padded > pipeline["context_length"]:
            return
        tokens = random.integers(vocabulary, size=(1, count))
        for step in range(1 + steps):
            scores = scores_after(tokens)
            yield _Turn("a decoding step" if step else description, tokens.astype(dtypes[tokens_name]), scores)
            tokens = scores.argmax().reshape(1, 1)


def _exchanges(
    request: ConverseRequest, turns: list[_Turn], opener: Callable[[CheckRequest], Runner]
) -> Iterator[Exchange]:
    """Yield how far the pipeline's scores are off after each turn. Only one graph of layers is open at a time."""
    pipeline, folder = request["pipeline"], _folder_of(request["prompt"])
    embed, score, window = _open(folder / EMBEDDINGS_MODEL), _open(folder / HEAD_MODEL), pipeline["window"]
    caches = _empty_caches(request, min(sum(turn.tokens.size for turn in turns) + window, pipeline["context_length"]))
    values: dict[str, Any] = dict.fromkeys((Names.BEFORE, Names.PAST_LENGTH), np.zeros((1, 1), np.int32))
    values[Names.TOTAL_LENGTH] = np.array([next(iter(caches.values())).shape[2]], np.int32)
    opened: dict[int, Runner] = {}

    def fed(inputs: list[str]) -> Mapping[str, Any]:
        return {name: caches[name] if name in caches else values[name] for name in inputs}

    for turn in turns:
        size = 1 if turn.description == "a decoding step" else window
        if size not in opened:
            opened.clear()
            release_freed_memory()
            opened[size] = opener(request["step"] if size == 1 else request["prompt"])
        padded = np.pad(turn.tokens, [(0, 0), (0, -turn.tokens.size % size)], constant_values=-1)
        for chunk in np.split(padded, padded.size // size, axis=1):
            values[pipeline["embeddings"]["inputs"][0]] = chunk
            values |= embed(fed(pipeline["embeddings"]["inputs"]))
            outputs = opened[size](fed(pipeline["layers"]["inputs"]))
            caches.update({past: outputs[present] for past, present in pipeline["caches"].items()})
            values |= {Names.BEFORE: values[Names.AFTER], Names.FINAL: outputs[Names.FINAL]}
        (found,) = score(fed(pipeline["head"]["inputs"])).values()
        # A token's chance depends only on the differences between scores.
        ours, theirs = (each.astype(np.float32) - each.mean(dtype=np.float32) for each in (found[0, 0], turn.scores))
        yield {
            "description": turn.description,
            "tokens": turn.tokens.size,
            "error": difference(ours, theirs)["error"],
            "same_token": bool(ours.argmax() == theirs.argmax()),
        }


def _empty_caches(request: ConverseRequest, length: int) -> dict[str, Any]:
    """Return a cache of that length, or of the one that the graphs fix."""
    folder = _folder_of(request["prompt"])
    feed, inputs = (
        PreparedCase.read(folder, 0).feed,
        onnx.load(folder / SOURCE_MODEL, load_external_data=False).graph.input,
    )
    caches = {}
    for value in (each for each in inputs if each.name in request["pipeline"]["caches"]):
        shape = [size if isinstance(size, int) else length for size in shape_of(value.type) or []]
        caches[value.name] = np.zeros(shape, feed[value.name].dtype)
    return caches


def _open(model: Path) -> Runner:
    return functools.partial(run_session, cpu_session(model))


def _open_compiled(graph: CheckRequest) -> Runner:
    backend = backend_for(graph["recipe"], graph["route"], _folder_of(graph))
    return opener_for(backend, graph)((_folder_of(graph) / ARTIFACT_FOLDER / ARTIFACT_MODEL).absolute())


def _folder_of(graph: CheckRequest) -> Path:
    return Path(graph["model"]["folder"])
