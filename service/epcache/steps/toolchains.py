"""Toolchains: other versions of the vendor packages, or their builds for Windows."""

import re
import shutil
import sys
import time
from pathlib import Path

from ep_context.compile.hosts.wine import PLATFORM as WINDOWS
from epcache.config.settings import NAME_PATTERN
from epcache.steps.installer import install_for_windows, install_here, vendor_packages
from epcache.store.store import make_data_dir
from epcache_base.problems import ModelError, Problem, listing
from epcache_client.protocol.spec import DEFAULT_TOOLCHAIN, OpenModel

_RECORD = "toolchain.json"
_PREINSTALLED = Path(sys.prefix) / "toolchains"
"""Where an image has its own, since its data folder is a volume."""


class Toolchain(OpenModel):
    name: str
    python: Path
    """What runs the steps. With a `platform`, that is epcache's own, and only the vendor's compiler runs under Wine."""
    packages: dict[str, str]
    """The vendor packages and their versions."""
    platform: str | None = None
    folder: Path | None = None
    created_at: float = 0

    @property
    def for_steps(self) -> "Toolchain":
        return _DEFAULT if self.platform else self


_DEFAULT = Toolchain(name=DEFAULT_TOOLCHAIN, python=Path(sys.executable), packages={})


class Toolchains:
    def __init__(self, data_dir: Path) -> None:
        self._data_dir = data_dir
        self._root = data_dir / "toolchains"

    def names(self) -> list[str]:
        """Return the toolchains' names, the default first."""
        return [DEFAULT_TOOLCHAIN, *sorted(self._folders())]

    def get(self, name: str) -> Toolchain:
        """Return the toolchain of that name, or raise `unknown_toolchain`."""
        if name == DEFAULT_TOOLCHAIN:
            return _DEFAULT
        folder = self._folders().get(name)
        if folder is None:
            detail = f"There is no toolchain {name!r}, only {listing(self.names())}."
            raise Problem("unknown_toolchain", f"{detail} Add it with `epcache toolchain add`.")
        stored = Toolchain.model_validate_json((folder / _RECORD).read_bytes())
        # The data folder may have been moved since.
        return stored.model_copy(update={"python": _python_of(folder, stored.platform), "folder": folder})

    def describe_all(self) -> list[Toolchain]:
        """Return every toolchain, with the default one's packages filled in too."""
        own, *others = map(self.get, self.names())
        return [own.model_copy(update={"packages": vendor_packages(sys.path)}), *others]

    def add(self, name: str, requirements: list[str], platform: str | None = None) -> Toolchain:
        """Install `requirements` from the package index that uv is configured with. A failure leaves nothing."""
        if not re.fullmatch(NAME_PATTERN, name):
            raise Problem("invalid_request", f"{name!r} is not a name: use letters, digits, '.', '-' and '_'.")
        if platform not in (None, WINDOWS):
            raise Problem("invalid_request", f"The only other platform is {WINDOWS}, not {platform!r}.")
        if not (requirements or platform):
            raise Problem("invalid_request", f"Name the packages to install, or give --platform {WINDOWS}.")
        with make_data_dir(self._data_dir).hold(f"toolchain:{name}"):
            if name in self.names():
                raise Problem("invalid_request", f"The toolchain {name!r} exists. Remove it, or choose another name.")
            folder = self._root / name
            try:
                _install(name, folder, requirements, platform)
            except ModelError as error:
                raise Problem("install_failed", error.detail) from None
            finally:
                if not (folder / _RECORD).exists():
                    shutil.rmtree(folder, ignore_errors=True)
        return self.get(name)

    def remove(self, name: str) -> None:
        """Delete a toolchain. Raises `invalid_request` for one that came with epcache's own environment."""
        if self.get(name).folder != self._root / name:
            raise Problem("invalid_request", f"The toolchain {name!r} is part of epcache's own environment, and stays.")
        with make_data_dir(self._data_dir).hold(f"toolchain:{name}"):
            (self._root / name / _RECORD).unlink()
            shutil.rmtree(self._root / name)

    def _folders(self) -> dict[str, Path]:
        records = (record for root in (_PREINSTALLED, self._root) for record in root.glob(f"*/{_RECORD}"))
        return {record.parent.name: record.parent for record in records}


def _python_of(folder: Path, platform: str | None) -> Path:
    return _DEFAULT.python if platform else folder / "bin" / "python"


def _install(name: str, folder: Path, requirements: list[str], platform: str | None) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    packages = (install_for_windows if platform else install_here)(folder, requirements)
    python = _python_of(folder, platform)
    toolchain = Toolchain(name=name, python=python, packages=packages, platform=platform, created_at=time.time())
    (folder / "partial.json").write_text(toolchain.model_dump_json())
    (folder / "partial.json").replace(folder / _RECORD)
