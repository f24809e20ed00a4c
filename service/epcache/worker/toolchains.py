"""Toolchains: interpreters with other versions of the vendor packages."""

import re
import shutil
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import uv

from ep_context.compile.backends import VENDORS
from epcache.config.settings import NAME_PATTERN
from epcache.domain.errors import Problem, listing
from epcache.store.store import make_data_dir
from epcache_client.spec import DEFAULT_TOOLCHAIN
from epcache_client.wire import OpenModel

_RECORD = "toolchain.json"
_NEEDED_BY_STEPS = ("ml-dtypes", "numpy", "onnx", "onnx-ir", "onnxruntime")


class Toolchain(OpenModel):
    name: str
    python: Path
    packages: dict[str, str]
    """The vendor packages and their versions."""
    created_at: float = 0


class Toolchains:
    def __init__(self, data_dir: Path) -> None:
        self._data_dir = data_dir
        self._root = data_dir / "toolchains"

    def names(self) -> list[str]:
        """Return the toolchains' names, the default first."""
        return [DEFAULT_TOOLCHAIN, *sorted(record.parent.name for record in self._root.glob(f"*/{_RECORD}"))]

    def get(self, name: str) -> Toolchain:
        """Return the toolchain of that name, or raise `unknown_toolchain`."""
        if name == DEFAULT_TOOLCHAIN:
            return Toolchain(name=name, python=Path(sys.executable), packages={})
        if name not in self.names():
            detail = f"There is no toolchain {name!r}, only {listing(self.names())}."
            raise Problem("unknown_toolchain", f"{detail} Add it with `epcache toolchain add`.")
        stored = Toolchain.model_validate_json((self._root / name / _RECORD).read_bytes())
        # The data folder may have been moved since.
        return stored.model_copy(update={"python": self._root / name / "bin" / "python"})

    def describe_all(self) -> list[Toolchain]:
        """Return every toolchain, with the default one's packages filled in too."""
        own, *others = map(self.get, self.names())
        return [own.model_copy(update={"packages": _vendor_packages(sys.path)}), *others]

    def add(self, name: str, requirements: list[str]) -> Toolchain:
        """Install `requirements` from the package index that uv is configured with. A failure leaves nothing."""
        if not re.fullmatch(NAME_PATTERN, name):
            raise Problem("invalid_request", f"{name!r} is not a name: use letters, digits, '.', '-' and '_'.")
        with make_data_dir(self._data_dir).hold(f"toolchain:{name}"):
            if name in self.names():
                raise Problem("invalid_request", f"The toolchain {name!r} exists. Remove it, or choose another name.")
            folder = self._root / name
            try:
                return _install(name, folder, requirements)
            finally:
                if not (folder / _RECORD).exists():
                    shutil.rmtree(folder, ignore_errors=True)

    def remove(self, name: str) -> None:
        """Delete a toolchain. Raises `invalid_request` for the default one."""
        if self.get(name).name == DEFAULT_TOOLCHAIN:
            raise Problem("invalid_request", "The default toolchain is epcache's own environment, and stays.")
        with make_data_dir(self._data_dir).hold(f"toolchain:{name}"):
            (self._root / name / _RECORD).unlink()
            shutil.rmtree(self._root / name)


def _install(name: str, folder: Path, requirements: list[str]) -> Toolchain:
    shutil.rmtree(folder, ignore_errors=True)
    python = folder / "bin" / "python"
    install = ("pip", "install", "--compile-bytecode", "--python", str(python), "--")
    named = {re.split(r"[^\w.-]", each.strip())[0].lower().replace("_", "-") for each in requirements}
    _uv("venv", "--no-project", "--python", sys.executable, str(folder))
    needed = set(_NEEDED_BY_STEPS).union(*(vendor.step_packages for vendor in VENDORS)) - named
    _uv(*install, *requirements, *(f"{package}=={metadata.version(package)}" for package in needed))
    (site,) = folder.glob("lib/python*/site-packages")
    for vendor in VENDORS:
        matching = vendor.matching_versions(site, _vendor_packages([str(site)]))
        pins = [f"{package}=={version}" for package, version in matching.items() if package not in named]
        if pins:
            _uv(*install, *pins)
    toolchain = Toolchain(name=name, python=python, packages=_vendor_packages([str(site)]), created_at=time.time())
    (folder / "partial.json").write_text(toolchain.model_dump_json())
    (folder / "partial.json").replace(folder / _RECORD)
    return toolchain


def _vendor_packages(path: list[str]) -> dict[str, str]:
    found = {each.name.replace("_", "-"): each.version for each in metadata.distributions(path=path)}
    owned = {name for name in found for vendor in VENDORS if vendor.owns_package(name)}
    return {name: found[name] for name in sorted(found) if name in owned or name.startswith("onnxruntime")}


def _uv(*arguments: str) -> None:
    command = [uv.find_uv_bin(), "--quiet", "--no-python-downloads", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise Problem("install_failed", f"uv could not make the toolchain: {done.stderr.strip()}")
