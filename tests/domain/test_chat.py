"""What a folder with a genai_config.json is planned as. tests/runtimes/test_genai.py chats with the results."""

import json

import pytest

from epcache.domain import chat, keys
from epcache.domain.bundle_layout import Outline, chat_configs, plan_bundle
from epcache.domain.targets import Targets, groups_of
from epcache_base.problems import Problem
from epcache_client.protocol.bundles import BundleRequest
from epcache_client.protocol.reports import Conversation
from support.catalogs import Catalog, cpu, npu

V73, MODEL, CONFIG = "qnn-htp-v73", "a" * 64, "b" * 64
TARGETS = Targets(Catalog(default=[cpu(), npu() | {"static_shapes": True}]), {})
OUTLINE = Outline(inputs=["input_ids"], optional_inputs=[], dims=["batch_size", "sequence_length"])


def config(decoder=None, **model):
    return {"model": {"context_length": 8192, "decoder": decoder or {"filename": "model.onnx"}, **model}}


def planned(document=None, models=("model.onnx",), **options):
    folder = {f"llm/{name}": MODEL for name in models} | {"llm/genai_config.json": CONFIG}
    request = BundleRequest(**{"folder": folder, "target": V73} | options)
    configs = dict.fromkeys(chat_configs(request, TARGETS), json.dumps(document or config()).encode())
    return plan_bundle(request, {MODEL: OUTLINE}, TARGETS, configs)


def graphs(plan):
    builds = zip(plan.layout.chosen, plan.batch.builds, strict=True)
    return {path: (each.decoder_graph, each.prompt_window, each.context_length) for path, each in builds}


@pytest.mark.parametrize(
    ("options", "limit", "sizes"),
    [({}, 8192, (64, 4096)), ({}, 2048, (64, 2048)), ({"prompt_window": 8, "context_length": 8192}, 8192, (8, 8192))],
)
def test_a_decoder_becomes_two_graphs_that_share_their_weights(options, limit, sizes):
    plan = planned(config(context_length=limit), **options)
    assert graphs(plan) == {"llm/model.prompt.onnx": ("prompt", *sizes), "llm/model.step.onnx": ("step", *sizes)}
    assert plan.batch.share_weights
    assert plan.layout.carried(plan.layout.chosen) == {"llm/genai_config.json": CONFIG}


def test_saying_the_defaults_changes_no_key():
    said = {"prompt_window": 64, "context_length": 4096, "attention": "cpu", "dims": {"batch_size": 1}}
    assert planned(**said).key == planned().key


def test_unshared_graphs_are_still_built_together_and_have_keys_of_their_own():
    plans = dict(enumerate(map(TARGETS.plan, planned().batch.builds)))
    (shared,), (apart,) = (groups_of(plans, each) for each in (True, False))
    groups = [[*shared.values()], [*apart.values()], *([each] for each in plans.values())]
    assert len({key for group in groups for key in keys.request_keys(group)}) == 6


def test_a_target_with_free_shapes_gets_the_decoder_whole_unless_a_window_is_asked_for():
    on_cpu = {"target": "openvino-cpu-avx2"}
    assert graphs(planned(**on_cpu, context_length=1024)) == {"llm/model.onnx": (None, None, None)}
    assert len(graphs(planned(**on_cpu, prompt_window=8))) == 2


def test_of_a_pipeline_only_the_stages_with_a_cache_are_compiled():
    cached = {"inputs": ["states", "past_keys_0"]}
    stages = {"first": {"filename": "e.onnx", "inputs": ["input_ids"]}}
    stages |= {"many": {"filename": "p.onnx", "run_on_token_gen": False, **cached}}
    stages |= {"one": {"filename": "./s.onnx", "run_on_prompt": False, **cached}}
    decoder = {
        "pipeline": [stages],
        "inputs": {"past_key_names": "past_keys_%d"},
        "sliding_window": {"window_size": 32},
    }
    plan = planned(config(decoder), ["e.onnx", "p.onnx", "s.onnx"])
    assert graphs(plan) == {"llm/p.onnx": ("given", 32, 8192), "llm/s.onnx": ("given", 1, 8192)}


@pytest.mark.parametrize(
    ("asked", "code", "said"),
    [
        ({"dims": {"batch_size": 1, "sequence_length": 16}}, "invalid_request", "could not run with 'dims'"),
        ({"buckets": {"sequence_length": [16]}}, "invalid_request", "could not run with 'buckets'"),
        ({"context_length": 9000}, "invalid_request", "has only 8192"),
        ({"document": config(encoder={"filename": "e.onnx"})}, "unsupported_decoder", "also has 'encoder'"),
        ({"models": ["model.onnx", "model.step.onnx"]}, "invalid_bundle", "'llm/model.step.onnx', which is taken"),
        ({"omit": ["*.json"], "attention": "npu"}, "invalid_request", "'attention' is for a folder with a genai"),
    ],
)
def test_what_could_not_generate_is_refused(asked, code, said):
    with pytest.raises(Problem, match=said) as raised:
        planned(**asked)
    assert raised.value.code == code


@pytest.mark.parametrize(
    ("on_cpu", "compiled", "code"), [(0.03, 0, "unsupported_decoder"), (0.01, 0.11, "output_mismatch")]
)
def test_a_chat_that_goes_wrong_fails_the_build(on_cpu, compiled, code):
    exchange = {"description": "a decoding step", "tokens": 1, "same_token": True}
    sides = {"on_cpu": [exchange | {"error": on_cpu}], "compiled": [exchange | {"error": compiled}]}
    with pytest.raises(Problem, match="after a decoding step") as raised:
        chat.require_agreement(Conversation(**sides, stopped=None, tolerance=0.1))
    assert raised.value.code == code
