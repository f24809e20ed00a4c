"""Runs what a container would, on this machine: its own commands and variables, with other folders and addresses."""

import contextlib
import json
import os
import re
import secrets
import shlex
import subprocess
import sys
from pathlib import Path

import httpx

from support.infrastructure import free_ports
from support.servers import NO_AUTHORITIES, eventually

ROOT = Path(__file__).parents[2]
# What this machine's own libraries may need.
_OF_THIS_MACHINE = ("LD_LIBRARY_PATH", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


def instructions():
    """The Dockerfile's, as pairs of a keyword and the rest."""
    text = re.sub(r"^#.*\n|\\\n", "", (ROOT / "docker/Dockerfile").read_text(), flags=re.M)
    return [tuple(line.split(None, 1)) for line in text.splitlines() if line]


def image():
    """The last stage's instructions, by keyword."""
    found = {}
    for keyword, rest in instructions():
        found = {} if keyword == "FROM" else found | {keyword: f"{found.get(keyword, '')} {rest}".strip()}
    return found


class Machine(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.programs = folder, folder / "bin"
        self.addresses = {}
        """What stands for a text in every container."""
        self.programs.mkdir()
        for keyword, rest in instructions():
            if keyword == "COPY" and "/bin/" in rest:
                source, destination = rest.split()
                (self.programs / Path(destination).name).symlink_to(ROOT / source)

    def new_folder(self):
        (folder := self.folder / secrets.token_hex(4)).mkdir()
        return folder

    def container(self, entrypoint=None, arguments=None, variables=None, mounts=None, port=None):
        """Of the image. `port` is one that its command names, for which a free one stands."""
        built, (free,) = image(), free_ports(1)
        default = [] if entrypoint else json.loads(built["CMD"])
        command = [*(entrypoint or json.loads(built["ENTRYPOINT"])), *(arguments or default)]
        variables = dict(each.split("=", 1) for each in shlex.split(built["ENV"])) | (variables or {})
        stand_ins = self.addresses | {built["VOLUME"]: self.new_folder()} | (mounts or {})
        stand_ins["/opt/epcache/bin:$PATH"] = f"{self.programs}:{Path(sys.executable).parent}:{os.defpath}"
        if port:
            stand_ins[str(port)] = free
        elif "serve" in command:
            variables.setdefault("EPCACHE_PORT", str(free))
        return Container(self, command, variables, stand_ins, free)


class Container:
    def __init__(self, machine, command, variables, stand_ins, port):
        self.machine, self.command, self.stand_ins, self.port = machine, command, stand_ins, port
        self.url, self.log = f"http://127.0.0.1:{port}", machine.new_folder() / "log"
        self.variables = {name: os.environ[name] for name in _OF_THIS_MACHINE if name in os.environ}
        self.variables |= {"HOME": "/nonexistent"} | {name: self.local(value) for name, value in variables.items()}

    def local(self, text):
        if not self.stand_ins:
            return text
        pattern = "|".join(map(re.escape, sorted(self.stand_ins, key=len, reverse=True)))
        return re.sub(rf"(?<![\w.])(?:{pattern})(?!\w)", lambda found: str(self.stand_ins[found[0]]), text)

    def run(self, command=None, status=0):
        """Its own command to the end, or another one inside it."""
        command = list(map(self.local, command or self.command))
        done = subprocess.run(command, env=self.variables, cwd="/", capture_output=True, text=True, timeout=600)
        assert status in (done.returncode, None), done.stdout + done.stderr
        return done

    def start(self):
        with self.log.open("wb") as log:
            command = list(map(self.local, self.command))
            self.process = subprocess.Popen(command, env=self.variables, cwd="/", stdout=log, stderr=log)
        self.machine.callback(self.stop)
        return self

    def stop(self):
        self.process.terminate()
        return self.process.wait()

    def wait_until(self, condition):
        def holds():
            assert self.process.poll() is None, self.log.read_text()
            return condition()

        eventually(holds, f"{self.command} is ready")
        return self

    def has_logged(self, text):
        return self.wait_until(lambda: text in self.log.read_text())

    def answers(self, path):
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(self.url + path, trust_env=False, timeout=60, verify=NO_AUTHORITIES).status_code == 200

    def passes(self, check=None):
        """A check that runs inside it, by default the image's. Its first process is not PID 1 here."""
        check = check or json.loads(image()["HEALTHCHECK"].partition("CMD")[2])
        done = self.run([*check, "--pid", str(self.process.pid)], status=None)
        assert "Traceback" not in done.stderr
        return done.returncode == 0
