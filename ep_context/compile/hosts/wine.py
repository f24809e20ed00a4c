"""Run a toolchain's Windows Python under Wine. The serving process may import this module.

Each run has a prefix and a Wine server of its own. So it only reads the toolchain, all its processes are in the
caller's group, and ending one job ends no other.
"""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any, cast

import epcache_base
from ep_context.compile.hosts.interface import Compilation, Host, ListedDevice, Platform
from ep_context.compile.messages import Plugin
from epcache_base.problems import ModelError

if TYPE_CHECKING:
    import onnx

PLATFORM = "windows-amd64"

# Inside a toolchain's folder.
PYTHON_FOLDER = "python"
PREFIX_FOLDER = "prefix"
DEVICES_FILE = "devices.json"

MISSING = "Wine is not installed: install Debian's or Ubuntu's wine64"

_SCRIPT = Path(__file__).with_name("windows_side.py")
_DEBIAN_FOLDER = "/usr/lib/wine"
# Wine's C runtime lacks functions that the plugin calls. The rest would ask for downloads, or start daemons.
_OVERRIDES = "ucrtbase=n,b;mscoree,mshtml,explorer.exe,services.exe,winedbg.exe,winemenubuilder.exe=d"
_PR_SET_PDEATHSIG = 1


class UnderWine(Host):
    """Only the compiler runs there. Its crash takes no process of ours along, so it is an error like any other."""

    def compile(
        self, piece: "onnx.ModelProto", source: Path, folder: Path, options: Mapping[str, str], how: Compilation
    ) -> None:
        """Compile in a Windows Python that is started for this one piece."""
        source.write_bytes(piece.SerializeToString())
        plugin, work = cast(Plugin, self.target["plugin"]), source.parent
        paths = {"source": _in_wine(source, work), "output": _in_wine(folder / how["output"], work)}
        request = {**plugin, **how, **paths, "options": dict(options)}
        answer = _run(Path(plugin["windows_folder"]), work, Path(tempfile.gettempdir()), request)
        if "error" in answer:
            raise RuntimeError(answer["error"])


def try_devices(toolchain: Path, module: str, registration: str) -> list[ListedDevice]:
    """Return the devices of the plugin in `module`, once each has compiled a small model. They lack `versions`."""
    return list(_run(toolchain, toolchain, toolchain, {"module": module, "registration": registration})["devices"])


def platform_of(toolchain: Path) -> Platform:
    """Return the devices that a toolchain compiled for when it was made."""
    return Platform(PLATFORM, json.loads((toolchain / DEVICES_FILE).read_bytes()), None if programs() else MISSING)


def programs() -> tuple[str, str] | None:
    """Return the paths of Wine's loader and its server; None if it is not installed."""
    folders = os.pathsep.join([*os.get_exec_path(), _DEBIAN_FOLDER])
    # Debian's plain names are scripts around these.
    loader, server = (
        shutil.which(f"{name}64", path=folders) or shutil.which(name, path=folders) for name in ("wine", "wineserver")
    )
    return (loader, server) if loader and server else None


def make_prefix(toolchain: Path) -> None:
    """Create the registry and the system's files that every run of a toolchain starts from."""
    prefix = toolchain / PREFIX_FOLDER
    prefix.mkdir()
    with _serving(prefix, _OVERRIDES) as (loader, environment, server):
        boot = _start([loader, "wineboot", "--init"], environment, stderr=subprocess.PIPE)
        status = boot.wait()
        server.send_signal(signal.SIGINT)  # it ends the programs that hold the pipe, and saves the registry
        server.wait()
        log = boot.communicate()[1].decode(errors="replace")
    if status or not (prefix / "system.reg").exists():
        raise ModelError("install_failed", f"Wine could not make its prefix: {log}")
    shutil.rmtree(prefix / "dosdevices")  # one of its links leads to the root, and each run has its own


def _in_wine(path: Path, work: Path) -> str:
    """Return what a file below a run's `work` folder is called in Wine. Short paths stay within Windows' limit."""
    return str(PureWindowsPath("W:/", path.absolute().relative_to(work.absolute())))


def _run(toolchain: Path, work: Path, temporary: Path, request: Mapping[str, Any]) -> dict[str, Any]:
    """Return the answer of `windows_side.py`, which prints to this process's standard error.

    The run's prefix lies in `temporary`. Raises RuntimeError if the compiler crashes, and `ModelError` if Wine does not
    get as far.
    """
    with tempfile.TemporaryDirectory(dir=temporary, prefix="wine-") as name:
        prefix = Path(name).absolute()
        drives = {"c": toolchain / PREFIX_FOLDER / "drive_c", "p": toolchain / PYTHON_FOLDER, "r": prefix, "w": work}
        (prefix / "dosdevices").mkdir()
        for letter, folder in drives.items():
            (prefix / "dosdevices" / f"{letter}:").symlink_to(folder.absolute())
        for file in (*(toolchain / PREFIX_FOLDER).glob("*.reg"), _SCRIPT):
            shutil.copyfile(file, prefix / file.name)
        (prefix / epcache_base.__name__).symlink_to(Path(epcache_base.__file__).parent)
        (prefix / "request.json").write_text(json.dumps(request))
        with _serving(prefix, f"{_OVERRIDES};wineboot.exe=d") as (loader, environment, _):
            command = [loader, r"P:\python.exe", "-I", "-B", "-X", "utf8", rf"R:\{_SCRIPT.name}", "R:\\"]
            # Through a pipe, since Windows programs cannot write to every kind of file that Linux has.
            streams: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            with _start(command, environment, cwd=prefix, **streams) as python:
                for line in python.stdout or ():
                    os.write(2, line)
        if (prefix / "answer.json").exists():
            return dict(json.loads((prefix / "answer.json").read_bytes()))
        if python.returncode == -signal.SIGKILL:  # from outside, and no node's fault
            raise ModelError("interrupted", "The compiler under Wine was killed.")
        if (prefix / "started").exists():
            raise RuntimeError(f"the compiler crashed, with status {python.returncode}")
        raise ModelError("unavailable", f"The plugin does not start under Wine (status {python.returncode}).")


@contextlib.contextmanager
def _serving(prefix: Path, overrides: str) -> Iterator[tuple[str, dict[str, str], subprocess.Popen[bytes]]]:
    """Run a server for `prefix` as our child, or Wine would start one that outlives us."""
    found = programs()
    if not found:
        raise ModelError("unavailable", f"{MISSING}.")
    loader, program = found
    environment = {name: value for name, value in os.environ.items() if name == "PATH" or "TELEMETRY" in name}
    environment |= dict.fromkeys(("WINEPREFIX", "HOME", "TMPDIR"), str(prefix.absolute()))
    environment |= {"WINEDLLOVERRIDES": overrides, "WINEDEBUG": "-all", "WINEPATH": r"P:\;P:\Library\bin"}
    environment |= {"LC_ALL": "C.UTF-8", "OPENBLAS_NUM_THREADS": "1"}
    with _start([program, "--foreground", "--persistent"], environment) as server:
        try:
            while not Path(f"/proc/{server.pid}/cwd/socket").exists():
                if server.poll() is not None:
                    raise ModelError("unavailable", f"Wine's server ended as it started (status {server.returncode}).")
                time.sleep(0.01)
            yield loader, environment, server
        finally:
            server.kill()


def _start(command: list[str], environment: Mapping[str, str], **arguments: Any) -> subprocess.Popen[bytes]:
    """Start a process that dies with this one."""
    prctl = ctypes.CDLL(None).prctl
    return subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        **arguments,
    )


HOST = UnderWine
