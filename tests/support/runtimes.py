"""The stock exporters and consumers of whole folders, in the environments that `make exporters` installs."""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from . import stock

ROOT = Path(__file__).parents[2]
USES = {
    "smollm2-genai": ("genai", ["onnxruntime-genai"]),
    "smollm2-optimum": ("optimum", ["optimum", "Text generation"]),
    "whisper-tiny": ("optimum", ["optimum", "Speech to text"]),
    "t5-small": ("optimum", ["optimum", "Text to text"]),
    "minilm-o2": ("optimum", ["optimum", "Feature extraction"]),
}
"""The application that runs each model, and the sections of the manual whose code opens it."""


class Case(NamedTuple):
    name: str
    source: Path
    folder: Path
    """The folder that has the compiled one as `out`."""
    input: str
    """A text, or the path of a WAV file."""
    count: int = 12


def recipe(heading, language="python"):
    """The first block of code under a heading of the manual."""
    page = (ROOT / "docs/guides/runtimes.md").read_text()
    return re.search(rf"^#+ {heading}\n.*?```{language}\n(.*?)```", page, re.S | re.M)[1]


def export(folder, size, *names):
    """Make `folder / name` for each of one tool's models. `size` is `real` or `tiny`."""
    _run([_python(names[0]), "-P", _script("exporting"), folder, size, *names])


def export_chat_models(folder, *names):
    """Make `folder / name` for each tiny model, whose name is an architecture and a precision."""
    _run([_python("genai"), "-P", _script("chat_exporting"), folder, *names])


def chat(cases, provider=stock.QNN):
    """For each case, how each of its chats went in the stock onnxruntime-genai.

    A case has a `source` folder, a `compiled` one, `chats` as lists of turns, and the `steps` after each turn.
    """
    plugin = "onnxruntime_qnn" if provider == stock.QNN else "onnxruntime_ep_openvino"
    launcher = stock.launcher_for(provider)
    with tempfile.TemporaryDirectory() as folder:
        request = {"provider": provider, "plugin": plugin, "cases": cases}
        Path(folder, "request").write_text(json.dumps(request, default=str))
        command = [*launcher, _python("genai"), "-P", _script("chat"), f"{folder}/request", f"{folder}/seen"]
        _run(command, HOME=folder, ONEDNN_MAX_CPU_ISA="AVX2")
        return json.loads(Path(folder, "seen").read_text())


def chat_by_the_manual(folder, code=None):
    """What the manual's chat prints in the folder that has `out`."""
    return _run([_python("genai"), "-P", "-c", code or recipe("A chat model on an NPU")], folder, HOME=str(folder))


def consume(*cases):
    """For each case of one application, what its `source` and its `compiled` folder gave there."""
    application = USES[cases[0].name][0]
    command = [*stock.on_intel(), _python(cases[0].name), "-P", _script(application)]
    listed = [case._asdict() | {"recipe": "".join(map(recipe, USES[case.name][1]))} for case in cases]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "request").write_text(json.dumps({"cases": listed}, default=str))
        command += [f"{folder}/request", f"{folder}/seen"]
        _run(command, HOME=folder, PYTHONPATH=f"{ROOT}:{ROOT / 'client'}", ONEDNN_MAX_CPU_ISA="AVX2")
        return json.loads(Path(folder, "seen").read_text())


def _python(name):
    environment = ROOT / ".tools" / ("genai" if name.endswith("genai") else "optimum")
    if not (environment / "installed").exists():
        pytest.skip("needs the tools that `make exporters` installs")
    return environment / "bin" / "python"


def _script(name):
    return Path(__file__).with_name(f"{name}_application.py")


def _run(command, cwd=None, **variables):
    done = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout
