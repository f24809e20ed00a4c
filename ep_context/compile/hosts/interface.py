"""What a backend and a proof ask of a host. It loads no runtime, since some compiles need none."""

import abc
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from ep_context.compile.messages import Target, Timing
from epcache_base.problems import ModelError

if TYPE_CHECKING:
    import onnx

Values = dict[str, Any]
Runner = Callable[[Mapping[str, Any]], Values]
"""Runs a model on its inputs, and returns its outputs by name."""


class Compilation(TypedDict):
    output: str
    """The file name of the EPContext model."""
    entries: dict[str, str]
    log_level: int
    optimisation: int
    large_bytes: int


class ListedDevice(TypedDict):
    """A device that a plugin of another platform compiles for. A toolchain stores these."""

    provider: str
    device_type: str
    device_id: str
    metadata: dict[str, str]
    compatibility: str
    """That of a small model which was compiled for it."""
    versions: dict[str, str]
    """Of `onnxruntime` and of the `plugin`."""


class Platform(NamedTuple):
    """Of a toolchain whose plugins are built for another system."""

    name: str
    devices: list[ListedDevice]
    obstacle: str | None
    """Why its plugins do not run on this machine."""


class Host(abc.ABC):
    """Runs one target's plugin. The plugin's own errors are raised as ONNX Runtime's are."""

    max_trial_runs = 2048
    """How many small runs a trial may make."""
    timing_slack = 1
    """How many times its allowance a timing may take, before it counts as a hang."""

    def __init__(self, target: Target) -> None:
        self.target = target

    @abc.abstractmethod
    def compile(
        self, piece: "onnx.ModelProto", source: Path, folder: Path, options: Mapping[str, str], how: Compilation
    ) -> float | None:
        """Compile `piece` into `folder`, and return how long its compiler took if the call itself takes much longer.

        The piece is saved as `source`, beside its weights. `folder` is below that one's.
        """

    def open(self, model: Path, options: Mapping[str, str]) -> Runner:
        """Load a compiled model as an application would, but with no fallback to the CPU provider."""
        raise ModelError("target_unavailable", f"Nothing here loads a result for {self.target['name']}.")

    def time(self, run: Runner, feed: Mapping[str, Any], seconds: float) -> Timing | str:
        """Return the median time of a model that is open on this host, or why `seconds` do not give one."""
        return "cannot be timed here"

    def machine(self) -> str | None:
        """Return what a latency calls the machine that it was taken on; None if that is emulated."""
        return ""
