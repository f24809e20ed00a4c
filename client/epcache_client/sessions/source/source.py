"""A source on this machine, and how it is to be compiled."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from epcache_client.sessions.configuration import Configuration, weights_folder_of
from epcache_client.vendors.interface import ProviderChoice

if TYPE_CHECKING:
    from epcache_client.local.onnx_file import Constant


class Source(NamedTuple):
    """A model on this machine, and how to compile it."""

    path: Path
    entry: str | None
    """The entry that holds it, for a name."""
    choice: ProviderChoice | None
    """None for the CPU provider."""
    dims: dict[str, int]
    shapes: dict[str, list[int]]
    compares: bool
    tolerance: float | None
    ranges: dict[str, list[float]]
    fix: dict[str, float]
    allows_unproven: bool = False

    def constants(self) -> list["Constant"]:
        """Return the fixed inputs. Raises `Problem` if `fix` or `ranges` does not fit the model."""
        if not (self.fix or self.ranges):
            return []
        from epcache_client.sessions.source.stated_inputs import constants_for

        return constants_for(self.path, self.fix, self.ranges, self.dims, self.shapes)

    def model(self) -> Path | bytes:
        """Return what the runtime opens: the file or, if inputs are fixed, a copy that has constants for them."""
        if not self.fix:
            return self.path
        from epcache_client.local.onnx_file import with_constants

        return with_constants(self.path, self.constants())

    def options(self, configuration: Configuration, dims: dict[str, int]) -> Any:
        """Return new session options for `model`."""
        options = configuration.for_source(dims)
        if self.fix:
            from epcache_client.sessions.source.stated_inputs import add_weight_files

            add_weight_files(options, self.path, Path(weights_folder_of(options) or self.path.parent))
        return options
