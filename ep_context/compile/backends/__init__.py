"""One folder for each vendor. This module loads no vendor's library, so the serving process may import it."""

import importlib
import re
from pathlib import Path
from typing import TYPE_CHECKING

from ep_context.compile.backends.vendor import Template, Traits, Vendor
from ep_context.compile.messages import Recipe, Route, Target

if TYPE_CHECKING:
    from ep_context.compile.backends.interface import Backend

_FOLDERS = ("openvino", "qnn")

VENDORS: list[Vendor] = [importlib.import_module(f"{__name__}.{folder}.vendor").VENDOR for folder in _FOLDERS]
_ANY_PLUGIN = Vendor()


def vendor_for(provider: str) -> Vendor:
    """Return the vendor of an execution provider. One without a folder gets the rules for any plugin."""
    return next((vendor for vendor in VENDORS if vendor.provider == provider), _ANY_PLUGIN)


def backend_for(recipe: Recipe, route: Route, folder: Path) -> "Backend":
    """Return the backend that compiles for the recipe's target, with the model's files in `folder`.

    Only that route's libraries are loaded: another's would count against the memory goal.
    """
    vendor = vendor_for(recipe["target"]["provider"])
    backend: Backend = importlib.import_module(f"{__name__}.{vendor.folder}.{route}").BACKEND(recipe, folder)
    return backend


def traits_of(target: Target) -> Traits:
    """Return what the target's vendor knows of it."""
    return vendor_for(target["provider"]).traits(target)


def template_for(name: str) -> Template | None:
    """Return the template that has this name, or that this name fills in."""
    templates = (vendor.template for vendor in VENDORS if vendor.template)
    return next((each for each in templates if name == each.name or re.fullmatch(each.pattern, name)), None)
