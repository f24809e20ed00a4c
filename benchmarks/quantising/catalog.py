"""The models, each with real inputs to calibrate on and others that no quantiser sees."""

import io
import re
import subprocess
import wave
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np

from benchmarks.real_models import CACHE, Feed, inputs
from benchmarks.real_models.sources import Source, hub, optimum, pytorch, short_whisper_encoder, wheel_member

CALIBRATION, UNSEEN = 32, 64
_LENGTH = 64
_PHOTOS = (
    ("astronaut.png", "coffee.png", "rocket.jpg", "camera.png", "motorcycle_left.png", "coins.png"),
    ("chelsea.png", "hubble_deep_field.jpg", "ihc.png", "clock_motion.png", "retina.jpg", "brick.png"),
)


class Model(NamedTuple):
    name: str
    source: Source
    make_feeds: Callable[[], list[Feed]]
    """Those to calibrate on come first."""
    unseen: int = UNSEEN
    """How many of the others the emulator runs."""

    @property
    def folder(self) -> Path:
        return CACHE / "quantising" / self.name


def sentences() -> list[str]:
    """English that every machine has: the sentences of Python's reference, shuffled."""
    prose = " ".join(" ".join(topics[name].split()) for name in sorted(topics))
    found = list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][A-Za-z ,-]{30,240}\.", prose)))
    return [found[each] for each in np.random.default_rng(0).permutation(len(found))[: CALIBRATION + UNSEEN]]


def tokens(repository: str, *more: str) -> list[Feed]:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    rows = [tokenizer(each, padding="max_length", truncation=True, max_length=_LENGTH) for each in sentences()]
    names = ("input_ids", "attention_mask", *more)
    return [{name: np.array([row.get(name, [0] * _LENGTH)], np.int64) for name in names} for row in rows]


def crops(mean: Any, deviation: Any) -> list[Feed]:
    """Parts of photos. The unseen ones are of other photos."""
    from PIL import Image

    random, arrays = np.random.default_rng(0), []
    for names, count in zip(_PHOTOS, (CALIBRATION, UNSEEN), strict=True):
        for number in range(count):
            data = wheel_member(inputs.SCIKIT_IMAGE, f"skimage/data/{names[number % len(names)]}")
            photo = Image.open(io.BytesIO(data)).convert("RGB")
            side = int(min(photo.size) * random.uniform(0.5, 1))
            left, top = (int(random.integers(size - side + 1)) for size in photo.size)
            pixels = np.asarray(photo.resize((224, 224), box=(left, top, left + side, top + side))) / 255
            arrays.append(((pixels - mean) / deviation).transpose(2, 0, 1))
    return inputs.named("pixel_values", arrays)


def spoken() -> list[Feed]:
    """Two seconds of each sentence, in several voices."""
    import transformers

    clips, voices = [], ("en-us", "en-gb+f3", "en-us+m3", "en-gb-scotland", "en-us+f2")
    for number, text in enumerate(sentences()):
        sound = subprocess.check_output(["espeak-ng", "--stdout", "-v", voices[number % len(voices)], text])
        with wave.open(io.BytesIO(sound)) as file:
            rate, samples = file.getframerate(), np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
        clips.append(np.interp(np.arange(32000) * rate / 16000, np.arange(len(samples)), samples, right=0))
    features = transformers.WhisperFeatureExtractor()(clips, sampling_rate=16000).input_features
    return inputs.named("input_features", (each[:, :200] for each in features))


_SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_MPNET, _MINILM = "sentence-transformers/all-mpnet-base-v2", "Xenova/all-MiniLM-L6-v2"
_RANKER, _NAMES = "cross-encoder/ms-marco-MiniLM-L6-v2", "dslim/bert-base-NER"
_BATCH, _TEXT = {0: "batch"}, {0: "batch", 1: "length"}
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

MODELS = (
    Model("sst-2", pytorch("dynamo", _SST2, "AutoModelForSequenceClassification", _TEXT), lambda: tokens(_SST2)),
    Model("mpnet", pytorch("TorchScript", _MPNET, "AutoModel", _TEXT), lambda: tokens(_MPNET), 16),
    Model("minilm", hub("optimum", _MINILM, "onnx/model.onnx"), lambda: tokens(_MINILM, "token_type_ids"), 16),
    Model(
        "resnet-50",
        pytorch("TorchScript", "microsoft/resnet-50", "AutoModelForImageClassification", _BATCH),
        lambda: crops(*_IMAGENET),
        12,
    ),
    Model(
        "vit",
        pytorch("TorchScript", "google/vit-base-patch16-224", "AutoModelForImageClassification", _BATCH),
        lambda: crops(0.5, 0.5),
        4,
    ),
    Model("whisper", pytorch("dynamo", "openai/whisper-tiny", "AutoModel", _BATCH, short_whisper_encoder), spoken, 16),
    # The quantiser was not developed on these.
    Model(
        "reranker",
        pytorch("dynamo", _RANKER, "AutoModelForSequenceClassification", _TEXT),
        lambda: tokens(_RANKER, "token_type_ids"),
        16,
    ),
    Model(
        "name_tagger", pytorch("dynamo", _NAMES, "AutoModelForTokenClassification", _TEXT), lambda: tokens(_NAMES), 8
    ),
    Model("e5", optimum("intfloat/e5-small-v2", "feature-extraction"), lambda: tokens(_RANKER, "token_type_ids"), 16),
)
