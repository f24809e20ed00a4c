"""How a step has an agent compile or run a model. It has no network: it leaves a file, and its worker passes that on.

This module is light on purpose: the serving process imports it.
"""

import json
import os
import secrets
import signal
import time
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

from ep_context.compile.hosts.interface import Compilation
from ep_context.compile.messages import Timing

# In the step's working folder.
CALL_FILE = "call.json"
ANSWER_FILE = "answer.json"

_POLL_SECONDS = 0.005
_LEAST_SECONDS = 0.001


class Call(TypedDict):
    """With `compilation`, compile the model. Otherwise load it, and run it on the `inputs` if there are any."""

    model: str
    files: dict[str, str]
    """For each name that the agent is to give a file, the model's and the inputs' included, its path here."""
    options: dict[str, str]
    output_folder: str
    """Where the files of the answer are to lie."""
    compilation: NotRequired[Compilation]
    inputs: NotRequired[str]
    timing_seconds: NotRequired[float]
    """Time the runs for at most so long, and return no outputs."""
    process: NotRequired[str]
    seconds: NotRequired[float | None]
    """`call_agent` sets these two."""


class Answer(TypedDict):
    """The worker ends the step in place of any other outcome, as a crash or a limit would here."""

    outcome: Literal["done", "error"]
    detail: str
    log: str
    seconds: float
    load_seconds: float | None
    timing: Timing | None


_process_names: dict[int, str] = {}


def call_agent(call: Call) -> Answer:
    """Return the agent's answer, and print what its provider logged.

    The agent takes over the step's alarm, so a slow or broken network cannot look like a model that hangs.
    """
    left, _ = signal.setitimer(signal.ITIMER_REAL, 0)
    process = _process_names.setdefault(os.getpid(), secrets.token_hex(8))
    partial, answer_file = Path(f"{CALL_FILE}.partial"), Path(ANSWER_FILE)
    answer_file.unlink(missing_ok=True)
    partial.write_text(json.dumps({**call, "process": process, "seconds": left or None}))
    partial.replace(CALL_FILE)
    while not answer_file.exists():
        time.sleep(_POLL_SECONDS)
    answer: Answer = json.loads(answer_file.read_bytes())
    os.write(2, answer["log"].encode(errors="replace"))
    if left:
        signal.setitimer(signal.ITIMER_REAL, max(left - answer["seconds"], _LEAST_SECONDS))
    return answer
