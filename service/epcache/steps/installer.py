"""Install a toolchain's packages: for this machine, or for Windows, to run under Wine."""

import json
import platform
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import uv

from ep_context.compile.backends import VENDORS
from ep_context.compile.backends.vendor import Vendor
from ep_context.compile.hosts import wine
from ep_context.compile.messages import WindowsDevice
from epcache_base.problems import Problem

_NEEDED_BY_STEPS = ("ml-dtypes", "numpy", "onnx", "onnx-ir", "onnxruntime")
_WINDOWS_PYTHON = "3.11"  # later ones need functions that Wine 8 lacks


def install_here(folder: Path, requirements: list[str]) -> dict[str, str]:
    """Make an environment for all steps of a compile, and return its vendor packages."""
    install = ("pip", "install", "--compile-bytecode", "--python", str(folder / "bin" / "python"), "--")
    _uv("venv", "--no-project", "--python", sys.executable, str(folder))
    needed = set(_NEEDED_BY_STEPS).union(*(vendor.step_packages for vendor in VENDORS))
    _uv(*install, *requirements, *_pins(_own_versions(needed), requirements))
    (site,) = folder.glob("lib/python*/site-packages")
    for vendor in VENDORS:
        if pins := _pins(vendor.matching_versions(site, vendor_packages([str(site)])), requirements):
            _uv(*install, *pins)
    return vendor_packages([str(site)])


def install_for_windows(folder: Path, requirements: list[str]) -> dict[str, str]:
    """Install a Windows Python with the plugins that cross-compile, try each device, and return the packages."""
    _require_tools()
    python, vendors = folder / wine.PYTHON_FOLDER, [vendor for vendor in VENDORS if vendor.windows_plugin]
    site = python / "Lib" / "site-packages"
    conda = ("--platform", "win-64", "--override-channels", "--channel", "conda-forge", f"python={_WINDOWS_PYTHON}")
    _run("micromamba", ["micromamba", "create", "--quiet", "--yes", "--prefix", str(python.absolute()), *conda])
    wheels = ("--python-platform", "x86_64-pc-windows-msvc", "--python-version", _WINDOWS_PYTHON, "--no-build")
    install = ("pip", "install", "--python", sys.executable, *wheels, "--target", str(site), "--")
    needed = {"onnxruntime", *(vendor.package for vendor in vendors if vendor.package)}
    _uv(*install, *requirements, *_pins(_own_versions(needed), requirements))
    for vendor in vendors:
        if pins := _pins(vendor.matching_runtime(vendor_packages([str(site)])), requirements):
            _uv(*install, *pins)
    wine.make_prefix(folder)
    packages = vendor_packages([str(site)])
    devices = [device for vendor in vendors for device in _try_devices(folder, vendor, packages)]
    if not devices:
        raise Problem("install_failed", "No plugin of these versions compiles without a device. Choose newer ones.")
    (folder / wine.DEVICES_FILE).write_text(json.dumps(devices))
    return packages


def vendor_packages(path: list[str]) -> dict[str, str]:
    """Return the versions of the vendors' packages and of ONNX Runtime that are installed in these folders."""
    found = {each.name.replace("_", "-"): each.version for each in metadata.distributions(path=path)}
    owned = {name for name in found for vendor in VENDORS if vendor.owns_package(name)}
    return {name: found[name] for name in sorted(found) if name in owned or name.startswith("onnxruntime")}


def _require_tools() -> None:
    checks = {
        f"Wine runs these programs only on x86-64, and this is {platform.machine()}": platform.machine() == "x86_64",
        wine.MISSING: wine.programs(),
        "micromamba, which fetches the Windows Python, is not on the PATH: install it": shutil.which("micromamba"),
    }
    if missing := [what for what, is_there in checks.items() if not is_there]:
        raise Problem("install_failed", f"A toolchain for Windows cannot be made here. {'. '.join(missing)}.")


def _try_devices(folder: Path, vendor: Vendor, packages: dict[str, str]) -> list[WindowsDevice]:
    from ep_context.compile.graph.tiny_model import tiny_model

    module, registration = vendor.windows_plugin or ("", "")
    request = {"module": module, "registration": registration, "sample": tiny_model(quantised=False).hex()}
    versions = {"onnxruntime": packages["onnxruntime"], "plugin": packages[vendor.package or ""]}
    found: list[WindowsDevice] = wine.run(folder, folder, folder, request)["devices"]
    return [{**device, "versions": versions} for device in found]


def _own_versions(packages: set[str]) -> dict[str, str]:
    return {package: metadata.version(package) for package in sorted(packages)}


def _pins(versions: dict[str, str], requirements: list[str]) -> list[str]:
    """Return `versions` as requirements, but for the packages that the user has named."""
    named = {re.split(r"[^\w.-]", each.strip())[0].lower().replace("_", "-") for each in requirements}
    return [f"{package}=={version}" for package, version in versions.items() if package not in named]


def _uv(*arguments: str) -> None:
    _run("uv", [uv.find_uv_bin(), "--quiet", "--no-python-downloads", *arguments])


def _run(name: str, command: list[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise Problem("install_failed", f"{name} could not make the toolchain: {done.stderr.strip()}")
