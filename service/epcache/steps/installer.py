"""Install a toolchain's packages: for this machine, or for Windows, to run under Wine."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import uv

from ep_context.compile.backends import VENDORS
from ep_context.compile.backends.vendor import version_numbers
from ep_context.compile.hosts import wine
from epcache_base.problems import Problem

_PACKAGES = [vendor.packages for vendor in VENDORS]
_NEEDED_BY_STEPS = ("ml-dtypes", "numpy", "onnx", "onnx-ir", "onnxruntime")
_WINDOWS_PYTHON = "3.11"  # later ones need functions that Wine 8 lacks
_REGISTER = """import importlib, os, sys, onnxruntime
onnxruntime.register_execution_provider_library(sys.argv[1], importlib.import_module(sys.argv[2]).get_library_path())
os._exit(0)
"""


def install_here(folder: Path, requirements: list[str]) -> dict[str, str]:
    """Make an environment for all steps of a compile, and return its vendor packages."""
    install = ("pip", "install", "--python", str(folder / "bin" / "python"), "--")
    _uv("venv", "--no-project", "--python", sys.executable, str(folder))
    needed = set(_NEEDED_BY_STEPS).union(*(each.for_steps for each in _PACKAGES))
    _uv(*install, *requirements, *_pins(_own_versions(needed), requirements))
    (site,) = folder.glob("lib/python*/site-packages")
    if pins := _pins(_matching_versions(site, with_libraries=True), requirements):
        _uv(*install, *pins)
    packages = vendor_packages([str(site)])
    _require_loadable(folder / "bin" / "python", packages)
    # A sandboxed step cannot save the bytecode of what it imports. The packages' own tests are half of their code.
    compiling = ["-I", "-m", "compileall", "-qq", "-j", "0", "-x", "/site-packages/.*/tests/", str(site)]
    subprocess.run([folder / "bin" / "python", *compiling], capture_output=True)
    return packages


def install_for_windows(folder: Path, requirements: list[str]) -> dict[str, str]:
    """Install a Windows Python with the plugins that cross-compile, try each device, and return the packages."""
    _require_tools()
    python = folder / wine.PYTHON_FOLDER
    plugins = {each.plugin: each.windows for each in _PACKAGES if each.plugin and each.windows}
    site = python / "Lib" / "site-packages"
    conda = ("--platform", "win-64", "--override-channels", "--channel", "conda-forge", f"python={_WINDOWS_PYTHON}")
    _run("micromamba", ["micromamba", "create", "--quiet", "--yes", "--prefix", str(python.absolute()), *conda])
    wheels = ("--python-platform", "x86_64-pc-windows-msvc", "--python-version", _WINDOWS_PYTHON, "--no-build")
    install = ("pip", "install", "--python", sys.executable, *wheels, "--target", str(site), "--")
    needed = {"onnxruntime", *plugins}
    _uv(*install, *requirements, *_pins(_own_versions(needed), requirements))
    if pins := _pins(_matching_versions(site, with_libraries=False), requirements):
        _uv(*install, *pins)
    wine.make_prefix(folder)
    packages = vendor_packages([str(site)])
    _require_known_pairs(packages)
    devices = [
        {**device, "versions": {"onnxruntime": packages["onnxruntime"], "plugin": packages[name]}}
        for name, plugin in plugins.items()
        for device in wine.try_devices(folder, plugin.module, plugin.registration)
    ]
    if not devices:
        raise Problem("install_failed", "No plugin of these versions compiles without a device. Choose newer ones.")
    (folder / wine.DEVICES_FILE).write_text(json.dumps(devices))
    return packages


def vendor_packages(path: list[str]) -> dict[str, str]:
    """Return the versions of the vendors' packages and of ONNX Runtime that are installed in these folders."""
    found = {each.name.replace("_", "-"): each.version for each in metadata.distributions(path=path)}
    starts = ("onnxruntime", *(name for each in _PACKAGES for name in (each.plugin, *each.libraries) if name))
    return {name: found[name] for name in sorted(found) if name.startswith(starts) and "telemetry" not in name}


def _require_loadable(python: Path, packages: dict[str, str]) -> None:
    """Raise `install_failed` if the toolchain's ONNX Runtime cannot load one of its plugins."""
    _require_known_pairs(packages)
    quiet = {name: value for vendor in VENDORS for name, value in vendor.telemetry_opt_outs.items()}
    environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", **quiet}
    for vendor in VENDORS:
        if (plugin := vendor.packages.plugin) and plugin in packages:
            command = [str(python), "-I", "-c", _REGISTER, vendor.provider, plugin.replace("-", "_")]
            done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
            # A plugin that is too new may only print that, and then list no device.
            if done.returncode or "requested API version" in done.stderr:
                cause = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
                raise _unloadable(plugin, packages, f"{cause.rstrip('.')}. Name another version of either")


def _require_known_pairs(packages: dict[str, str]) -> None:
    """Refuse a plugin that loads, and fails only in a session, which takes its device to find out."""
    for each in _PACKAGES:
        newest = each.newest_runtimes.get(packages.get(each.plugin or "", ""))
        if each.plugin and newest and version_numbers(packages["onnxruntime"])[:2] > version_numbers(newest)[:2]:
            raise _unloadable(each.plugin, packages, f"the last that it works in is {newest}. Leave onnxruntime out")


def _unloadable(plugin: str, packages: dict[str, str], cause: str) -> Problem:
    pair = f"{plugin} {packages[plugin]} does not load in ONNX Runtime {packages['onnxruntime']}"
    return Problem("install_failed", f"{pair}: {cause}.")


def _require_tools() -> None:
    checks = {
        f"Wine runs these programs only on x86-64, and this is {platform.machine()}": platform.machine() == "x86_64",
        wine.MISSING: wine.programs(),
        "micromamba, which fetches the Windows Python, is not on the PATH: install it": shutil.which("micromamba"),
    }
    if missing := [what for what, is_there in checks.items() if not is_there]:
        raise Problem("install_failed", f"A toolchain for Windows cannot be made here. {'. '.join(missing)}.")


def _matching_versions(site: Path, *, with_libraries: bool) -> dict[str, str]:
    """Return the versions that other distributions must have beside the plugins that are installed in `site`."""
    installed, versions = vendor_packages([str(site)]), dict[str, str]()
    for each in _PACKAGES:
        if plugin := installed.get(each.plugin or ""):
            versions |= each.bundled(site) if each.bundled and with_libraries else {}
            versions |= {"onnxruntime": each.newest_runtimes[plugin]} if plugin in each.newest_runtimes else {}
    return versions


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
