"""The providers of Windows ML's catalogue, through the `windowsml` package if the application has it."""

import functools
import importlib
from typing import Any, NamedTuple

from epcache_base.problems import Problem


class InstalledProvider(NamedTuple):
    library: str
    version: str
    """Its package's, which Windows Update changes. It has four numbers."""


class Catalog(NamedTuple):
    providers: dict[str, InstalledProvider]
    errors: list[str]


def install_providers() -> list[str]:
    """Have Windows ML download the certified providers that suit this machine, and return the names of all it has.

    Nothing else in epcache downloads one. Raises `Problem` with the code `target_unavailable` if that fails.
    """
    try:
        for provider in _certified(_open()):
            provider.ensure_ready()
    except (ImportError, OSError) as error:
        detail = f"Windows ML cannot install its providers: {error}. It needs Windows, and the package windowsml."
        raise Problem("target_unavailable", detail) from None
    finally:
        installed.cache_clear()
    return list(installed().providers)


@functools.cache
def installed() -> Catalog:
    """Return the providers that are on this machine already, and why any cannot be used."""
    found = Catalog({}, [])
    try:
        present = [each for each in _certified(_open()) if each.ready_state.name != "NotPresent"]
    except ImportError:
        return found
    except OSError as error:
        return Catalog({}, [f"Windows ML's catalogue cannot be read: {error}"])
    for provider in present:
        try:
            provider.ensure_ready()  # for one that is present, that only lets this process load it
            found.providers[provider.name] = InstalledProvider(provider.library_path, provider.version)
        except OSError as error:
            found.errors.append(f"Windows ML cannot make {provider.name} ready: {error}")
    return found


@functools.cache
def _open() -> Any:
    """Return the catalogue. It stays open, since it owns its providers."""
    return importlib.import_module("windowsml").EpCatalog()


def _certified(catalog: Any) -> list[Any]:
    return [each for each in catalog.find_all_providers() if each.certification.name == "Certified"]
