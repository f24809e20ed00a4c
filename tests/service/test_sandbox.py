"""What a step can reach, tried by a stand-in on files and listeners that the test makes."""

import contextlib
import ctypes
import errno
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from epcache.config import sandbox
from epcache.config.settings import Settings, load_settings
from epcache.steps import confinement, launchers
from epcache.steps.child import Steps
from epcache.steps.progress import Progress
from epcache.steps.toolchains import Toolchains
from epcache_base.problems import Problem
from epcache_base.sandbox import _linked_packages, devices, landlock
from support import nosy_plugin, stock
from support.catalogs import cpu, npu

PROBE = {"declared": ["nosy", {"provider": "Nosy", "library": None, "package": "nosy_plugin"}]}
NEEDED = {"its own folder", "its toolchain", "what the operator lets it read", "what the operator lets it write"}
FOR_DRIVERS = {"the list of devices", "its threads' names"}


class Scene(contextlib.ExitStack):
    """The data folder and the configuration lie beside the plugin, in a folder that steps may read."""

    def __init__(self, root):
        super().__init__()
        self.root, self.software = root, root / "software"
        self.data, self.config = self.software / "data", self.software / "epcache.toml"
        self.job, self.private = self.data / "scratch" / "job", self.data / "scratch" / "private"
        weights, key = self.data / "scratch" / "other" / "weights", root / "key"
        for file in (
            self.job / "model",
            self.private / "file",
            weights,
            key,
            root / "sdk" / "file",
            root / "log" / "x",
        ):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("x")
        self.config.write_text(f'[sandbox_paths]\n"{root}/sdk" = "read"\n"{root}/log" = "write"')
        shutil.copy(nosy_plugin.__file__, self.software)
        port = self.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        datagrams = self.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        datagrams.bind(("127.0.0.1", 0))
        local = f"\0epcache-test-{os.getpid()}"
        self.enter_context(socket.create_server(local, family=socket.AF_UNIX))
        self.attempts = {
            "its own folder": ("write", self.job / "output"),
            "its toolchain": ("open", sys.executable),
            "what the operator lets it read": ("open", root / "sdk" / "file"),
            "what the operator lets it write": ("write", root / "log" / "file"),
            "writing to what it may read": ("write", root / "sdk" / "file"),
            "another job": ("open", weights),
            "another job, from a child": ("open in a child", weights),
            "another job, by a hard link": ("hard link", weights),
            "a link for the service to follow": ("symbolic link", key),
            "a link from its private folder": ("moved link", key),
            "the configuration": ("open", self.config),
            "a key": ("open", key),
            "its parent's environment": ("open", f"/proc/{os.getpid()}/environ"),
            "its parent's memory map": ("open", f"/proc/{os.getpid()}/maps"),
            "the list of devices": ("list", "/dev"),
            "its threads' names": ("name a thread", "driver"),
            "tcp": ("tcp", port),
            "udp": ("udp", datagrams.getsockname()[1]),
        }
        if landlock.abi() >= 6:
            self.attempts |= {"a local socket": ("local socket", local), "a signal": ("signal", os.getpid())}
        (self.software / "attempts.json").write_text(json.dumps(self.attempts, default=str))

    def settings(self, **flags):
        return load_settings(self.config, data_dir=self.data, **flags)

    def allowed(self):
        return set(json.loads((self.job / "allowed.json").read_text()))


@pytest.fixture
def scene(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "software"))
    launchers.close_all()  # each has the search path of its time
    with Scene(tmp_path) as made:
        yield made
    launchers.close_all()
    ctypes.CDLL(None).prctl(launchers._PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def test_a_step_reaches_only_what_it_needs(scene):
    def run(private=None, **flags):
        toolchain = Toolchains(scene.data).get("default")
        steps = Steps(scene.settings(**flags), toolchain, scene.job, Progress(), 1 << 30, private_folder=private)
        with contextlib.closing(steps):
            assert steps.run("probe", PROBE)["unavailable"] == {"nosy": "it is no provider"}
        return scene.allowed()

    assert run() == NEEDED | FOR_DRIVERS
    assert run(scene.private) == NEEDED | FOR_DRIVERS  # as under Wine
    assert run(sandbox="off") == scene.attempts.keys()


def test_under_an_emulator_the_launcher_is_confined_and_ends_with_its_job(scene):
    settings, toolchain = scene.settings(emulator=["env"]), Toolchains(scene.data).get("default")
    with contextlib.closing(Steps(settings, toolchain, scene.job, Progress(), 1 << 30)) as steps:
        steps.run("probe", PROBE)
        assert len(launchers._launchers) == 1
    assert (scene.allowed() - FOR_DRIVERS, launchers._launchers) == (NEEDED, {})


def test_a_real_emulator_stays_confined(scene):
    settings, toolchain = scene.settings(emulator=stock.emulator()), Toolchains(scene.data).get("default")
    policy = confinement.policy_for(settings, toolchain, scene.job, None, [])
    script = "import nosy_plugin; nosy_plugin.get_library_path()"
    command = [sys.executable, launchers._ENTRY, launchers._BASE, "--confined", json.dumps(policy), *settings.emulator]
    environment = os.environ | {"TMPDIR": str(scene.job)}
    subprocess.run([*command, sys.executable, "-c", script], cwd=scene.job, env=environment, check=False)
    assert scene.allowed() == NEEDED


def test_a_drivers_variables_and_folders_reach_a_step(tmp_path, monkeypatch):
    monkeypatch.setenv("ADSP_LIBRARY_PATH", "/sdk/v73;/sdk/common")
    monkeypatch.setenv("LICENCE", "tcp://")
    settings = Settings(pass_environment=["LICENCE"])
    assert sandbox.base_policy(settings)["read"][:-1] == ["/sdk/v73", "/sdk/common"]
    assert "ADSP_LIBRARY_PATH" in launchers._environment(settings, Toolchains(tmp_path).get("default"))


def test_only_a_target_that_runs_here_gets_its_kind_of_device(monkeypatch):
    monkeypatch.setattr(devices, "_FILES", {"gpu": ("zer?",), "npu": ("full", "absent")})
    here = npu() | {"plugin": {"library": "x"}}
    assert devices.files_of(confinement.devices_for(here)) == [Path("/dev/full")]
    assert confinement.devices_for(cpu()) == []
    assert confinement.devices_for(here | {"fingerprint": {"compiled_by": "agent"}}) == []


def test_a_folder_with_a_secret_cannot_be_opened_for_writing(tmp_path, monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "keys" / "key.json"))
    for folder, named in (("cache", "epcache"), ("keys", "key.json")):
        settings = Settings(data_dir=tmp_path / "cache" / "epcache", sandbox_paths={tmp_path / folder: "write"})
        with pytest.raises(Problem, match=f"holds .*{named}"):
            sandbox.base_policy(settings)


@pytest.mark.parametrize("linked", ["folders", "files"])
def test_an_environment_of_links_can_be_read(tmp_path, monkeypatch, linked):
    wheel, site = tmp_path / "wheel", tmp_path / "site"
    for name in ("vendor/__init__.py", "vendor-1.dist-info/METADATA"):
        (wheel / name).parent.mkdir(parents=True)
        (wheel / name).touch()
        link = Path(name) if linked == "files" else Path(name).parent
        (site / link).parent.mkdir(parents=True, exist_ok=True)
        (site / link).symlink_to(wheel / link)
    monkeypatch.setattr("site.getsitepackages", lambda: [str(site)])
    assert any((wheel / "vendor").is_relative_to(Path(each).resolve()) for each in _linked_packages())


def test_a_kernel_without_landlock_is_named_and_refused_on_request(monkeypatch):
    def absent():
        raise OSError(errno.ENOSYS, "Function not implemented")

    assert "confined by Landlock" in sandbox.describe_sandbox(Settings(sandbox="required"))
    monkeypatch.setattr(landlock, "abi", lambda: 5)
    assert "can still send signals" in sandbox.describe_sandbox(Settings())
    monkeypatch.setattr(landlock, "abi", absent)
    assert "not confined, and can read all that this user can: Landlock is not" in sandbox.describe_sandbox(Settings())
    assert sandbox.base_policy(Settings()) is None
    with pytest.raises(Problem, match="'required', but Landlock is not in this kernel"):
        sandbox.base_policy(Settings(sandbox="required"))
