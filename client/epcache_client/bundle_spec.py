"""The options that only a folder of models has. As with those in `spec`, all ways in derive theirs from these."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from epcache_client.problems import Problem, listing
from epcache_client.spec import MachineOptions, Metavar, OptionSet

Patterns = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]],
    Field(max_length=64),
    BeforeValidator(lambda patterns: [patterns] if isinstance(patterns, str) else patterns),
]


class BundleOptions(OptionSet):
    """Which files of a folder are compiled, carried over and left out."""

    include: Annotated[Patterns, Metavar("PATTERN")] = []
    """In a folder, compile only such models. The others are carried over as they are."""
    exclude: Annotated[Patterns, Metavar("PATTERN")] = []
    """In a folder, carry such models over as they are."""
    omit: Annotated[Patterns, Metavar("PATTERN")] = []
    """In a folder, leave such files out altogether, such as '*.safetensors'."""
    keep_failed: bool = False
    """In a folder, carry a model that cannot be compiled over as it is."""
    share_weights: bool = False
    """In a folder, compile the models as a group with one blob, on the targets that can."""

    def refuse_for_one_model(self, model: str) -> None:
        """Raise `invalid_request` if any of these options is set, since `model` is no folder."""
        if given := self.values_of(BundleOptions):
            raise Problem("invalid_request", f"{listing(given)} is for a folder, and {model} is one model. Drop that.")


class MachineBundleOptions(BundleOptions, MachineOptions):
    """The options of a machine that may ask for a folder."""
