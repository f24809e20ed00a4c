"""One folder for each vendor. This module loads no vendor's library, so the serving process may import it."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING

from ep_context.compile.backends import openvino, qnn
from ep_context.compile.messages import Probed, Recipe, Route

if TYPE_CHECKING:
    from ep_context.compile.backends.interface import Backend

_VENDORS = {vendor.PROVIDER: vendor.__name__ for vendor in (openvino, qnn)}
_ANY_PLUGIN = f"{__name__}.plugin"


def backend_for(recipe: Recipe, route: Route, folder: Path) -> "Backend":
    """Return the backend that compiles for the recipe's target, with the model's files in `folder`.

    Only that route's libraries are loaded: another's would count against the memory goal.
    """
    vendor = _VENDORS.get(recipe["target"]["provider"], _ANY_PLUGIN)
    backend: Backend = importlib.import_module(f"{vendor}.{route}").BACKEND(recipe, folder)
    return backend


def add_built_in_targets(found: Probed, instruction_set: str) -> None:
    """Add each vendor's targets on this machine to `found`, and why its other targets are unavailable."""
    for vendor in _VENDORS.values():
        importlib.import_module(f"{vendor}.targets").add_targets(found, instruction_set)
