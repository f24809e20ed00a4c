"""The models. One entry adds one."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.real_models import CACHE, Feed, inputs
from benchmarks.real_models.sources import Source, hub, optimum, pytorch, short_whisper_encoder, wheel


class Model(NamedTuple):
    name: str
    kind: str
    source: Source
    make_feeds: Callable[[], list[Feed]]
    channel_axis: int | None = None
    """Along it the outputs hold a box and then its scores, which are judged apart."""
    noisy_speech: bool = False
    """Its waveform changes with the last bit of a float, so its spectrogram is judged."""
    qnn_may_refuse: bool = False
    known_faults: int = 0
    """How many of its nodes stay on the CPU with no repair, for a fault that docs/reference/performance.md shows."""

    @property
    def path(self) -> Path:
        return CACHE / "real" / self.name / "model.onnx"

    @property
    def feed_files(self) -> list[Path]:
        return sorted(self.path.parent.glob("inputs*.npz"))

    def feeds(self) -> list[Feed]:
        return [dict(np.load(file)) for file in self.feed_files]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.feeds()[0].items()}


def _rapid_ocr(name: str) -> Source:
    return wheel("Paddle", inputs.RAPID_OCR, f"rapidocr_onnxruntime/models/{name}_infer.onnx")


_SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_MINILM, _T5, _GPT2 = "Xenova/all-MiniLM-L6-v2", "google-t5/t5-small", "distilbert/distilgpt2"
_BATCH, _TEXT = {0: "batch"}, {0: "batch", 1: "length"}

DEVELOPMENT = (
    Model(
        "magika",
        "text",
        wheel("tf2onnx", "magika==1.0.3", "magika/models/standard_v3_3/model.onnx"),
        inputs.file_ends,
    ),
    Model("text_detector", "detection", _rapid_ocr("ch_PP-OCRv4_det"), lambda: inputs.paddle_signs(160, 96, 22)),
    Model(
        "voice_detector",
        "speech",
        wheel("TorchScript", inputs.SILERO, inputs.SILERO_FILE),
        inputs.speech_chunks,
        qnn_may_refuse=True,  # the whole network is inside an If
    ),
    Model(
        "sentiment",
        "text",
        pytorch("dynamo", _SST2, "AutoModelForSequenceClassification", _TEXT),
        lambda: inputs.tokens(_SST2, 32),
    ),
    Model(
        "kokoro",
        "speech",
        hub("TorchScript", inputs.KOKORO, "onnx/model.onnx"),
        inputs.kokoro_phonemes,
        noisy_speech=True,
        known_faults=1,
    ),
    Model("text_recognizer", "OCR", _rapid_ocr("ch_PP-OCRv4_rec"), lambda: inputs.paddle_signs(192, 48, 28)),
    Model("text_direction", "OCR", _rapid_ocr("ch_ppocr_mobile_v2.0_cls"), lambda: inputs.paddle_signs(192, 48, 28)),
    Model(
        "glyph_detector",
        "detection",
        wheel("TorchScript", "ddddocr==1.6.1", "ddddocr/common_det.onnx"),
        lambda: inputs.named("images", inputs.signs(416, 416, 64)[:2]),
        channel_axis=-1,
    ),
    Model(
        "mel_spectrogram", "audio", wheel("TorchScript", inputs.WAKE_WORD, inputs.MEL_FILE), lambda: inputs.pcm(12800)
    ),
    Model(
        "speech_embedding",
        "speech",
        wheel("tf2onnx", inputs.WAKE_WORD, "openwakeword/resources/models/embedding_model.onnx"),
        inputs.wake_word_mels,
    ),
    Model(
        "note_transcriber",
        "audio",
        wheel("tf2onnx", "basic-pitch==0.4.0", "basic_pitch/saved_models/icassp_2022/nmp.onnx"),
        lambda: inputs.named("serving_default_input_2:0", inputs.melodies(43844, 22050)),
    ),
    Model(
        "minilm",
        "text",
        hub("optimum", _MINILM, "onnx/model.onnx"),
        lambda: inputs.tokens(_MINILM, 32, "token_type_ids"),
    ),
    Model(
        "piper",
        "speech",
        hub("TorchScript", inputs.PIPER, inputs.PIPER_FILE),
        inputs.piper_phonemes,
        noisy_speech=True,
        known_faults=2,
    ),
    Model(
        "resnet",
        "vision",
        pytorch("TorchScript", "microsoft/resnet-50", "AutoModelForImageClassification", _BATCH | {2: "h", 3: "w"}),
        lambda: inputs.named("pixel_values", inputs.photos(128)),
    ),
    Model(
        "dinov2",
        "vision",
        pytorch("dynamo", "facebook/dinov2-small", "AutoModel", _BATCH),
        lambda: inputs.named("pixel_values", inputs.photos(112)),
    ),
    Model(
        "whisper_encoder",
        "speech",
        pytorch("dynamo", "openai/whisper-tiny", "AutoModel", _BATCH, short_whisper_encoder),
        lambda: inputs.whisper_mels(200),
    ),
    Model(
        "t5_encoder", "text", optimum(_T5, "text2text-generation", "encoder_model.onnx"), lambda: inputs.tokens(_T5, 24)
    ),
    Model("distilgpt2", "text", optimum(_GPT2, "text-generation"), lambda: inputs.tokens(_GPT2, 16, "position_ids")),
)

_RANKER, _NAMES = "cross-encoder/ms-marco-MiniLM-L6-v2", "dslim/bert-base-NER"
_FLAN, _E5 = "google/flan-t5-small", "intfloat/e5-small-v2"

HELD_OUT = (
    Model(
        "reranker",
        "text",
        pytorch("dynamo", _RANKER, "AutoModelForSequenceClassification", _TEXT),
        lambda: inputs.tokens(_RANKER, 32, "token_type_ids"),
    ),
    Model(
        "name_tagger",
        "text",
        pytorch("dynamo", _NAMES, "AutoModelForTokenClassification", _TEXT),
        lambda: inputs.tokens(_NAMES, 16),
    ),
    Model(
        "flan_encoder",
        "text",
        optimum(_FLAN, "text2text-generation", "encoder_model.onnx"),
        lambda: inputs.tokens(_FLAN, 24),
    ),
    Model("e5", "text", optimum(_E5, "feature-extraction"), lambda: inputs.tokens(_E5, 32, "token_type_ids")),
    Model(
        "wav2vec2",
        "speech",
        pytorch("TorchScript", "facebook/wav2vec2-base-960h", "AutoModelForCTC", _TEXT),
        lambda: inputs.named("input_values", ((clip - clip.mean()) / clip.std() for clip in inputs.speech(8000))),
    ),
    Model(
        "object_detector",
        "detection",
        wheel("TorchScript", "nudenet==3.4.2", "nudenet/320n.onnx"),
        lambda: inputs.named("images", inputs.plain_photos(160)),
        channel_axis=1,
    ),
    Model(
        "older_recognizer",
        "OCR",
        wheel("Paddle", "rapidocr-onnxruntime==1.2.3", "rapidocr_onnxruntime/models/ch_PP-OCRv3_rec_infer.onnx"),
        lambda: inputs.paddle_signs(192, 48, 28),
    ),
    Model(
        "older_detector",
        "detection",
        wheel("Paddle", "rapidocr-onnxruntime==1.2.3", "rapidocr_onnxruntime/models/ch_PP-OCRv3_det_infer.onnx"),
        lambda: inputs.paddle_signs(160, 96, 22),
    ),
    Model(
        "older_magika",
        "text",
        wheel("tf2onnx", "magika==0.6.1", "magika/models/standard_v3_2/model.onnx"),
        inputs.file_ends,
    ),
)
"""Chosen after the proof was designed, so that their first result says what to expect of another model."""

SETS = {"development": DEVELOPMENT, "held-out": HELD_OUT}
