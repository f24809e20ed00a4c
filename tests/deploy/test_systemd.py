import configparser
import shlex
import subprocess
import sys

import pytest

from epcache.config.settings import Settings
from support.infrastructure import free_ports, program

from .containers import ROOT, Container
from .users import assert_compiles, assert_locked, documented

UNIT = (ROOT / "deploy/epcache.service").read_text()


@pytest.mark.parametrize("name", ["epcache", "epcache-agent"])
def test_systemd_finds_no_fault(tmp_path, name):
    text = (ROOT / f"deploy/{name}.service").read_text()
    (unit := tmp_path / f"{name}.service").write_text(text.replace(f"/opt/{name}", sys.prefix))
    command = [program("systemd-analyze", "the systemd package"), "verify", "--man=no", unit]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    # A misspelt key is only a warning, and other units have warnings of their own.
    assert (done.returncode, "epcache" in done.stderr) == (0, False), done.stderr


def test_its_command_compiles(machine, tmp_path):
    parser = configparser.ConfigParser(interpolation=None)
    parser.read_string(UNIT)
    service, (port,) = parser["Service"], free_ports(1)
    assert int(service["TimeoutStopSec"]) >= Settings().shutdown_timeout + 15
    folders = {"/opt/epcache": sys.prefix, f"/var/lib/{service['StateDirectory']}": tmp_path / "state"}
    server = Container(machine, shlex.split(service["ExecStart"]), {"EPCACHE_PORT": str(port)}, folders, port)
    server.start().wait_until(lambda: server.answers("/readyz"))
    token = server.run(documented("sudo systemd-run", " -- ")).stdout.strip()
    assert_locked(server.url)
    assert_compiles(server.url, token, tmp_path)
    assert (tmp_path / "state/index.sqlite").exists()
    assert server.stop() == 0
