"""Real agents, as a user starts them. A test can pause one's child, and dress QNN's emulator up as a real NPU."""

import contextlib
import os
import shlex
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import psutil

from epcache.config.settings import Settings
from epcache.store.index.tokens import Tokens
from epcache.store.store import open_database

from . import stock
from .servers import Process, environment, eventually, on_small_disk

_MAIN = "import sys; from epcache_client.cli.main import main; {}; main()"
_SITECUSTOMIZE = """
import os, pathlib, sys, time

CONTROL = pathlib.Path(__file__).parent

def before(owner, name, stage):
    original = getattr(owner, name)

    def call(*arguments, **keywords):
        if (CONTROL / f"crash-{stage}").exists():
            os.abort()
        if (CONTROL / f"pause-{stage}").exists():
            (CONTROL / "paused").write_text(str(os.getpid()))
            while (CONTROL / f"pause-{stage}").exists():
                time.sleep(0.05)
        return original(*arguments, **keywords)

    setattr(owner, name, call)

def run_with_a_fault(session, names, feed, run):
    '''This NPU gets every output wrong that has seven columns.'''
    outputs = run(session, names, feed)
    if not (CONTROL / "faulty").exists():
        return outputs
    import onnx
    nodes = onnx.load(session._model_path, load_external_data=False).graph.node
    compiled = {name for node in nodes if node.op_type == "EPContext" for name in node.output}
    pairs = zip(session.get_outputs(), outputs)
    return [value + 1 if each.name in compiled and value.shape[-1] == 7 else value for each, value in pairs]

if "epcache_client.agent.child_main" in sys.orig_argv:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort
    from epcache_client.sessions import runtime
    from epcache_client.vendors.qnn.vendor import Qnn

    plain_run = ort.InferenceSession.run
    ort.InferenceSession.run = lambda session, names, feed: run_with_a_fault(session, names, feed, plain_run)
    before(ort.ModelCompiler, "compile_to_file", "compile")
    before(ort.InferenceSession, "run", "run")
    if (CONTROL / "soc").exists():
        kind, (isa, soc) = runtime.device_kind, (CONTROL / "soc").read_text().split()
        runtime.device_kind = lambda device: "npu" if Qnn().owns(device) else kind(device)
        Qnn.hardware_in = lambda *_: {"isa": isa, "soc_model": soc}
"""


def new_token(data, scope="agent", namespace="default", **settings):
    """The secret, whose middle part is the id. The command would take a second longer."""
    with contextlib.closing(open_database(Settings(data_dir=data, **settings))) as database:
        return Tokens(database).create("", namespace, scope, None)[1]


def python_without(folder, *prefixes):
    """A real environment that has all of this one's packages but those whose names start so."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(prefixes):
            (site / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


class Agent(Process):
    def __init__(self, folder, url, token, *arguments, soc=None, as_intel=False, platform=None, disk=None, **variables):
        """`soc` is a generation and a number for the NPU. With `as_intel`, its children take their CPU for Intel's."""
        folder.mkdir(parents=True, exist_ok=True)
        self.control, self.work, self.log = folder / "control", folder / "work", folder / "agent.log"
        self.name, self.token, self.token_id = folder.name, token, token.split("_")[1]
        self.control.mkdir(exist_ok=True)
        (self.control / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        if soc:
            (self.control / "soc").write_text(soc)
        python, setup, spell = [sys.executable], "pass", str
        granted = {str(self.control): "write"}  # where a child says that it has paused
        variables = environment(token=token, PYTHONPATH=str(self.control), sandbox_paths=granted, **variables)
        if as_intel:
            script = folder / "python"
            script.write_text(f'#!/bin/sh\nexec {shlex.join([*stock.on_intel(), sys.executable])} "$@"\n')
            script.chmod(0o755)
            setup = f"sys.executable = {str(script)!r}"
        if disk:
            self.work.mkdir()
            python = [*on_small_disk(self.work, disk), *python]
        if platform:
            python, spell = platform.command, platform.spell
            variables = platform.with_client(runtime=True) | {"EPCACHE_TOKEN": token}
        flags = ["--server", url, "--name", self.name, "--work-dir", spell(self.work), *map(str, arguments)]
        command = [*python, "-P", "-c", _MAIN.format(setup), "agent", *flags]
        # Under Wine, Python does not start with a file as its standard error.
        with self.log.open("wb") as log:
            self._cat = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=log)
        with self._cat.stdin as pipe:
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=variables)

    def ready(self):
        self.wait_for_log("takes tasks")
        return self

    def __exit__(self, *_):
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(self.process.pid).resume() if self.process.poll() is None else None
        self.process.terminate()
        self.process.wait()
        self._cat.kill()
        self._cat.wait()
        assert "Traceback" not in self.log.read_text(), self.log.read_text()

    def ended(self):
        """Its status and what it printed, once it has ended by itself."""
        status = self.process.wait()
        self._cat.wait()
        return status, self.log.read_text()

    @contextlib.contextmanager
    def doing(self, what):
        """`pause-compile`, `pause-run`, `crash-compile`, `crash-run` or `faulty`."""
        (self.control / what).touch()
        try:
            yield
        finally:
            for name in (what, "paused"):
                (self.control / name).unlink(missing_ok=True)

    def paused_child(self):
        marker = self.control / "paused"
        return psutil.Process(int(eventually(lambda: marker.exists() and marker.read_text(), "the child pauses")))

    def files(self):
        return [Path(top, name) for top, _, names in os.walk(self.work) for name in names if not name.endswith(".lock")]
