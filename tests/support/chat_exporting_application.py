"""Export tiny chat models with onnxruntime-genai's builder, in one process: FOLDER ARCHITECTURE-PRECISION..."""

import runpy
import sys
import tempfile
from pathlib import Path

import torch
import transformers

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Weights as small as the default ones would repeat one token, whatever the cache holds.
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "initializer_range": 0.15}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 512}
SIZES |= {"vocab_size": 320, "pad_token_id": 2, "bos_token_id": 1, "eos_token_id": 2}
WINDOWED = {"sliding_window": 24, "query_pre_attn_scalar": 16}
LONG_ROPE = {
    "type": "longrope",
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 8,
    "long_factor": [3.0] * 8,
}
ARCHITECTURES = {
    "llama": ("llama", {"tie_word_embeddings": True, "vocab_size": 49152}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "phi2": ("phi", {"num_key_value_heads": 4, "hidden_size": 128, "head_dim": 32}),
    "phi3": ("phi3", {"original_max_position_embeddings": 512}),
    "phi4": ("phi3", {"original_max_position_embeddings": 128, "rope_parameters": LONG_ROPE}),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", WINDOWED),
}

folder, *names = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
for name in names:
    architecture, precision = name.split("-")
    kind, own = ARCHITECTURES[architecture]
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SIZES | own))
    with tempfile.TemporaryDirectory(dir=folder) as scratch, torch.no_grad():
        for weight in (each for each in model.parameters() if each.ndim == 1):  # or every norm and bias is the same
            weight += 0.1 * torch.randn_like(weight)
        model.float().save_pretrained(f"{scratch}/checkpoint")
        tokenizer.save_pretrained(f"{scratch}/checkpoint")
        sys.argv[1:] = ["-i", f"{scratch}/checkpoint", "-p", precision, "-e", "cpu", "-o", f"{scratch}/export"]
        sys.argv += ["-c", f"{scratch}/cache", "--extra_options", "hf_token=false"]
        runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
        Path(scratch, "export").rename(Path(folder, name))
