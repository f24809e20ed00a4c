"""What an agent and its server say to each other. Each side passes over fields that it does not know."""

from typing import Annotated, Literal

from pydantic import AfterValidator, ConfigDict, Field

from epcache_base.paths import is_portable
from epcache_client.protocol.builds import Digest, File
from epcache_client.protocol.models import Device, Machine
from epcache_client.protocol.spec import OpenModel

MAX_LOG_CHARACTERS = 256 << 10
MAX_DETAIL_CHARACTERS = 4000
MAX_FILES = 1000


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("it must be printable text")
    return text


def _file_name(name: str) -> str:
    if "/" in name or "\\" in name or name in ("", ".", "..") or not is_portable(name):
        raise ValueError("it must be the name of a file, with no folder")
    return name


Label = Annotated[str, Field(max_length=200), AfterValidator(_printable)]
FileName = Annotated[str, AfterValidator(_file_name)]
Seconds = Annotated[float, Field(ge=0, le=1e9, allow_inf_nan=False)]


class Announcement(OpenModel):
    """What an agent has."""

    name: Annotated[Label, Field(min_length=1)]
    machine: Machine
    """With its real devices."""
    compilers: list[Device] = Field(default=[], max_length=32)
    """The devices that only compile for other hardware, or emulate it."""
    cpu: Label = ""
    is_emulated: bool = False
    """Whether an emulator runs its processes, which makes their times worthless."""
    memory: int = Field(gt=0, lt=2**63)
    targets: list[Label] = Field(default=[], max_length=100)
    """The names or patterns of the targets that it builds. With none, it builds all that its devices have."""

    @property
    def devices(self) -> list[Device]:
        """A call names one by its position here."""
        return [*self.machine.devices, *self.compilers]


class Joined(OpenModel):
    id: str
    targets: list[str]
    silence_seconds: float
    """An agent that the server has not heard from for so long loses its task."""


class Progress(OpenModel):
    """The ids of the task and of the call that an agent knows of."""

    task: str | None = None
    call: str | None = None


class Compilation(OpenModel):
    output: FileName
    entries: dict[str, str]
    """The session's configuration."""
    log_level: int
    optimisation: int
    large_bytes: int
    """The size from which a tensor goes into a file of its own."""


class Call(OpenModel):
    """With `compilation`, compile the model. Otherwise load it, and run it on the `inputs` if there are any."""

    id: str
    process: str
    """Calls with another value than the one before get a new process."""
    device: int
    options: dict[str, str]
    model: FileName
    files: list[File]
    compilation: Compilation | None = None
    inputs: FileName | None = None
    timing_seconds: Seconds | None = None
    """Time the runs for at most so long, and return no outputs."""
    seconds: Seconds | None = None
    """After so long, the work counts as hanging."""
    memory: int | None = None
    """The heap that the build's memory budget allows the work. The agent's own limit holds too."""


class Assignment(OpenModel):
    task: str | None
    """While this stays the same, the agent may keep the files of earlier calls."""
    call: Call | None


class Timing(OpenModel):
    seconds: Seconds
    """The median."""
    runs: int


Outcome = Literal["done", "error", "crashed", "killed", "hung", "out_of_time", "out_of_memory", "unable"]


class Answer(OpenModel):
    model_config = ConfigDict(str_max_length=MAX_LOG_CHARACTERS)

    outcome: Outcome
    """`error` is the provider's refusal. `hung` is past the call's time, and `out_of_time` past the agent's own limit.
    `unable` is the machine's fault, such as a full disk."""
    detail: str = Field(default="", max_length=MAX_DETAIL_CHARACTERS)
    log: str = ""
    files: dict[FileName, Digest] = Field(default={}, max_length=MAX_FILES)
    seconds: Seconds = 0
    load_seconds: Seconds | None = None
    timing: Timing | None = None
    peak_heap_bytes: int = 0
