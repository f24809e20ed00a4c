"""Folders from onnxruntime-genai's builder, compiled, generate in the stock package."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from ep_context.compile.messages import SOURCE_MODEL
from ep_context.compile.passes import step
from epcache.domain.preparations import preparation_of
from support import models, runtimes, stock
from support.catalogs import plan
from support.folders import tree
from support.servers import AVX2, epcache, epcache_json

LLAMA, MANUAL = "llama-int4", "A chat model on an NPU"
# The CPU provider rounds an int4 model's activations to 8 bits. After this prompt, no two tokens are that close.
PROMPT, COUNT = "One, two, three", 7


def as_pipeline(source, folder):
    """A copy whose decoder is the only stage of a pipeline."""
    path = shutil.copytree(source, folder) / "genai_config.json"
    config = json.loads(path.read_text())
    decoder, config["model"]["type"] = config["model"]["decoder"], "decoder-pipeline"
    caches = [f"{layer}.{kind}" for layer in range(decoder["num_hidden_layers"]) for kind in ("key", "value")]
    stage = {
        "filename": decoder.pop("filename"),
        "inputs": ["input_ids", "attention_mask", *(f"past_key_values.{each}" for each in caches)],
        "outputs": ["logits", *(f"present.{each}" for each in caches)],
    }
    decoder["pipeline"] = [{"layers": stage}]
    path.write_text(json.dumps(config))
    return folder


# Llama and Qwen3 chat on the NPU in tests of their own.
OTHERS = ["qwen2-fp32", "phi4-fp32", "phi3-int4", "gemma-fp32", "gemma2-int4"]
V73, WINDOW, PAD = ["--target", "qnn-htp-v73"], 16, 2
SMALL = ["--prompt-window", WINDOW]


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    runtimes.export_chat_models(folder, LLAMA, "qwen3-int4", *OTHERS)
    return folder


@pytest.fixture(scope="module")
def compile_to(server, tmp_path_factory):
    pytest.importorskip("onnxruntime_qnn", reason="needs the qnn extra")

    def run(source, *flags):
        out = tmp_path_factory.mktemp("compiled") / "out"
        return out, epcache_json("compile", source, "-o", out, "--server", server.url, *flags)

    return run


def chats(window):
    """Prompts shorter than, equal to and longer than the window: as first turns, and as later ones."""
    random = np.random.default_rng(0)
    short, equal, long = (random.integers(3, 300, count).tolist() for count in (5, window, window + 3))
    short[2] = PAD
    return [[short, equal, long, short[:1]], [equal], [long]]


def assert_scores_agree(cases, window=WINDOW, provider=stock.QNN):
    asked = [{"source": source, "compiled": out, "chats": chats(window), "steps": 2} for source, out in cases]
    for (source, _), seen in zip(cases, runtimes.chat(asked, provider), strict=True):
        exchanges = [each for chat in seen for each in chat]
        assert len(exchanges) == 18 and len({each["source"] for each in exchanges}) > 3, source
        assert max(each["error"] for each in exchanges) < 0.03, source


def test_an_int4_llama_generates_the_tokens_of_its_source_alone_and_in_a_pipeline(exports, server, tmp_path):
    cases = []
    for source in (exports / LLAMA, as_pipeline(exports / LLAMA, tmp_path / "pipeline")):
        folder = tmp_path / f"{source.name}-compiled"
        bundle = epcache_json("compile", source, "-o", folder / "out", "--target", AVX2, "--server", server.url)
        report = bundle["models"]["model.onnx"]["report"]
        assert (report["proof"]["verified"], report["partitions"], report["nodes_on_cpu"]) == ("outputs", 1, 0)
        cases.append(runtimes.Case("smollm2-genai", source, folder, PROMPT, COUNT))

    alone, staged = runtimes.consume(*cases)
    assert (alone["source"]["providers"], alone["compiled"]["providers"]) == (["CPU"], ["OpenVINO"])
    assert alone["compiled"]["values"] == staged["compiled"]["values"] == alone["source"]["values"]
    assert len(set(alone["source"]["values"])) > COUNT // 2


def test_each_architecture_chats_on_the_npu_as_its_source_does(exports, compile_to):
    cases = []
    for name in OTHERS:
        # The stock package judges them all, so the product's slower proof is tried only on the oddest.
        verify = "outputs" if name in ("phi4-fp32", "gemma2-int4") else "load"
        out, bundle = compile_to(exports / name, *V73, *SMALL, "--no-share-weights", "--verify", verify)
        for report in (each["report"] for each in bundle["models"].values()):
            assert (report["proof"]["verified"], report["partitions"], report["repairs"]) == (verify, 3, []), name
            if verify == "outputs":
                assert (len(report["conversation"]["compiled"]), report["conversation"]["stopped"]) == (7, None), name
        config = json.loads((out / "genai_config.json").read_text())
        # Past 128 tokens, that Phi changes its rotary tables.
        longest = 128 if name == "phi4-fp32" else 512
        assert config["model"]["context_length"] == config["search"]["max_length"] == longest
        cases.append((exports / name, out))
    assert_scores_agree(cases)


def test_by_default_the_graphs_share_their_weights_and_the_emulator_gets_them_apart(exports, compile_to, server):
    shared, bundle = compile_to(exports / LLAMA, *V73)
    assert sorted(bundle["models"]) == ["model.prompt.onnx", "model.step.onnx"]
    assert len([*shared.glob("*.bin")]) == 1
    assert (
        max(each.stat().st_size for each in shared.glob("*.data"))
        < (exports / LLAMA / "model.onnx.data").stat().st_size
    )
    for each in bundle["models"].values():
        assert "compiled alone" in each["report"]["proof"]["notes"][-1]
        assert (shared / each["self_test"]["name"]).exists()

    epcache("model", "push", exports / LLAMA, "tiny-chat:1", "--server", server.url)
    script = "import epcache_client, sys\n"
    script += "print(epcache_client.bundle('tiny-chat:1', *sys.argv[1:3], None, 'cache', strict=True))"
    command = [sys.executable, "-c", script, server.url, "qnn-htp-v73"]
    apart = shared.parent / subprocess.check_output(command, cwd=shared.parent, text=True).splitlines()[-1]
    assert len([*apart.glob("*.bin")]) == 6
    package = shared.parent / "package"
    epcache("export", "tiny-chat:1", *V73, "--no-share-weights", "--no-source", "-o", package, "--server", server.url)
    assert tree(package / V73[1]).keys() == {path for path in tree(apart) if not path.startswith(".")}
    assert_scores_agree([(exports / LLAMA, package)], window=64)
    shutil.rmtree(shared)
    shared.symlink_to(package)
    assert (
        len(runtimes.chat_by_the_manual(shared.parent, runtimes.recipe(MANUAL).replace("range(200)", "range(4)"))) > 4
    )


def test_attention_on_the_npu_makes_one_partition(exports, compile_to):
    flags = "--attention", "npu", "--context-length", 128, "--no-share-weights"
    out, bundle = compile_to(exports / "qwen2-fp32", *V73, *SMALL, *flags)
    assert [(each["report"]["partitions"], each["report"]["nodes_on_cpu"]) for each in bundle["models"].values()] == [
        (1, 0)
    ] * 2
    assert_scores_agree([(exports / "qwen2-fp32", out)])


def test_the_same_pipeline_runs_on_openvino(exports, compile_to):
    out, bundle = compile_to(exports / "qwen3-int4", "--target", AVX2, *SMALL)
    assert len(bundle["models"]["model.step.onnx"]["report"]["conversation"]["compiled"]) == 7
    assert_scores_agree([(exports / "qwen3-int4", out)], provider=stock.OPENVINO)


def test_a_folder_that_is_a_pipeline_compiles_as_it_is(exports, compile_to, tmp_path):
    """Its graphs are those that preparation makes, and the rest is a compiled folder's."""
    source = exports / "qwen3-int4"
    given = shutil.copytree(
        compile_to(source, *V73, *SMALL, "--no-share-weights", "--verify", "load")[0], tmp_path / "given"
    )
    for path in (*given.glob("*.bin"), *given.glob("*.zip"), given / "epcache.json"):
        path.unlink()
    shutil.copy(source / "model.onnx.data", given)
    for graph in ("prompt", "step"):
        folder = shutil.copytree(source, tmp_path / graph)
        asked = plan().build.model_copy(update={"decoder_graph": graph, "prompt_window": WINDOW})
        request = preparation_of(asked) | {"model": "model.onnx", "files": {"model.onnx.data": "model.onnx.data"}}
        step.run(
            request | {"folder": folder, "static_shapes": True, "max_graph_bytes": 1 << 26, "max_tensor_bytes": 1 << 30}
        )
        shutil.copy(folder / SOURCE_MODEL, given / f"model.{graph}.onnx")

    out, bundle = compile_to(given, *V73, "--no-share-weights")
    assert bundle["excluded"] == ["model.embeddings.onnx", "model.head.onnx"]
    assert [each["report"]["proof"]["verified"] for each in bundle["models"].values()] == ["outputs"] * 2
    assert_scores_agree([(source, out)])


def with_a_state(model):
    model.graph.input.append(models.value("conv_state"))


def with_other_attention(model):
    for node in (each for each in model.graph.node if each.op_type == "GroupQueryAttention"):
        node.op_type = "MultiHeadAttention"


def with_a_length_in_its_layers(model):
    """The mask's length reaches a layer, which a pipeline has no mask for."""
    total = next(each for each in model.graph.node if each.op_type == "GroupQueryAttention").input[6]
    at, product = next((n, each) for n, each in enumerate(model.graph.node) if each.op_type == "MatMul")
    model.graph.node.insert(at, models.node("Mul", [product.input[0], "total"], ["scaled"]))
    model.graph.node.insert(at, models.node("Cast", [total], ["total"], to=1))
    product.input[0] = "scaled"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (with_a_state, "it also has 'conv_state'"),
        (with_other_attention, "its attention is not GroupQueryAttention"),
        (with_a_length_in_its_layers, "its layers read 'attention_mask'"),
    ],
)
def test_a_decoder_that_is_not_understood_is_refused(exports, server, tmp_path, change, cause):
    folder = shutil.copytree(exports / "qwen2-fp32", tmp_path / "source")
    change(model := onnx.load(folder / "model.onnx", load_external_data=False))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    problem = epcache_json("compile", folder, "-o", tmp_path / "out", "--server", server.url, *V73, status=1)
    assert (problem["code"], cause in problem["detail"]) == ("unsupported_decoder", True), problem
