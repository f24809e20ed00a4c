"""What becomes of onnxruntime-genai's configuration. tests/runtimes/ opens the results in the stock package."""

import json

import pytest

from epcache.domain.genai import rewrite_genai_config
from epcache_base.problems import Problem
from epcache_client.protocol.builds import CompileResult
from epcache_client.protocol.reports import CpuOperator, Report
from support.catalogs import OPENVINO, QNN

TARGET = [{"OpenVINO": {"load_config": "{}", "device_type": "GPU"}}]
CUDA = {"log_id": "app", "provider_options": [{"cuda": {"enable_cuda_graph": "1"}}]}
ON_TARGET = CUDA | {"provider_options": TARGET}


def result(provider=OPENVINO, device="gpu", options=None, on_cpu=None, constants=()):
    left = [CpuOperator(operator=name, count=count, reason=None) for name, count in (on_cpu or {}).items()]
    report = Report.model_construct(
        cpu_operators=left, nodes_on_cpu=len(left), preparation={"inputs_made_constant": list(constants)}
    )
    return CompileResult.model_construct(
        provider=provider, device=device, provider_options=options or {"load_config": "{}"}, report=report
    )


def config(decoder=None, **sections):
    decoder = {"filename": "model.onnx", "num_hidden_layers": 2, "session_options": CUDA} | (decoder or {})
    search = {"past_present_share_buffer": True, "top_p": 0.9}
    return {"model": {"type": "llama", "eos_token_id": [1, 2], "decoder": decoder, **sections}, "search": search}


def rewritten(document, *paths, **facts):
    return json.loads(rewrite_genai_config(json.dumps(document).encode(), dict.fromkeys(paths, result(**facts))))


def test_only_the_provider_and_the_shared_buffer_change():
    expected = config({"session_options": ON_TARGET})
    expected["search"]["past_present_share_buffer"] = False
    assert json.dumps(rewritten(config(), "model.onnx")) == json.dumps(expected)


@pytest.mark.parametrize(
    ("provider", "options", "entry"),
    [
        (OPENVINO, {"a": "1"}, {"OpenVINO": {"a": "1", "device_type": "NPU"}}),
        (QNN, {"backend_path": "libQnnHtp.so", "soc_model": "43"}, {"QNN": {"soc_model": "43", "backend_type": "htp"}}),
        ("Acme", {"a": "1"}, {"Acme": {"a": "1", "device_filtering_options": {"hardware_device_type": "NPU"}}}),
    ],
)
def test_each_vendor_is_named_as_genai_knows_it(provider, options, entry):
    found = rewritten(config(), "model.onnx", provider=provider, device="npu", options=options)
    assert found["model"]["decoder"]["session_options"]["provider_options"] == [entry]


@pytest.mark.parametrize("name", ["encoder", "vision", "speech", "embedding", "joiner", "vad", "mtp"])
def test_a_section_that_inherits_is_on_the_target_only_if_it_was_compiled(name):
    source = config(**{name: {"filename": "other.onnx"}})
    on_npu = CUDA | {"provider_options": [{"QNN": {"a": "1", "backend_type": "htp"}}]}
    for path, decoder, other in [("model.onnx", on_npu, CUDA), ("other.onnx", CUDA, on_npu)]:
        found = rewritten(source, path, provider=QNN, device="npu", options={"a": "1"})
        assert [found["model"][each]["session_options"] for each in ("decoder", name)] == [decoder, other]
        assert found["search"]["past_present_share_buffer"] == (path == "other.onnx")


@pytest.mark.parametrize("name", ["encoder", "vision", "speech", "embedding", "joiner"])
def test_a_provider_that_genai_takes_for_its_device_must_have_the_decoder(name):
    source = config(**{name: {"filename": "other.onnx"}})
    assert rewritten(source, "model.onnx", "other.onnx")["model"][name]["session_options"] == ON_TARGET
    with pytest.raises(Problem, match=rf"'other\.onnx' cannot be used compiled.*model\.{name}.*decoder"):
        rewritten(source, "other.onnx")


def test_a_section_with_its_own_options_that_was_not_compiled_is_untouched():
    others = {"vision": {"filename": "v.onnx", "session_options": {}}, "draft": {"filename": "d.onnx"}}
    assert others.items() <= rewritten(config(**others), "model.onnx")["model"].items()


@pytest.mark.parametrize("as_list", [True, False])
def test_the_stages_of_a_pipeline(as_list):
    stages = {
        "embed": {"filename": "embed.onnx"},
        "prompt": {"filename": "prompt.onnx", "inherit_session_options": True, "session_options": {"a": "1"}},
        "head": {"filename": "head.onnx", "session_options": {"b": "2"}},
    }
    source = config({"filename": "", "pipeline": [stages] if as_list else stages})
    prompt = stages["prompt"] | {"inherit_session_options": False, "session_options": ON_TARGET | {"a": "1"}}
    embed = stages["embed"] | {"session_options": CUDA}

    some = rewritten(source, "prompt.onnx")
    decoder = some["model"]["decoder"]
    assert (decoder["pipeline"][0] if as_list else decoder["pipeline"]) == stages | {"prompt": prompt, "embed": embed}
    assert decoder["session_options"] == CUDA | {"provider_options": []}
    assert not some["search"]["past_present_share_buffer"]

    every = rewritten(source, "embed.onnx", "prompt.onnx", "head.onnx")
    assert "cuda" not in json.dumps(every)
    assert json.dumps(every).count("OpenVINO") == 3


def test_only_one_stage_of_a_vision_pipeline_takes_a_provider():
    stages = {"patch_embed": {"filename": "p.onnx"}, "vision_attn": {"filename": "a.onnx", "run_on_cpu": True}}
    source = config(vision={"pipeline": [stages]})
    attention = rewritten(source, "a.onnx")["model"]["vision"]["pipeline"][0]["vision_attn"]
    assert attention == {"filename": "a.onnx", "run_on_cpu": False, "session_options": ON_TARGET}
    with pytest.raises(Problem, match=r"'p\.onnx' cannot be used compiled.*CPU provider.*exclude"):
        rewritten(source, "p.onnx")


def test_a_decoder_whose_adapter_inputs_became_constants_is_refused():
    source = config(vision={"filename": "v.onnx", "adapter_filename": "v.onnx_adapter"})
    assert rewritten(source, "model.onnx")["model"]["decoder"]["session_options"] == ON_TARGET
    with pytest.raises(Problem, match=r"model\.vision\.adapter_filename"):
        rewritten(source, "model.onnx", constants=["lora_A"])


@pytest.mark.parametrize(
    ("decoder", "on_cpu", "is_shared"),
    [
        ({}, {"com.microsoft.GroupQueryAttention": 2}, True),
        ({}, {"com.microsoft.GroupQueryAttention": 1, "Add": 1}, False),
        ({"sliding_window": {"window_size": 4}}, {}, True),
    ],
)
def test_the_buffer_stays_shared_where_attention_writes_in_place(decoder, on_cpu, is_shared):
    assert rewritten(config(decoder), "model.onnx", on_cpu=on_cpu)["search"]["past_present_share_buffer"] == is_shared


@pytest.mark.parametrize("on_cpu", [{}, {"Add": 1}])
def test_what_holds_only_for_the_source_is_dropped(on_cpu):
    no_fallback = {"session.disable_cpu_ep_fallback": "1"}
    options = {"ep.context_enable": "1", "ep.context_file_path": "x.onnx", **no_fallback}
    source = config({"session_options": options, "shared_initializers": [{"data_file": "model.onnx.data"}]})
    decoder = rewritten(source, "model.onnx", on_cpu=on_cpu)["model"]["decoder"]
    assert "shared_initializers" not in decoder
    assert decoder["session_options"] == {"provider_options": TARGET} | ({} if on_cpu else no_fallback)


@pytest.mark.parametrize("filename", ["./onnx/é.onnx", "onnx\\é.onnx", "onnx//é.onnx"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_an_editor_saves_it_comes_out_as_genai_reads_it(encoding, filename):
    text, compiled = json.dumps(config({"filename": filename}), indent=2), {"onnx/é.onnx": result()}
    found = rewrite_genai_config(text.replace("\n", "\r\n").encode(encoding), compiled)
    assert found == rewrite_genai_config(found, compiled)
    assert found.startswith(b"{\n")
    assert "é".encode() in found
    assert b"OpenVINO" in found


def test_a_configuration_that_names_no_compiled_model_keeps_its_bytes():
    source = json.dumps(config()).encode()
    assert rewrite_genai_config(source, {"unrelated.onnx": result()}) == source


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"model": {},}', "line 1 column 1"),
        (b'{"model": "\xff"}', "not valid JSON"),
        (b'{"model": {"a": "\\ud800"}}', "not valid JSON"),
        (b'{"model": {"a": 1e999}}', "not valid JSON"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="deep"),
        ([], "no object `model`"),
        ({"model": {"decoder": []}}, "`model.decoder` is not an object"),
        (config({"filename": 3}), "`model.decoder.filename` is not a string"),
        (config({"session_options": None}), "`model.decoder.session_options` is not an object"),
        (config({"pipeline": ["a"]}), "`model.decoder.pipeline` is neither"),
        (config({"pipeline": {"a": 1}}), "`model.decoder.pipeline.a` is not an object"),
        (config({"session_options": {"provider_options": 1}}, vad={"filename": "v"}), "not a list of objects"),
        (config() | {"search": 1}, "`search` is not an object"),
    ],
)
def test_a_configuration_that_cannot_be_used_is_refused_with_the_cause(source, cause):
    with pytest.raises(Problem) as raised:
        rewrite_genai_config(
            source if isinstance(source, bytes) else json.dumps(source).encode(), {"model.onnx": result()}
        )
    assert raised.value.code == "invalid_bundle"
    assert cause in raised.value.detail


@pytest.mark.parametrize(("asked", "kept"), [("burst", "power_saver"), ("balanced", "balanced")])
def test_the_folders_run_time_options_survive_unless_the_request_has_its_own(asked, kept):
    own = {"htp_performance_mode": "power_saver", "enable_htp_shared_memory_allocator": "1", "soc_model": "60"}
    source = config({"session_options": {"provider_options": [{"qnn": own}]}})
    options = {"htp_performance_mode": asked, "soc_model": "43"}
    decoder = rewritten(source, "model.onnx", provider=QNN, device="npu", options=options)["model"]["decoder"]
    expected = own | {"htp_performance_mode": kept, "soc_model": "43", "backend_type": "htp"}
    assert decoder["session_options"]["provider_options"] == [{"QNN": expected}]
