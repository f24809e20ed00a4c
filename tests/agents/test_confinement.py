"""What an agent's child can reach, tried by a stand-in on files and a listener that the test makes."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from argparse import Namespace

import pytest

from epcache_base.problems import Problem
from epcache_client.agent.child import ChildEnded
from epcache_client.agent.confinement import read_confinement
from epcache_client.agent.settings import read_settings
from epcache_client.agent.task import Task
from support import nosy_plugin
from support.servers import EPCACHE, environment
from support.without_landlock import LAUNCHER

# The child imports this in place of ONNX Runtime, which is the first thing that it loads.
RUNTIME = """
import json, os, pathlib, nosy_plugin
pathlib.Path("variables.json").write_text(json.dumps(dict(os.environ)))
nosy_plugin.get_library_path()
"""
NEEDED = {"its inputs", "its outputs", "what the operator grants", "the list of devices", "its threads' names"}


@pytest.mark.parametrize("mode", ["auto", "off"])
def test_a_child_reaches_only_its_task_and_gets_only_listed_variables(tmp_path, monkeypatch, mode):
    software, work = tmp_path / "software", tmp_path / "software" / "work"
    task_folder, key, granted = work / "agent" / "task", tmp_path / "key", tmp_path / "sdk"
    for file in (task_folder / "in" / "model", work / "other" / "weights", key, granted, software / ".ssh" / "id"):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    shutil.copy(nosy_plugin.__file__, software)
    (software / "onnxruntime.py").write_text(RUNTIME)
    secrets = {"token": "hidden", "AWS_SECRET_ACCESS_KEY": "hidden", "HTTPS_PROXY": "me:hidden@proxy.example"}
    passed = {"ACME_MODE": "fast", "CUDA_VISIBLE_DEVICES": "1"}
    own = {"sandbox": mode, "sandbox_paths": {str(granted): "read"}, "pass_environment": ["ACME_MODE"]}
    for name, value in environment(HOME=str(software), PYTHONPATH=str(software), **secrets, **passed, **own).items():
        monkeypatch.setenv(name, value)
    flags = Namespace(server="localhost", name="a", memory=None, timeout=60, work_dir=work, provider=[], target=[])

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        contextlib.closing(Task(None, task_folder, read_settings(flags), "")) as task,
    ):
        attempts = {
            "its inputs": ("open", task_folder / "in" / "model"),
            "its outputs": ("write", task_folder / "out" / "blob"),
            "what the operator grants": ("open", granted),
            "the list of devices": ("list", "/dev"),
            "its threads' names": ("name a thread", "driver"),
            "changing its inputs": ("write", task_folder / "in" / "model"),
            "another agent's task": ("open", work / "other" / "weights"),
            "a file of the user's": ("open", key),
            "a file of the user's, from a child": ("open in a child", key),
            "a credential in a folder that it may read": ("open", software / ".ssh" / "id"),
            "a link for the agent to follow": ("symbolic link", key),
            "the agent's environment": ("open", f"/proc/{os.getpid()}/environ"),
            "the network": ("tcp", listener.getsockname()[1]),
        }
        (software / "attempts.json").write_text(json.dumps(attempts, default=str))
        with pytest.raises(ChildEnded, match="it is no provider"):
            task._start_child("process", lambda: None)
        allowed = json.loads((task_folder / "tmp" / "allowed.json").read_text())
        variables = json.loads((task_folder / "tmp" / "variables.json").read_text())
    assert set(allowed) == (NEEDED if mode == "auto" else attempts.keys())
    assert ("hidden" in str(variables), passed.items() <= variables.items()) == (False, True)


@pytest.mark.parametrize(
    ("server", "mode", "system", "is_required"),
    [
        ("epcache.example", "", "linux", True),
        ("http://192.0.2.1:8000", "auto", "linux", True),
        ("epcache.example", "off", "linux", False),
        ("epcache.example", "", "win32", False),
        ("localhost:8000", "", "linux", False),
        ("localhost:8000", "required", "linux", True),
    ],
)
def test_who_needs_the_sandbox(tmp_path, monkeypatch, server, mode, system, is_required):
    monkeypatch.setenv("EPCACHE_SANDBOX", mode)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        confinement = read_confinement(server, {}, tmp_path)
    assert confinement.is_required == is_required


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("EPCACHE_SANDBOX", "no", "'required' or 'off'"),
        ("EPCACHE_SANDBOX_PATHS", '{"sdk": "read"}', "absolute"),
        ("EPCACHE_SANDBOX_PATHS", '{"/": "write"}', "narrower"),
        ("EPCACHE_PASS_ENVIRONMENT", "A,B", "JSON"),
    ],
)
def test_a_bad_variable_is_named(tmp_path, monkeypatch, name, value, said):
    monkeypatch.setenv(name, value)
    with pytest.raises(Problem, match=f"{name}.*{said}"):
        read_confinement("localhost", {}, tmp_path)


def test_an_agent_that_needs_the_sandbox_does_not_start_without_landlock(tmp_path):
    command = [*LAUNCHER, f"{EPCACHE}-client", "agent", "--server", "127.0.0.1:9", "--work-dir", tmp_path]
    variables = environment(token="t", sandbox="required")
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert (done.returncode, "needs the sandbox, but Landlock is not" in done.stderr) == (1, True), done.stderr
