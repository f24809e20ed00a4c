"""Real Pythons of other platforms, from `make platforms`: Windows under Wine, and arm64 under qemu."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
WINE = Path("/usr/lib/wine")
# ONNX Runtime reads the cores from there, and the host's are x86.
_CORE = """processor\t: {}
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd0b
CPU revision\t: 0

"""


class Application:
    """`platform_application.py` in a process of the platform. Each of its functions is a method here."""

    def __init__(self, platform, environment):
        self._platform = platform
        command = [*platform.command, "-P", platform.spell(Path(__file__).with_name("platform_application.py"))]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": platform.errors, "text": True}
        self.process = subprocess.Popen(command, env=environment, cwd=platform.folder, **pipes)

    def __getattr__(self, function):
        def call(*arguments, **keywords):
            request = json.dumps([function, arguments, keywords], default=self._platform.spell)
            print(request, file=self.process.stdin, flush=True)
            line = next((line for line in self.process.stdout if line.startswith("REPLY ")), None)
            assert line, self._platform.log()
            reply = json.loads(line.removeprefix("REPLY "))
            assert "error" not in reply, reply["error"]
            return reply["value"]

        return call

    def close(self):
        with self.process:
            self.process.kill()


class Platform(contextlib.ExitStack):
    def __init__(self, name, folder, program):
        super().__init__()
        self.name, self.folder, self.home = name, folder, (ROOT / ".tools" / name).resolve()
        if not ((self.home / "installed").exists() and shutil.which(program)):
            pytest.skip(f"needs {program}, and the Python that `make platforms` installs")
        # Under Wine, Python does not start with a file as its standard error.
        with (folder / "errors.log").open("wb") as log:
            self.errors = self.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=log)).stdin
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "LC_ALL": "C.UTF-8",
            "ORT_DISABLE_TELEMETRY": "1",
            "OPENVINO_TELEMETRY_OPTOUT": "1",
            "ONEDNN_MAX_CPU_ISA": "AVX2",
            "OPENBLAS_NUM_THREADS": "1",
        }

    def log(self):
        return (self.folder / "errors.log").read_text(errors="replace")

    def with_client(self, *, runtime):
        """The environment for the slim client and, with `runtime`, ONNX Runtime and a plugin: maybe `windows_ml`'s."""
        runtimes = ["windows_ml", "runtime"] if runtime == "windows_ml" else ["runtime"] * runtime
        paths = [ROOT, ROOT / "client", *(self.home / each for each in runtimes)]
        return self.environment | {"PYTHONPATH": self.separator.join(map(self.spell, paths))}

    def start(self, *, runtime):
        application = Application(self, self.with_client(runtime=runtime))
        self.callback(application.close)
        assert application.importable("epcache_client")  # and two processes must not make Wine's prefix at once
        return application


class Windows(Platform):
    separator = ";"

    def __init__(self, folder):
        super().__init__("windows", folder, WINE / "wine64")
        self.command = [WINE / "wine64", self.home / "python.exe"]
        self.environment |= {
            "WINEPREFIX": str(folder / "prefix"),
            "WINESERVER": str(WINE / "wineserver64"),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "ucrtbase=n,b;winedbg.exe=d;mscoree=;mshtml=;winemenubuilder.exe=d",
            "WINEPATH": f"{self.spell(self.home)};{self.spell(self.home / 'Library' / 'bin')}",
        }
        self.callback(self._end_wine)

    @staticmethod
    def spell(path):
        return "Z:" + str(path).replace("/", "\\")

    def _end_wine(self):
        for flag in ("-k", "-w"):
            subprocess.run([WINE / "wineserver64", flag], env=self.environment, check=False)
        shutil.rmtree(self.folder / "prefix", ignore_errors=True)  # 700 MB


class Arm64(Platform):
    """A machine on which QNN's plugin finds an NPU, though its backend cannot start."""

    separator, spell = ":", str

    def __init__(self, folder):
        super().__init__("arm64", folder, "qemu-aarch64")
        root = folder / "root"
        for name in ("dev", "proc"):
            (root / name).mkdir(parents=True)
        for name in ("lib", "lib64"):
            (root / name).symlink_to(self.home / "aarch64-conda-linux-gnu" / "sysroot" / "lib64")
        (root / "proc" / "cpuinfo").write_text("".join(map(_CORE.format, range(os.cpu_count()))))
        (root / "dev" / "fastrpc-cdsp").touch()
        # As `sys.executable`, it lets the client start its own processes without the kernel's binfmt_misc.
        self.command = [python := folder / "python"]
        emulator = ["qemu-aarch64", "-cpu", "cortex-a76", "-L", root, "-0", python]
        emulator += ["-E", f"LD_LIBRARY_PATH={self.home}/lib", self.home / "bin" / "python3.11"]
        python.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, emulator))} "$@"\n')
        python.chmod(0o755)
        self.environment["PYTHONHOME"] = str(self.home)
