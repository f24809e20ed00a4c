"""Realistic inputs, prepared as each model's own pipeline does. A function returns a few feeds of one shape."""

import io
import json
import subprocess
import wave
from collections.abc import Iterable
from typing import Any

import numpy as np

from benchmarks.real_models import Feed, sources

RAPID_OCR, SILERO, WAKE_WORD = "rapidocr-onnxruntime==1.4.4", "silero-vad==6.3", "openwakeword==0.4.0"
SILERO_FILE, MEL_FILE = "silero_vad/data/silero_vad.onnx", "openwakeword/resources/models/melspectrogram.onnx"
KOKORO, PIPER = "onnx-community/Kokoro-82M-v1.0-ONNX", "rhasspy/piper-voices"
PIPER_FILE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

SCIKIT_IMAGE = "scikit-image==0.25.2"
_RATE = 16000
_SENTENCES = (
    "The train left forty minutes late, and nobody at the station could tell us why or when the next one would come.",
    "What a lovely little bakery: warm bread, kind people, and the best coffee that I have had all year.",
    "It works, although the battery is only fair.",
)
_LABELS = (("Gate B27", "Boards 18:45"), ("Oat milk 1L", "EUR 2.39"), ("Platform 9", "Mind the gap"))


def named(name: str, arrays: Iterable[Any]) -> list[Feed]:
    """Make a batch of one from each array."""
    return [{name: np.ascontiguousarray(array[None], np.float32)} for array in arrays]


def tokens(repository: str, length: int, *more: str) -> list[Feed]:
    """`more` names inputs besides the ids and the mask."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    feeds = []
    for sentence in _SENTENCES:
        known = {"position_ids": range(length), "token_type_ids": [0] * length}
        known |= dict(tokenizer(sentence, padding="max_length", truncation=True, max_length=length))
        feeds.append({name: np.array([known[name]], np.int64) for name in ("input_ids", "attention_mask", *more)})
    return feeds


def file_ends() -> list[Feed]:
    """The first and last KiB of a Python module, a JSON document and a photo."""
    files = (
        sources.wheel_member(RAPID_OCR, "rapidocr_onnxruntime/main.py"),
        sources.wheel_member("magika==1.0.3", "magika/config/content_types_kb.min.json"),
        sources.wheel_member(SCIKIT_IMAGE, "skimage/data/rocket.jpg"),
    )
    return [{"bytes": np.array([[*data.lstrip()[:1024], *data.rstrip()[-1024:]]], np.int32)} for data in files]


def plain_photos(side: int) -> list[Any]:
    """Channels first, from 0 to 1."""
    from PIL import Image, ImageOps

    arrays = []
    for name in ("chelsea.png", "coffee.png", "astronaut.png"):
        photo = Image.open(io.BytesIO(sources.wheel_member(SCIKIT_IMAGE, f"skimage/data/{name}")))
        arrays.append(np.asarray(ImageOps.fit(photo.convert("RGB"), (side, side))).transpose(2, 0, 1) / 255)
    return arrays


def photos(side: int) -> list[Any]:
    """Normalised as for ImageNet."""
    mean, deviation = np.reshape([(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)], (2, 3, 1, 1))
    return [(photo - mean) / deviation for photo in plain_photos(side)]


def signs(width: int, height: int, font_size: int) -> list[Any]:
    """Printed text, as many lines as fit. Channels first, from 0 to 255."""
    from PIL import Image, ImageDraw

    arrays = []
    for lines, paper, ink in zip(_LABELS, ("white", "wheat", "navy"), ("black", "maroon", "white"), strict=True):
        sign = Image.new("RGB", (width, height), paper)
        text = "\n".join(lines[: max(1, height // (2 * font_size))])
        ImageDraw.Draw(sign).text((8, 8), text, ink, font_size=font_size, spacing=font_size)
        arrays.append(np.asarray(sign).transpose(2, 0, 1))
    return arrays


def paddle_signs(width: int, height: int, font_size: int) -> list[Feed]:
    return named("x", (sign / 127.5 - 1 for sign in signs(width, height, font_size)))


def speech(samples: int) -> list[Any]:
    """At 16 kHz, from -1 to 1. The last is one word and then digital silence, as in a padded clip."""
    clips = []
    for voice, text in (("en-us", _SENTENCES[0]), ("en-gb+f3", _SENTENCES[1]), ("en-us+m3", "Stop.")):
        with wave.open(io.BytesIO(subprocess.check_output(["espeak-ng", "--stdout", "-v", voice, text]))) as file:
            rate, sound = file.getframerate(), np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
        times = np.arange(samples) * rate / _RATE
        clips.append(np.interp(times, np.arange(len(sound)), sound, right=0).astype(np.float32))
    return clips


def speech_chunks() -> list[Feed]:
    """A chunk of each clip, with the state that the chunks before it have left."""
    session, feeds = _session(sources.wheel_member(SILERO, SILERO_FILE)), []
    for clip, chunks in zip(speech(_RATE), (12, 1, 20), strict=True):
        state = np.zeros((2, 1, 128), np.float32)
        for start in range(0, 512 * chunks, 512):
            feed = {"input": clip[None, start : start + 576], "state": state, "sr": np.array(_RATE)}
            _, state = session.run(None, feed)
        feeds.append(feed)
    return feeds


def pcm(samples: int) -> list[Feed]:
    """openWakeWord takes 16-bit samples as floats, unscaled."""
    return named("input", (np.round(clip * 32767) for clip in speech(samples)))


def wake_word_mels() -> list[Feed]:
    session = _session(sources.wheel_member(WAKE_WORD, MEL_FILE))
    return named("input_1", (session.run(None, feed)[0][0, 0, :76, :, None] / 10 + 2 for feed in pcm(_RATE)))


def whisper_mels(frames: int) -> list[Feed]:
    import transformers

    features = transformers.WhisperFeatureExtractor()(speech(160 * frames), sampling_rate=_RATE).input_features
    return named("input_features", (each[:, :frames] for each in features))


def melodies(samples: int, rate: int) -> list[Any]:
    """Plucked notes that ring on, over a little noise."""
    seconds, clips = np.arange(samples) / rate, []
    for notes in ((60, 64, 67, 72), (45, 57, 52, 61)):
        clip = np.random.default_rng(0).normal(0, 1e-3, samples)
        for beat, note in enumerate(notes):
            age, pitch = np.maximum(seconds - 0.4 * beat, 0), 440 * 2 ** ((note - 69) / 12)
            clip += sum(np.sin(2 * np.pi * pitch * n * age) * np.exp(-2 * n * age) / (5 * n) for n in range(1, 7))
        clips.append(clip[:, None])
    return clips


def kokoro_phonemes() -> list[Feed]:
    """Real voices, from its makers' npm package: a made-up style gives a roar far above full scale."""
    ids, feeds = json.loads(sources.hub_file(KOKORO, "tokenizer.json").read_text())["model"]["vocab"], []
    for voice, word in (("af_heart", "θˈæŋks"), ("am_michael", "ɹˈɛdi?")):  # noqa: RUF001
        styles = np.frombuffer(sources.npm_member("kokoro-js@1.2.1", f"voices/{voice}.bin"), np.float32)
        row, style = [0, *map(ids.get, word), 0], styles.reshape(-1, 1, 256)[len(word)]  # one for each length
        feeds.append({"input_ids": np.array([row]), "style": style, "speed": np.ones(1, np.float32)})
    return feeds


def piper_phonemes() -> list[Feed]:
    """Both scales of noise are 0, so that the speech is the same in every run."""
    ids = json.loads(sources.hub_file(PIPER, f"{PIPER_FILE}.json").read_text())["phoneme_id_map"]
    rows = [[ids[sound][0] for sound in "_".join(f"^{word}$")] for word in ("θˈæŋks", "ɹˈɛdi?")]  # noqa: RUF001
    scales = np.array([0, 1, 0], np.float32)
    return [{"input": np.array([row]), "input_lengths": np.array([len(row)]), "scales": scales} for row in rows]


def _session(model: bytes) -> Any:
    import onnxruntime as ort

    return ort.InferenceSession(model, providers=["CPUExecutionProvider"])
