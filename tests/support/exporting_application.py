"""Export models with their tool's own command, in one process: FOLDER real|tiny NAME...

A tiny model has the real one's configuration and tokenizer, with few and narrow layers of random weights.
"""

import runpy
import sys
import tempfile
from pathlib import Path

import transformers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Weights as small as the default ones would repeat one token, whatever the cache holds.
LLAMA = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.3}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
# Widths are multiples of 16, as real ones are: see the limit on instruction sets in docs/reference/targets.md.
WHISPER = {"d_model": 16, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24, "encoder_layers": 1, "decoder_layers": 1}
WHISPER |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "init_std": 0.5, "tie_word_embeddings": False}
T5 = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_heads": 2, "num_layers": 1, "num_decoder_layers": 1}
T5 |= {"tie_word_embeddings": False}
BERT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
MODELS = {
    "smollm2-genai": (SMOLLM2, "AutoModelForCausalLM", LLAMA, None),
    "smollm2-optimum": (SMOLLM2, "AutoModelForCausalLM", LLAMA, "text-generation-with-past"),
    "whisper-tiny": (
        "openai/whisper-tiny",
        "AutoModelForSpeechSeq2Seq",
        WHISPER,
        "automatic-speech-recognition-with-past",
    ),
    "t5-small": ("google-t5/t5-small", "AutoModelForSeq2SeqLM", T5, "text2text-generation-with-past"),
    "minilm-o2": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", BERT, "feature-extraction"),
}


def shrunk(repository, loader, sizes, folder):
    transformers.set_seed(0)
    model = getattr(transformers, loader).from_config(transformers.AutoConfig.from_pretrained(repository, **sizes))
    if sizes is WHISPER:
        model.generation_config = transformers.GenerationConfig.from_pretrained(repository)
    model.float().save_pretrained(folder)
    transformers.AutoProcessor.from_pretrained(repository).save_pretrained(folder)
    return folder


def export(name, checkpoint, task, output, scratch):
    if name.endswith("genai"):
        # The builder would otherwise insist on a token for the Hub.
        source = ["-i", checkpoint] if Path(checkpoint).is_dir() else ["-m", checkpoint]
        sys.argv[1:] = [
            *source,
            "-p",
            "int4",
            "-e",
            "cpu",
            "-o",
            output,
            "-c",
            scratch,
            "--extra_options",
            "hf_token=false",
        ]
        runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
    else:
        fused = ["--library-name", "transformers", "--optimize", "O2"] if name.endswith("o2") else []
        sys.argv[1:] = ["export", "onnx", "-m", checkpoint, "--task", task, *fused, output]
        runpy.run_module("optimum.commands.optimum_cli", run_name="__main__")


folder, size, *names = sys.argv[1:]
for name in names:
    repository, loader, sizes, task = MODELS[name]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        checkpoint = shrunk(repository, loader, sizes, f"{scratch}/checkpoint") if size == "tiny" else repository
        export(name, checkpoint, task, f"{scratch}/export", f"{scratch}/cache")
        Path(scratch, "export").rename(Path(folder, name))
