"""What the client asks of a vendor. It loads no vendor's library, and a `device` is one of ONNX Runtime's."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple


class ProviderChoice(NamedTuple):
    provider: str
    device: str
    options: dict[str, str]


class Vendor:
    """As it is, it stands for any provider that has no folder here."""

    provider = ""
    package = ""
    """The module that has its plugin."""
    needs = ""
    """A sentence on the machines where that plugin has a device."""
    npu_options: Mapping[str, str] = {}
    """The provider options that its NPU gets by default."""
    run_time_options: Mapping[str, str | None] = {}
    """The options that change no blob, each with the values that a server hands on. It names no path to a machine."""
    library_options: Mapping[str, str] = {}
    """The options that name a library of the machine's own, each with the package's function that finds it."""
    kind_key: str | None = None
    """The key of `ep_metadata` whose value begins with a real device's kind, in capitals."""
    has_emulator = False
    """Whether a device that is not an NPU only emulates one."""
    can_rate_blobs = True
    """Whether the provider's check of a compatibility string may be called."""
    telemetry_opt_outs: Mapping[str, str] = {}
    variables: Sequence[str] = ()
    """The environment variables that change which blobs load. The first is part of a machine's identity."""

    @property
    def distribution(self) -> str:
        """What to install for its plugin."""
        return self.package.replace("_", "-")

    def owns(self, device: Any) -> bool:
        """Return whether the device is of this vendor's plugin."""
        return bool(device.ep_name == self.provider)

    def is_alias(self, device: Any) -> bool:
        """Return whether the device only stands for others."""
        return False

    def choice_for(self, target: str, precision: str | None) -> ProviderChoice | None:
        """Return what the name of one of its built-in targets means; None for any other name."""
        return None

    def options_for(self, kind: str, precision: str | None) -> dict[str, str]:
        """Return the options with which a real device of this kind compiles a source."""
        return {}

    def on_this_system(self, options: dict[str, str], kind: str, libraries: Iterable[str | None]) -> dict[str, str]:
        """Return options whose paths are this machine's. `libraries` are the places where its plugin may lie."""
        return options

    def portable(self, options: Mapping[str, str], kind: str) -> dict[str, str]:
        """Return options that name no library, and so work on any system."""
        return dict(options)

    def hardware_in(self, compatibility: str, kind: str) -> dict[str, str | None]:
        """Return the fields of a `Device` that the compatibility string of something it compiled tells."""
        return {}

    def distance(self, options: Mapping[str, str], device: Mapping[str, Any]) -> int | None:
        """Return how far a result with these options is from a `Device`, from 0 on; None if it cannot load there."""
        return 0

    def narrowness(self, options: Mapping[str, str]) -> int:
        """Return a number that is higher the fewer of today's devices load a result with these options."""
        return 0

    def system_details(self, device: Any) -> dict[str, str]:
        """Return what the operating system tells of the hardware."""
        return {}

    def cross_compiler_name(self, library: Path) -> str | None:
        """Return the name under which the plugin lists the devices that it only compiles for; None if it has none."""
        return None

    def is_cross_compiler(self, device: Any) -> bool:
        """Return whether the device is one of those."""
        return False

    def computes_in_float32(self, choice: ProviderChoice) -> bool:
        """Return whether a float model keeps its precision."""
        return choice.device == "cpu"

    def unseen_fault(self, operators: Collection[str]) -> str | None:
        """Return what the provider gets wrong in such a model, though no comparison of outputs would show it."""
        return None
