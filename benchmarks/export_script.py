# /// script
# dependencies = ["onnx", "onnxscript", "torch", "transformers"]
# ///
"""Export ResNet-50 and GPT-2 from the Hugging Face Hub into the folder that is named."""

import os
import sys
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
import transformers


class Logits(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Any) -> Any:
        return self.model(x).logits


folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
resnet = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
gpt2 = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2", use_cache=False)
for name, model, example in (
    ("resnet50", resnet, torch.rand(1, 3, 224, 224)),
    ("gpt2", gpt2, torch.ones(1, 64).long()),
):
    torch.onnx.export(Logits(model).eval(), (example,), folder / "partial.onnx", external_data=False)
    (folder / "partial.onnx").replace(folder / f"{name}.onnx")
