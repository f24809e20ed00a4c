"""Folders from optimum's exporter, compiled, run by the manual's recipes as their sources do."""

import wave

import numpy as np
import pytest

from support import runtimes, stock
from support.servers import AVX2, epcache_json

LLAMA, WHISPER, T5, BERT = NAMES = ("smollm2-optimum", "whisper-tiny", "t5-small", "minilm-o2")
USED = {
    LLAMA: ["model.onnx"],
    WHISPER: ["decoder_model_merged.onnx", "encoder_model.onnx"],
    T5: ["decoder_model.onnx", "decoder_with_past_model.onnx", "encoder_model.onnx"],
    BERT: ["model.onnx"],
}
TEXT = "One, two, three, four, five, six, seven, eight, nine, ten"


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    runtimes.export(folder, "tiny", *NAMES)
    return folder


@pytest.fixture(scope="module")
def seen(exports, server, tmp_path_factory):
    """Each model's results and outputs. One process runs them all, since importing PyTorch is the slow part."""
    folder = tmp_path_factory.mktemp("compiled")
    with wave.open(str(folder / "chirp.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((9000 * np.sin(np.arange(32000) ** 2 / 30000)).astype(np.int16).tobytes())
    results, cases = {}, []
    for name in NAMES:
        (folder / name).mkdir()
        options = ["--target", AVX2, "--server", server.url, *(f"--include={path}" for path in USED[name])]
        results[name] = epcache_json("compile", exports / name, "-o", folder / name / "out", *options)["models"]
        cases.append(
            runtimes.Case(name, exports / name, folder / name, folder / "chirp.wav" if name == WHISPER else TEXT)
        )
    return {
        name: {"results": results[name], **each} for name, each in zip(NAMES, runtimes.consume(*cases), strict=True)
    }


@pytest.mark.parametrize("name", NAMES)
def test_every_model_is_proven_and_runs_on_the_plugin(seen, name):
    proofs = {path: result["report"]["proof"]["verified"] for path, result in seen[name]["results"].items()}
    assert proofs == dict.fromkeys(USED[name], "outputs")
    assert seen[name]["compiled"]["providers"] == [stock.OPENVINO] * len(USED[name])


@pytest.mark.parametrize("name", [LLAMA, WHISPER, T5])
def test_it_generates_what_its_source_does(seen, name):
    source, compiled = seen[name]["source"], seen[name]["compiled"]
    assert (compiled["values"], compiled["text"]) == (source["values"], source["text"])
    assert len(set(source["values"])) > 3


def test_features_are_those_of_the_source(seen):
    stock.assert_close([np.array(seen[BERT]["compiled"]["values"])], [np.array(seen[BERT]["source"]["values"])])
